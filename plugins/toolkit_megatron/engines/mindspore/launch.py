"""The driver's side of the engine: what a target can do, and the msrun command."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from toolkit import Finding, Launch, Machine, Run, UserError
from toolkit_megatron.engines import msrun
from toolkit_megatron.settings import PretrainSettings

# All that a worker imports beside MindSpore and the toolkit. torch is not among them.
WORKER_PACKAGES = ("pluggy", "pydantic", "PyYAML", "tokenizers")
_VERSION_PROBE = (
    "import importlib.metadata as m, toolkit.training.worker, toolkit_megatron.saved.export; "
    "print(m.version('training-toolkit'))"
)
# How long a collective waits for a slow peer: rank 0 may be writing a large checkpoint.
_PATIENCE_SECONDS = "1800"
_ENVIRONMENT = {
    "cpu": {
        "MS_CPU_COMM_OP_TIMEOUT": _PATIENCE_SECONDS,
        # Each tensor is a malloc. Left to unmap them, glibc spends half of a step on page faults.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    },
    "npu": {"HCCL_CONNECT_TIMEOUT": _PATIENCE_SECONDS},
}


def derive(run: Run[PretrainSettings]) -> dict[str, tuple[Any, str]]:
    if run.settings.device == "cpu":
        return {"precision": ("fp32", "MindSpore has no bf16 on the CPU")}
    return {}


def check(run: Run[PretrainSettings], machine: Machine) -> list[Finding]:
    settings = run.settings
    installed = msrun.check_installed(settings) or _toolkit_there(settings)
    return [*installed, *_target(settings), *_model(settings)]


def launch(run: Run[PretrainSettings], machine: Machine) -> Launch:
    settings = run.settings
    if run.extra_args:
        raise UserError(
            f"The mindspore engine has no trainer to pass these to: {shlex.join(run.extra_args)}",
            "Drop the `--`, or what follows it.",
            code="extra-args",
        )
    threads = max(1, machine.cpu_count // settings.nproc)
    defaults = {"OMP_NUM_THREADS": str(threads), **_ENVIRONMENT.get(settings.device, {})}
    return msrun.in_engine_python(
        run,
        # msrun takes the bare name and no path. The engine's own python is first on its PATH.
        *("python", "-P", "-m", f"{__package__}.entry", *run.worker_argv[1:]),
        env={name: os.environ.get(name, value) for name, value in defaults.items()},
    )


def _target(settings: PretrainSettings) -> Iterator[Finding]:
    if settings.device == "cuda":
        message = "The mindspore engine runs on the CPU and on Ascend, not on CUDA."
        yield Finding("error", "engine", message, "Pass --device cpu or npu, or --engine torch.")
    if settings.device == "cpu" and settings.precision == "bf16":
        message = "MindSpore has no bf16 on the CPU."
        yield Finding("error", "bf16", message, "Pass --precision fp32, or --engine torch.")
    if settings.precision == "fp16":
        message = "The mindspore engine has no fp16."
        yield Finding("error", "fp16", message, "Pass --precision auto, or --engine torch.")
    if (stages := settings.pipeline_model_parallel_size) > 1:
        message = f"--pipeline-model-parallel-size {stages}: the mindspore engine has one stage."
        other = "mindspeed" if settings.device == "npu" else "torch"
        yield Finding("error", "layout", message, f"Set it to 1, or pass --engine {other}.")


def _model(s: PretrainSettings) -> Iterator[Finding]:
    if s.family != "gemma2":
        message = f"The mindspore engine trains only Gemma2, and this model is a {s.family}."
        other = "mindspeed" if s.device == "npu" else "torch"
        yield Finding("error", "engine", message, f"Pass --engine {other}.")
        return
    lacking = {
        "an untied head": not s.is_tied,
        "rotary scaling": s.rope_scaling_type != "none",
        "context parallelism": s.context_parallel_size > 1,
        "--reset-attention-mask": s.reset_attention_mask,
        "Muon": s.uses_muon,
        "padding for a vocabulary that the tensor size does not divide": (
            s.vocab_size % s.tensor_model_parallel_size
        ),
    }
    if wanted := [name for name, is_wanted in lacking.items() if is_wanted]:
        message = f"The mindspore engine lacks {', and '.join(wanted)}."
        yield Finding("error", "engine", message, "Do without, or pass --engine torch.")


def _toolkit_there(settings: PretrainSettings) -> Iterator[Finding]:
    """Checks that `--engine-python` has this release of the toolkit, which the workers run."""
    if settings.engine_python is None:
        return
    python, ours = msrun.interpreter(settings), metadata.version("training-toolkit")
    done = subprocess.run([python, "-P", "-c", _VERSION_PROBE], capture_output=True, text=True)
    if done.returncode:
        problem = "cannot import the toolkit: " + done.stderr.strip().rpartition("\n")[2]
    elif (theirs := done.stdout.split()[-1]) != ours:
        problem = f"has training-toolkit {theirs}, and this command is {ours}"
    else:
        return
    install = f"{shlex.quote(python)} -m pip install"
    yield Finding(
        "error",
        "engine",
        f"--engine-python {settings.engine_python} {problem}.",
        "It needs Python 3.11 or later, and no torch. In the toolkit's folder, run:\n"
        f"{install} --no-deps . && {install} {' '.join(WORKER_PACKAGES)}",
    )
