"""Flags as other trainers' scripts write them, and the two helps."""

import re
import subprocess

import pytest

from tests.support import LOCAL, errors, plan, toolkit


def test_flags_take_underscores_and_switches_take_values():
    words = "--learning_rate 0.5 --max_steps=3 --bf16 True --fp16 False --sequence-parallel false "
    words += "--activation_checkpointing=1 --no-background-saves no --fit False"
    settings = plan(*LOCAL, *words.split())["settings"]
    expected = {"learning_rate": 0.5, "max_steps": 3, "precision": "bf16"}
    expected |= {"sequence_parallel": False, "activation_checkpointing": True}
    assert settings.items() >= {**expected, "background_saves": True}.items()


def test_a_switch_s_value_is_never_ignored():
    words = ["--bf16", "False", "--use-flash-attn", "false", "--sequence-parallel=maybe"]
    assert {error["message"] for error in errors(plan(*LOCAL, *words))} == {
        "--bf16 is false, but nothing says what to use instead.",
        "--use-flash-attn can only be true.",
        "--sequence-parallel is a switch, and was given 'maybe'.",
    }


@pytest.mark.parametrize(
    ("recipe", "first"),
    [
        ("gemma2-9b", "--data-path"),
        ("qwen-lora-sft", "--train-file"),
        ("bit-transformer", "--data-path"),
    ],
)
def test_help_is_one_screen_that_starts_with_the_data(recipe, first):
    short, whole = (toolkit("recipe", recipe, flag).stdout for flag in ("--help", "--help-all"))
    assert len(short.splitlines()) <= 55
    assert re.search(r"^  (--\S+)", short, re.M)[1] == first
    assert "--help-all" in short
    assert "--adam-beta2" in whole


def test_a_recipe_that_lists_no_main_settings_shows_its_own(plugin):
    plugin("counter")
    assert "--step-seconds" in toolkit("recipe", "counter", "--help").stdout


def test_a_shell_reads_the_plan_s_command_as_the_one_that_is_launched():
    flags = [*LOCAL, "--output-dir", "a b"]
    shown = toolkit(*flags, "--dry-run").stdout.partition("\nCommand")[2].partition("\n\n")[0]
    launch = plan(*flags)["launch"]
    words = subprocess.check_output(f"printf '%s\\n' {shown}", shell=True, text=True).splitlines()
    assert words == [*(f"{name}={value}" for name, value in launch["env"].items()), *launch["argv"]]
    assert len(shown.splitlines()) > 3
