"""What `toolkit data check` prints."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.text import Text

from toolkit import Finding, UserError
from toolkit.data import Record
from toolkit_sft.data.kinds import chosen_key
from toolkit_sft.data.layouts import CONVERSATIONS
from toolkit_sft.data.report import CUT_COMPLETION, CUT_PROMPT, FileReport, Survey
from toolkit_sft.data.survey import Reading, kind_of_data
from toolkit_sft.planning.inspection import context_length, study, untokenized
from toolkit_sft.planning.sharing import share_saved
from toolkit_sft.settings import RECIPES, Kind, SftSettings, load_recipe

_REFUSED = 2
_ONE_WORKER: dict[str, Any] = {"nproc": 1, "device": "cpu"}
_BINS, _BAR = 8, 40
_EXAMPLE_CHARS = 1200
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(given: dict[str, Any], as_json: bool, recipe: str | None = None) -> int:
    """Returns the exit code."""
    if empty := [name for name, value in given.items() if value == ""]:
        raise UserError(f"The {empty[0].replace('_', ' ')} is empty.", "Is a shell variable unset?")
    kind, findings = _kind(given, recipe)
    values = {**load_recipe().values, **load_recipe(kind).values, "dev_file": None, **given}
    tokenized, reading, saved = False, Reading(kind=kind), None
    if "model_name" in given:
        if isinstance(positions := context_length(given["model_name"]), int):
            values["max_length"] = max(2, min(values["max_length"], positions))
        studied = study(SftSettings(**values), with_model=False, reading=reading)
        found, tokenized = studied.survey, bool(studied.tokenizing)
        findings += studied.findings
        saved = share_saved(SftSettings(**values | _ONE_WORKER), found, None)
    else:
        found = untokenized(SftSettings(**values), reading)
    findings += found.findings(given["skip_invalid"])
    refused = any(finding.severity == "error" for finding in findings)
    if as_json:
        more = {"recipe": RECIPES[kind], "shared_prefix_saving": saved}
        print(json.dumps(_as_json(found, tokenized, findings) | more, indent=2))
        return _REFUSED if refused else 0
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for report in found.files:
        if report.rows:
            _print_report(console, report, tokenized, found)
    if refused:
        raise UserError.of(findings)
    if saved is not None:
        batch = f"with {values['global_batch_size']} samples in a step on one worker"
        _print_row(console, "Prefixes", f"sharing them saves {saved:.0%} of the tokens, {batch}")
    for finding in findings:
        _print_row(
            console, finding.severity, "\n".join(filter(None, (finding.message, finding.fix)))
        )
    return 0


def _kind(given: dict[str, Any], recipe: str | None) -> tuple[Kind, list[Finding]]:
    """Flags that pick the answers to imitate show that a fine-tune is meant."""
    if recipe:
        return next(kind for kind in RECIPES if RECIPES[kind] == recipe), []
    prompt = Record.key(given.get("prompt_field", ""))
    is_whole = prompt in CONVERSATIONS or chosen_key({prompt: True})
    if is_whole or given.keys() & {"completion_field", "text_field"}:
        return "examples", []
    kind = kind_of_data(given["train_file"])
    if kind == "examples" or (kind == "rated" and given["skip_invalid"]):
        return "examples", []
    what = "preference data" if kind == "pairs" else "rated data"
    message = f"This is {what}, so it is checked as the recipe {RECIPES[kind]} reads it."
    fix = f"{RECIPES['examples']} refuses it as it is. To see why, pass --recipe with that name."
    return kind, [Finding("warning", "preferences", message, fix)]


def _as_json(found: Survey, tokenized: bool, findings: list[Finding]) -> dict[str, Any]:
    def about(report: FileReport) -> dict[str, Any]:
        problems: list[dict[str, Any]] = [
            {"line": bad.line, "message": f"{bad.message} {bad.fix}."} for bad in report.problems
        ]
        for whole_file in report.findings(skip_invalid=True):
            if whole_file.severity == "error":
                line = re.match(rf"{re.escape(report.name)}\S*, lines? (\d+)", whole_file.message)
                message = f"{whole_file.message} {whole_file.fix}"
                if line or not problems or not report.is_whole:
                    problems.append({"line": line and int(line[1]), "message": message})
        cut = {"prompts": report.remarks[CUT_PROMPT], "completions": report.remarks[CUT_COMPLETION]}
        return {
            "format": report.layout,
            "rows": report.rows,
            "problems": problems,
            "duplicates": report.duplicates,
            "length_unit": "tokens" if tokenized else "characters",
            "lengths": [{"from": a, "to": b, "count": n} for a, b, n in _histogram(report.lengths)],
            "cut": cut if tokenized else None,
            "example": [{"text": text, "supervised": learnt} for text, learnt in report.example],
            "bad_example": [{"text": t, "supervised": learnt} for t, learnt in report.bad_example],
        }

    dev = found.dev and {**about(found.dev), "overlap": found.overlap}
    sources = [{"name": report.name, **about(report)} for report in found.train_sources]
    listed = [asdict(finding) for finding in findings]
    return {**about(found.train), "sources": sources, "dev": dev, "findings": listed}


def _print_report(console: Console, report: FileReport, tokenized: bool, found: Survey) -> None:
    console.print(report.name, style="bold")
    mixed = ", ".join(f"{name} ({count:,})" for name, count in report.layouts.most_common())
    _print_row(console, "Layout", mixed if len(report.layouts) > 1 else report.layout)
    _print_row(console, "Rows", f"{report.rows:,} usable, {len(report.problems):,} invalid")
    _print_row(console, "Duplicates", f"{report.duplicates:,}")
    if found.dev_sources and report is found.dev_sources[-1]:
        _print_row(console, "Overlap", f"{found.overlap:,} with a prompt of {found.train.name}")
    bins = list(_histogram(report.lengths))
    most = max(count for _, _, count in bins)
    bars = [f"{a:>7,} - {b:<7,} {'#' * -(-_BAR * n // most):<{_BAR}} {n:,}" for a, b, n in bins]
    unit = f"{report.lengths.total():,} sequences, in tokens" if tokenized else "in characters"
    _print_row(console, "Lengths", "\n".join([unit, *bars]))
    prompts, answers = report.remarks[CUT_PROMPT], report.remarks[CUT_COMPLETION]
    cut = f"{prompts:,} in the prompt, {answers:,} in the answer"
    _print_row(console, "Rows cut", cut if tokenized else "--model-name counts them, in tokens")
    if report.ratings:
        _print_row(console, "Answers", "{good:,} good, {bad:,} bad".format_map(report.ratings))
    if any(report is source for source in found.train_sources):
        good, bad = report.example, report.bad_example
        if good[:-1] == bad[:-1]:  # A pair's prompt is shown once.
            bad = bad[-1:]
        _print_example(console, "Good answer" if report.ratings else "Example", good)
        _print_example(console, "Bad answer", bad)
    console.print()


def _print_example(console: Console, label: str, runs: list[tuple[str, bool]]) -> None:
    if not runs:
        return
    # Brackets carry the highlight into a pipe or a log, where colour is lost.
    _print_row(console, label, "what is supervised is in [[double brackets]]")
    for text, learnt in runs:
        shown = f"[[{_short(text)}]]" if learnt else _short(text)
        console.print(shown, style="bold green" if learnt else "dim", end="")
    console.print()


def _print_row(console: Console, label: str, text: str) -> None:
    console.print(Text.assemble((f"{label:<12}", "bold"), text.replace("\n", "\n" + " " * 12)))


def _short(text: str) -> str:
    half = _EXAMPLE_CHARS // 2
    if len(text) > _EXAMPLE_CHARS:
        text = (
            f"{text[:half]} (... {len(text) - 2 * half:,} characters not shown ...) {text[-half:]}"
        )
    # Logs are full of escape codes, which the terminal would obey.
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def _histogram(lengths: Counter[int]) -> Iterator[tuple[int, int, int]]:
    if lengths:
        low, high = min(lengths), max(lengths)
        width = (high - low) // _BINS + 1
        for start in range(low, high + 1, width):
            count = sum(n for length, n in lengths.items() if start <= length < start + width)
            yield start, min(start + width - 1, high), count
