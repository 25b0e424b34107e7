"""`toolkit.plan`, `start` and `open_run`, from a process that lives on."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import toolkit
from tests import support
from tests.core.launch.support import SECRET, files_holding
from tests.support import events, processes_of, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"max_steps": 10**6, "step_seconds": 0.05}
SLOW_TO_PREPARE = """
    import os, pathlib, time
    @hookimpl
    def prepare():
        pathlib.Path("pid").write_text(str(os.getpid()))
        time.sleep(600)
"""


@pytest.fixture(autouse=True)
def _counter(plugin):
    plugin("counter")
    yield
    for run_file in Path().glob("**/run.json"):
        toolkit.open_run(run_file.parent).stop()


def state_of_this_process():
    handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    me = psutil.Process()
    held = me.num_fds(), me.children(), threading.enumerate()
    return handlers, held, sys.stdout, sys.stderr, Path.cwd(), dict(os.environ)


def test_a_plan_is_the_command_s_and_writes_nothing():
    planned = toolkit.plan("counter", profile="long", seed=np.int64(3), output_dir=Path("run"))
    flags = ["--profile", "long", "--seed", 3, "--output-dir", "run"]
    assert planned.as_json() == support.plan("recipe", "counter", *flags)
    assert not planned.refused
    assert not Path("run").exists()
    elsewhere = toolkit.plan("gemma2-9b", hardware="8xT4")
    assert elsewhere.refused
    assert "T4 has no bf16." in [finding.message for finding in elsewhere.findings]


@pytest.mark.parametrize(
    ("recipe", "settings", "said"),
    [
        ("counter", {"lerning_rate": 1}, "no setting named lerning_rate"),
        ("counter", {"data": "absent"}, "absent"),
        ("counter", {"hardware": "4xL4"}, "only make a plan"),
        ("counter", {"extra_args": "-x 1"}, "a list of words"),
        ("counter", {"force": "false"}, "must be True or False"),
        ("counter", {"config": 3}, "must be text"),
        ("countre", {}, "No recipe is named countre"),
    ],
)
def test_a_refused_start_raises(recipe, settings, said):
    with pytest.raises(toolkit.UserError, match=said):
        toolkit.start(recipe, **settings)


def test_runs_go_side_by_side_and_leave_nothing_in_the_caller(capfd):
    before = state_of_this_process()
    short, long = toolkit.start("counter", max_steps=3), toolkit.start("counter", **ENDLESS)
    assert short.wait() == toolkit.Outcome("completed", 3, "max_steps")
    assert short.resume() == short != long
    with pytest.raises(TimeoutError):
        long.wait(timeout=0.1)
    with pytest.raises(toolkit.UserError, match="outputs/counter-2 is "):
        long.resume()
    wait_until(long.metrics)
    stopped = long.stop()
    assert (stopped.status, long.status().checkpoint_step) == ("stopped", stopped.step)

    steps = stopped.step + 2
    assert long.resume(max_steps=steps).wait().status == "completed"
    assert [event["step"] for event in long.metrics()] == [*range(1, steps + 1)]
    assert [event["step"] for event in long.evaluations()] == [0, steps]
    assert json.loads((long.folder / "final/weight.json").read_text())[0] == sum(range(8 * steps))
    assert state_of_this_process() == before
    assert tuple(capfd.readouterr()) == ("", "")


def test_a_failure_is_an_outcome_and_its_repeated_steps_appear_once(caplog):
    job = toolkit.start("counter", raise_at=4, save_steps=2)
    assert "the counter broke" in job.wait().reason
    with caplog.at_level(logging.WARNING, "toolkit"):
        assert job.resume(raise_at=0, max_steps=7).wait().status == "completed"
    assert "--max-steps was 6 and is 7" in caplog.text
    assert len(events(job.folder, "metrics")) - 1 == len(job.metrics()) == 7


def test_a_secret_that_an_observer_prints_last_does_not_stay_in_the_log(plugin, monkeypatch):
    monkeypatch.setenv("MY_API_TOKEN", SECRET)
    plugin(
        "leaky", "import os\n@hookimpl\ndef on_finish(): print('url', os.environ['MY_API_TOKEN'])"
    )
    job = toolkit.start("counter")
    job.wait()
    assert "url" in (job.folder / "logs/driver-0.log").read_text()
    assert files_holding(SECRET, job.folder) == []


def test_a_run_outlives_its_caller_and_any_process_can_open_it():
    code = f"import toolkit; toolkit.start('counter', output_dir='run', **{ENDLESS})"
    subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, timeout=60)
    job = toolkit.open_run("run")
    wait_until(job.metrics)
    assert job.status().state == "running"
    assert job.stop().reason == "toolkit stop"
    assert processes_of("run") == []


def test_an_interrupted_start_leaves_no_run_going(plugin):
    plugin("slow", SLOW_TO_PREPARE)
    code = "import signal, toolkit; signal.signal(2, signal.default_int_handler); "
    argv = [sys.executable, "-c", code + "toolkit.start('counter', output_dir='run')"]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as caller:
        wait_until(Path("pid").exists)
        caller.send_signal(signal.SIGINT)
    assert toolkit.open_run("run").wait(timeout=30).reason == "it was never launched"


@pytest.mark.parametrize("folder", [["--output-dir", "outputs/counter"], []])
def test_auto_starts_and_then_resumes_and_then_has_nothing_to_do(folder):
    job = ["recipe", "counter", *folder, "--resume-from-checkpoint", "auto", "--stop-at-step", 2]
    support.toolkit(*job)
    support.toolkit(*job)
    history = events("outputs/counter")
    assert [event["step"] for event in history if event["event"] == "start"] == [0, 2]
    assert "is complete, so there is nothing to do" in support.toolkit(*job).stdout
    assert "--seed was 0" in support.toolkit(*job, "--seed", 1, expect=2).output
    assert toolkit.start("counter", resume_from_checkpoint="auto").wait().step == 6
    if folder:
        shutil.rmtree("outputs/counter/checkpoints")
        assert "nothing to do" in support.toolkit(*job).stdout
        assert "--seed was 0" in support.toolkit(*job, "--seed", 1, expect=2).output
    assert events("outputs/counter") == history
    assert [path.name for path in Path("outputs").iterdir()] == ["counter"]
