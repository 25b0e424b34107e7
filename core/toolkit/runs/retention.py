"""Which checkpoints `--keep-checkpoints` keeps."""

from pathlib import Path

from toolkit.runs.checkpoints import Checkpoint, find_damage, list_checkpoints
from toolkit.runs.events import EventReader
from toolkit.support import files


class Retention:
    """Keeps the last `count` intact checkpoints, and the intact one with the lowest eval loss."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self._count = folder, count
        self._events = EventReader(folder)
        self._held_out: dict[int, float] = {}

    def prune(self, seen: int) -> None:
        """Checkpoints after step `seen` await the observers, and are not pruned or counted."""
        saved = [c for c in list_checkpoints(self._folder) if c.step <= seen] if self._count else []
        if len(saved) <= self._count:
            return
        self._read_losses()
        recent: list[Checkpoint] = []
        while saved and len(recent) < self._count:
            # A damaged checkpoint is kept for inspection until `count` intact ones are newer.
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
            if event["event"] == "start":  # A resume supersedes the losses after its step.
                self._held_out = {s: x for s, x in self._held_out.items() if s <= event["step"]}
            elif event["event"] == "eval" and event["loss"] is not None:
                self._held_out[event["step"]] = event["loss"]
