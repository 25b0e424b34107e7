"""The loop's decisions for `--early-stopping-patience` and `--load-best-model-at-end`.

Each checkpoint records the evaluations so far, so a resume decides as an unbroken run would. Rank 0
decides for all, since other nodes may have a stale view of the run folder.
"""

from pathlib import Path
from typing import Any

from toolkit.runs.best import Evaluations
from toolkit.runs.changes import changed_data
from toolkit.runs.checkpoints import (
    Checkpoint,
    checkpoint_path,
    find_damage,
    list_checkpoints,
)
from toolkit.runs.events import final_step
from toolkit.runs.folder import FINAL
from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.support.findings import Finding, UserError
from toolkit.training.task import Task, Worker


def no_held_out_data() -> UserError:
    return UserError(
        "--early-stopping-patience and --load-best-model-at-end go by the held-out loss, "
        "and this run has no held-out data.",
        "Hold some data out, or drop those flags.",
        code="best",
    )


def held_out_of(run: Run[Settings], task: Task) -> dict[str, Any]:
    """Two held-out losses are comparable if this is the same for both."""
    return {"samples": len(task.eval_samples()), "data": run.prepared.get("data_fingerprint")}


class Selection:
    def __init__(self, run: Run[Settings], worker: Worker, task: Task) -> None:
        self._run, self._task, self._leads = run, task, worker.rank == 0
        self._held_out = held_out_of(run, task)
        if not self._held_out["samples"]:
            raise no_held_out_data()
        self._findings: list[Finding] = []
        self.evaluations = self._inherit(run.resume) if run.resume else Evaluations()
        self.should_stop = self._is_exhausted()

    def facts(self) -> dict[str, Any]:
        """What a checkpoint's manifest records."""
        return {"evaluations": self.evaluations.as_json(), "held_out": self._held_out}

    def to_adopt(self) -> list[Checkpoint]:
        """For a resume into another folder: the best checkpoint so far, and the one resumed.

        Without the second, a restart would take the best one for the latest.
        """
        resume = self._run.resume
        if not (self._leads and resume) or checkpoint_path(self._run.folder, resume.step).exists():
            return []
        for step in self.evaluations.ranked():
            if step == resume.step:
                break
            beside = Checkpoint(step, resume.path.with_name(checkpoint_path(Path(), step).name))
            if not beside.damage() and self._is_of_this_run(beside):
                return [beside, resume]
        return [resume]

    def has_evaluated(self, step: int) -> bool:
        return bool(self._agreed(step in self.evaluations.losses))

    def take_findings(self) -> list[Finding]:
        taken, self._findings = self._findings, []
        return taken

    def add(self, step: int, loss: float) -> None:
        self.evaluations.add(step, loss)
        self.should_stop = self._is_exhausted()

    def is_best(self, step: int, last_saved: int) -> bool:
        """Whether `step` beats every checkpoint. That of `last_saved` may still be on its way."""
        saved = list_checkpoints(self._run.folder) if self._leads else []
        rivals = {step, last_saved, *(checkpoint.step for checkpoint in saved)}
        return bool(self._agreed(self.evaluations.ranked(rivals)[:1] == [step]))

    def choose(self, last: int) -> tuple[int, bool]:
        """The best step whose weights remain, or else `last`, and whether only final/ has them."""
        folder, ranked = self._run.folder, self.evaluations.ranked() if self._leads else []
        in_final = final_step(folder) if self._leads and (folder / FINAL).is_dir() else None

        def is_intact(step: int) -> bool:
            return not find_damage(checkpoint_path(folder, step))

        chosen = self._agreed(next((s for s in ranked if s == in_final or is_intact(s)), last))
        is_only_in_final = bool(self._agreed(chosen == in_final and not is_intact(chosen)))
        if ranked[:1] != [chosen]:
            problem = (
                f"The checkpoint of the best step, {ranked[0]:,}, is missing or damaged."
                if ranked
                else "No evaluation gave a finite loss."
            )
            message = f"{problem} final/ holds step {chosen:,}."
            self._findings.append(Finding("warning", "best", message))
        return chosen, is_only_in_final

    def _inherit(self, resume: Checkpoint) -> Evaluations:
        if not self._leads:
            return Evaluations()
        earlier = Evaluations.of_checkpoint(resume)
        if earlier.held_out in (None, self._held_out) and not any(changed_data(self._run)):
            return earlier
        message = "The data or the number of held-out samples differs from the checkpoint's."
        fix = "Earlier held-out losses are not comparable, so the best and the patience start anew."
        self._findings.append(Finding("warning", "best", message, fix))
        return Evaluations()

    def _is_of_this_run(self, checkpoint: Checkpoint) -> bool:
        """A folder of copies may hold another run's checkpoint under the same name."""
        ours = self.evaluations.losses[checkpoint.step]
        return Evaluations.of_checkpoint(checkpoint).losses.get(checkpoint.step, ours) == ours

    def _is_exhausted(self) -> bool:
        patience = self._run.options.early_stopping_patience
        return bool(self._agreed(self.evaluations.exhaust(patience)))

    def _agreed(self, mine: int) -> int:
        return int(self._task.exchange([float(mine)])[0][0])
