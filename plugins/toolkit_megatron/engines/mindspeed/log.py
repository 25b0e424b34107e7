"""Parses MindSpeed's log lines into the toolkit's events."""

import re
from pathlib import Path
from typing import Any

_ITERATION = re.compile(r"\biteration +(\d+)/ *\d+ \|")
_VALIDATION = re.compile(
    r"validation loss at iteration +(\d+)(?: on validation set)? \|.*?lm loss value: *([^\s|]+)"
)
_TRACEBACK = "Traceback (most recent call last):"
_TAIL_BYTES = 1 << 16


class Follower:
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
            whole = file.read().rpartition(b"\n")
        self._offset += len(whole[0] + whole[1])
        return whole[0].decode(errors="replace").splitlines()

    def _identity(self) -> tuple[int, int]:
        try:
            status = self._path.stat()
        except OSError:
            return 0, 0
        return status.st_ino, status.st_size


def parse(line: str, tokens: int) -> dict[str, Any] | None:
    """The event in a log line, if any. `tokens` is the token count of one step."""
    if match := _VALIDATION.search(line):
        return {"event": "eval", "step": int(match[1]), "loss": _number(match[2])}
    if not (match := _ITERATION.search(line)):
        return None
    pairs = (field.partition(":") for field in line[match.end() :].split("|"))
    fields = {name.strip(): _number(value) for name, _, value in pairs}
    seconds = (fields.get("elapsed time per iteration (ms)") or 0) / 1000
    return {
        "event": "metrics",
        "step": int(match[1]),
        "loss": fields.get("lm loss"),
        "lr": fields.get("learning rate"),
        "grad_norm": fields.get("grad norm"),
        "tokens": tokens,
        "step_seconds": seconds or None,
        "tokens_per_second": tokens / seconds if seconds else None,
        "peak_memory_bytes": None,
    }


def tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")


def last_error(path: Path) -> str | None:
    """The exception of the log's last traceback, or what argparse refused."""
    text = tail(path)
    if _TRACEBACK in text:
        after = text.rpartition(_TRACEBACK)[2].splitlines()
        return next((line[:500] for line in after if line and not line.startswith(" ")), None)
    refusal = re.search(r"^\S+\.py: error: .*", text, re.MULTILINE)
    return refusal[0][:500] if refusal else None


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
