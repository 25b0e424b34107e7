"""The mindspore engine end to end, under real msrun, against the torch engine."""

import os
import shlex
import signal
import sys
import venv
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
from packaging.requirements import Requirement
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.core.launch.support import AWKWARD
from tests.megatron.reference import reference_model
from tests.support import (
    LOCAL,
    TOOLKIT,
    codes,
    errors,
    events,
    plan,
    series,
    toolkit,
    wait_until,
    worker_of,
)
from toolkit_megatron.engines.mindspore.launch import WORKER_PACKAGES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("mindspore"), reason="needs the mindspore extra"),
]

# Accumulation, a clip that bites, and a held-out set that leaves some workers with nothing.
JOB = LOCAL + shlex.split(
    "--precision fp32 --max-steps 10 --seq-length 32 --global-batch-size 12 --micro-batch-size 6 "
    "--clip-grad 0.5 --split 998,2,0 --eval-steps 5 --save-steps 5"
)
MINDSPORE = ["--engine", "mindspore"]

# Rank 1 runs ACTION after step STEP's gradients are made.
AT_A_STEP = """
    import pathlib, time
    @hookimpl(wrapper=True)
    def build_task(worker):
        task = yield
        backward = task.backward
        def then_act(step, micro_batches):
            tally = backward(step, micro_batches)
            if (worker.rank, step) == (1, STEP):
                pathlib.Path("reached").touch()
                ACTION
            return tally
        task.backward = then_act
        return task
"""
WAIT = 'while not pathlib.Path("go").exists(): time.sleep(0.02)'
SMALL_MESSAGES = """
    @hookimpl(wrapper=True)
    def build_model():
        from toolkit_megatron.engines.mindspore import cpu
        cpu.MESSAGE_FLOATS = 1000
        return (yield)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    reference_model(num_hidden_layers=2).save_pretrained(folder)
    return [*JOB, "--load", folder]


@pytest.fixture(scope="module")
def on_torch(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    toolkit(*job, "--nproc", 1, "--output-dir", folder)
    assert min(series(folder, "grad_norm").values()) > 0.5, "the test must clip"
    return folder


@pytest.fixture(scope="module")
def on_two_workers(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mindspore")
    said = toolkit(*job, *MINDSPORE, "--output-dir", folder).stdout
    assert "tensor 2 with sequence parallel" in said
    return folder


def assert_same_steps(folder, reference, steps):
    for field, kind in (("loss", "metrics"), ("grad_norm", "metrics"), ("loss", "eval")):
        expected = {s: x for s, x in series(reference, field, kind).items() if s in steps}
        assert series(folder, field, kind) == pytest.approx(expected, abs=1e-4), (field, kind)
    assert set(series(folder, "tokens").values()) == {12 * 32}


def assert_same_run(folder, reference, first=0):
    assert_same_steps(folder, reference, range(first, 11))
    weights = (load_file(Path(run, "final/model.safetensors")) for run in (folder, reference))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def environment(*packages):
    """A virtual environment with the toolkit, `packages` and what those require. Its python."""
    venv.create("env", symlinks=True)
    (site,) = Path("env/lib").glob("python*/site-packages")
    wanted = ["training-toolkit", *packages]
    for name in wanted:
        found = metadata.distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
        needs = [] if name == "training-toolkit" else map(Requirement, found.requires or [])
        needed = (need.name for need in needs if not need.marker or need.marker.evaluate())
        wanted += [need for need in needed if need not in wanted]
    python = Path("env/bin/python").absolute()
    if "mindspore" in packages:
        script = Path(sys.executable).with_name("msrun").read_text()
        python.with_name("msrun").write_text(f"#!{python}\n{script[script.index('import ') :]}")
        python.with_name("msrun").chmod(0o755)
    return python


def launched(driver):
    return psutil.Process(driver.pid).children(recursive=True)


def survivors(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_tensor_and_sequence_parallel_train_as_torch_does(on_two_workers, on_torch):
    assert_same_run(on_two_workers, on_torch)
    final = on_two_workers / "final"
    model, loading = AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert not any(loading.values())
    prompt = AutoTokenizer.from_pretrained(final)("The for statement", return_tensors="pt")
    assert model(**prompt).logits.isfinite().all()
    toolkit(
        "export", on_two_workers / "checkpoints/step-000010", "--format", "hf", "--output", "hf"
    )
    saved = load_file("hf/model.safetensors")
    torch.testing.assert_close(saved, load_file(final / "model.safetensors"), rtol=0, atol=0)


def test_one_worker_trains_as_torch_does_in_an_environment_without_it(job, on_torch):
    python = environment("mindspore", *WORKER_PACKAGES)
    assert not list(Path("env").glob("lib/*/site-packages/torch*"))
    (site,) = Path("env/lib").glob("python*/site-packages")
    (site / "mark.pth").write_text("import sys; print('prefix', sys.prefix, file=sys.stderr)")
    toolkit(*job, *MINDSPORE, "--nproc", 1, "--engine-python", python, "--output-dir", "run")
    assert f"prefix {python.parent.parent}" in Path("run/logs/msrun-0/worker_0.log").read_text()
    assert_same_run("run", on_torch)


@pytest.mark.thorough
def test_tensor_by_data_parallel_with_recomputation_trains_as_torch_does(job, on_torch):
    toolkit(*job, *MINDSPORE, "--nproc", 4, "--activation-checkpointing", "--output-dir", "run")
    assert_same_run("run", on_torch)


@pytest.mark.thorough
def test_a_checkpoint_resumes_on_workers_that_divide_no_weight(
    job, on_two_workers, on_torch, plugin
):
    plugin("small", SMALL_MESSAGES)
    resume = ["--resume-from-checkpoint", on_two_workers / "checkpoints/step-000005"]
    layout = ["--nproc", 3, "--tensor-model-parallel-size", 1, "--micro-batch-size", 4]
    toolkit(*job, *MINDSPORE, *resume, *layout, "--output-dir", AWKWARD)
    assert_same_run(AWKWARD, on_torch, first=6)
    assert not list(Path().rglob("expanded"))


@pytest.mark.thorough
def test_after_ctrl_c_a_resume_is_the_unbroken_run_bit_for_bit(job, on_two_workers, start, plugin):
    plugin("pause", AT_A_STEP.replace("STEP", "3").replace("ACTION", WAIT))
    driver = start(*job, *MINDSPORE, "--output-dir", "run")
    wait_until(Path("reached").exists)
    processes, worker = launched(driver), worker_of("run", 0)
    libraries = " ".join(mapped.path for mapped in worker.memory_maps())
    assert "libmindspore" in libraries
    assert "libtorch" not in libraries
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}

    os.killpg(driver.pid, signal.SIGINT)
    assert any("the workers save after this step" in line for line in driver.stdout)
    # A signal that reaches a worker or the scheduler itself must not end it either.
    worker.send_signal(signal.SIGINT)
    next(p for p in processes if p.environ().get("MS_ROLE") == "MS_SCHED").terminate()
    Path("go").touch()
    assert driver.wait() == 130
    assert survivors(processes) == []
    assert [event["step"] for event in events("run", "checkpoint")] == [3]

    toolkit(*job, *MINDSPORE, "--output-dir", "run", "--resume-from-checkpoint", "latest")
    for field in ("loss", "grad_norm", "lr"):
        assert series("run", field) == series(on_two_workers, field)
    final = [Path(run, "final/model.safetensors").read_bytes() for run in ("run", on_two_workers)]
    assert final[0] == final[1]


@pytest.mark.thorough
def test_a_failed_worker_ends_the_run_with_its_own_error(job, on_torch, start, plugin):
    """Without sequence parallel, so that the steps before the failure test that layout."""
    failing = AT_A_STEP.replace("ACTION", WAIT + '\n                {}["missing shard"]')
    plugin("fault", failing.replace("STEP", "7"))
    driver = start(*job, *MINDSPORE, "--no-sequence-parallel", "--output-dir", "run")
    wait_until(lambda: Path("reached").exists() and 6 in series("run", "loss"))
    processes = launched(driver)
    Path("go").touch()
    said = driver.communicate(timeout=15)[0]
    assert driver.returncode == 1
    assert "Rank 1: KeyError: 'missing shard'" in said
    assert "Rank 0" not in said
    assert survivors(processes) == []
    assert_same_steps("run", on_torch, range(7))


@pytest.mark.thorough
def test_a_killed_worker_is_named_and_not_the_peer_that_msrun_kills(job, start, plugin):
    plugin("pause", AT_A_STEP.replace("STEP", "1").replace("ACTION", WAIT))
    driver = start(*job, *MINDSPORE, "--output-dir", "run")
    wait_until(Path("reached").exists)
    processes, workers = launched(driver), [worker_of("run", rank) for rank in (0, 1)]
    driver.send_signal(signal.SIGSTOP)  # So that it finds both dead, as a busy driver would.
    workers[1].kill()
    wait_until(lambda: not survivors(workers))
    driver.send_signal(signal.SIGCONT)
    said = driver.communicate(timeout=15)[0]
    assert driver.returncode == 1
    assert "Rank 1 was killed (SIGKILL)" in said
    assert survivors(processes) == []


def test_on_the_cpu_the_profiles_bf16_becomes_fp32_but_the_users_is_refused():
    said = toolkit(*LOCAL, *MINDSPORE, "--dry-run").stdout
    assert "--precision fp32  (" in said  # Either auto has chosen it, or the engine has.
    planned = plan(*LOCAL, *MINDSPORE, "--bf16", "--pipeline-model-parallel-size", 2)
    assert planned["settings"]["precision"] == "bf16"
    assert codes(planned) == {"bf16", "layout"}
    said = toolkit(*LOCAL, *MINDSPORE, "--device", "cuda", "--", "-x", expect=2).output
    assert "not on CUDA" in said
    assert "no trainer to pass these to: -x" in said


def test_an_engine_environment_that_cannot_run_a_worker_is_refused():
    python = environment("mindspore")
    (problem,) = errors(plan(*LOCAL, *MINDSPORE, "--engine-python", python))
    assert "cannot import the toolkit: ModuleNotFoundError" in problem["message"]
    assert f"{python} -m pip install --no-deps ." in problem["fix"]


def test_without_the_extra_the_engine_gives_the_install_command_and_torch_still_plans():
    needs = map(Requirement, metadata.requires("training-toolkit"))
    command = [environment(*(need.name for need in needs if not need.marker)), *TOOLKIT[1:]]
    said = toolkit(*LOCAL, *MINDSPORE, command=command, expect=2).output
    assert "pip install '.[mindspore]'" in said
    toolkit(*LOCAL, "--dry-run", command=command)
