"""Two nodes, each with a network of its own, joined by a cable."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.core.launch.support import AWKWARD, SECRET, files_holding, require_namespaces
from tests.core.training.test_loop import plain_loop
from tests.support import TOOLKIT, events, series, wait_until

pytestmark = pytest.mark.slow

TOGETHER = ["--nnodes", 2, "--master-addr", "192.0.2.1", "--master-port", 29500]
HOLD_AT_STEP_3 = """
    import pathlib, time
    @hookimpl(wrapper=True)
    def build_task(run, worker):
        task = yield
        samples = task.train_samples
        def wait_first(step):
            while (step, worker.rank, run.resume) == (3, 1, None):
                time.sleep(0.1)
            return samples(step)
        task.train_samples = wait_first
        return task
"""


class Node:
    def __init__(self, rank):
        self.rank, self.drivers = rank, []
        argv = ["unshare", "--net", "--mount", "sh", "-c", "echo; exec cat"]
        self.holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.holder.stdout.readline()
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--mount", "--wd"]

    def do(self, command):
        subprocess.run([*self.enter, *command.split()], check=True)

    def start(self, *args):
        argv = [*self.enter, *TOOLKIT, *map(str, [*args, "--node-rank", self.rank])]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.drivers.append(subprocess.Popen(argv, env={**os.environ, "HF_TOKEN": SECRET}, **pipes))
        return self.drivers[-1]

    def processes(self):
        network, found = Path(f"/proc/{self.holder.pid}/ns/net").readlink(), []
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == network:
                    found.append(process)
        return [process for process in found if process.pid != self.holder.pid]

    def kill(self):
        """All at once, so that none can tell of another's end."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in self.processes():
                with suppress(psutil.Error):
                    process.send_signal(number)


@pytest.fixture
def nodes():
    require_namespaces("ip", "nsenter")
    both = [Node(0), Node(1)]
    both[0].do(f"ip link add eth0 type veth peer name eth0 netns {both[1].holder.pid}")
    for node in both:
        node.do(f"ip address add 192.0.2.{node.rank + 1}/24 dev eth0")
        node.do("ip link set eth0 up")
        node.do("ip link set lo up")
    yield both
    for node in both:
        node.kill()
        for process in (*node.drivers, node.holder):
            process.kill()
            process.wait()


def ended(drivers, status):
    said = [driver.communicate()[0] for driver in drivers]
    assert [driver.returncode for driver in drivers] == [status] * len(drivers), said
    assert not any("Traceback" in text or SECRET in text for text in said), said
    return said


@pytest.mark.thorough
def test_when_one_node_is_killed_the_other_says_so_and_the_run_resumes(nodes, plugin):
    plugin("bigram")
    plugin("hold", HOLD_AT_STEP_3)
    run = ["recipe", "bigram", *TOGETHER, "--save-steps", 2, "--output-dir", AWKWARD]
    survivor, _ = (node.start(*run) for node in nodes)
    wait_until(lambda: events(AWKWARD, "checkpoint") or survivor.poll())
    nodes[1].kill()
    (said,) = ended([survivor], 1)
    assert "error    Node 1 (" in said, said
    assert "is lost" in events(AWKWARD, "finish")[0]["reason"]
    assert nodes[0].processes() == []

    ended([node.start("resume", AWKWARD) for node in nodes], 0)
    assert [(e["step"], e["world_size"]) for e in events(AWKWARD, "start")] == [(0, 2), (2, 2)]
    assert series(AWKWARD, "loss") == pytest.approx(plain_loop()[0], abs=1e-5)
    assert files_holding(SECRET, ".") == list(Path().rglob("expanded")) == []


def test_a_launcher_that_fails_on_one_node_ends_the_other_with_its_words(nodes, plugin):
    plugin("counter")
    source = """
        @hookimpl
        def build_launcher(run):
            script = "echo no such device; exit 3" if run.settings.node_rank else "sleep 600"
            return Launch(["sh", "-c", script], rendezvous_port=run.settings.master_port)
    """
    plugin("broken", source)
    run = ["recipe", "counter", *TOGETHER, "--output-dir", "run"]
    said, _ = ended([node.start(*run) for node in nodes], 1)
    assert "On node 1: The launcher exited with status 3" in said
    assert "no such device" in said


def test_a_folder_that_is_not_shared_is_refused_on_both(nodes, plugin):
    plugin("counter")
    Path("disk").mkdir()
    nodes[1].do("mount -t tmpfs tmpfs disk")
    run = ["recipe", "counter", *TOGETHER, "--output-dir", "disk/run"]
    for said in ended([node.start(*run) for node in nodes], 2):
        assert "disk/run is not shared" in said


def test_nodes_that_disagree_are_refused_on_both(nodes, plugin):
    plugin("counter")
    run = ["recipe", "counter", *TOGETHER, "--output-dir", "run"]
    flags = ["--seed", 7], ["--seed", 8, "--mirror-to", (url := f"file://{Path.cwd()}/store")]
    for said in ended([node.start(*run, *flags[node.rank]) for node in nodes], 2):
        assert "The nodes disagree: --seed is 7 on node 0 and 8 on node 1;" in said
        assert f"--mirror-to is unset on node 0 and {url} on node 1." in said
    assert not Path("run/run.json").exists()
