"""The one training loop. It imports no framework: the task does all the maths."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from toolkit.runs.best import EARLY_STOP
from toolkit.runs.checkpoints import checkpoint_path
from toolkit.runs.control import Stop
from toolkit.runs.events import Outcome, append_event
from toolkit.runs.run import Run
from toolkit.settings.common import Settings, best_flags
from toolkit.settings.schedule import learning_rate
from toolkit.support.findings import Finding, UserError
from toolkit.support.redaction import redact
from toolkit.training.saver import Saver
from toolkit.training.selection import Selection, held_out_of, no_held_out_data
from toolkit.training.task import MicroBatches, Tally, Task, Worker


def split_batch(
    samples: Sequence[int], micro_batch_size: int, rank: int, ranks: int
) -> MicroBatches:
    """One rank's micro-batches. All ranks get equally many, since each pass is a collective."""
    starts = range(rank * micro_batch_size, len(samples) + rank * micro_batch_size)
    return [samples[at : at + micro_batch_size] for at in starts[:: micro_batch_size * ranks]]


def share_of_step(task: Task, settings: Settings, step: int) -> MicroBatches:
    samples = task.train_samples(step)
    if (arranged := task.arrange_samples(samples)) is not None:
        return arranged
    size, ranks = settings.micro_batch_size, settings.data_parallel_size
    return split_batch(samples, size, task.data_rank, ranks)


