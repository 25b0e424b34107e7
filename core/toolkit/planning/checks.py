"""The checks that every run gets: devices, batch arithmetic, nodes, the folder and the resume."""

import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from toolkit.machine.detection import Machine
from toolkit.plugins.registry import DISABLE_VARIABLE, Registry
from toolkit.plugins.values import Launch
from toolkit.runs.best import Evaluations
from toolkit.runs.changes import changed_settings
from toolkit.runs.checkpoints import find_damage, list_checkpoints, read_manifest
from toolkit.runs.control import Control
from toolkit.runs.folder import FINAL, RUN_FILE
from toolkit.runs.presence import is_beating
from toolkit.runs.run import Run, missing_secrets
from toolkit.runs.slurm_job import SCRIPT
from toolkit.settings.common import RunOptions, Settings, best_flags
from toolkit.settings.compiling import CompileSettings
from toolkit.settings.schedule import check_schedule
from toolkit.settings.spellings import flag
from toolkit.support import files, ownership, units
from toolkit.support.files import local_path
from toolkit.support.findings import Finding, did_you_mean
from toolkit.support.redaction import redact_values, unset_secrets, with_references

_DEVICE_NAMES = {"cuda": ("CUDA device", "GPUs"), "npu": ("Ascend NPU", "NPUs")}


def check_run(run: Run[Settings], machine: Machine) -> list[Finding]:
    return [
        *_devices(run.settings, machine),
        *(_loop(run, machine) if run.settings.uses_loop else ()),
        *_nodes(run.settings),
        *check_folder(run),
        *_resume(run),
        *_retention(run.settings),
        *_selection(run),
        *_secrets(run),
        *check_trackers(run.trackers),
    ]


def _loop(run: Run[Settings], machine: Machine) -> Iterator[Finding]:
    yield from _precision(run.settings, machine)
    yield from check_schedule(run.settings, run.given)
    yield from _compiler(run.settings, machine)
    yield from _arithmetic(run.settings)


def check_folder(run: Run[Settings]) -> Iterator[Finding]:
    place = files.nearest_existing(run.folder)
    if not place.is_dir() or not os.access(place, os.W_OK | os.X_OK):
        problem = "is not writable" if place.is_dir() else "is not a folder"
        message = f"--output-dir {run.settings.output_dir}: {place} {problem}."
        yield Finding("error", "output-dir", message, "Choose another --output-dir.")
        return
    if is_beating(control := Control(run.folder, run.settings.node_rank)):
        yield from control.in_use().findings
        return
    saved = list_checkpoints(run.folder)
    foreign = ownership.in_the_way(run.folder, [SCRIPT] * run.options.slurm)
    if saved:  # Checkpoints may have been copied here, with prepared/, and without run.json.
        foreign = [path for path in foreign if path.name in (RUN_FILE, SCRIPT)]
    if foreign:
        more = f" and {len(foreign) - 1:,} more" if foreign[1:] else ""
        message = f"A run would overwrite {foreign[0]}{more}, which the toolkit did not make."
        yield Finding("error", "output-dir", message, "Choose another --output-dir.")
    elif run.resume and _is_in_folder(run.resume.path.resolve(), run.folder):
        named = local_path(run.settings.resume_from_checkpoint or "").absolute() == run.resume.path
        if named and saved and saved[-1].step > run.resume.step:
            message = (
                f"Going back to step {run.resume.step} moves the later checkpoints, up to step "
                f"{saved[-1].step}, and any final/ to {run.folder / ownership.SUPERSEDED}."
            )
            yield Finding("warning", "rewind", message, "To leave them, give a new --output-dir.")
    elif run.settings.resume_from_checkpoint and not run.resume:
        return  # The checkpoint was not found, which is reported already.
    elif saved:
        fix = "Continue it with --resume-from-checkpoint latest, or choose another --output-dir."
        message = f"{run.folder} holds a run with checkpoints up to step {saved[-1].step}."
        yield Finding("error", "folder-has-run", message, fix)
    elif (run.folder / FINAL).exists():
        message = f"{run.folder / FINAL} exists, and this run would replace it."
        yield Finding("error", "folder-has-run", message, "Choose another --output-dir.")


def _is_in_folder(checkpoint: Path, folder: Path) -> bool:
    """It may be a copy under another name, or be reached through a link."""
    known = (path.resolve() for path in folder.glob("checkpoints/*"))
    return checkpoint.parent.parent == folder.resolve() or checkpoint in known


