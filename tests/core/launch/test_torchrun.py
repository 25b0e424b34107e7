"""Several real workers under torchrun."""

import socket
from pathlib import Path

import pytest

from tests.support import events, processes_of, series, toolkit, wait_until, worker_of

pytestmark = pytest.mark.slow

BIGRAM = ["recipe", "bigram", "--nproc", 2]
ENDLESS = [*BIGRAM, "--max-steps", 10**6, "--logging-steps", 100]


@pytest.fixture(autouse=True)
def _bigram(plugin):
    plugin("bigram")


def test_the_failing_ranks_own_error_is_shown_and_not_its_peers_or_torchruns(plugin):
    source = """
        @hookimpl(wrapper=True)
        def build_task(worker):
            task = yield
            if worker.rank == 1:
                task.update = lambda learning_rate: {}["missing shard"]
            return task
    """
    plugin("fault", source)
    said = toolkit(*BIGRAM, "--output-dir", "run", expect=1).output
    assert "Rank 1: KeyError: 'missing shard'" in said
    assert "rank-1.log" in said
    assert "Rank 0" not in said
    assert "ChildFailedError" not in said
    assert events("run")[-1]["status"] == "failed"
    assert processes_of("run") == []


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


def test_two_nodes_train_together_and_either_can_stop_both(start):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--nproc", 1, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    nodes = [start(*ENDLESS, *flags, "--output-dir", "run", "--node-rank", n) for n in (1, 0)]
    wait_until(lambda: series("run", "loss"))
    nodes[0].terminate()
    assert [node.wait() for node in nodes] == [143, 143]
    assert [event["world_size"] for event in events("run", "start")] == [2]
    assert len(events("run", "checkpoint")) == 1
