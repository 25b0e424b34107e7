"""The process of `toolkit eval`: one worker that loads a saved model as a resume would."""

import gc
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.runs.changes import changed_inputs
from toolkit.runs.run import Run, merged
from toolkit.saved.opening import Opened, open_saved, refuse_if_damaged
from toolkit.settings.common import Settings
from toolkit.settings.compiling import compiles
from toolkit.support.findings import UserError
from toolkit.support.redaction import redact
from toolkit.training.loop import split_batch
from toolkit.training.task import Task, Worker
from toolkit.training.worker import engine_context

_PROGRESS_SECONDS = 10


def evaluate(
    name: str, data: str | None, answers: int, changes: dict[str, Any], scratch: str
) -> dict[str, Any]:
    """Returns the metrics by name. The plugins are given `scratch` as the run folder."""
    opened = open_saved(name)
    alone = {"nproc": 1, "nnodes": 1, "node_rank": 0, "output_dir": scratch}
    if opened.saved.run and compiles(opened.saved.run.settings):
        alone["torch_compile"] = False  # Only training runs the compiled layers.
    run = _prepare(opened, data, {**alone, **changes})
    worker = Worker(0, 1, 0, "cpu" if run.settings.device == "cpu" else f"{run.settings.device}:0")
    with engine_context(run, worker):
        figures = _held_out(opened, run, worker)
    gc.collect()  # A plugin may load the model again.
    scores = answers and opened.call(
        "score_answers", saved=opened.saved, run=run, count=answers, say=_say
    )
    return {**figures, **(scores or {})}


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
    then = saved.run.prepared
    if checkpoint := saved.run.resume:
        then = {**checkpoint.prepared, "data_fingerprint": checkpoint.data_fingerprint}
    is_same = then.get("data_fingerprint") == run.prepared.get("data_fingerprint")
    if not data and ("data" in changed_inputs(then, run.prepared) or not is_same):
        _say("The data has changed since this model was saved, so the loss may not be the run's.")
    return run


def _held_out(opened: Opened, run: Run[Settings], worker: Worker) -> dict[str, float]:
    model = opened.call("build_model", run=run, worker=worker)
    task = opened.call("build_task", run=run, worker=worker, model=model)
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
    return {"loss": total / targets, "samples": len(samples), "targets": targets, **own}


def _load(task: Task, settings: Settings, checkpoint: Path) -> None:
    if settings.engine != "torch":
        return task.load(checkpoint)
    from toolkit.training.torch.weights import load_for_evaluation

    return load_for_evaluation(task, checkpoint)


def _say(line: str) -> None:
    print(redact(line), file=sys.stderr, flush=True)
