"""Follows a Megatron or MindSpeed trainer through its log and its saves."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from toolkit.runs.checkpoints import Checkpoint, checkpoint_path
from toolkit.runs.events import Event
from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.support import files

_TRACKER = "latest_checkpointed_iteration.txt"
_ITERATION = re.compile(r"\biteration +(\d+)/ *(\d+) \|")
_VALIDATION = re.compile(
    r"validation loss at iteration +(\d+)(?: on validation set)? \|.*?lm loss value: *([^\s|]+)"
)


class MegatronWatcher:
    """Turns what a Megatron or MindSpeed trainer logs and saves into the run's events.

    Make it before the trainer starts. `log` is the last rank's, and `saves` is the folder given to
    `--save`. `tokens` is the token count of one step. `accept` may refuse an `iter_*` folder that
    the tracker file calls complete.

    Attributes:
        step: The last step that was logged.
        max_steps: The run's length, once a step has been logged.
        checkpoint: The newest checkpoint: the one resumed from, until a save is complete.
    """

    def __init__(
        self,
        run: Run[Settings],
        log: Path,
        saves: Path | None,
        *,
        tokens: int | None = None,
        accept: Callable[[Path], bool] = Path.is_dir,
    ) -> None:
        self._run, self._log, self._saves = run, _Follower(log), saves
        self._tokens, self._accept = tokens, accept
        self._evaluated: set[int] = set()
        self.step = run.resume.step if run.resume else 0
        self.max_steps: int | None = None
        self.checkpoint: Checkpoint | None = run.resume

    def poll(self) -> Iterator[dict[str, Any]]:
        """New `metrics`, `eval` and `checkpoint` events. Saves are hard-linked into the run."""
        for event in filter(None, map(self._parse, self._log.lines())):
            self.step = event["step"]
            if event["event"] == "metrics" or self.step not in self._evaluated:
                yield event
            if event["event"] == "eval":
                self._evaluated.add(self.step)
        for step, folder in self._new_saves():
            partial = files.partial_path(checkpoint_path(self._run.folder, step))
            # Not moved: MindSpeed still sets the files' permissions later.
            shutil.copytree(folder, partial / folder.name, copy_function=_link)
            (partial / _TRACKER).write_text(str(step))
            self.checkpoint = self._run.add_checkpoint(step, partial)
            path = str(self.checkpoint.path.relative_to(self._run.folder))
            yield {"event": "checkpoint", "step": step, "path": path}

    def _new_saves(self) -> list[tuple[int, Path]]:
        """The tracker file is written after all ranks have saved, and starts empty."""
        if self._saves is None:
            return []
        try:
            latest = int((self._saves / _TRACKER).read_bytes())
        except (OSError, ValueError):
            return []
        known = self.checkpoint.step if self.checkpoint else 0
        folders = (path for path in self._saves.glob("iter_*") if path.name[5:].isdecimal())
        found = sorted((int(path.name[5:]), path) for path in folders)
        return [(at, path) for at, path in found if known < at <= latest and self._accept(path)]

    def _parse(self, line: str) -> Event | None:
        if match := _VALIDATION.search(line):
            return {"event": "eval", "step": int(match[1]), "loss": _number(match[2])}
        if not (match := _ITERATION.search(line)):
            return None
        self.max_steps, tokens = int(match[2]), self._tokens
        pairs = (field.partition(":") for field in line[match.end() :].split("|"))
        fields = {name.strip(): _number(value) for name, _, value in pairs}
        seconds = (fields.get("elapsed time per iteration (ms)") or 0) / 1000
        return {
            "event": "metrics",
            "step": int(match[1]),
            "loss": fields.get("lm loss", fields.get("loss")),
            "lr": fields.get("learning rate"),
            "grad_norm": fields.get("grad norm"),
            "tokens": tokens,
            "step_seconds": seconds or None,
            "tokens_per_second": tokens / seconds if tokens and seconds else None,
            "peak_memory_bytes": None,
        }


class _Follower:
    """Tails a file, returning only complete new lines. msrun truncates it at each launch."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._inode, self._offset = self._identity()

    def lines(self) -> list[str]:
        inode, size = self._identity()
        if inode != self._inode or size < self._offset:
            self._inode, self._offset = inode, 0
        if size == self._offset:
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            text = file.read()
        # A progress bar ends its lines with a carriage return alone, and must not pile up here.
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        self._offset += end
        return text[:end].decode(errors="replace").splitlines()

    def _identity(self) -> tuple[int, int]:
        try:
            status = self._path.stat()
        except OSError:
            return 0, 0
        return status.st_ino, status.st_size


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one with no hard links.
        shutil.copyfile(source, target)
