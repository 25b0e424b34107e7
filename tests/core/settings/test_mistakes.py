"""Settings that would be dropped, misread or leaked, through the command itself, in-process."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from pydantic import Field

from tests.support import LOCAL, codes, errors
from toolkit import Recipe, Settings, UserError
from toolkit.cli.app import app
from toolkit.cli.recipe import _resuming
from toolkit.planning.plan import Request
from toolkit.plugins.registry import Registry
from toolkit.settings import spellings
from toolkit.settings.resolve import Value, from_config, resolve
from toolkit.support.files import local_path, user_path

SFT = ["recipe", "qwen-lora-sft"]
SECRET = 'hf_a-"long"-made-up-value-of-a-token' + "x" * 100 + "the-end"


@pytest.fixture
def command(capsys, monkeypatch):
    """Returns standard output, and standard error or else the error's text."""

    def run(*words):
        refusal = ""
        with monkeypatch.context() as patch:  # The command wraps both streams.
            patch.setattr(sys, "stdout", sys.stdout)
            patch.setattr(sys, "stderr", sys.stderr)
            try:
                app([*map(str, words)], standalone_mode=False)
            except UserError as error:
                refusal = "\n".join(f"{f.message} {f.fix}" for f in error.findings)
        out, err = capsys.readouterr()
        return out, refusal or err

    return run


@pytest.fixture
def plan(command):
    return lambda *words: json.loads(command(*words, "--dry-run", "--json")[0])


def test_a_repeated_data_flag_keeps_every_source_and_any_other_overrides(command):
    out, said = command(*SFT, "--dev-file", "a", "--dev_file=b", "--print-config")
    assert (yaml.safe_load(out)["values"], said) == ({"dev_file": "a b"}, "")

    words = "--max-steps 1 --max-steps 2 --output-dir a --output-dir b --dev-file c --dev-file c"
    out, said = command(*SFT, *words.split(), "--print-config")
    assert (yaml.safe_load(out)["values"]["max_steps"], said) == (2, "")


def test_a_repeated_file_is_named_by_any_command(command, plan):
    for name in ("a.yaml", "b.yaml"):
        Path(name).write_text("seed: 1")
    planned = plan(*LOCAL, "--config", "a.yaml", "--config", "b.yaml")
    assert "repeated-flag" in codes(planned, "warning")
    assert not errors(planned)
    for name in "abc":
        Path(f"{name}.jsonl").write_text(json.dumps({"prompt": name, "completion": "yes"}))
    _, said = command("data", "check", "a.jsonl", "--dev-file", "b.jsonl", "--dev-file=c.jsonl")
    assert "so c.jsonl is used, and not b.jsonl" in said


@pytest.mark.parametrize(
    "text",
    ["max_steps: 1\nmax-steps: 2", "lr: 0.1\nlearning_rate: 0.2", "bf16: true\nprecision: fp32"],
)
def test_two_spellings_of_a_setting_in_one_mapping_are_an_error(plan, text):
    Path("my.yaml").write_text(text)
    (error,) = errors(plan(*LOCAL, "--config", "my.yaml"))
    assert error["message"].startswith("my.yaml, line 2: ")
    assert error["message"].endswith("(my.yaml, line 1).")


def test_a_key_may_respell_one_that_it_overrides_from_a_merge(plan):
    text = "extends: gemma2-9b\nprofile: local\nvalues: &all {max_steps: 1, train-iters: 1}\n"
    Path("my.yaml").write_text(text + "profiles: {a: &a {<<: *all, max-steps: 2}, b: {<<: *a}}")
    for profile in "ab":
        planned = plan("recipe", "my.yaml", "--profile", profile)
        assert (planned["settings"]["max_steps"], errors(planned)) == (2, [])


def test_a_plugin_s_own_file_may_set_a_key_twice_since_its_users_cannot_mend_it():
    Path("r.yaml").write_text("values:\n  seed: 1\n  seed: 2")
    assert Recipe.from_yaml("r.yaml").values == {"seed": 2}


def test_an_empty_config_is_refused_and_a_path_is_no_secret(command, monkeypatch):
    assert "--config is empty" in command(*LOCAL, "--config", "", "--print-config")[1]
    monkeypatch.setenv("TOKEN_DIR", "/data/tokens")
    assert "/data/tokens/a" in command(*LOCAL, "--data-path", "/data/tokens/a", "--print-config")[0]


