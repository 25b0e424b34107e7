"""Imports every launcher in some folders, and prints what became of them. It runs none.

    python -m tests.importing.corpus FOLDER... [--list]

Each folder is the root of a repository, which is where its scripts expect to be started.
"""

import argparse
import re
import sys
import traceback
from collections import Counter
from pathlib import Path

from tests.importing import config_corpus
from toolkit import UserError
from toolkit_import import scripts
from toolkit_import.recipe_file import render

# Chosen by the text alone, so that a launcher that the import fails to recognise still counts.
TRAINS = re.compile(
    r"--(\w+\.)?(lr|learning[-_]rate|train[-_]iters|num[-_]train[-_]epochs)\b"
    r"|\b(swift|megatron) (sft|pt|rlhf)\b"
    r"|\b(torchrun|msrun|deepspeed|accelerate launch)\b(.*\\\n)*.*(train|finetune|sft)\w*\.py"
)
BRANCHES = re.compile(r"^\s*(if|for|while|until|case|function)\s|^\s*[\w-]+\s*\(\)", re.M)
OUTCOMES = ("complete", "placeholders", "inputs", "unknown", "refused", "crashed")


def outcome(path, root):
    """One of `OUTCOMES`, the recipe, and why."""
    try:
        imported = scripts.read(path, folder=root)
        render(imported, path.name)
    except UserError as error:
        return "refused", None, str(error)
    except Exception:
        return "crashed", None, traceback.format_exc()
    for name, kinds in (
        ("unknown", ["unknown"]),
        ("inputs", ["input"]),
        ("placeholders", ["placeholder", "secret"]),
    ):
        if found := [problem for problem in imported.problems if problem.kind in kinds]:
            return name, imported.extends, f"line {found[0].line}: {found[0].message}"
    return "complete", imported.extends, ""


def row(label, counts):
    total = counts.total()
    cells = (f"{counts[name]} ({counts[name] / max(total, 1):.1%})" for name in OUTCOMES)
    return f"{label:<28}{total:>9}" + "".join(f"{cell:>15}" for cell in cells)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="make import-corpus", description=__doc__.split("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--list", action="store_true", help="say why each is unknown or refused")
    options = parser.parse_args(arguments)
    if missing := [folder for folder in options.folders if not folder.is_dir()]:
        parser.error(f"{missing[0]} is not a folder")
    rows, recipes, others = {}, Counter(), Counter()
    for root in (folder.resolve() for folder in options.folders):
        for path in sorted(path for path in root.rglob("*.sh") if path.is_file()):
            code = re.sub(r"(?m)^\s*#.*", "", path.read_text("utf-8", "replace"))
            result, recipe, reason = outcome(path, root)
            is_launcher = TRAINS.search(code)
            if result == "crashed" or (options.list and is_launcher and result in OUTCOMES[2:]):
                print(f"{result} {path.relative_to(root.parent)}: {reason}")
            if not is_launcher:
                others[result] += 1
                continue
            recipes[recipe] += recipe is not None
            for name in (root.name, "all"):
                for is_straight in {False, not BRANCHES.search(code)}:
                    key = name == "all", name, is_straight
                    rows.setdefault(key, Counter())[result] += 1
    print(f"{'':<28}{'launchers':>9}" + "".join(f"{name:>15}" for name in OUTCOMES))
    for (_, name, is_straight), counts in sorted(rows.items()):
        print(row("  straight-line" if is_straight else name, counts))
    print("Recipes:", ", ".join(f"{name} {n}" for name, n in recipes.most_common() if n))
    print(f"Other scripts: {others.total()}, of which {others['crashed']} crashed")
    for folder in options.folders:
        for line in config_corpus.report(folder):
            print(line)
    return 1 if others["crashed"] or any(counts["crashed"] for counts in rows.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
