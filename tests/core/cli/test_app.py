import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from importlib.metadata import version

import pytest

from tests.support import TOOLKIT, events, toolkit

FRAMEWORKS = {"torch", "transformers", "tokenizers", "safetensors", "numpy", "pyarrow", "mindspore"}


@pytest.mark.parametrize(
    "words",
    [
        "list",
        "plugins",
        "--version",
        "--help",
        "list --help",
        "plugins --help",
        "doctor --help",
        "recipe --help",
        "recipe gemma2-9b --help",
        "data --help",
        "data preprocess --help",
    ],
)
def test_listing_and_help_import_no_framework(words):
    traced = toolkit(*words.split(), env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = set(re.findall(r"\| +(\w+)", traced))
    assert "typer" in imported
    assert not imported & FRAMEWORKS


def test_planning_imports_no_torch():
    traced = toolkit("recipe", "gemma2-9b", "--dry-run", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert {"torch", "toolkit_megatron"} & set(re.findall(r"\| +(\w+)", traced.stderr)) == {
        "toolkit_megatron"
    }


def test_version_is_the_installed_one():
    assert toolkit("--version").stdout == f"training-toolkit {version('training-toolkit')}\n"


def test_doctor_says_which_recipes_can_run():
    report = toolkit("doctor").stdout
    assert re.search(r"gemma2-9b +cannot run here", report)
    assert re.search(r"gemma2-9b --profile local +ready", report)
    assert f"torch {version('torch')}" in report


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("toolkit rec", ["recipe"]),
        ("toolkit recipe gem", ["gemma2-9b"]),
        ("toolkit recipe gemma2-9b --seq-l", ["--seq-length"]),
        ("toolkit recipe gemma2-9b --profile ", ["local"]),
        ("toolkit recipe gemma2-9b --precision f", ["fp16", "fp32"]),
    ],
)
def test_the_shell_completes_recipes_flags_and_values(line, offered):
    position = str(line.count(" "))
    env = {"_TOOLKIT_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": position}
    assert toolkit(env=env).stdout.split() == offered


def test_output_to_a_pipe_is_plain_lines(plugin):
    plugin("counter")
    shown = toolkit("recipe", "counter").stdout
    assert re.search(r"^step 2/6  loss 11\.5000 .* tokens/s  0:00 left$", shown, re.M)
    assert re.search(r"^Model +outputs/counter/final$", shown, re.M)
    assert "\x1b" not in shown


def test_a_terminal_gets_a_live_bar(plugin):
    plugin("counter")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    argv = [*TOOLKIT, "recipe", "counter", "--step-seconds", "0.2"]
    env = {**os.environ, "TERM": "xterm", "PYTHONUTF8": "1"}
    driver = subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=sys.stderr, env=env)
    os.close(theirs)
    drawn = b""
    with suppress(OSError):  # Linux ends a terminal's output with an error.
        while chunk := os.read(ours, 4096):
            drawn += chunk
    os.close(ours)
    assert driver.wait() == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", drawn.decode())
    assert re.search(r"━.* \d/6 loss [\d.]+  [\d,]+ tokens/s  0:0\d left", text)


def test_json_without_dry_run_is_the_plan_and_then_the_events(plugin):
    plugin("counter")
    lines = toolkit("recipe", "counter", "--json", "--output-dir", "run").stdout.splitlines()
    first, *rest = map(json.loads, lines)
    assert first["recipe"] == "counter"
    assert rest == events("run")
