"""Scripts that report nothing, and loops that use the public calls."""

import json
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.core.slurm.test_slurm import cluster  # noqa: F401 (a fixture)
from tests.script.support import SCRIPT, ended, given, launched, log, written
from tests.support import events, series, thorough, toolkit, wait_until
from toolkit_megatron.engines.msrun import free_port

pytestmark = pytest.mark.slow

SECRET = "hf_0123456789abcdef"
WAITS = "print('ready')\ntime.sleep(300)"
LOSSES = {step: pytest.approx(0.8 ** (2 * step)) for step in range(1, 8)}


def finish():
    return events("run", "finish")[-1]


def test_a_script_gets_its_words_as_text_and_completes_by_exiting_with_0():
    Path("there").mkdir()
    source = """
    import json, subprocess
    subprocess.Popen(["sleep", "300"], start_new_session=True, cwd="..")
    print(json.dumps([sys.argv[1:], os.environ["A"], os.getcwd(), "transformers" in sys.modules]))
    print(os.environ["HF_TOKEN"])
    """
    written(source, "there/train.py")
    words = ["$HOME", "a b; c", "", "--", "--nproc"]
    flags = ["--working-dir", "there", "--env", "A=1=$B"]
    toolkit(*SCRIPT, *flags, "--", "train.py", *words, SECRET, env={"HF_TOKEN": SECRET})
    arguments, *rest = json.loads(log().splitlines()[0])
    assert [arguments[:-1], *rest] == [words, "1=$B", str(Path("there").absolute()), False]
    assert finish()["status"] == "completed"
    assert launched() == []
    assert not [p for p in Path("run").rglob("*") if p.is_file() and SECRET in p.read_text()]
    assert "max_steps" not in json.loads(Path("run/run.json").read_text())["settings"]


@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", *thorough("pass")])
def test_a_script_that_ends_on_a_collective_is_not_aborted_by_gloo(ending):
    source = f"""
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    group = dist.group.WORLD  # As a DDP model holds it, so that its threads outlive the ending.
    sys.setswitchinterval(100)  # So that gloo's threads still wait for the GIL at the end.
    for _ in range(2):
        dist.all_reduce(torch.ones(1), async_op=True)
    sum(range(30_000_000))
    {ending}
    """
    toolkit(*SCRIPT, "--nproc", 2, "--", written(source))
    assert finish()["status"] == "completed"


@pytest.mark.thorough
def test_a_loop_restarts_after_its_error_and_saves_at_ctrl_c(start):
    Path("crash-4").touch()
    Path("hold-5").touch()
    driver = start(*SCRIPT, "--max-restarts", 1, "--", given("own_loop.py"), 7)
    wait_until(lambda: 5 in series("run", "loss"))
    driver.send_signal(signal.SIGINT)
    assert "Rank 0: RuntimeError: the device fell off the bus" in ended(driver, 130)
    assert [event["step"] for event in events("run", "start")] == [0, 3]
    assert [event["step"] for event in events("run", "checkpoint")] == [3, 5]
    assert series("run", "loss") == {step: LOSSES[step] for step in range(1, 6)}
    assert (finish()["status"], finish()["step"]) == ("stopped", 5)


def test_a_stored_run_resumes():
    shutil.copytree(Path(__file__).with_name("stored") / "v1", ".", dirs_exist_ok=True)
    toolkit(*SCRIPT, "--resume-from-checkpoint", "latest", "--", "own_loop.py", 7)
    assert [event["step"] for event in events("run", "start")] == [0, 4]
    assert series("run", "loss") == LOSSES


def test_the_calls_do_nothing_outside_a_run():
    done = subprocess.run([sys.executable, given("own_loop.py"), "7"], capture_output=True)
    assert float(done.stdout) == pytest.approx(1 - 0.8**7)
    assert sorted(path.name for path in Path().iterdir()) == ["own_loop.py", "state.json"]


