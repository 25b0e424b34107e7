"""Several real workers under torchrun."""

import socket
from pathlib import Path

import pytest

from tests.support import events, processes_of, series, toolkit, wait_until, worker_of

pytestmark = pytest.mark.slow

BIGRAM = ["recipe", "bigram", "--nproc", 2]
ENDLESS = [*BIGRAM, "--max-steps", 10**6, "--logging-steps", 100]

RANK_1_FAILS = """
    @hookimpl(wrapper=True)
    def build_task(worker):
        task = yield
        if worker.rank == 1:
            task.update = lambda learning_rate: {}["missing shard"]
        return task
"""


@pytest.fixture(autouse=True)
def _bigram(plugin):
    plugin("bigram")


def start_two_nodes(start):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--nproc", 1, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    return [start(*ENDLESS, *flags, "--output-dir", "run", "--node-rank", n) for n in (1, 0)]


@pytest.mark.usefixtures("fresh_workers")
def test_the_failing_ranks_own_error_is_shown_and_not_its_peers_or_torchruns(plugin):
    plugin("fault", RANK_1_FAILS)
    said = toolkit(*BIGRAM, "--output-dir", "run", expect=1).output
    assert "Rank 1: KeyError: 'missing shard'" in said
    assert "rank-1.log" in said
    assert "Rank 0" not in said
    assert "ChildFailedError" not in said
    assert events("run")[-1]["status"] == "failed"
    assert processes_of("run") == []


@pytest.mark.thorough
def test_two_runs_share_a_machine_and_a_killed_worker_or_launcher_leaves_nothing(start):
    first, second = (start(*ENDLESS, "--output-dir", name) for name in ("first", "second"))
    wait_until(lambda: events("first", "metrics") and events("second", "metrics"))

    worker_of("first", 1).kill()
    said = first.communicate()[0]
    assert first.returncode == 1
    assert "Rank 1 was killed (SIGKILL)" in said
    assert processes_of("first") == []

    worker_of("second", 0).parent().kill()
    second.communicate()
    assert second.returncode == 1
    finish = events("second")[-1]
    assert (finish["status"], finish["reason"]) == ("stopped", "launcher died")
    assert Path(f"second/checkpoints/step-{finish['step']:06}").is_dir()
    assert processes_of("second") == []


def test_a_lone_worker_is_the_driver_s_own_child_and_its_death_is_explained(start):
    driver = start(*ENDLESS, "--nproc", 1, "--output-dir", "run")
    wait_until(lambda: events("run", "metrics"))
    (worker,) = processes_of("run")
    assert worker.ppid() == driver.pid
    assert (worker.environ()["RANK"], worker.environ()["WORLD_SIZE"]) == ("0", "1")
    worker.kill()
    assert "Rank 0 was killed (SIGKILL)" in driver.communicate()[0]
    assert driver.returncode == 1


def test_two_nodes_train_together_and_either_can_stop_both(start):
    nodes = start_two_nodes(start)
    wait_until(lambda: series("run", "loss"))
    nodes[0].terminate()
    assert [node.wait() for node in nodes] == [143, 143]
    assert [event["world_size"] for event in events("run", "start")] == [2]
    assert len(events("run", "checkpoint")) == 1


@pytest.mark.thorough
def test_every_node_shows_the_error_of_the_one_that_failed(start, plugin):
    plugin("fault", RANK_1_FAILS)
    for node in start_two_nodes(start):
        assert "Rank 1: KeyError: 'missing shard'" in node.communicate()[0]
        assert node.returncode == 1


@pytest.mark.patient
def test_sigterm_to_every_process_leaves_time_for_a_save_of_over_30_seconds(start, plugin):
    source = """
        import time
        @hookimpl(wrapper=True)
        def build_task():
            task = yield
            save = task.save
            task.save = lambda folder: (time.sleep(33), save(folder))
            return task
    """
    plugin("large", source)
    driver = start(*ENDLESS, "--output-dir", "run")
    wait_until(lambda: events("run", "metrics"))
    for process in (driver, *processes_of("run")):
        process.terminate()
    assert driver.wait() == 143
    assert len(events("run", "checkpoint")) == 1
