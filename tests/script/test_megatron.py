"""A trainer in Megatron's style, followed through its log and its saves."""

import shlex
import signal
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.script.support import SCRIPT, ended, given
from tests.support import events, series, thorough, toolkit, wait_until

pytestmark = pytest.mark.slow

FLAGS = shlex.split(
    "--micro-batch-size 1 --train-iters 6 --save-interval 2 --save saves --load base "
    "--finetune --no-load-optim"
)
LOSSES = {step: 64 / 2**step for step in range(1, 7)}


def steps(kind):
    return [event["step"] for event in events("run", kind)]


def test_a_restart_takes_the_last_whole_save_and_not_an_earlier_run_s():
    Path("saves/iter_0000005").mkdir(parents=True)
    Path("saves/iter_0000005/__0_0.distcp").write_text("99")
    Path("saves/latest_checkpointed_iteration.txt").write_text("5")
    Path("crash-4").touch()
    done = toolkit(*SCRIPT, "--max-restarts", 1, "--", given("like_megatron.py"), *FLAGS)
    assert "Rank 0: OSError: Stale file handle" in done.output
    assert "at step 6 of 6" in done.output
    assert steps("start") == [0, 2]
    assert steps("checkpoint") == [2, 4, 6]
    assert series("run", "loss") == LOSSES
    assert len([*Path("saves").glob("iter_*")]) == 4  # The user's folder keeps every save.


@pytest.mark.thorough
def test_a_trainer_that_exits_at_its_exit_interval_has_stopped_and_resumes():
    toolkit(*SCRIPT, "--", given("like_megatron.py"), *FLAGS, "--exit-interval", 3)
    toolkit("resume", "run")
    assert [event["status"] for event in events("run", "finish")] == ["stopped", "completed"]
    assert series("run", "loss") == LOSSES


@pytest.mark.parametrize("launcher", thorough("torchrun", "msrun"))
def test_two_workers_save_at_ctrl_c_and_resume(start, launcher, monkeypatch):
    if launcher == "msrun":
        pytest.importorskip("mindspore")
        program = next(file for file in distribution("mindspore").files if file.name == "msrun")
        monkeypatch.setenv("PATH", str(program.locate().resolve().parent), prepend=":")
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    Path("hold-3").touch()
    command = ["--launcher", launcher, "--nproc", 2, "--", given("like_megatron.py"), *FLAGS]
    driver = start(*SCRIPT, *command)
    wait_until(lambda: len([*Path().glob("held-*")]) == 2 or driver.poll() is not None)
    driver.send_signal(signal.SIGINT)
    assert "no checkpoint" not in ended(driver, 130)
    assert steps("checkpoint") == [2, 3]
    Path("hold-3").unlink()
    toolkit("resume", "run")
    assert steps("metrics") == [*LOSSES]
    assert series("run", "loss") == LOSSES
    assert steps("checkpoint") == [2, 3, 4, 6]
    assert "holds another run's" in toolkit("recipe", "script", *command, expect=2).output
