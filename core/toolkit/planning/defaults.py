"""Settings that core derives: the run folder, and defaults adjusted to the user's values."""

import math
import re
from pathlib import Path
from typing import Any

from toolkit.machine.detection import Machine
from toolkit.runs.checkpoints import MANIFEST, list_checkpoints
from toolkit.runs.folder import RUN_FILE
from toolkit.runs.run import Run
from toolkit.settings.common import Settings, best_flags
from toolkit.support.files import local_path

DEFAULT = "default"  # The source of a run folder that nobody named.


def derive_defaults(run: Run[Settings]) -> dict[str, tuple[Any, str]]:
    settings = run.settings
    derived: dict[str, tuple[Any, str]] = {}
    if settings.output_dir is None:
        derived["output_dir"] = (str(_default_folder(run)), DEFAULT)
    if not settings.uses_loop:
        return derived
    share, rest = divmod(settings.global_batch_size, settings.data_parallel_size)
    if not rest:
        fitting = math.gcd(settings.micro_batch_size, share)
        derived["micro_batch_size"] = (fitting, "to divide the global batch")
    if settings.min_lr > settings.learning_rate:
        derived["min_lr"] = (settings.learning_rate, "to stay within --learning-rate")
    if (flags := best_flags(settings)) and not settings.eval_steps:
        derived["eval_steps"] = (settings.save_steps, f"as --save-steps, for {flags[0]}")
    return derived


def automatic_precision(run: Run[Settings], machine: Machine) -> tuple[str, str]:
    """What `--precision auto` means for this run, and why."""
    if run.resume and (saved := run.resume.settings.get("precision")):
        return saved, "as in the checkpoint"
    device = run.settings.device
    reason = f"the fastest on {'this CPU' if device == 'cpu' else 'these devices'}"
    return fastest_precision(device, machine, run.settings.nproc), reason


def fastest_precision(device: str, machine: Machine, workers: int) -> str:
    if device == "cpu":
        return "bf16" if machine.cpu_bf16 else "fp32"
    return "bf16" if all(gpu.bf16 for gpu in machine.accelerators[:workers]) else "fp16"


def resumes_if_possible(run: Run[Settings]) -> bool:
    """`--resume-from-checkpoint auto`, unless that is the name of a run or a checkpoint here."""
    is_path = Path("auto", MANIFEST).exists() or list_checkpoints(Path("auto"))
    return run.settings.resume_from_checkpoint == "auto" and not is_path


def reserve_folder(run: Run[Settings]) -> bool:
    """Make the new numbered folder. False if a run that began at the same moment has taken it."""
    if not run.resume and run.settings.nnodes == 1:
        try:
            run.folder.mkdir(parents=True)
        except FileExistsError:
            return False
    return True


def _default_folder(run: Run[Settings]) -> Path:
    """A fresh start takes a new numbered folder, and a resume returns to the checkpoint's own."""
    resume = run.settings.resume_from_checkpoint
    newest = resume == "latest" or resumes_if_possible(run)
    if resume and not newest:
        path = local_path(str(resume))
        folder = path.absolute().parent.parent if (path / MANIFEST).exists() else path
        if (folder / RUN_FILE).exists():
            return folder
    name = "-".join(filter(None, (run.recipe.replace(":", "-"), run.profile)))
    first = Path("outputs", name)
    if run.settings.nnodes > 1:  # Nodes must agree on the name without talking.
        return first
    numbered = {
        int(match[1] or 1): path
        for path in first.parent.glob("*")
        if (match := re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", path.name))
    }
    if newest:
        resumable = [number for number, path in numbered.items() if list_checkpoints(path)]
        return numbered[max(resumable)] if resumable else first
    return first.with_name(f"{name}-{max(numbered) + 1}") if numbered else first
