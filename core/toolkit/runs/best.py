"""A run's held-out losses, and which of its checkpoints is the best by them.

Step 0 is a baseline and never the best: it has no checkpoint, and the loss often rises above it
during warm-up.
"""

import math
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from toolkit.runs.checkpoints import Checkpoint, checkpoint_path, list_checkpoints, read_manifest
from toolkit.runs.events import Event, final_step, milestones
from toolkit.runs.folder import FINAL

EARLY_STOP = "early_stopping"  # The reason in the `finish` event.


class Evaluations:
    """The held-out loss by step. A loss that is not finite is held as infinity."""

    def __init__(self, pairs: Any = ()) -> None:
        self.losses: dict[int, float] = {}
        self.held_out: Any = None
        """What they were measured on, if the run logged that."""
        with suppress(TypeError, ValueError):  # One edited file must not break `toolkit runs`.
            for step, loss in pairs:
                self.add(step, loss)

    @classmethod
    def of_run(cls, folder: Path) -> Self:
        found = cls()
        for event in milestones(folder):
            found.follow(event)
        return found

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Those up to its step: as it recorded them, or else as its run logged them."""
        if "evaluations" in (manifest := read_manifest(checkpoint.path)):
            found = cls(manifest["evaluations"])
            found.held_out = manifest.get("held_out")
            return found
        folder = checkpoint.path.parent.parent
        is_in_its_run = checkpoint.path == checkpoint_path(folder, checkpoint.step)
        found = cls.of_run(folder) if is_in_its_run else cls()
        found.drop_after(checkpoint.step)
        return found

    def add(self, step: Any, loss: Any) -> None:
        if isinstance(step, int):
            is_finite = isinstance(loss, int | float) and abs(loss) < 1e300
            self.losses[step] = loss if is_finite else math.inf

    def follow(self, event: Event) -> None:
        if event["event"] == "eval":
            self.add(event.get("step"), event.get("loss"))
        elif event["event"] == "start":
            before, self.held_out = self.held_out, event.get("held_out")
            if "evaluations" in event:
                self.losses = Evaluations(event["evaluations"]).losses
            elif before not in (None, self.held_out):
                self.losses = {}  # Losses on other data are not comparable.
            elif isinstance(event.get("step"), int):
                self.drop_after(event["step"])  # A resume supersedes them.

    def drop_after(self, last: int) -> None:
        self.losses = {step: loss for step, loss in self.losses.items() if step <= last}

    def as_json(self) -> list[tuple[int, float | None]]:
        return [(s, loss if loss < math.inf else None) for s, loss in sorted(self.losses.items())]

    def ranked(self, among: Container[int] | None = None) -> list[int]:
        """The steps with a finite loss, best first. Of equal ones, the earliest is the best."""
        steps = (step for step, loss in self.losses.items() if step and loss < math.inf)
        eligible = (step for step in steps if among is None or step in among)
        return sorted(eligible, key=lambda step: (self.losses[step], step))

    def exhaust(self, patience: int) -> bool:
        """Whether `patience` evaluations have followed the best one. 0 is never exhausted."""
        best = next(iter(self.ranked()), 0)
        return 0 < patience <= sum(step > best for step in self.losses)


@dataclass(frozen=True)
class Best:
    """Of the weights that a run folder still holds, those with the lowest held-out loss."""

    step: int
    path: Path
    in_final: bool
    evaluations: Evaluations

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        try:
            evaluations = Evaluations.of_run(folder)
            final = final_step(folder) if (folder / FINAL).is_dir() else None
            paths = {final: folder / FINAL} if isinstance(final, int) else {}
            paths |= {saved.step: saved.path for saved in list_checkpoints(folder)}
        except OSError:
            return None
        steps = evaluations.ranked(paths)
        return cls(steps[0], paths[steps[0]], steps[0] == final, evaluations) if steps else None

    @property
    def loss(self) -> float:
        return self.evaluations.losses[self.step]

    @property
    def last_is_worse(self) -> bool:
        losses = self.evaluations.losses
        return losses[max(losses)] > self.loss

    def remarks(self) -> Iterator[str]:
        """What someone who picks a model should know, as sentences."""
        losses, lowest = self.evaluations.losses, self.evaluations.ranked()[0]
        if self.last_is_worse:
            last = max(losses)
            figure = f"{losses[last]:.4f}" if losses[last] < math.inf else "not finite"
            yield f"The last evaluation, at step {last:,}, is worse: {figure}."
        if losses[lowest] < self.loss:
            yield f"Step {lowest:,} was better, at {losses[lowest]:.4f}, but has no checkpoint."
        if losses.get(0, math.inf) < self.loss:
            yield f"The model was better before training, at {losses[0]:.4f}."