def _devices(settings: Settings, machine: Machine) -> Iterator[Finding]:
    found = sum(accelerator.kind == settings.device for accelerator in machine.accelerators)
    if settings.device != "cpu" and found < settings.nproc:
        one, kind = _DEVICE_NAMES.get(settings.device, ("device", "them"))
        message = f"This run needs {units.counted(settings.nproc, one)}; "
        message += f"this machine has {found or 'none'}."
        if machine.accelerator_problem:
            message += f" {machine.accelerator_problem}"
        fix = f"Pass --nproc {found}." if found else f"Use a machine with {kind}, or --device cpu."
        yield Finding("error", "devices", message, fix)
    for gpu in machine.accelerators[: settings.nproc]:
        if gpu.problem and gpu.kind == settings.device:
            message = f"torch cannot run on {gpu.name}: {gpu.problem}."
            fix = "Install a build of torch for this card. A V100 needs one for CUDA 12.6."
            yield Finding("error", "devices", message, fix)


def _precision(settings: Settings, machine: Machine) -> Iterator[Finding]:
    if settings.device == "cpu" and settings.precision == "bf16" and not machine.cpu_bf16:
        message = "No bf16 instructions were found on this CPU, so bf16 may be slow."
        yield Finding("warning", "bf16", message, "--precision fp32 is faster on such CPUs.")
    if settings.device == "cpu" and settings.precision == "fp16":
        message = "fp16 is for GPUs that have no bf16. Most CPUs emulate it, slowly."
        yield Finding("warning", "fp16", message, "Pass --precision auto.")
    if settings.device != "cuda":
        return
    older = {gpu.name for gpu in machine.accelerators[: settings.nproc] if not gpu.bf16}
    for name in older if settings.precision == "bf16" else ():
        yield Finding("error", "bf16", f"{name} has no bf16.", "Pass --precision fp16, or fp32.")
    if settings.precision == "fp32" and not RunOptions.of(settings).tf32:
        message = "In fp32 a GPU uses neither its tensor cores nor FlashAttention."
        fix = "--precision auto keeps fp32 master weights."
        fix += "" if older else " --tf32 speeds up fp32's matrix products."
        yield Finding("warning", "slow", message, fix)


def _compiler(settings: Settings, machine: Machine) -> Iterator[Finding]:
    needed = machine.compiling_needs.get(settings.device)
    if not (needed and isinstance(settings, CompileSettings) and settings.engine == "torch"):
        return
    if settings.torch_compile:
        message = f"--torch-compile needs {needed}, and this machine has none."
        yield Finding("error", "compile", message, "Install it, or drop the flag.")
    elif any(gpu.kind == settings.device for gpu in machine.accelerators):
        message = f"The tuned GPU kernels need {needed}, and this machine has none."
        yield Finding("warning", "compile", message, "Install it, or the run will be much slower.")


def _arithmetic(settings: Settings) -> Iterator[Finding]:
    unit = settings.micro_batch_size * settings.data_parallel_size
    if settings.global_batch_size % unit:
        message = (
            f"--global-batch-size {settings.global_batch_size} is not a multiple of "
            f"--micro-batch-size {settings.micro_batch_size} × "
            f"{units.counted(settings.data_parallel_size, 'data-parallel worker')}."
        )
        nearest = max(1, round(settings.global_batch_size / unit)) * unit
        yield Finding("error", "batch", message, f"--global-batch-size {nearest} would divide.")


def _nodes(settings: Settings) -> Iterator[Finding]:
    if settings.node_rank >= settings.nnodes:
        message = f"--node-rank {settings.node_rank} needs more than --nnodes {settings.nnodes}."
        yield Finding("error", "nodes", message, "Node ranks count from 0.")
    if settings.nnodes > 1 and settings.master_addr == "localhost":
        message = f"With --nnodes {settings.nnodes}, other machines cannot reach localhost."
        fix = "Set --master-addr to the address of node 0."
        yield Finding("warning", "nodes", message, fix, scope="host")
    if settings.master_port and settings.node_rank == 0:
        with socket.socket() as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                listener.bind(("127.0.0.1", settings.master_port))
            except OSError as error:
                message = f"--master-port {settings.master_port}: {error.strerror}."
                fix = "Choose another port. Without the flag, one node takes a free port."
                yield Finding("error", "port", message, fix)


