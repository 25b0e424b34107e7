from pathlib import Path

import pytest

from tests.support import LOCAL, codes, errors, plan, toolkit
from toolkit import Recipe, Settings, UserError
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import Value, from_config, resolve


def test_each_layer_overrides_the_ones_below_and_the_plan_names_it():
    Path("my.yaml").write_text("train-iters: 7\nnproc: 3\nmaster_port: 1\nlr: 3e-3\n")
    args = [*LOCAL, "--config", "my.yaml", "--master-port", 45679]
    env = {"NPUS_PER_NODE": "1", "MASTER_PORT": "2"}
    settings = plan(*args, env=env)["settings"]
    layered = ["adam_eps", "adam_beta2", "num_layers", "max_steps", "nproc", "master_port"]
    assert [settings[name] for name in layered] == [1e-8, 0.95, 4, 7, 1, 45679]

    shown = toolkit(*args, "--dry-run", env=env).stdout
    assert " settings by profile local" in shown
    assert "--max-steps 7  (my.yaml, line 1)" in shown
    assert "--learning-rate 0.003  (my.yaml, line 4)" in shown
    assert "--nproc 1  ($NPUS_PER_NODE)" in shown
    assert "--master-port 45679\n" in shown


def test_every_mistake_is_reported_at_once_with_its_place_and_a_suggestion():
    Path("my.yaml").write_text("seed: 1\nlerning_rate: 0.1\nprecision: fp8\n")
    flags = ["--config", "my.yaml", "--max-stesp", 3, "--nproc", 0, "--data-path", "absent.txt"]
    said = "\n".join(f"{e['message']} {e['fix']}" for e in errors(plan(*LOCAL, *flags)))
    assert "my.yaml, line 2: there is no setting named lerning_rate. Did you mean learning_" in said
    assert "--precision is 'fp8' (from my.yaml, line 3), but it must be 'auto', 'bf16'" in said
    assert "There is no flag --max-stesp. Did you mean --max-steps?" in said
    assert "--nproc is '0', but it must be greater than or equal to 1" in said
    assert "absent.txt does not exist" in said


def test_an_unknown_profile_still_gives_one_json_object():
    planned = plan("recipe", "gemma2-9b", "--profile", "locl")
    assert errors(planned)[0]["fix"] == "Did you mean local?"
    assert planned["world_size"] is None


def test_a_flag_never_swallows_the_next_flag():
    assert codes(plan(*LOCAL, "--output-dir")) == {"setting"}


@pytest.mark.parametrize("value", ["nan", "inf", "-1", "fast"])
def test_a_learning_rate_must_be_a_finite_number(value):
    resolved = resolve(Settings, [Value("learning_rate", value, "flag")])
    assert [finding.code for finding in resolved.findings] == ["setting"]


def test_a_mistake_in_many_items_of_a_list_is_reported_once():
    Path("my.yaml").write_text("seed: x\ndata_path:\n" + "-\n" * 500)
    recipe = Registry.discover().find("gemma2-9b")
    found = resolve(recipe.settings, recipe.layers(None) + from_config(Path("my.yaml"))).findings
    assert sorted(finding.message.split()[0] for finding in found) == ["--data-path", "--seed"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: seed is already set on line 1"),
        ("seed: 1\n\tnproc: 2\n", "line 2: not valid YAML"),
        ("- seed\n", "does not hold names with values"),
        ("seed: !!python/object/apply:os.getpid []\n", "line 1: not valid YAML"),
        ("format_version: 2\n", "format version 2"),
        pytest.param("seed:\n" + "- " * 5000, "nested more than 32 deep", id="deep"),
    ],
)
def test_a_bad_config_file_is_refused_by_line(text, message):
    Path("my.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        from_config(Path("my.yaml"))


def test_a_recipe_file_with_a_misspelt_key_is_refused():
    Path("r.yaml").write_text("name: mine\nvalue: {seed: 1}\n")
    with pytest.raises(UserError, match="line 2: a recipe has no key 'value'"):
        Recipe.from_yaml("r.yaml")


def test_yamls_booleans_and_octals_are_not_taken_for_numbers():
    Path("my.yaml").write_text("max_steps: yes\nseed: 010\n")
    resolved = resolve(Settings, from_config(Path("my.yaml")))
    assert resolved.settings.seed == 10
    assert ["--max-steps" in finding.message for finding in resolved.findings] == [True]


@pytest.mark.parametrize(
    "flags",
    [
        ["--sequence-parallel=perhaps"],
        ["--config", "~nobody9/x"],
        ["--data-path", "~nobody9/x"],
        ["--output-dir", "x" * 300],
        ["--resume-from-checkpoint", "x" * 300],
    ],
)
def test_odd_input_is_the_users_to_fix_and_no_plugin_is_blamed(flags):
    found = codes(plan(*LOCAL, *flags))
    assert found
    assert "plugin" not in found
