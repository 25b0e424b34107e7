import json
from pathlib import Path

import pytest

from tests.support import LOCAL, TINY, codes, errors, plan, series, toolkit

OWNS = "@hookimpl\ndef register_recipes():\n    return [{}]\n"
BROKEN = {
    "raises": ("raise RuntimeError('no licence server')", "RuntimeError: no licence server"),
    "exits": ("raise SystemExit(3)", "SystemExit: 3"),
    "future": ("TOOLKIT_API_VERSION = 99", "needs plugin API 99"),
    "misspelt": ("@hookimpl\ndef prefligth(run): pass", "unknown hook 'prefligth'"),
    "arguments": ("@hookimpl\ndef preflight(job): pass", "job"),
    "unmarked": ("def preflight(run): pass", "no function marked"),
    "junk": (OWNS.format("'a string'"), "list of toolkit.Recipe"),
    "orphan": (OWNS.format("Recipe('child', extends='nobody')"), "nobody, which is missing"),
    "circle": (OWNS.format("Recipe('a', extends='b'), Recipe('b', extends='a')"), "extends it"),
}

OTHERS = ("qwen-lora-sft", "lora-dpo", "lora-kto", "pretrain", "llama3-8b", "qwen3-8b", "script")


def listed(**options):
    return {r["name"]: r for r in json.loads(toolkit("list", "--json", **options).stdout)}


def test_broken_plugins_are_named_with_their_reasons_and_break_nothing_else(plugin):
    plugin("counter")
    plugin("chatty", "print('hello')\n@hookimpl\ndef preflight(): print('again')")
    for name, (source, _) in BROKEN.items():
        plugin(name, source)

    assert set(listed()) == {"counter", "bit-transformer", "gemma2-9b", *OTHERS}
    findings = plan("recipe", "counter")["findings"]
    report = toolkit("plugins").stdout
    for name, (_, reason) in BROKEN.items():
        assert reason in next(f["message"] for f in findings if f"Plugin {name} " in f["message"])
        assert reason in report
    toolkit("recipe", "counter", "--output-dir", "run")
    assert Path("run/final/weight.json").exists()


def test_list_json_has_the_contracts_fields(plugin):
    plugin("counter")
    assert listed()["counter"] == {
        "name": "counter",
        "summary": "Counts.",
        "plugin": "counter",
        "version": "1.2",
        "profiles": ["long"],
    }


def test_a_disabled_plugin_is_not_even_imported(plugin):
    plugin("loud", "open('imported', 'w').close()")
    off = {"TOOLKIT_DISABLE_PLUGINS": "loud, gemma2"}
    assert set(listed(env=off)) == {"bit-transformer", *OTHERS}
    assert "gemma2, loud" in toolkit("recipe", "gemma2-9b", env=off, expect=2).output
    assert not Path("imported").exists()


def test_recipes_of_one_name_are_told_apart_by_plugin(plugin):
    plugin("counter")
    plugin("rival", OWNS.format("Recipe('counter', values={'max_steps': 2}, extends='counter')"))
    assert {"counter:counter", "rival:counter"} < set(listed())
    assert "counter:counter or rival:counter" in toolkit("recipe", "counter", expect=2).output
    toolkit("recipe", "rival:counter", "--output-dir", "run")
    assert list(series("run", "loss")) == [1, 2]


def test_plugins_of_one_name_are_both_loaded(plugin):
    plugin("twin", OWNS.format("Recipe('first')"), distribution="one")
    plugin("twin", OWNS.format("Recipe('second')"), distribution="two")
    assert {"first", "second"} < set(listed())


def test_a_run_calls_add_ons_then_its_own_plugin_then_its_base_and_no_other(plugin):
    hook = "@hookimpl\ndef preflight():\n    return [Finding('info', __name__, 'called')]\n"
    plugin("base", hook + OWNS.format("Recipe('base', values={'seed': 5, 'max_steps': 7})"))
    plugin("child", hook + OWNS.format("Recipe('child', values={'seed': 6}, extends='base')"))
    plugin("stranger", hook + OWNS.format("Recipe('other')"))
    plugin("zeal", hook)
    planned = plan("recipe", "child")
    assert [finding["code"] for finding in planned["findings"]] == ["zeal", "child", "base"]
    assert (planned["settings"]["seed"], planned["settings"]["max_steps"]) == (6, 7)


def test_extra_settings_add_to_the_base_s_and_undo_none_of_its_changes(plugin):
    extra = "class Extra(Settings):\n    beta: float = 0.5\n    note: str = 'mine'\n"
    plugin("counter")
    plugin("more", extra + OWNS.format("Recipe('more', extends='counter', extra_settings=Extra)"))
    settings = plan("recipe", "more", "--beta", 2)["settings"]
    assert (settings["beta"], settings["note"], settings["engine"]) == (2, "mine", "plain")


def test_a_preflight_that_raises_is_named_and_the_other_checks_still_run(plugin):
    plugin("sloppy", "@hookimpl\ndef preflight(): return 1 / 0")
    planned = plan(*LOCAL, "--data-path", "absent.txt")
    assert codes(planned) == {"plugin", "data"}
    assert "Plugin sloppy failed in preflight (sloppy.py, line 3)" in errors(planned)[0]["message"]


def test_a_misspelt_recipe_gets_a_suggestion():
    assert "Did you mean gemma2-9b?" in toolkit("recipe", "gemma-9b", expect=2).output


THIRD_PARTY = """
from dataclasses import replace
from toolkit import Finding, Recipe, hookimpl

@hookimpl
def register_recipes():
    return [Recipe("acme-gemma", "Gemma2, starting from zeros.", extends="gemma2-9b")]

@hookimpl
def preflight(run, machine):
    if run.settings.seed == 13:
        return [Finding("error", "unlucky", "Seed 13 is not allowed.", "Choose another.")]

@hookimpl(wrapper=True)
def build_launcher(run, machine):
    launch = yield
    return replace(launch, argv=["env", "ACME_FILL=0", *launch.argv])

@hookimpl(wrapper=True)
def build_model(run, worker):
    import os
    model = (yield).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.fill_(float(os.environ["ACME_FILL"]))
    return model

@hookimpl
def on_checkpoint(run, checkpoint):
    with open("uploads.txt", "a") as log:
        print(checkpoint.step, (checkpoint.path / ".metadata").exists(), file=log)
"""


@pytest.mark.slow
def test_a_third_party_s_four_hooks_take_effect(plugin):
    plugin("acme", THIRD_PARTY)
    command = ["recipe", "acme-gemma", *TINY[2:], "--nproc", 1]
    command += ["--max-steps", 2, "--save-steps", 1]
    assert "Seed 13 is not allowed" in toolkit(*command, "--seed", 13, expect=2).output
    toolkit(*command, "--output-dir", "run")
    # All-zero weights give the uniform distribution, ln 384, and no gradient at all.
    assert series("run", "loss")[2] == pytest.approx(5.9506426, abs=1e-5)
    assert series("run", "grad_norm") == {1: 0, 2: 0}
    assert Path("uploads.txt").read_text() == "1 True\n2 True\n"