def _resume(run: Run[Settings]) -> Iterator[Finding]:
    if run.resume is None:
        return
    settings, step = run.settings, run.resume.step
    manifest = read_manifest(run.resume.path)
    if manifest["recipe"].rpartition(":")[2] != run.recipe.rpartition(":")[2]:
        message = f"{run.resume.path} was saved by the recipe {manifest['recipe']}."
        yield Finding("error", "resume", message, "Resume it with that recipe.")
        return
    if settings.uses_loop and step > settings.max_steps:
        message = f"The checkpoint is at step {step}, past --max-steps {settings.max_steps}."
        yield Finding("error", "resume", message, "Raise --max-steps.")
    if settings.stop_at_step and settings.stop_at_step <= step < settings.max_steps:
        message = f"The checkpoint is at step {step}, so --stop-at-step has been passed."
        yield Finding("info", "resume", message, "The run goes on to its end.")
    yield from changed_settings(run, manifest["settings"])
    yield from skipped_checkpoints(run)


def skipped_checkpoints(run: Run[Settings]) -> Iterator[Finding]:
    """Warn of each damaged checkpoint that the resume skipped for an earlier one."""
    wanted = run.settings.resume_from_checkpoint
    if run.resume is None or local_path(wanted or "").absolute() == run.resume.path:
        return
    for later in sorted(run.resume.path.parent.glob("step-*")):
        skipped = later.name[5:].isdecimal() and int(later.name[5:]) > run.resume.step
        if skipped and (damage := find_damage(later, run.settings.node_rank == 0)):
            message = f"The checkpoint {later} is damaged: {damage}."
            yield Finding("warning", "damaged", message, f"Step {run.resume.step} is used instead.")


def _retention(settings: Settings) -> Iterator[Finding]:
    saves, evals = settings.save_steps, settings.eval_steps
    prunes = RunOptions.of(settings).keep_checkpoints and not best_flags(settings)
    if prunes and saves and (not evals or saves % evals):
        message = "Only a checkpoint whose step is evaluated can be kept as the best."
        yield Finding("info", "best", message, f"--eval-steps {saves} evaluates each.")


def _selection(run: Run[Settings]) -> Iterator[Finding]:
    if not (flags := best_flags(run.settings)):
        return
    every, steps = run.settings.eval_steps, run.settings.max_steps
    patience = run.options.early_stopping_patience
    if not every:
        message = f"{flags[0]} needs evaluations during the run, and --eval-steps is 0."
        yield Finding("error", "best", message, "Pass --eval-steps N.")
    elif (patience + 1) * every >= steps:
        message = f"With --eval-steps {every}, {steps:,} steps have too few evaluations "
        message += f"for {flags[0]} to act."
        yield Finding("warning", "best", message, "Lower --eval-steps.")
    unfinished = run.resume and run.resume.step < steps
    if run.resume and unfinished and Evaluations.of_checkpoint(run.resume).exhaust(patience):
        message = f"--early-stopping-patience {patience} has run out by step {run.resume.step:,}."
        yield Finding("info", "best", message, "To train further, raise it, or set it to 0.")


def check_launch(run: Run[Settings], launch: Launch) -> Iterator[Finding]:
    """Refuse what only our loop can do, if the launcher starts another trainer."""
    worker = run.worker_argv[-2]  # The module's name, which a launcher may put inside a word.
    if not any(worker in word for word in (*launch.argv, *launch.env.values())):
        for name in best_flags(run.settings):
            message = f"{name} needs the toolkit's training loop. "
            message += f"On the {run.settings.engine} engine, {run.recipe} runs another trainer."
            yield Finding("error", "best", message, "Drop the flag, or choose another engine.")


def _secrets(run: Run[Settings]) -> Iterator[Finding]:
    yield from missing_secrets(run)
    stored = with_references(run.settings.model_dump(mode="json"))
    for name, masked in redact_values(stored).items():
        is_referred = bool(unset_secrets(stored[name]))
        if name in run.given and stored[name] and masked != stored[name] and not is_referred:
            message = f"{flag(name)} may hold a secret, which run.json would store."
            fix = "Export the secret as a variable named *_TOKEN. Then only that name is stored."
            yield Finding("warning", "secret", message, fix)


def check_trackers(names: Sequence[str]) -> Iterator[Finding]:
    if not names:
        return
    plugins = Registry.discover().plugins
    served = [name for p in plugins if p.usable and not p.recipes for name in p.trackers]
    fix = f"Choose from {', '.join([*served, 'none'])}, or install an add-on that serves it."
    if disabled := [plugin.name for plugin in plugins if plugin.disabled]:
        fix += f" {DISABLE_VARIABLE} has turned off: {', '.join(disabled)}."
    for name in names:
        if name not in served:
            message = f"--report-to names {name!r}, which no add-on serves."
            yield Finding("error", "tracker", message, did_you_mean(name.lower(), served, fix))
