"""Jobs on a real Slurm, which `tests/slurm/with-cluster` starts."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.core.launch.support import AWKWARD, SECRET, files_holding, require_namespaces
from tests.support import ROOT, TOOLKIT, codes, events, plan, toolkit, wait_until
from toolkit import Run, Settings
from toolkit.slurm.checks import check_job, time_limit_seconds

# Steps are slow until the file `hurry` is there.
DAWDLE = """
    import os, time
    @hookimpl(wrapper=True)
    def build_task():
        task = yield
        samples = task.train_samples
        def slowly(step):
            time.sleep(0 if os.path.exists("hurry") else 1)
            return samples(step)
        task.train_samples = slowly
        return task
"""

# Each of Slurm's variables here would fail a test if it took effect.
SHELL = {
    "HF_TOKEN": SECRET,
    "SBATCH_OUTPUT": "/absent/log",
    "SBATCH_SIGNAL": "KILL@3500",
    "SBATCH_NO_REQUEUE": "1",
    "SBATCH_GPUS": "8",
    "SBATCH_WAIT": "1",
    "SQUEUE_STATES": "FAILED",
    "SCANCEL_PARTITION": "urgent",
}


class Cluster:
    def __init__(self, shell):
        self.config = shell.stdout.readline().strip()
        spaces = [f"--{kind}=/proc/{shell.pid}/ns/{name}" for kind, name in SPACES]
        self.enter = ["nsenter", *spaces, f"--wd={Path.cwd()}", "env", f"SLURM_CONF={self.config}"]

    def do(self, *argv):
        return subprocess.check_output([*self.enter, *argv], text=True).strip()

    def toolkit(self, *args, expect=0):
        command = [*self.enter, *TOOLKIT]
        return toolkit(*args, command=command, expect=expect, env=SHELL).output

    def state(self, job):
        return self.do("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")


SPACES = [("net", "net"), ("uts", "uts"), ("mount", "mnt"), ("pid", "pid_for_children")]


@pytest.fixture
def cluster(plugin):
    require_namespaces("ip", "nsenter", "slurmctld", "slurmd", "sbatch")
    plugin("dawdle", DAWDLE)
    argv = [ROOT / "tests/slurm/with-cluster", "sh", "-c", 'echo "$SLURM_CONF"; exec cat']
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        yield Cluster(shell)


def training(folder, launch):
    """Waits until that launch has taken a step."""

    def has_stepped():
        kinds = " ".join(event["event"] for event in events(folder))
        return any("metrics" in part for part in kinds.split("start")[launch:])

    wait_until(has_stepped)


@pytest.mark.slow
def test_a_job_that_is_told_to_end_early_saves_requeues_and_completes(cluster, plugin):
    plugin("counter")
    flags = ["--slurm", "--slurm-partition", "main", "--slurm-time", 60, "--slurm-account", "a b"]
    flags += ["--output-dir", AWKWARD, "--note", AWKWARD, "--max-steps", 500]
    assert "Slurm job 1" in cluster.toolkit("recipe", "counter", *flags)
    assert "Slurm job 1 (" in cluster.toolkit("recipe", "counter", *flags, expect=2)

    training(AWKWARD, 1)  # The time limit comes near.
    cluster.do("scontrol", "update", "JobId=1", "TimeLimit=5")
    wait_until(lambda: events(AWKWARD, "finish"))
    cluster.do("scontrol", "update", "JobId=1", "TimeLimit=60")
    training(AWKWARD, 2)  # A more urgent job needs the nodes.
    cluster.do("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: cluster.state(1) == "PENDING")
    Path("hurry").touch()
    wait_until(lambda: cluster.state(1) == "COMPLETED")

    finishes = events(AWKWARD, "finish")
    assert [event["reason"] for event in finishes] == ["SIGTERM", "SIGTERM", "max_steps"]
    starts = [event["step"] for event in events(AWKWARD, "start")]
    assert starts == [0, finishes[0]["step"], finishes[1]["step"]]
    final = json.loads(Path(AWKWARD, "final/weight.json").read_text())
    assert final == [sum(range(500 * 8)), AWKWARD]
    assert files_holding(SECRET, ".") == list(Path().rglob("expanded")) == []


@pytest.mark.slow
@pytest.mark.thorough
def test_a_job_that_its_owner_ends_saves_and_is_not_requeued(cluster, plugin):
    plugin("counter")
    cluster.toolkit("recipe", "counter", "--slurm", "--output-dir", "run", "--max-steps", 500)
    training("run", 1)
    cluster.do("scancel", "1")
    wait_until(lambda: cluster.state(1) == "CANCELLED")

    assert "Slurm job 2" in cluster.toolkit("resume", "run")
    training("run", 2)
    assert "stopped (toolkit stop)" in cluster.toolkit("stop", "run")
    assert [event["status"] for event in events("run", "finish")] == ["stopped"] * 2

    cluster.toolkit("resume", "run", "--slurm-option", "hold")
    assert "queued (JobHeldUser)" in cluster.toolkit("status", "run")
    assert "Cancelled Slurm job 3" in cluster.toolkit("stop", "run")
    assert cluster.do("squeue", "--noheader") == ""
    said = cluster.toolkit("resume", "run", "--slurm-partition", "absent", expect=2)
    assert "invalid partition" in said.lower()


@pytest.mark.slow
@pytest.mark.thorough
def test_a_job_on_two_nodes_places_each_driver(cluster, plugin):
    plugin("bigram")
    cluster.toolkit("recipe", "bigram", "--slurm", "--nnodes", 2, "--output-dir", "run")
    wait_until(lambda: cluster.state(1) in ("COMPLETED", "FAILED"))
    assert cluster.state(1) == "COMPLETED", Path("run/logs/slurm-1.log").read_text()
    assert events("run", "start")[0]["world_size"] == 2


def test_a_login_node_plans_a_gpu_job_and_prints_its_script():
    flags = ["--slurm", "--nnodes", 2, "--slurm-time", "4:00:00", "--slurm-option", "qos=high"]
    planned = plan("recipe", "gemma2-9b", *flags)
    assert codes(planned) - {"disk"} == {"data"}
    lines = set(planned["slurm"]["script"].splitlines())
    wanted = ("nodes=2", "gres=gpu:8", "time=4:00:00", "qos=high", "signal=TERM@300", "requeue")
    assert {f"#SBATCH --{option}" for option in wanted} <= lines
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "values",
    [
        {"slurm_time": "4 hours"},
        {"slurm_time": "5"},
        {"slurm_partition": "main\nreboot"},
        {"slurm_account": 'a" --uid="0'},
        {"slurm_option": ["-p main"]},
        {"slurm_option": ["nodes=3"]},
        {"slurm": False, "slurm_time": "60"},
    ],
)
def test_what_sbatch_would_misread_is_refused(values):
    settings = Settings(**{"slurm": True, **values})
    run = Run("any", settings, given=frozenset(values) - {"slurm"})
    assert [finding.code for finding in check_job(run)] == ["slurm"]


def test_time_limits_are_read_as_sbatch_reads_them():
    minutes = {"90": 90, "1:30": 2, "4:00:00": 240, "2-3": 3060, "0-1:5": 65, "1-0:0:1": 1441}
    assert {text: time_limit_seconds(text) // 60 for text in minutes} == minutes
