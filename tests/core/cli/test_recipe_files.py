"""Recipes that are only values: run by their path, shipped in a package, and printed."""

import json
import re
import shlex
from pathlib import Path
from typing import Literal

import jsonschema
import pytest
import yaml
from pydantic import Field

from tests.support import plan, series, toolkit
from toolkit import Machine, Recipe, Settings, UserError
from toolkit.api.launching import make_plan
from toolkit.cli.recipe_files import config_text, schema_text
from toolkit.planning.plan import Request
from toolkit.plugins.installed import Plugin
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import Value, resolve

MACHINE = Machine(2, 16 << 30)
BUILT_IN = ["bit-transformer", "gemma2-9b", "qwen-lora-sft"]


class Odd(Settings):
    needed: int
    note: str = Field("", description="Any text.")
    tags: tuple[str, ...] = ()
    level: Literal[1, 2] | None = None


@pytest.fixture(scope="module")
def registry():
    odd = Plugin("odd", "odd", "1", object(), recipes=(Recipe("odd", settings=Odd),))
    return Registry([*Registry.discover().plugins, odd])


def read(registry, text):
    Path("my.yaml").write_text(text, encoding="utf-8")
    return registry.find_or_read("my.yaml")


def flags(**values):
    return tuple(Value(name, value, "flag") for name, value in values.items())


def test_a_file_s_run_resumes_by_the_printed_command_and_then_without_the_file(plugin):
    plugin("counter")
    Path("my run.yaml").write_text(
        "extends: counter\nvalues: {note: mine}\nprofiles: {short: {max-steps: 4}}"
    )
    shown = toolkit("recipe", "./my run.yaml", "--profile", "short", "--stop-at-step", 1).stdout
    folder = Path("outputs/my_run-short")
    _, *again = shlex.split(re.search(r"^Resume +(.*)", shown, re.M)[1])
    toolkit(*again, "--stop-at-step", 2)
    assert list(series(folder, "loss")) == [1, 2]

    Path("my run.yaml").unlink()
    toolkit("resume", folder)
    assert json.loads((folder / "final/weight.json").read_text()) == [sum(range(32)), "mine"]
    assert json.loads(toolkit("eval", folder, "--json").stdout)["loss"] == 5


def test_a_package_of_files_is_a_plugin(plugin, tmp_path):
    plugin("counter")
    for name, text in {"good": "values: {max_steps: 2}", "bad": "valeus: {}"}.items():
        plugin(name, "")
        (package := tmp_path / "site" / name).mkdir()
        (package / "__init__.py").touch()
        (package / f"{name}-count.yaml").write_text(f"extends: counter\nprofile: long\n{text}")
    listing = toolkit("list")
    assert re.search(r"good-count +Extends counter", listing.stdout)
    assert "bad-count.yaml, line 3: a recipe has no key 'valeus'. Did you" in listing.stderr
    toolkit("recipe", "good-count")
    assert list(series("outputs/good-count", "loss")) == [1, 2]


def test_a_file_s_values_rank_between_its_base_s_profile_and_its_own(registry):
    text = "extends: bit-transformer\nprofile: local\nvalues: {max_steps: 7, seed: 010}\n"
    text += "profiles:\n  a: &a {max_steps: 8, d_model: 32}\n  b: {<<: *a, max_steps: 9}"
    recipe = read(registry, text)
    for profile, steps, width in [(None, 7, 64), ("local", 7, 64), ("a", 8, 32), ("b", 9, 32)]:
        settings = resolve(recipe.settings, recipe.layers(profile)).settings
        assert (settings.max_steps, settings.d_model, settings.seed) == (steps, width, 10)


