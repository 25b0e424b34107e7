"""A worker process: `python -m toolkit.training.worker RUN/run.json`."""

import faulthandler
import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from toolkit.plugins.registry import Registry
from toolkit.runs.control import NODE_VARIABLE, Control, Stop, WorkerState, rank_log
from toolkit.runs.presence import Pulse
from toolkit.runs.run import Run, missing_secrets, read_run_file, restore_run
from toolkit.runs.signals import STACK_SIGNAL, Signals
from toolkit.settings.common import RunOptions, Settings, is_fp16
from toolkit.support.findings import UserError
from toolkit.support.probe import IMPORT_THRESHOLD
from toolkit.support.redaction import redact
from toolkit.training.diagnosis import diagnose
from toolkit.training.external import run_trainer
from toolkit.training.loop import Loop
from toolkit.training.task import Task, Worker

_REPORT_SECONDS = 3  # For the driver to see a failure.
_PROGRESS_SECONDS = 0.2  # The least time between two marks of progress.


def main(run_file: Path) -> None:
    # A scheduler signals every process of a job, so a worker treats a signal as a stop request too.
    signals = Signals()
    rank = int(os.environ.get("RANK", 0))
    _log_to(rank_log(run_file.parent, rank))
    node_rank = int(os.environ.get(NODE_VARIABLE, 0))
    control = Control(run_file.parent, node_rank)
    control.enrol(rank)
    settings = None
    with _reporting_failure(control, rank, lambda: settings):
        stored, registry = read_run_file(run_file), Registry.discover()
        recipe = registry.find_stored(stored)
        run = restore_run(run_file, stored, recipe.settings, node_rank)
        if missing := [*missing_secrets(run)]:
            raise UserError.of(missing)
        settings, hooks = run.settings, registry.hooks_for(recipe)
        Pulse(control, _orphan_timer(control, RunOptions.of(settings).hang_timeout))
        worker = _identify(run.settings, rank)

        def stop_request() -> Stop | None:
            return next(iter(signals.received), control.stop_request())

        if not settings.uses_loop:
            run_trainer(run, worker, hooks, control, stop_request, _progress_marker(control, rank))
            return control.report(WorkerState(rank, "done"))
        thresholds = gc.get_threshold()
        gc.set_threshold(IMPORT_THRESHOLD)
        with engine_context(run, worker):
            model = hooks.call.build_model(run=run, worker=worker)
            # Freeze, or each full GC walks the libraries' objects while the other ranks wait.
            gc.collect()
            gc.freeze()
            gc.set_threshold(*thresholds)
            objective = hooks.call.build_objective(run=run)
            task = hooks.call.build_task(run=run, worker=worker, model=model, objective=objective)
            if not isinstance(task, Task):
                raise UserError(
                    f"No plugin's build_task returned a toolkit.Task for {run.recipe}.",
                    "Implement build_task, or make the recipe extend one that does.",
                )
            if is_fp16(settings) and not task.scales_loss:
                message = f"{run.recipe} has no loss scaling, which --precision fp16 needs."
                raise UserError(message, "Pass --precision bf16, or fp32.")
            # Again, since an engine may have installed its own handlers meanwhile.
            faulthandler.unregister(STACK_SIGNAL)
            faulthandler.register(STACK_SIGNAL)
            Loop(run, worker, task, stop_request, _progress_marker(control, rank)).train()
            control.report(WorkerState(rank, "done"))


def _identify(settings: Settings, rank: int) -> Worker:
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size != settings.world_size:
        raise UserError(
            f"The launcher set WORLD_SIZE to {world_size}; the plan has {settings.world_size}.",
            "Make build_launcher start --nproc workers on each of --nnodes nodes.",
        )
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = "cpu" if settings.device == "cpu" else f"{settings.device}:{local_rank}"
    return Worker(rank, world_size, local_rank, device)


def engine_context(run: Run[Settings], worker: Worker) -> AbstractContextManager[None]:
    if run.settings.engine != "torch":
        return nullcontext()
    from toolkit.training.torch.distributed import process_group, set_numerics

    set_numerics(run.settings)
    return process_group(worker, run.settings.seed)


def _progress_marker(control: Control, rank: int) -> Callable[[], None]:
    due = 0.0

    def mark() -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _PROGRESS_SECONDS
            control.mark_progress(rank)

    return mark


def _orphan_timer(control: Control, seconds: float) -> Callable[[], None]:
    """Exit if the driver is dead and this worker hangs, since nothing else would kill it."""
    armed_at = None

    def check() -> None:
        nonlocal armed_at
        if seconds and control.has_driver() is False and armed_at != control.progress():
            armed_at = control.progress()
            faulthandler.dump_traceback_later(seconds, exit=True)

    return check


def _log_to(log: Path) -> None:
    """Redirect the descriptors themselves, to catch what NCCL and other native code print."""
    log.parent.mkdir(exist_ok=True)
    with log.open("ab") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    sys.stdout = sys.stderr  # Line-buffered, so that a kill loses nothing.
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)


@contextmanager
def _reporting_failure(
    control: Control, rank: int, settings: Callable[[], Settings | None]
) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        try:
            findings = diagnose(error, control.folder, settings())
            errors = [(redact(finding.message), redact(finding.fix)) for finding in findings]
            # The log comes first: the driver kills every worker as soon as it sees the report.
            with suppress(OSError):
                print(redact(traceback.format_exc()), flush=True)
            control.report(WorkerState(rank, "failed", errors, findings[0].code))
            # Delay the exit: the launcher would kill the peers, and their deaths would be blamed.
            time.sleep(_REPORT_SECONDS)
        finally:
            os._exit(1)  # An orderly exit could wait for ever on peers that are in a collective.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
