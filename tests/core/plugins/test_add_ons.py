"""What a separate package can add to every recipe: flags, schedules, commands and formats."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import plan, series, toolkit
from toolkit.plugins.registry import Registry

NOTIFY = """
    import pathlib
    from pydantic import Field

    class Notify(Settings):
        channel: str = Field("general", description="Where to announce the end.")

    @hookimpl
    def register_settings():
        return Notify

    @hookimpl
    def register_schedules():
        return {"sqrt": lambda done: 1 - done**0.5}

    @hookimpl
    def register_commands():
        def greet(name: str):
            "Say hello."
            print(f"Hello, {name}")
        return {"greet": greet, "list": greet}

    @hookimpl
    def register_export_formats():
        return ["steps"]

    @hookimpl
    def export_model(export):
        if export.format == "steps":
            return bool((export.folder / "steps").write_text(str(export.saved.step)))

    @hookimpl
    def on_finish(run):
        has_report = RunFolder(run.folder).report.exists()
        pathlib.Path("announced").write_text(f"{run.settings.channel} {has_report}")
"""
DECLARING = """
    class Own(Settings):
        {}

    @hookimpl
    def register_settings():
        return Own
"""


@pytest.fixture(autouse=True)
def _counter(plugin):
    plugin("counter")


@pytest.mark.slow
def test_its_flag_is_in_every_recipe_s_help_and_plan(plugin):
    plugin("notify", NOTIFY)
    for recipe in ("gemma2-9b", "qwen-lora-sft", "bit-transformer"):
        listed = toolkit("recipe", recipe, "--help-all").stdout.partition("Add-ons:")[2]
        assert listed.split()[:5] == ["--channel", "TEXT", "Where", "to", "announce"]
        words = ["recipe", recipe, "--device", "cpu", "--channel", "ops", "--dry-run"]
        assert "--channel ops" in toolkit(*words, expect=None).stdout
    assert "--channel" not in toolkit("recipe", "counter", "--help").stdout


@pytest.mark.slow
def test_its_runs_use_what_it_adds_and_still_open_once_it_is_uninstalled(plugin):
    plugin("notify", NOTIFY)
    flags = ["--channel", "ops", "--lr-decay-style", "sqrt", "--learning-rate", 1, "--max-steps", 4]
    toolkit("recipe", "counter", *flags, "--stop-at-step", 3, "--output-dir", "run")
    assert json.loads(Path("run/run.json").read_text())["settings"]["channel"] == "ops"
    assert series("run", "lr") == pytest.approx({n: 1 - (n / 4) ** 0.5 for n in (1, 2, 3)})
    assert Path("announced").read_text() == "ops True"
    toolkit("export", "run", "--format", "steps", "--output", "out")
    assert Path("out/steps").read_text() == "3"

    shutil.rmtree("site/notify-1.2.dist-info")
    lone = shutil.copytree("run/checkpoints/step-000003", "lone")
    for saved in ("run", lone):
        assert json.loads(toolkit("eval", saved, "--json").stdout)["loss"] == 5
    toolkit("report", "run")
    assert (
        "--format steps"
        in toolkit("export", "run", "--format=steps", "--output=x", expect=2).output
    )
    assert "--lr-decay-style is 'sqrt'" in toolkit("resume", "run", expect=2).output
    said = toolkit("resume", "run", "--lr-decay-style", "linear", "--resume-with-changes").output
    assert "The run goes on without --channel" in said


def test_its_command_is_listed_and_replaces_none_of_core_s(plugin):
    plugin("notify", NOTIFY)
    assert toolkit("greet", "you").stdout == "Hello, you\n"
    assert "Say hello." in toolkit("--help").stdout
    assert "gemma2-9b" in toolkit("list").stdout


def test_its_mistakes_break_no_help_and_a_bad_schedule_trains_nothing(plugin):
    source = (
        DECLARING.format("main_settings = ('typo',)")
        + """
    @hookimpl
    def register_commands():
        def odd(value: "Undefined"): ...
        return {"odd": odd}

    @hookimpl
    def register_schedules():
        return {"down": lambda done: -1}
    """
    )
    plugin("careless", source)
    assert "command odd is broken" in toolkit("--help").stderr
    assert "--max-steps" in toolkit("recipe", "counter", "--help").stdout
    said = toolkit("recipe", "counter", "--lr-decay-style", "down", expect=1).output
    assert "The schedule down gives -1 at step 1" in said
    flags = ["--engine", "mindspeed", "--lr-decay-style", "down", "--dry-run"]
    assert "an add-on's schedule" in toolkit("recipe", "gemma2-9b", *flags, expect=2).output


def test_a_recipe_s_own_setting_of_the_same_name_wins(plugin):
    plugin("clashing", DECLARING.format("note: int = 1"))
    planned = plan("recipe", "counter", "--note", "text")
    assert planned["settings"]["note"] == "text"
    (warning,) = planned["findings"]
    assert warning["message"] == "Plugin clashing is left out: counter has its own --note."


@pytest.mark.parametrize(
    ("name", "field", "reason"),
    [
        ("needy", "channel: str", "its setting channel needs a default"),
        ("planner", "hardware: str = ''", "its setting hardware already belongs to core"),
        (
            "sly",
            "tag: str = ''; aliases = {'--min-lr': 'tag'}",
            "its setting min_lr already belongs to core",
        ),
        ("greedy", "seed: int = 5", "its setting seed already belongs to core"),
    ],
)
def test_settings_that_would_break_other_runs_make_it_broken(
    plugin, monkeypatch, name, field, reason
):
    plugin(name, DECLARING.format(field))
    monkeypatch.syspath_prepend("site")
    assert {found.name: found.broken for found in Registry.discover().plugins}[name] == reason
