"""The plan, as a person reads it before launch."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console

from toolkit.cli.output import short_path, show_findings, show_rows
from toolkit.planning.capacity import Room, Writing, needed_bytes, peak_parts
from toolkit.planning.defaults import DEFAULT
from toolkit.planning.plan import Plan
from toolkit.runs.changes import as_typed
from toolkit.runs.run import Run
from toolkit.settings.common import RunOptions, Settings, best_flags, is_fp16
from toolkit.settings.compiling import compiles
from toolkit.settings.schedule import describe_decay
from toolkit.settings.spellings import as_flags, flag
from toolkit.support import units

_COMMAND_WIDTH = 64


def show_plan(console: Console, plan: Plan, with_command: bool) -> None:
    if plan.run and not plan.misread:
        profile = f", profile {plan.profile}" if plan.profile else ""
        console.print(f"{plan.recipe.name}{profile}\n", style="bold")
        rows = [*_rows(plan, plan.run), *_changes(plan, plan.run.settings), *_rehearsal(plan)]
        if with_command and not plan.hardware and (launch := plan.as_json()["launch"]):
            rows.append(("Command", _command(launch["env"], launch["argv"])))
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
    if settings.uses_loop:
        yield from _loop_rows(plan, run)
    else:
        yield "Output", short_path(run.folder)
    if run.resume:
        yield "Resume", f"from step {run.resume.step:,}, {short_path(run.resume.path)}"


def _loop_rows(plan: Plan, run: Run[Settings]) -> Iterator[tuple[str, str]]:
    settings, about = run.settings, plan.description
    masters = " with fp32 masters" if settings.precision != "fp32" else ""
    job = RunOptions.of(settings)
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
    yield (
        "Schedule",
        f"{units.counted(settings.max_steps, 'step')}; learning rate {settings.learning_rate:g}, "
        f"warm-up {settings.warmup_steps:g}, {describe_decay(settings)}",
    )
    every = f"every {units.counted(settings.save_steps, 'step')} and " * (settings.save_steps > 0)
    if best_flags(settings):
        every = every.replace(" and ", ", ") + "at each new best and "
    kept = job.keep_checkpoints
    keeping = f"; the last {kept} and the best are kept" if kept else "; all are kept"
    yield (
        "Output",
        f"{short_path(run.folder)}; a checkpoint {every}at the end{keeping * bool(every)}",
    )
    if best_flags(settings):
        yield "Best", _selection(settings)
    if writing := Writing.of(run, about):
        yield "Disk", str(writing)


def _selection(settings: Settings) -> str:
    job = RunOptions.of(settings)
    parts = [f"by held-out loss, every {units.counted(settings.eval_steps, 'step')}"]
    if patience := job.early_stopping_patience:
        parts.append(f"the run ends after {units.counted(patience, 'evaluation')} with no new best")
    parts.append(f"final/ is the {'best' if job.load_best_model_at_end else 'last'} step's")
    return "; ".join(parts)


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
    """Each value that differs from the recipe's, with its source. Profile values are counted."""
    values, profiles, lines = settings.model_dump(mode="json"), Counter[str](), []
    for name, source in plan.sources.items():
        if source.startswith("profile "):
            profiles[source] += 1
        elif source not in ("recipe", DEFAULT):
            value = values.get(name)
            is_unseen = isinstance(value, str) and (not value or "\n" in value)
            shown = f"{flag(name)} {repr(value) if is_unseen else as_typed(value)}"
            shown = as_flags({name: value})[0] if isinstance(value, bool) else shown
            lines.append(shown if source == "flag" else f"{shown}  ({source})")
    for source, count in profiles.items():
        lines.insert(0, f"{units.counted(count, 'setting')} by {source}; --print-config lists them")
    if lines:
        yield "Changed", "\n".join(lines)


def _command(env: Mapping[str, str], argv: Sequence[str]) -> str:
    """Short lines that a shell reads as one command. A flag stays beside its values."""
    pieces = [f"{name}={shlex.quote(text)}" for name, text in env.items()]
    for at, word in enumerate(map(shlex.quote, argv)):
        if at and not word.startswith("-") and len(pieces[-1]) + len(word) < _COMMAND_WIDTH:
            pieces[-1] += f" {word}"
        else:
            pieces.append(word)
    lines = pieces[:1]
    for at, piece in enumerate(pieces[1:], 1):
        if at == len(env) or len(lines[-1]) + len(piece) >= _COMMAND_WIDTH:
            lines.append(piece)
        else:
            lines[-1] += f" {piece}"
    return " \\\n".join(lines)