class Loop:
    def __init__(
        self,
        run: Run[Settings],
        worker: Worker,
        task: Task,
        stop_request: Callable[[], Stop | None],
        progressed: Callable[[], None] = lambda: None,
    ) -> None:
        self._run, self._settings, self._worker, self._task = run, run.settings, worker, task
        self._stop_request, self._progressed = stop_request, progressed
        self._saver = Saver(run, worker, task)
        self._selection = Selection(run, worker, task) if best_flags(run.settings) else None
        self._first_step = run.resume.step if run.resume else 0
        self._step = self._saved_step = self._first_step

    def train(self) -> None:
        try:
            self._train()
        except Exception:
            self._saver.salvage()
            raise

    def _train(self) -> None:
        self._start()
        while not self._is_over():
            if reason := self._reason_to_stop():
                self._checkpoint()
                return self._finish(Outcome("stopped", self._step, reason))
            if self._step == 0:
                self._evaluate()
            self._step += 1
            if objection := self._train_step():
                self._checkpoint()
                return self._finish(Outcome("stopped", self._step, objection.code))
            self._progressed()
            self._saver.raise_if_failed()
            if self._step < self._settings.max_steps:
                self._save_and_evaluate()
        return self._complete()

    def _start(self) -> None:
        settings, selection, resume = self._settings, self._selection, self._run.resume
        if resume:
            self._task.load(resume.path)
        self._progressed()
        past = {"evaluations": selection.evaluations.as_json()} if selection and resume else {}
        sizes = {"world_size": self._worker.world_size, "max_steps": settings.max_steps}
        self._emit("start", **sizes, held_out=held_out_of(self._run, self._task), **past)
        self._report(self._task.startup_findings())
        if selection and resume:
            self._report(selection.take_findings())
            for checkpoint in selection.to_adopt():
                self._saver.adopt(checkpoint)
                self._progressed()
            if self._due(settings.eval_steps) and not selection.has_evaluated(self._step):
                self._evaluate()

    def _is_over(self) -> bool:
        stops_early = self._selection is not None and self._selection.should_stop
        return stops_early or self._step >= self._settings.max_steps

    def _save_and_evaluate(self) -> None:
        saves, evaluates = map(self._due, (self._settings.save_steps, self._settings.eval_steps))
        # Saving first keeps the step safe from a failing evaluation. But a selection saves by the
        # result, and its checkpoints record it.
        if evaluates and self._selection:
            self._evaluate()
            saves = saves or self._selection.is_best(self._step, self._saved_step)
        if saves:
            self._checkpoint(self._run.options.background_saves and not self._is_over())
        if evaluates and not self._selection:
            self._evaluate()

    def _complete(self) -> None:
        selection, more, is_written = self._selection, {}, False
        if selection and not selection.has_evaluated(self._step):
            self._evaluate()
        self._checkpoint()
        if not selection:
            self._evaluate()
        elif self._run.options.load_best_model_at_end:
            best, is_written = selection.choose(self._step)
            more["final_step"] = best
            self._report(selection.take_findings())
            self._progressed()
            if best != self._step and not is_written:
                self._task.load(checkpoint_path(self._run.folder, best))
                self._progressed()
        if not is_written:
            self._saver.final()
        reason = EARLY_STOP if self._step < self._settings.max_steps else "max_steps"
        self._finish(Outcome("completed", self._step, reason), **more)

    def _train_step(self) -> Finding | None:
        """Returns the task's error finding, if it asks to stop the run."""
        task, settings, step = self._task, self._settings, self._step
        began = time.perf_counter()
        rate = learning_rate(settings, step)
        total = self._sum(task.backward(step, share_of_step(task, settings, step)))
        # Divide once by the global target count, so the result is the same for any batch split.
        loss = total.loss / max(total.targets, 1)
        grad_norm = task.scale_gradients(1 / max(total.targets, 1))
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            fix = "Lower --learning-rate, and check the data and the initial weights."
            if settings.precision == "fp16":
                fix += " A model that was trained in bf16 may overflow fp16: use bf16 or fp32."
            raise UserError(
                f"Step {step} has loss {loss} and gradient norm {grad_norm}, and was not applied.",
                fix,
                code="non-finite",
            )
        task.update(rate)
        findings = task.review(step, loss)
        if findings or step in (1, settings.max_steps) or self._due(settings.logging_steps):
            memory = max(peak for (peak,) in task.exchange([task.peak_memory_bytes()]))
            seconds = time.perf_counter() - began
            self._emit(
                "metrics",
                loss=loss,
                lr=rate,
                grad_norm=grad_norm,
                tokens=total.tokens,
                step_seconds=seconds,
                tokens_per_second=total.tokens / seconds,
                peak_memory_bytes=int(memory),
                **task.metrics("metrics", loss),
            )
        self._report(findings)
        return next((finding for finding in findings if finding.severity == "error"), None)

    def _report(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            self._emit("finding", **{**asdict(finding), "message": redact(finding.message)})

    def _evaluate(self) -> None:
        samples, size = self._task.eval_samples(), self._settings.global_batch_size
        totals = []
        for start in range(0, len(samples), size):
            batch = self._split(samples[start : start + size])
            totals.append(self._sum(self._task.evaluate(batch)))
            self._progressed()
        if targets := sum(total.targets for total in totals):
            loss = sum(total.loss for total in totals) / targets
            self._emit("eval", loss=loss, **self._task.metrics("eval", loss))
            if self._selection:
                self._selection.add(self._step, loss)
        elif self._selection:
            raise no_held_out_data()

    def _checkpoint(self, background: bool = False) -> None:
        self._saver.wait()
        if self._saved_step != self._step:
            self._progressed()
            facts = self._selection.facts() if self._selection else {}
            self._saver.checkpoint(self._step, background, facts)
            self._saved_step = self._step
            self._progressed()

    def _reason_to_stop(self) -> str | None:
        """The same answer on every worker, whichever of them was asked to stop."""
        requests = [int(code) for (code,) in self._task.exchange([self._stop_request() or 0])]
        if any(requests):
            return Stop(min(filter(None, requests))).reason
        reached = self._step == self._settings.stop_at_step and self._step > self._first_step
        return "stop_at_step" if reached else None

    def _split(self, samples: Sequence[int]) -> MicroBatches:
        size, ranks = self._settings.micro_batch_size, self._settings.data_parallel_size
        return split_batch(samples, size, self._task.data_rank, ranks)

    def _sum(self, tally: Tally) -> Tally:
        shares = self._task.exchange([tally.loss, tally.targets, tally.tokens])
        loss, targets, tokens = (sum(column) for column in zip(*shares, strict=True))
        return Tally(loss, int(targets), int(tokens))

    def _due(self, interval: int) -> bool:
        return interval > 0 and self._step % interval == 0

    def _finish(self, outcome: Outcome, **more: int) -> None:
        self._emit("finish", **asdict(outcome), **more)
        self._task.exchange([0])  # Other nodes' drivers read the outcome once their workers end.

    def _emit(self, event: str, **fields: Any) -> None:
        if self._worker.rank == 0:
            append_event(self._run.folder, event, **{"step": self._step, **fields})
