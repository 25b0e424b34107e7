"""Scripts to run, and the processes that a run of one has."""

import shutil
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import psutil

SCRIPT = ["recipe", "script", "--output-dir", "run"]


def given(name):
    return shutil.copy(Path(__file__).with_name("scripts") / name, name)


def written(source, name="train.py"):
    Path(name).write_text("import os, signal, sys, time\n" + dedent(source))
    return name


def log(rank=0):
    path = Path(f"run/logs/rank-{rank}.log")
    return path.read_text() if path.exists() else ""


def launched():
    """Every live process that a driver started from this test's folder."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if "TOOLKIT_LAUNCH_ID" in process.environ() and process.cwd() == str(Path.cwd()):
                found.append(process)
    return found


def kill_launched():
    for process in launched():
        with suppress(psutil.Error):
            process.kill()


def ended(driver, code):
    output = driver.communicate(timeout=180)[0]
    assert driver.returncode == code, output
    assert "Traceback" not in output
    assert launched() == []
    return output
