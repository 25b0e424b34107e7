"""Drives the real `toolkit` command, and reads what it leaves behind."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

ROOT = Path(__file__).parent.parent
TOOLKIT = [sys.executable, "-P", "-m", "toolkit"]
LOCAL = ["recipe", "gemma2-9b", "--profile", "local"]
# The local profile shrunk further, with sequences longer than the window.
TINY = LOCAL + shlex.split(
    "--num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --kv-channels 8 --vocab-size 384 "
    "--seq-length 32 --interleave-sliding-window 8 --global-batch-size 8 --micro-batch-size 2 "
    "--eval-iters 2"
)


def toolkit(*args, expect=0, env=None, command=TOOLKIT):
    """Runs the command, checks its exit code, and returns it with `output` set."""
    argv = [*command, *map(str, args)]
    # A variable may matter at import, so a command that is given one starts afresh.
    is_plain = env is None and command is TOOLKIT and "WARM_WORKERS" in os.environ
    env = {**os.environ, **({"WARM_DRIVER": "1"} if is_plain else env or {})}
    done = subprocess.run(argv, capture_output=True, text=True, env=env)
    done.output = done.stdout + done.stderr
    assert "Traceback (most recent" not in done.output, done.output
    assert expect in (None, done.returncode), f"exit {done.returncode}\n{done.output}"
    return done


def thorough(*cases):
    """Cases of a parametrized test that only `make test-all` runs."""
    return [pytest.param(case, marks=pytest.mark.thorough) for case in cases]


def plan(*args, env=None):
    done = toolkit(*args, "--dry-run", "--json", expect=None, env=env)
    planned = json.loads(done.stdout)
    assert done.returncode == (2 if errors(planned) else 0)
    return planned


def errors(planned):
    return [finding for finding in planned["findings"] if finding["severity"] == "error"]


def codes(planned, severity="error"):
    return {finding["code"] for finding in planned["findings"] if finding["severity"] == severity}


def events(folder, kind=None):
    path = Path(folder, "events.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if kind in (None, event["event"])]


def series(folder, field, kind="metrics"):
    """By step. Where a step was replayed, the later line stands."""
    return {event["step"]: event[field] for event in events(folder, kind)}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def processes_of(folder):
    """Live processes whose command line names the run's file: its launcher and its workers."""
    run_file = str(Path(folder, "run.json").absolute())
    return [p for p in psutil.process_iter(["cmdline"]) if run_file in (p.info["cmdline"] or [])]


def worker_of(folder, rank):
    return next(p for p in processes_of(folder) if p.environ().get("RANK") == str(rank))


def install_plugin(site, name, source=None, distribution=None):
    """What pip leaves in site-packages. With no `source`, the module of that name in plugins/."""
    module = distribution or name
    info = Path(site, f"{module}-1.2.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[toolkit.plugins]\n{name} = {module}\n")
    if source is None:
        shutil.copy(ROOT / "tests" / "plugins" / f"{name}.py", site)
    else:
        Path(site, f"{module}.py").write_text("from toolkit import *\n" + dedent(source))
