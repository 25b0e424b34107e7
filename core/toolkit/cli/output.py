"""How findings and labelled rows look. Users' text is never read as markup."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from textwrap import wrap
from typing import TYPE_CHECKING, Any, TextIO

from toolkit.support.findings import Finding

if TYPE_CHECKING:
    from rich.console import Console

_COLOURS = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}
_INDENT = len("warning  ")


def terminal(stderr: bool = False) -> Console:
    from rich.console import Console  # Here, since --help and --json do without it.

    # Soft wrapping leaves a long path or command in one piece, to be copied or searched for.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Forgiving:
    """A stream that survives a closed pipe, such as `tee` exiting at Ctrl+C."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)


def show_row(console: Console, label: str, text: str, indent: int, style: str = "bold") -> None:
    """`text` beside `label`. On a terminal it wraps at spaces, under itself."""
    from rich.text import Text

    lines = text.split("\n")
    width = max(30, console.width - indent)
    if console.is_terminal:
        lines = [part for line in lines for part in _wrapped(line, width)]
    body = ("\n" + " " * indent).join(lines)
    console.print(Text.assemble((label, style), " " * max(1, indent - len(label)), body))


def show_rows(console: Console, rows: Iterable[tuple[str, str]]) -> None:
    listed = list(rows)
    indent = max((len(label) for label, _ in listed), default=0) + 2
    for label, text in listed:
        show_row(console, label, text, indent)


def show_findings(console: Console, findings: Iterable[Finding]) -> None:
    for finding in findings:
        text = "\n".join(filter(None, (finding.message, finding.fix)))
        show_row(console, finding.severity, text, _INDENT, _COLOURS[finding.severity])


def short_path(path: Path) -> str:
    """Relative to the working directory, if it is inside it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _wrapped(line: str, width: int) -> list[str]:
    if line.startswith(("toolkit ", "python ")) or line.endswith("\\"):  # It may be pasted.
        return [line]
    return wrap(line, width, break_long_words=False, break_on_hyphens=False) or [""]
