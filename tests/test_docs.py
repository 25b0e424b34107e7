import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig
import venv
from functools import partial
from pathlib import Path

import pytest
import yaml

from tests.core.saved.test_ollama import ollama  # noqa: F401 (a fixture)
from tests.sft import tiny
from tests.support import ROOT, TOOLKIT, codes, events, plan, series, toolkit
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import resolve

TUTORIAL, _, REST = (ROOT / "docs/guides/plugins.md").read_text("utf-8").partition("## Extending")


def test_the_references_are_as_the_code_generates_them():
    pages = runpy.run_path(str(ROOT / "docs/reference/generate.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert not stale, "run `make docs`"


def test_the_extending_example_plans_with_its_value_its_flag_and_its_check(plugin):
    plugin("acme", re.search(r"```python\n(.*?)```", REST, re.S)[1])
    planned = plan("recipe", "acme-gemma", "--longest-gap", 1999)
    assert planned["settings"]["learning_rate"] == 3e-6
    assert "rare-saves" in codes(planned, "warning")


def test_the_example_recipe_file_is_valid():
    page = (ROOT / "docs/reference/recipe-files.md").read_text("utf-8")
    Path("my.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    recipe = Registry.discover().find_or_read("my.yaml")
    resolved = resolve(recipe.settings, recipe.layers("short"))
    assert (resolved.findings, resolved.settings.lora_r, resolved.settings.max_steps) == (
        [],
        32,
        20,
    )


@pytest.fixture
def shell(tmp_path_factory):
    """Runs a line in a new environment that borrows this one's packages. pip stays offline."""
    root = tmp_path_factory.mktemp("env")
    venv.create(root, symlinks=True)
    (site,) = root.glob("lib/python*/site-packages")
    borrowed = sysconfig.get_path("purelib")
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({borrowed!r})\n")
    for name in ("pip", "pytest", "toolkit"):
        (root / "bin" / name).write_text(f'#!/bin/sh\nexec "{root}/bin/python" -P -m {name} "$@"\n')
        (root / "bin" / name).chmod(0o755)
    env = {**os.environ, "PATH": f"{root}/bin{os.pathsep}{os.environ['PATH']}"}
    # pip reads the second as the value of its option "build isolation".
    env |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}

    def run(line):
        done = subprocess.run(line, shell=True, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        return done.stdout

    return run


@pytest.mark.slow
def test_the_tutorial_works_as_it_is_written(shell):
    shown = {}
    for target, kind, block in re.findall(
        r"(?:Append to `(\S+)`:\n\n)?```(\w+)\n(.*?)```", TUTORIAL, re.S
    ):
        if kind == "sh":
            shown |= {line: shell(line) for line in block.splitlines()}
        elif target:
            Path(target).write_text(f"{Path(target).read_text()}\n\n{block}")
        else:
            assert block in Path("demo/pyproject.toml").read_text()

    assert re.search(r"^demo +Predicts the next byte", shown["toolkit list"], re.M)
    assert events("outputs/demo", "start")[0]["world_size"] == 2
    held_out = series("outputs/demo", "loss", "eval")
    assert held_out[100] < held_out[0] / 2
    assert Path("outputs/demo/report.html").exists()
    assert "--width 64  (to match --context)" in shown["toolkit recipe demo --context 4 --dry-run"]
    assert f"20 {Path.cwd()}/outputs/short/checkpoints" in Path("saved.txt").read_text()
    assert "2 passed" in shown["pytest demo"]
    assert "demo" not in shell("toolkit list")


@pytest.mark.slow
def test_the_quick_start_works(shell):
    block = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    install, train, generate, evaluate = block.splitlines()
    assert install.startswith("make install")  # `make test` has done that.
    exact = "--precision fp32"  # In bf16, two workers and one round differently.
    assert "Completed" in shell(
        f"{train} --max-steps 2 --eval-iters 1 --global-batch-size 2 {exact}"
    )
    assert shell(generate).startswith("The for statement")
    loss = float(re.search(r"^loss +(\S+)", shell(evaluate), re.M)[1])
    assert loss == pytest.approx(series("runs/first", "loss", "eval")[2], abs=1e-4)


@pytest.mark.slow
def test_the_python_guide_s_script_resumes_a_run_and_picks_the_better_one():
    script = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/guides/python.md").read_text("utf-8"), re.S
    )[1]
    assert len(script.splitlines()) <= 15
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    losses = {run: series(run, "loss", "eval") for run in Path("runs").iterdir()}
    assert sorted(len(events(run, "start")) for run in losses) == [1, 2]
    assert [len(series(run, "loss", "eval")) for run in losses] == [2, 2]
    best = min(losses, key=lambda run: losses[run][max(losses[run])])
    assert said.startswith(f"{best.absolute()} ")


@pytest.mark.slow
def test_the_fine_tuning_guide_ends_with_a_served_model_that_answers_as_the_chat_does(
    ollama,  # noqa: F811
):
    """On a tiny model, and on rows of GSM8K's layout whose answers are all the same."""
    page = (ROOT / "docs/guides/fine-tuning.md").read_text("utf-8").partition("## At full size")[0]
    page = page.replace(
        "HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny.save_model("llama", "smol"))
    )
    question = "A box holds 12 eggs. How many eggs are in {} boxes?".format  # As the guide asks.
    rows = [{"question": question(n), "answer": "#### 3"} for n in range(20)]
    tiny.write_rows("gsm8k.jsonl", rows)
    shown = {}
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if kind == "yaml":
            Path("job.yaml").write_text(f"{block}learning_rate: 0.02\nprecision: fp32\n")
        elif kind == "python":
            exec(block, {"print": partial(shown.__setitem__, "peft")})
        for line in re.findall(r"^(?:\$ )?((?:toolkit|ollama) .*)", block, re.M):
            program, *words = shlex.split(line)
            argv, env = (TOOLKIT, None) if program == "toolkit" else ([program], ollama.env)
            typed = f"{question(3)}\n" * (words[0] == "chat")
            shown[words[0]] = subprocess.check_output(
                [*argv, *words], env=env, input=typed, text=True
            )
    assert "20 usable" in shown["data"]
    assert re.search(r"^Best +step", shown["status"], re.M)
    trained, base = map(float, re.search(r"loss +(\S+) +\(base: (\S+)\)", shown["eval"]).groups())
    assert trained < base
    assert shown["chat"].strip() == shown["run"].strip() == "#### 3"
    assert shown["peft"].endswith("#### 3<|eot_id|>")


@pytest.mark.thorough
def test_the_preference_guide_goes_from_a_fine_tune_to_a_merged_model():
    page = (ROOT / "docs/guides/preferences.md").read_text("utf-8").partition("## At full size")[0]
    page = page.replace(
        "HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny.save_model("llama", "smol"))
    )
    answers = {"chosen": "the disk is full", "rejected": "no"}
    rows = [
        {"conversations": [{"from": "human", "value": f"What broke at {n}?"}]}
        | {key: {"from": "gpt", "value": text} for key, text in answers.items()}
        for n in range(40)
    ]
    Path("pairs.json").write_text(json.dumps(rows))
    Path("job.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    lines = re.findall(r"^(?:\$ )?toolkit (.*)", page, re.M)
    shown = {line.split()[0]: toolkit(*shlex.split(line)).output for line in lines}
    assert "40 usable" in shown["data"]
    assert float(re.search(r"margin +(\S+)", shown["eval"])[1]) > 0
    assert Path("tuned/config.json").is_file()


def test_every_link_in_the_docs_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                slugs = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
                assert anchor in slugs, f"{page.name}: {file}#{anchor}"


def test_a_new_plugin_is_under_80_lines():
    toolkit("new-plugin", "My-recipe_2")
    sources = list(Path("My-recipe_2/src/toolkit_my_recipe_2").glob("*.py"))
    assert 0 < sum(len(path.read_text().splitlines()) for path in sources) < 80


@pytest.mark.parametrize(
    ("name", "problem"),
    [("../up", "cannot name"), ("full", "not an empty folder"), ("gemma2-9b", "is installed")],
)
def test_a_new_plugin_replaces_nothing(name, problem):
    Path("full").mkdir()
    Path("full/mine").touch()
    assert problem in toolkit("new-plugin", name, expect=2).stderr
    assert sorted(map(str, Path().rglob("*"))) == ["full", "full/mine"]


def test_the_switching_guide_s_launcher_imports_to_the_recipe_that_it_shows():
    page = (ROOT / "docs/guides/switching.md").read_text("utf-8")
    launcher, recipe = (
        re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("bash", "yaml")
    )
    Path("train.sh").write_text(launcher)
    toolkit("import", "train.sh", "--output", "train.yaml")
    assert yaml.safe_load(Path("train.yaml").read_text("utf-8")) == yaml.safe_load(recipe)
    assert codes(plan("recipe", "./train.yaml")) == {"blank"}
