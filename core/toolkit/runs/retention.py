"""Which checkpoints `--keep-checkpoints` keeps."""

from pathlib import Path

from toolkit.runs.checkpoints import Checkpoint, find_damage, list_checkpoints
from toolkit.runs.events import EventReader
from toolkit.support import files


class Retention:
    """The last `count` that are intact, and the intact one with the lowest held-out loss."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self._count = folder, count
        self._events = EventReader(folder)
        self._held_out: dict[int, float] = {}

    def prune(self, seen: int) -> None:
        """Those after the step `seen` neither go nor count: no observer has had them yet."""
        saved = [c for c in list_checkpoints(self._folder) if c.step <= seen] if self._count else []
        if len(saved) <= self._count:
            return
        self._read_losses()
        recent: list[Checkpoint] = []
        while saved and len(recent) < self._count:
            # A damaged one stays until it is older than all of these, for its owner to look at.
            if not find_damage((newest := saved.pop()).path):
                recent.append(newest)
        judged = [c for c in (*recent, *reversed(saved)) if c.step in self._held_out]
        judged.sort(key=lambda checkpoint: self._held_out[checkpoint.step])
        best = next((checkpoint for checkpoint in judged if not find_damage(checkpoint.path)), None)
        for checkpoint in saved:
            if checkpoint != best:
                files.remove_folder(checkpoint.path)

    def _read_losses(self) -> None:
        for event, _ in self._events.read():
            if event["event"] == "start":  # What came after this step was of other weights.
                self._held_out = {s: x for s, x in self._held_out.items() if s <= event["step"]}
            elif event["event"] == "eval" and event["loss"] is not None:
                self._held_out[event["step"]] = event["loss"]