def test_what_a_file_sets_is_neither_derived_nor_swapped_for_the_local_profile(registry):
    recipe = read(registry, "extends: gemma2-9b\nvalues:\n  lr: 1e-9\n  min_lr: 1e-8")
    planned = make_plan(registry, recipe, Request(), MACHINE)
    assert (planned.profile, planned.run.settings.min_lr) == (None, 1e-8)
    assert planned.sources["learning_rate"] == "my.yaml, line 3"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "my.yaml does not say which recipe it extends"),
        ("max_steps: 3", "give a file of settings alone to --config"),
        ("extends: gemma-9b", "Did you mean gemma2-9b?"),
        ("extends: [a, b]", "line 1: extends must be text"),
        ("extends: odd\nname: a b", "line 2: recipe name 'a b' may hold"),
        ("extends: odd\nseed: 1", "Settings are indented under values"),
        ("extends: odd\nvalues: [1]", "line 2: values must hold names"),
        ("extends: odd\nprofiles:\n  a: 1", "line 3: a must hold names"),
        ("extends: gemma2-9b\nprofile: locl", "my.yaml: gemma2-9b has no profile named locl"),
        ("extends: odd\nvalues:\n  seed: 1\n  seed: 2", "line 4: seed is already set on line 3"),
        ("extends: odd\nvalues:\n  sed: 1", "line 3: there is no setting named sed"),
        ("extends: odd\nvalues:\n  needed: x", "'x' (from my.yaml, line 3), but"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_place(registry, text, expected):
    try:
        findings = make_plan(registry, read(registry, text), Request(), MACHINE).findings
    except UserError as error:
        findings = error.findings
    assert expected in " ".join(f"{finding.message} {finding.fix}" for finding in findings)


def test_a_printed_file_plans_as_the_command_that_printed_it():
    command = ["recipe", "gemma2-9b", "--profile", "local", "--lr", "1e-4", "--output-dir", "run"]
    Path("my.yaml").write_text(toolkit(*command, "--print-config").stdout)
    assert plan("recipe", "./my.yaml") == plan(*command) | {"recipe": "my"}
    assert "toolkit recipe my.yaml" in toolkit(*command, "--config", "my.yaml", expect=2).output


@pytest.mark.parametrize("profile", [None, "local"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_each_commented_line_holds_the_inherited_value_and_fits_the_schema(registry, name, profile):
    base = registry.find(name)
    printed, schema = config_text(base, Request(profile)), json.loads(schema_text(base))
    uncommented = re.sub(r"^  # ", "  ", printed, flags=re.M)
    assert yaml.safe_load(uncommented)["values"].keys() == base.settings.model_fields.keys()
    for text in (printed, uncommented):
        jsonschema.validate(yaml.safe_load(text), schema)
        layers = read(registry, text).layers(None), base.layers(profile)
        ours, theirs = (resolve(base.settings, values) for values in layers)
        assert (ours.settings, ours.findings) == (theirs.settings, [])


@pytest.mark.parametrize("note", ["a: b # c", "two\nlines\u2028", "null", "010", " é, [x] ", ""])
def test_text_survives_printing(registry, note):
    given = flags(needed="3", note=note, tags=[note, "x"], level="2")
    recipe = read(registry, config_text(registry.find("odd"), Request(flags=given)))
    expected = Odd(needed=3, note=note, tags=(note, "x"), level=2)
    assert resolve(Odd, recipe.layers(None)).settings == expected


def test_printing_marks_what_is_required_and_refuses_what_is_wrong(registry):
    assert "## Required.\n  # needed: null" in config_text(registry.find("odd"), Request())
    with pytest.raises(UserError, match="--seed is 'x'"):
        config_text(registry.find("gemma2-9b"), Request(flags=flags(seed="x")))


@pytest.mark.parametrize("values", [{"lora_rank": 8}, {"lora_r": -1}, {"optim": "sgd"}])
def test_the_schema_refuses_what_a_run_would(registry, values):
    schema = json.loads(schema_text(registry.find("qwen-lora-sft")))
    good = {"extends": "qwen-lora-sft", "values": {"lora_target_modules": "q_proj"}}
    jsonschema.validate(good, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(good | {"profiles": {"mine": values}}, schema)


def test_a_plugin_s_own_print_config_setting_keeps_its_flag(plugin):
    source = "class Own(Settings):\n    print_config: bool = False\n@hookimpl\n"
    plugin("own", source + "def register_recipes():\n    return [Recipe('own', settings=Own)]")
    assert plan("recipe", "own", "--print-config")["settings"]["print_config"] is True
