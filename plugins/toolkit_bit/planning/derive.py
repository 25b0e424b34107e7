"""Settings that follow from others. Core applies each only where the user gave none."""

from typing import Any

from toolkit import Machine, Run
from toolkit_bit.settings import BitSettings


def derive(run: Run[BitSettings], machine: Machine) -> dict[str, tuple[Any, str]]:
    settings, nproc = run.settings, run.settings.nproc
    derived: dict[str, tuple[Any, str]] = {}
    if settings.workers and "nproc" not in run.given:
        nproc = max(1, settings.workers // settings.nnodes)
        derived["nproc"] = (nproc, "from --world-size")
    if passes := settings.gradient_accumulation_steps:
        rows = passes * nproc * settings.nnodes
        reason = "from --gradient-accumulation-steps"
        derived["global_batch_size"] = (rows * settings.micro_batch_size, reason)
        if "global_batch_size" in run.given:
            derived["micro_batch_size"] = (max(1, settings.global_batch_size // rows), reason)
    settings = settings.model_copy(
        update={name: value for name, (value, _) in derived.items() if name not in run.given}
    )
    return derived | settings.derive_compiling(
        machine, settings.parameter_count, settings.seq_length
    )
