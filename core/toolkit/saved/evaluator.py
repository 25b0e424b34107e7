"""The process of `toolkit eval`: one worker that loads a saved model as a resume would."""

import gc
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from toolkit.runs.changes import changed_inputs
from toolkit.runs.run import Run, merged
from toolkit.saved.comparison import OF_BASE, adopted
from toolkit.saved.model import SavedModel
from toolkit.saved.opening import Opened, open_saved, refuse_if_damaged
from toolkit.settings.common import Settings
from toolkit.settings.compiling import compiles
from toolkit.support.findings import UserError
from toolkit.support.redaction import redact
from toolkit.training.loop import split_batch
from toolkit.training.task import Task, Worker
from toolkit.training.worker import engine_context

_PROGRESS_SECONDS = 10


class _Measured(NamedTuple):
    figures: dict[str, Any]
    objective: type[Task]
    tokens: str | None  # The data's fingerprint.


def evaluate(
    name: str,
    data: str | None,
    answers: int,
    changes: dict[str, Any],
    scratch: str,
    others: Sequence[tuple[str, str | None]] = (),
) -> dict[str, Any]:
    """Returns the metrics by name, with those of `others` as a list under "compared".

    Each of `others` is a name to show, and a path or None for the base model. The plugins are given
    a folder in `scratch` as the run folder.
    """
    opened = open_saved(name)
    rivals = [
        adopted(open_saved(path) if path else None, opened, scratch, partial(_say_of, shown))
        for shown, path in others
    ]
    own = opened if opened.saved.run else adopted(opened, None, scratch, _say)
    first = _measure(own, data, answers, changes, scratch, is_adopted=own is not opened)
    compared = []
    for (shown, path), rival in zip(others, rivals, strict=True):
        _say(f"Evaluating {shown}")
        # A fine-tune's scores come with its base model's, so the base need not answer again.
        known = {} if path else _of_the_base(first.figures)
        other = _measure(rival, data, 0 if known else answers, changes, scratch, is_adopted=True)
        compared.append({**other.figures, **known, "not_comparable": _difference(first, other)})
    return {**first.figures, "compared": compared} if others else first.figures


def _measure(
    opened: Opened,
    data: str | None,
    answers: int,
    changes: dict[str, Any],
    scratch: str,
    is_adopted: bool,
) -> _Measured:
    alone = {"nproc": 1, "nnodes": 1, "node_rank": 0, "output_dir": mkdtemp(dir=scratch)}
    if opened.saved.run and compiles(opened.saved.run.settings):
        alone["torch_compile"] = False  # Only training runs the compiled layers.
    run = _prepare(opened, data, {**alone, **changes})
    if not (data or is_adopted) and _has_other_data(opened.saved, run):
        _say("The data has changed since this model was saved, so the loss may not be the run's.")
    worker = Worker(0, 1, 0, "cpu" if run.settings.device == "cpu" else f"{run.settings.device}:0")
    gc.collect()  # An earlier model may still be in memory.
    with engine_context(run, worker):
        figures, objective = _held_out(opened, run, worker)
    gc.collect()  # A plugin may load the model again.
    scores = answers and opened.call(
        "score_answers", saved=opened.saved, run=run, count=answers, say=_say
    )
    return _Measured({**figures, **(scores or {})}, objective, run.prepared.get("data_fingerprint"))


def _of_the_base(figures: dict[str, Any]) -> dict[str, Any]:
    own = {name: figures[OF_BASE + name] for name in figures if OF_BASE + name in figures}
    return own and {"answers": figures.get("answers"), **own}


def _difference(first: _Measured, other: _Measured) -> str | None:
    """Why the two losses cannot be compared."""
    if first.objective is not other.objective:
        return "the run's recipe has a loss of its own"
    if first.tokens != other.tokens:
        return "it is a mean over other tokens"
    return None


def _prepare(opened: Opened, data: str | None, changes: dict[str, Any]) -> Run[Settings]:
    saved, (hooks,) = opened.saved, opened.candidates
    assert saved.run
    run = replace(saved.run, settings=saved.run.settings.model_copy(update=changes))
    adapted = opened.call("prepare_evaluation", saved=saved, run=run, data=data, say=_say)
    if data and not adapted:
        fix = "Drop --data. A plugin offers it through the hook prepare_evaluation."
        raise UserError(f"{run.recipe} evaluates only on its own held-out data.", fix)
    if not (adapted or run.resume):
        message = f"{run.recipe} is evaluated from a checkpoint, and {saved.path} has no whole one."
        raise UserError(message, "Name one under the run's checkpoints/.")
    run = adapted or replace(run, prepared={})
    if run.resume:
        refuse_if_damaged(run.resume.path)
    if "data_fingerprint" not in run.prepared:
        for _, prepare in reversed(list(hooks.each("prepare"))):
            with opened.blaming(hooks, "prepare"):
                for result in prepare(run=run, say=_say):
                    run = replace(run, prepared=merged(run.prepared, result))
    return run


def _has_other_data(saved: SavedModel, run: Run[Settings]) -> bool:
    assert saved.run
    then = saved.run.prepared
    if checkpoint := saved.run.resume:
        then = {**checkpoint.prepared, "data_fingerprint": checkpoint.data_fingerprint}
    is_same = then.get("data_fingerprint") == run.prepared.get("data_fingerprint")
    return "data" in changed_inputs(then, run.prepared) or not is_same


def _held_out(
    opened: Opened, run: Run[Settings], worker: Worker
) -> tuple[dict[str, float], type[Task]]:
    model = opened.call("build_model", run=run, worker=worker)
    objective = opened.call("build_objective", run=run)
    task = opened.call("build_task", run=run, worker=worker, model=model, objective=objective)
    if not isinstance(task, Task):
        fix = "A recipe that starts another trainer is evaluated with that trainer's tools."
        raise UserError(f"No plugin's build_task returned a toolkit.Task for {run.recipe}.", fix)
    with opened.blaming(opened.candidates[0], "build_task"):
        for finding in task.startup_findings():
            if finding.severity != "info":
                _say(finding.message)
        if not (samples := task.eval_samples()):
            raise UserError("There is no held-out data.", "Give some with --data FILE.")
        if run.resume:
            _load(task, run.settings, run.resume.path)
        size, total, targets, shown = run.settings.global_batch_size, 0.0, 0, time.monotonic()
        for start in range(0, len(samples), size):
            if time.monotonic() > shown + _PROGRESS_SECONDS:
                _say(f"Evaluated {start:,} of {len(samples):,} samples")
                shown = time.monotonic()
            batch = samples[start : start + size]
            tally = task.evaluate(split_batch(batch, run.settings.micro_batch_size, 0, 1))
            total, targets = total + tally.loss, targets + tally.targets
        if not targets:
            raise UserError("The held-out data has nothing to predict.", "Give more with --data.")
        own = task.metrics("eval", total / targets)
    return {"loss": total / targets, "samples": len(samples), "targets": targets, **own}, type(task)


def _load(task: Task, settings: Settings, checkpoint: Path) -> None:
    if settings.engine != "torch":
        return task.load(checkpoint)
    from toolkit.training.torch.weights import load_for_evaluation

    return load_for_evaluation(task, checkpoint)


def _say_of(model: str, line: str) -> None:
    _say(f"{model}: {line}")


def _say(line: str) -> None:
    print(redact(line), file=sys.stderr, flush=True)