@pytest.mark.thorough
def test_status_stop_resume_trackers_and_the_report_in_a_python_with_no_toolkit(start):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    venv.create("bare")
    Path("hold-2").touch()
    command = ["bare/bin/python", "-m", Path(given("own_loop.py")).stem, 7]
    driver = start(*SCRIPT, "--report-to", "tensorboard", "--", *command)
    wait_until(lambda: 2 in series("run", "loss"))
    status = json.loads(toolkit("status", "run", "--json").stdout)
    assert [status[key] for key in ("state", "step", "max_steps")] == ["running", 2, 7]
    toolkit("stop", "run")
    ended(driver, 130)
    toolkit("resume", "run")
    assert series("run", "loss") == LOSSES
    assert "7 of 7" in Path("run/report.html").read_text()
    board = EventAccumulator(str(next(Path("run").rglob("*tfevents*")).parent)).Reload()
    assert {point.step: point.value for point in board.Scalars("train/loss")} == LOSSES
    assert "The run is complete.\n" in toolkit("resume", "run").output
    again = toolkit(*SCRIPT, "--resume-from-checkpoint", "auto", "--", *command)
    assert "nothing to do" in again.output


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        pytest.param(*case, marks=pytest.mark.thorough)
        for case in [
            ("raise ValueError('no such column')", "Rank 1: ValueError: no such column"),
            ("sys.exit('bad data')", "Rank 1: The script exited with status 1.\n"),
            ("os.kill(os.getpid(), 9)", "Rank 1: The script was killed (SIGKILL)"),
        ]
    ],
)
def test_the_rank_that_failed_is_named_and_not_its_peers(fault, said):
    source = f"""
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        {fault}
    dist.all_reduce(torch.ones(1))
    """
    assert said in toolkit(*SCRIPT, "--nproc", 2, "--", written(source), expect=1).output
    assert finish()["status"] == "failed"
    assert launched() == []


@pytest.mark.thorough
def test_the_error_is_the_script_s_whole_exception_and_not_a_destructor_s():
    source = """
    class Tracker:
        def __del__(self):
            raise RuntimeError("at exit")
    tracker = Tracker()
    raise RuntimeError("Errors in loading:\\n\\tMissing key head")
    """
    output = toolkit(*SCRIPT, "--", written(source), expect=1).output
    assert "Rank 0: RuntimeError: Errors in loading:" in output
    assert "Missing key head" in output
    assert "at exit" in log()
    assert "at exit" not in output


@pytest.mark.thorough
def test_a_loop_s_names_and_lines_are_not_taken_for_the_toolkit_s():
    source = """
    from toolkit_script import report
    print("iteration 5/9 | loss 0.5")
    report.metrics(1, 0.5, time=2, folder=3)
    for name in ("checkpoint.json", "absent", "train.py"):
        try:
            report.checkpoint(1, name)
        except (OSError, ValueError) as error:
            print(type(error).__name__)
    """
    toolkit(*SCRIPT, "--", written(source))
    assert [(e["step"], e["time_"], e["folder_"]) for e in events("run", "metrics")] == [(1, 2, 3)]
    assert log().split()[-2:] == ["ValueError", "FileNotFoundError"]
    assert Path("run/checkpoints/step-000001/train.py").exists()


@pytest.mark.thorough
def test_a_script_s_own_sitecustomize_still_runs():
    Path("mine").mkdir()
    Path("mine/sitecustomize.py").write_text("print('customized')")
    toolkit(*SCRIPT, "--env", "PYTHONPATH=mine", "--", written(""))
    assert log() == "customized\n"


@pytest.mark.thorough
def test_a_rank_of_the_command_s_own_launcher_has_its_log_and_its_error():
    written("print('I am', os.environ['RANK'])\nassert os.environ['RANK'] == '0', 'only one'")
    Path("all.sh").write_text("RANK=0 python train.py && RANK=1 python train.py")
    done = toolkit(*SCRIPT, "--launcher", "none", "--nproc", 2, "--", "all.sh", expect=1)
    assert "  Rank 1: AssertionError: only one" in done.output
    assert [log(rank).splitlines()[0] for rank in (0, 1)] == ["I am 0", "I am 1"]


