"""`--rehearse`, as the driver sees it. The tracing is in `rehearsal_worker.py`."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from toolkit.planning.capacity import Room, needed_bytes
from toolkit.plugins.values import Description
from toolkit.runs.folder import RUN_FILE
from toolkit.runs.run import Run, write_run_file
from toolkit.settings.common import Settings
from toolkit.support.findings import Finding, UserError
from toolkit.support.probe import run_probe

_TRACER = "toolkit.planning.rehearsal_worker:rehearse"


class RankTrace(BaseModel):
    """The traced step of `rank`, which represents all ranks up to `last_rank`."""

    rank: int
    last_rank: int
    peak_bytes: int | None = None
    """Tensor memory only. None if part of the step could not be traced."""
    parts: dict[str, int] = {}
    traced: list[str] = []


class Rehearsal(BaseModel):
    ranks: list[RankTrace] = []
    stood_in: list[str] = []
    not_traced: list[str] = []
    findings: list[Finding] = []

    def add(self, other: "Rehearsal") -> None:
        for name in Rehearsal.model_fields:
            mine = getattr(self, name)
            for entry in getattr(other, name):
                mine += [] if entry in mine else [entry]

    def judge(self, settings: Settings, room: Room | None) -> Iterator[Finding]:
        peak = max((rank.peak_bytes or 0 for rank in self.ranks), default=0)
        traced = Description(peak_memory_parts={"tensors": peak})
        if room and (needed := needed_bytes(settings, traced)):
            yield from room.judge(needed, "The rehearsed step")


def rehearse(run: Run[Settings], plugin: str, description: Description) -> Rehearsal:
    if run.settings.engine != "torch":
        message = f"--rehearse traces the torch engine, and this run's is {run.settings.engine}."
        raise UserError(message, "Drop it, or pass --engine torch.", code="rehearsal")
    firsts, whole = sorted({0, *description.rehearsal_ranks}), Rehearsal()
    # One micro-batch per pipeline stage, plus one that accumulates onto existing gradients.
    settings, passes = run.settings, len(firsts) + 1
    with TemporaryDirectory(prefix="toolkit-") as scratch:
        settings = settings.model_copy(update={"output_dir": scratch})
        write_run_file(Run(run.recipe, settings, run.profile, run.given), plugin)
        question = str(Path(scratch, RUN_FILE)), description.rehearsal_stand_ins, passes
        # One process per rank, since torch's caches would carry one rank's meshes to the next.
        for first, end in pairwise([*firsts, settings.world_size]):
            try:
                whole.add(Rehearsal(**run_probe(_TRACER, *question, first, end - 1)))
            except UserError as error:
                raise UserError(f"The rehearsal failed: {error}", code="rehearsal") from None
    whole.not_traced.append("evaluation, saving, and the task's review after a step")
    return whole