def test_a_value_that_a_run_has_stored_is_within_the_limits(plan):
    flags = [*LOCAL, "--clip-grad", "1e100", "--output-dir", "run"]
    assert errors(plan(*flags))
    Path("run").mkdir()
    stored = {"format_version": 1, "recipe": "a", "plugin": "a", "settings": {"clip_grad": 1e100}}
    Path("run/run.json").write_text(json.dumps(stored))
    assert not errors(plan(*flags))


def test_a_profile_says_what_it_replaces_in_a_file_and_its_advice_works(command):
    text = "extends: qwen-lora-sft\nvalues:\n  train_file: mine.jsonl\n  model_name: my/model\n"
    Path("my.yaml").write_text(text + "  lora_r: 4\nprofiles: {own: {lora_r: 2}}")
    _, said = command("recipe", "my.yaml", "--profile", "local", "--print-config")
    assert "train_file is 'builtin:log-triage', not 'mine.jsonl' (my.yaml, line 3)" in said
    assert "SmolLM2-135M-Instruct', not 'my/model' (my.yaml, line 4)" in said
    assert "lora_r" not in said
    assert "add --train-file=mine.jsonl" in said
    assert command("recipe", "my.yaml", "--profile", "own", "--print-config")[1] == ""

    Path("my.yaml").write_text(text + "profile: local")
    recipe = Registry.discover().find_or_read("my.yaml")
    kept = resolve(recipe.settings, recipe.layers(None))
    assert (kept.settings.train_file, kept.settings.max_steps) == ("mine.jsonl", 30)
    assert kept.findings == []


def test_a_file_that_is_not_utf_8_gets_a_warning(plan):
    Path("my.yaml").write_text("extends: gemma2-9b\nprofile: local\nname: běh", "cp1250")
    Path("config.yaml").write_text("output_dir: běh", "cp1250")
    for words in (["recipe", "my.yaml"], [*LOCAL, "--config", "config.yaml"]):
        assert "encoding" in codes(plan(*words), "warning")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--lr", "--learning-rate"),
        ("--lerning_rate", "--learning-rate"),
        ("--maxsteps", "--max-steps"),
        ("--lora-rank", "--lora-r"),
        ("--adam-epsilon", "--adam-eps"),
        ("--model", "--model-name"),
        ("--warmup-epochs", None),
        ("--max_samples", None),
        ("--max-lr", None),
        ("--load-in-8bit", None),
        ("--test-file", None),
    ],
)
def test_a_suggestion_never_means_something_else(command, typed, meant):
    Path("my.yaml").write_text(f"{typed[2:]}: 1")
    for words, name in (([typed, 1], meant), (["--config", "my.yaml"], spellings.key(meant or ""))):
        _, said = command(*SFT, *words, "--print-config")
        assert "There is no" in said or "there is no" in said
        assert said.partition("Did you mean ")[2] == (f"{name}?" if meant else "")


def test_a_misread_setting_brings_no_errors_about_the_default_in_its_place(plan):
    (error,) = errors(plan("recipe", "gemma2-9b", "--data-pth", "corpus"))
    assert error["fix"] == "Did you mean --data-path?"
    (error,) = errors(plan(*LOCAL, "--global-batch-size", "6x", "--micro-batch-size", 3))
    assert error["code"] == "setting"
    assert codes(plan(*LOCAL, "--sed", 1, "--data-path", "absent")) == {"unknown-setting", "data"}


@pytest.mark.parametrize(
    "words",
    [
        ["--dry-run"],
        ["--dry-run", "--json"],
        ["--print-config"],
        ["--dry-run", "--slurm"],
        ["--dry-run", "--json", "--slurm"],
        ["--dry-run", "--json", "--seed", SECRET],
        ["--dry-run", "--json", "--data-path", SECRET],
        ["--print-config", SECRET],
    ],
    ids=lambda words: " ".join(words)[:40],
)
def test_a_secret_that_is_typed_in_a_flag_is_never_printed(command, monkeypatch, words):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    said = "".join(command(*LOCAL, "--json-key", f"key {SECRET}", *words))
    assert "<redacted>" in said
    assert "hf_a" not in said
    assert "the-end" not in said


def test_the_command_that_resumes_needs_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    request, recipe = Request(words=(f"--note={SECRET}",)), SimpleNamespace(name="any")
    planned = SimpleNamespace(recipe=recipe, profile=None, sources={}, request=request, fitted={})
    assert _resuming(planned, "run") == ["resume", "run"]


@pytest.mark.parametrize(
    "flag",
    [
        *("--output-dir", "--resume-from-checkpoint", "--config", "--data-path", "--load"),
        *("--data-cache-path", "--tokenizer-name-or-path", "--engine-python", "--mindspeed-dir"),
    ],
)
def test_a_url_in_a_setting_is_not_taken_for_a_path(plan, flag):
    (error,) = errors(plan(*LOCAL, flag, "s3://me:password@bucket/run"))
    assert "URL" in error["message"]
    assert "password" not in error["message"]


