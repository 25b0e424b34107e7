"""The plan, as a person reads it before launch."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping

from rich.console import Console

from toolkit import units
from toolkit.cli.output import short_path, show_findings, show_rows
from toolkit.preflight.defaults import DEFAULT
from toolkit.preflight.fit import Room, Writing, needed_bytes, peak_parts
from toolkit.preflight.plan import Plan
from toolkit.runs.run import Run
from toolkit.settings.common import Settings, core_view, is_fp16
from toolkit.settings.compiling import compiles


def show_plan(console: Console, plan: Plan, with_command: bool) -> None:
    if plan.run and not plan.misread:
        profile = f", profile {plan.profile}" if plan.profile else ""
        console.print(f"{plan.recipe.name}{profile}\n", style="bold")
        rows = [*_rows(plan, plan.run), *_changes(plan, plan.run.settings), *_rehearsal(plan)]
        if with_command and not plan.hardware and (launch := plan.as_json()["launch"]):
            assignments = [f"{name}={shlex.quote(text)}" for name, text in launch["env"].items()]
            rows.append(("Command", " ".join([*assignments, shlex.join(launch["argv"])])))
        show_rows(console, rows)
        console.print()
    show_findings(console, plan.findings)


def _rows(plan: Plan, run: Run[Settings]) -> Iterator[tuple[str, str]]:
    settings, about = run.settings, plan.description
    yield from about.rows.items()
    if about.total_parameters is not None:
        text = f"{about.total_parameters:,}"
        if about.trainable_parameters not in (None, about.total_parameters):
            text += f", of which {about.trainable_parameters:,} are trained"
        yield "Parameters", text

    gpus = Counter(gpu.name for gpu in plan.machine.accelerators[: settings.nproc])
    hardware = ", ".join(f"{count} × {name}" for name, count in gpus.items()) or "none here"
    if settings.device == "cpu":
        hardware = units.counted(plan.machine.cpu_count, "core")
    if plan.hardware:
        hardware = f"planned for {plan.hardware.count} × {plan.hardware.device.name}"
    nodes = f" over {settings.nnodes} nodes" if settings.nnodes > 1 else ""
    workers = units.counted(settings.world_size, "worker")
    yield "Devices", f"{workers}{nodes} on {settings.device} ({hardware})"
    masters = " with fp32 masters" if settings.precision != "fp32" else ""
    job = core_view(settings)
    extras = {
        "dynamic loss scaling": is_fp16(settings),
        "fp32 products in TF32": job.tf32 and settings.device == "cuda",
        "compiled": compiles(settings) and settings.engine == "torch",
        "deterministic": job.deterministic,
    }
    engine = f"{settings.engine}, {settings.precision}{masters}"
    yield "Engine", "; ".join([engine, *(text for text, on in extras.items() if on)])
    if (needed := needed_bytes(settings, about)) is not None:
        parts, room = peak_parts(settings, about), Room.find(settings, plan.machine)
        text = f"{'about' if parts else 'at least'} {units.size(needed)} for each worker"
        text += f", of {units.size(room.memory_bytes / room.workers)}" if room else ""
        yield "Memory", f"{text}\n{_listed(parts)}".strip()

    passes = settings.global_batch_size / (settings.micro_batch_size * settings.data_parallel_size)
    yield (
        "Batch",
        f"{settings.global_batch_size} = micro-batch {settings.micro_batch_size} × "
        f"accumulation {passes:g} × data parallel {settings.data_parallel_size}",
    )
    decay = f"{settings.lr_decay_style} to {settings.min_lr:g}"
    yield (
        "Schedule",
        f"{units.counted(settings.max_steps, 'step')}; learning rate {settings.learning_rate:g}, "
        f"warm-up {settings.warmup_steps:g}, "
        f"{'constant' if settings.lr_decay_style == 'constant' else decay}",
    )
    every = f"every {units.counted(settings.save_steps, 'step')} and " * (settings.save_steps > 0)
    kept = job.keep_checkpoints
    keeping = f"; the last {kept} and the best are kept" if kept else "; all are kept"
    yield (
        "Output",
        f"{short_path(run.folder)}; a checkpoint {every}at the end{keeping * bool(every)}",
    )
    if writing := Writing.of(run, about):
        yield "Disk", str(writing)
    if run.resume:
        yield "Resume", f"from step {run.resume.step:,}, {short_path(run.resume.path)}"


def _rehearsal(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.rehearsal is None:
        return
    lines = []
    for trace in plan.rehearsal.ranks:
        alone = trace.rank == trace.last_rank
        ranks = f"rank {trace.rank}" if alone else f"ranks {trace.rank} to {trace.last_rank}"
        if trace.peak_bytes is None:
            lines.append(f"{ranks}: no peak; traced: {'; '.join(trace.traced) or 'nothing'}")
        else:
            lines.append(f"{ranks}: tensors peak at {units.size(trace.peak_bytes)}")
        lines += [f"  {_listed(trace.parts)}"] if trace.parts else []
    rows = {
        "Rehearsal": lines,
        "Stood in": plan.rehearsal.stood_in,
        "Not traced": plan.rehearsal.not_traced,
    }
    yield from ((label, "\n".join(row)) for label, row in rows.items() if row)


def _listed(parts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {units.size(size)}" for name, size in parts.items())


def _changes(plan: Plan, settings: Settings) -> Iterator[tuple[str, str]]:
    """Each value that differs from the recipe's, grouped by where it came from."""
    values = settings.model_dump(mode="json")
    groups: dict[str, list[str]] = {}
    for name, source in plan.sources.items():
        if source not in ("recipe", DEFAULT):
            value = values[name]
            shown = " ".join(map(str, value)) if isinstance(value, list) else value
            groups.setdefault(source.partition(", line ")[0], []).append(f"{name}={shown}")
    if groups:
        lines = [f"{source}: {', '.join(changes)}" for source, changes in groups.items()]
        yield "Changed", "\n".join(lines)
