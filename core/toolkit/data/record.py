"""One record of a data file."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.support.findings import Finding


@dataclass(frozen=True)
class Record:
    """One record of a data file.

    Attributes:
        path: The file.
        line: Where it starts, from 1.
        value: A JSON value, or a table's row as a dict.
        problem: Why it could not be read, if so.
        fix: What to do about that.
        unit: What `line` counts: "row" in a Parquet file.
    """

    path: Path
    line: int
    value: Any = None
    problem: str = ""
    fix: str = ""
    unit: str = "line"

    def error(self, problem: str, fix: str) -> Finding:
        """A finding that names this record's file and line."""
        return Finding("error", "record", f"{self.path}, {self.unit} {self.line}: {problem}.", fix)

    @staticmethod
    def key(name: str) -> str:
        """A key or a column's name, without its case and spacing: " Tool Calls" is tool_calls."""
        return re.sub(r"[\s_-]+", "_", name.strip().lower())