@pytest.mark.parametrize(
    "words",
    [
        "recipe URL",
        "status URL",
        "runs URL",
        "report URL",
        "eval URL",
        "generate URL",
        "export . --format hf --output URL",
        "data check URL",
    ],
)
def test_a_url_in_a_command_is_not_taken_for_a_path(command, words):
    assert "is a URL" in command(*words.replace("URL", "gs://bucket/a.yaml").split())[1]
    assert list(Path().iterdir()) == []


def test_a_folder_whose_name_ends_in_a_colon_is_still_a_path():
    with pytest.raises(UserError, match="is a URL"):
        local_path(Path("s3://bucket/run"))
    assert not user_path("s3://bucket/run").exists()  # A plugin may ask, and then download it.
    Path("s3:/bucket/run").mkdir(parents=True)
    assert local_path("s3:/bucket/run").is_dir()


@pytest.mark.parametrize("name", ["bit-transformer", "gemma2-9b", "qwen-lora-sft"])
def test_no_setting_takes_a_huge_number_or_unusable_text(name):
    recipe = Registry.discover().find(name)
    for field in recipe.settings.model_fields:
        kind = spellings.value_type(recipe.settings, field)
        bad = {int: ["9" * 401, -(2**64)], float: ["1e300"]}.get(kind, ["a\0b", "\ud800"])
        for value in bad:
            resolved = resolve(recipe.settings, [*recipe.layers(None), Value(field, value, "flag")])
            (finding,) = resolved.findings
            assert finding.message.startswith(f"{spellings.flag(field)} is ")
            assert len(finding.message) < 300


def test_a_plugin_s_settings_have_the_same_limits_unless_they_state_their_own():
    class Own(Settings):
        tokens: int = 0
        hash_seed: int = Field(0, lt=2**64)
        sizes: dict[str, tuple[int, ...]] = Field(default_factory=dict)
        endpoint: str = ""

    def refused(**values):
        return bool(resolve(Own, [Value(*item, "flag") for item in values.items()]).findings)

    assert not refused(tokens=15 * 10**12, hash_seed=2**64 - 1, endpoint="https://example.org")
    assert refused(tokens=2**63)
    assert refused(sizes={"a": [2**63]})
    assert refused(sizes={"\0": []})
    for name in ("global_batch_size", "micro_batch_size", "nproc", "nnodes"):
        assert refused(**{name: 10**12})


def test_a_derived_setting_and_another_command_s_flag_have_limits_too(plan, command):
    words = ["recipe", "bit-transformer", "--profile", "local", "--gradient-accumulation-steps"]
    (error,) = errors(plan(*words, 10**12))
    assert error["message"].startswith("--global-batch-size is 16000000000000 (from --gradient")
    assert "no larger than" in command("generate", ".", "--max-tokens", "9" * 401)[1]


ALIASES = ", ".join(["&a0 [x, x]", *(f"&a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 25))])
MERGES = ", ".join(["&a0 {x: 1}", *(f"&a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}" for n in range(1, 15))])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"data_path: [{ALIASES}]", "over 50,000 values"),
        (f"? [{ALIASES}]\n: 1", "over 50,000 values"),
        (f"format_version: [{ALIASES}]", "over 50,000 values"),
        (f"data_path: [{MERGES}]", "over 50,000 values"),
        (f"a: &a {'x' * 20_000}\nb: [{'*a,' * 60}]", "1,048,576 characters"),
        ("a0: &a0 x" + "".join(f"\na{n}: &a{n} [*a{n - 1}]" for n in range(1, 40)), "32 deep"),
        ("seed: &a [*a]", "is inside the value"),
        ("seed: [" + "1:" * 600 + "1]", "over 1,000 characters"),
        ("? [a]\n: 1", "a key is a list"),
        ("seed: !!int ''", "not valid YAML"),
    ],
    ids=lambda text: text[:20],
)
def test_yaml_that_would_grow_without_bound_is_refused(text, problem):
    Path("my.yaml").write_text(text)
    for read in (from_config, Recipe.from_yaml, lambda _: Registry([]).find_or_read("my.yaml")):
        with pytest.raises(UserError, match=problem):
            read(Path("my.yaml"))


def test_a_blend_of_thousands_of_files_is_within_the_limits():
    Path("my.yaml").write_text("data_path:\n" + "- 0.001\n- corpus/part\n" * 2000)
    assert len(from_config(Path("my.yaml"))[0].value) == 4000
