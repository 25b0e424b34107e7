"""One record of a data file."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.findings import Finding


@dataclass(frozen=True)
class Record:
    """A JSON value, or a table's row as a dict. If it could not be read, `problem` says why."""

    path: Path
    line: int
    """Where it starts, from 1."""
    value: Any = None
    problem: str = ""
    fix: str = ""
    unit: str = "line"
    """What `line` counts: "row" in a Parquet file."""

    def error(self, problem: str, fix: str) -> Finding:
        """A finding that names this record's file and line."""
        return Finding("error", "record", f"{self.path}, {self.unit} {self.line}: {problem}.", fix)

    @staticmethod
    def key(name: str) -> str:
        """A key or a column's name, without its case and spacing: " Tool Calls" is tool_calls."""
        return re.sub(r"[\s_-]+", "_", name.strip().lower())