@pytest.mark.thorough
def test_a_hang_names_the_script_s_own_line():
    script = written("print('ready')\ndef load():\n    time.sleep(300)\nload()")
    done = toolkit(*SCRIPT, "--hang-timeout", 2, "--", script, expect=1)
    assert "Rank 0: in load (train.py, line 4)" in done.output
    assert launched() == []


@pytest.mark.parametrize("number", thorough(signal.SIGINT, signal.SIGTERM))
def test_a_script_gets_the_signal_and_the_time_to_handle_it(start, number):
    handler = "lambda n, _: (time.sleep(1), print('saved', n), sys.exit(0))"
    script = written(f"for n in (2, 15): signal.signal(n, {handler})\n{WAITS}")
    driver = start(*SCRIPT, "--", script)
    wait_until(log)
    driver.send_signal(number)
    ended(driver, 128 + number)
    assert log() == f"ready\nsaved {number}\n"
    assert finish()["status"] == "stopped"


@pytest.mark.thorough
def test_when_the_driver_is_killed_the_loop_saves_and_ends(start):
    Path("hold-2").touch()
    driver = start(*SCRIPT, "--", given("own_loop.py"), 7)
    wait_until(lambda: 2 in series("run", "loss"))
    driver.kill()
    wait_until(lambda: not launched())
    assert [finish()[key] for key in ("status", "step", "reason")] == ["stopped", 2, "driver died"]
    assert Path("run/checkpoints/step-000002/state.json").exists()


@pytest.mark.thorough
def test_a_script_does_not_outlive_its_worker_and_its_driver(start):
    driver = start(*SCRIPT, "--", written(f"signal.signal(15, signal.SIG_IGN)\n{WAITS}"))
    wait_until(log)
    driver.kill()
    next(p for p in launched() if "toolkit.training.worker" in p.cmdline()).kill()
    wait_until(lambda: not launched(), 20)
    assert json.loads(toolkit("status", "run", "--json").stdout)["state"] == "dead"


@pytest.mark.parametrize("launcher", thorough("torchrun", "none"))
def test_two_nodes_stop_together_and_complete_only_when_both_have(start, launcher):
    source = """
    node = os.environ.get("GROUP_RANK") or os.environ["NODE_RANK"]
    print("node", node)
    time.sleep(300 if os.path.exists("hold") else 2 * int(node))
    print("done")
    """
    flags = ["--launcher", launcher, "--nnodes", 2, "--master-addr", "127.0.0.1"]

    def both():
        rest = ["--master-port", free_port(), "--", written(source)]
        return [start(*SCRIPT, *flags, "--node-rank", node, *rest) for node in (0, 1)]

    Path("hold").touch()
    drivers = both()
    wait_until(lambda: log(0) and log(1))
    drivers[1].send_signal(signal.SIGTERM)
    assert [driver.wait(60) for driver in drivers] == [143, 143]
    Path("hold").unlink()
    drivers = both()
    wait_until(lambda: any(event.get("status") == "completed" for event in events("run")))
    assert log(1) == "node 1\nnode 1\ndone\n"
    assert [driver.wait(60) for driver in drivers] == [0, 0]


@pytest.mark.thorough
def test_a_slurm_job_saves_at_its_signal_is_requeued_and_completes(cluster):  # noqa: F811
    Path("hold-2").touch()
    cluster.toolkit(*SCRIPT, "--slurm", "--device", "cpu", "--", given("own_loop.py"), 7)
    wait_until(lambda: 2 in series("run", "loss"))
    cluster.do("scancel", "--signal=TERM", "1")
    wait_until(lambda: cluster.state(1) == "COMPLETED")
    assert [event["step"] for event in events("run", "start")] == [0, 2]
    assert series("run", "loss") == LOSSES


@pytest.mark.thorough
def test_a_mirrored_run_resumes_after_its_folder_is_deleted():
    Path("crash-5").touch()
    url = Path("store").absolute().as_uri()
    toolkit(*SCRIPT, "--mirror-to", url, "--", given("own_loop.py"), 7, expect=1)
    shutil.rmtree("run")
    Path("state.json").unlink()
    toolkit("resume", url, "--output-dir", "run")
    assert [event["step"] for event in events("run", "start")] == [0, 3]
    assert series("run", "loss") == LOSSES
