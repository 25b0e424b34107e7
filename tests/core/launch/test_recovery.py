"""Restarts, hangs and memory, on real processes of a recipe that needs no framework."""

import json
from pathlib import Path

import pytest

from tests.core.launch.support import SECRET, files_holding
from tests.support import events, processes_of, toolkit, wait_until

pytestmark = pytest.mark.slow

COUNTER = ["recipe", "counter", "--output-dir", "run"]
# Each of the ACTIONS happens once, in the step that is its key.
IN_STEPS = """
    import ctypes, os, pathlib, signal, time
    def wait_for_data():
        ctypes.PyDLL(None).sleep(600)  # It keeps the interpreter's lock.
        wait_for_data()
    def wait_for_peers():
        time.sleep(600)
    @hookimpl(wrapper=True)
    def build_task(worker):
        task = yield
        backward = task.backward
        def act_first(step, micro_batches):
            done = pathlib.Path(f"done-{worker.rank}-{step}")
            if step in ACTIONS and not done.exists():
                done.touch()
                ACTIONS[step]()
            return backward(step, micro_batches)
        task.backward = act_first
        return task
    ACTIONS = """
THREE_WORKERS = """
    @hookimpl
    def build_launcher(run):
        script = 'for rank in 0 1 2; do RANK=$rank "$@" & done; wait'
        return Launch(["sh", "-c", script, "sh", *run.worker_argv], {"WORLD_SIZE": 3})
"""


@pytest.fixture(autouse=True)
def _counter(plugin):
    plugin("counter")


def test_restarts_go_on_after_a_kill_an_error_and_a_hang(plugin):
    actions = "{1: lambda: os.kill(os.getpid(), 9), 3: lambda: 1 / 0, 6: wait_for_data}"
    plugin("faults", IN_STEPS + actions)
    said = toolkit(*COUNTER, "--save-steps", 2, "--max-restarts", 3, "--hang-timeout", 3).output
    for cause in ("Rank 0 was killed", "ZeroDivisionError", "The run hangs", "Restart 3 of 3"):
        assert cause in said
    assert [event["step"] for event in events("run", "start")] == [0, 2, 4]
    assert json.loads(Path("run/final/weight.json").read_text())[0] == sum(range(6 * 8))


@pytest.mark.parametrize(("fault", "launches"), [("--raise-at", 2), ("--nan-at", 1)])
def test_restarts_run_out_and_none_is_spent_on_what_would_happen_again(fault, launches):
    toolkit(*COUNTER, "--save-steps", 2, "--max-restarts", 1, fault, 3, expect=1)
    assert len(events("run", "start")) == launches


def test_a_hang_names_where_each_rank_is_and_logs_every_stack(plugin):
    actions = "{2: wait_for_data if os.environ.get('RANK') == '1' else wait_for_peers}"
    plugin("faults", IN_STEPS + actions + THREE_WORKERS)
    said = toolkit(*COUNTER, "--nproc", 3, "--global-batch-size", 9, "--hang-timeout", 5, expect=1)
    first, second = said.output.partition("no progress for 5 seconds.\n")[2].split("\n")[:2]
    assert first.strip().startswith("Rank 1: in wait_for_data (faults.py, line ")
    assert second.strip().startswith("Rank 0, 2: in wait_for_peers")
    for rank in range(3):
        assert "in _train_step" in Path(f"run/logs/rank-{rank}.log").read_text()
    assert processes_of("run") == []


def test_a_worker_that_hangs_after_its_driver_has_died_ends_by_itself(plugin, start):
    plugin("faults", IN_STEPS + "{2: lambda: (os.kill(os.getppid(), 9), wait_for_peers())}")
    assert start(*COUNTER, "--hang-timeout", 2).wait() == -9
    wait_until(lambda: not processes_of("run"))
    assert "in wait_for_peers" in Path("run/logs/rank-0.log").read_text()


def test_a_signal_before_the_first_step_stops_at_once(plugin, start):
    plugin("slow", "import time\n@hookimpl\ndef build_model(): open('busy', 'w'); time.sleep(600)")
    driver = start(*COUNTER, "--max-restarts", 1)
    wait_until(Path("busy").exists)
    driver.terminate()
    assert driver.wait() == 143
    assert [(event["status"], event["step"]) for event in events("run")] == [("stopped", 0)]
    assert processes_of("run") == []


def test_out_of_memory_names_the_setting_and_a_printed_secret_is_masked(plugin):
    actions = "{1: lambda: print(os.environ), 2: lambda: bytearray(2**60)}"
    plugin("faults", IN_STEPS + actions)
    flags = ["--micro-batch-size", 8, "--max-restarts", 1]
    said = toolkit(*COUNTER, *flags, expect=1, env={"HF_TOKEN": SECRET}).output
    assert "Lower --micro-batch-size from 8 to 4, and keep --global-batch-size 8" in said
    assert "Restart" not in said
    assert "'HF_TOKEN': '<redacted>" in Path("run/logs/rank-0.log").read_text()
    assert files_holding(SECRET, ".") == []


def test_no_checkpoint_is_pruned_before_a_slow_observer_has_seen_it(plugin):
    source = """
        import time
        @hookimpl
        def on_checkpoint(run, checkpoint):
            while '"finish"' not in (run.folder / "events.jsonl").read_text():
                time.sleep(0.05)
            print("uploaded", (checkpoint.path / "weight.json").read_text())
    """
    plugin("uploader", source)
    said = toolkit(*COUNTER, "--save-steps", 1, "--keep-checkpoints", 2).output
    assert said.count("uploaded") == 6
    assert sorted(p.name for p in Path("run/checkpoints").iterdir()) == [
        "step-000005",
        "step-000006",
    ]
