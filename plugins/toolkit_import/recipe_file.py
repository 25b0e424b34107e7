"""The commented recipe file."""

import json
import re
from collections.abc import Iterator
from textwrap import wrap
from typing import Any

import yaml

from toolkit_import.result import UNRESOLVED, Imported, Note, place, printable

_WIDTH = 100


def sections(imported: Imported) -> Iterator[tuple[str, list[str]]]:
    """What the user should read, under headings. The file and the screen both show it."""
    problems = sorted(imported.problems, key=lambda problem: problem.line)
    checks = [place(each.line) + each.message for each in problems if each.kind != "unsupported"]
    for heading, items in (
        ("To fill in or check", checks),
        ("Notes", imported.remarks),
        ("No effect here", _grouped(imported.no_effect)),
    ):
        if items:
            yield heading, [printable(item) for item in items]


def render(imported: Imported, source: str) -> str:
    lines = [f"# Imported from {printable(source)}. Line numbers are that file's."]
    for heading, items in sections(imported):
        lines += ["#", f"# {heading}:"]
        for item in items:
            lines += wrap(
                item,
                _WIDTH,
                initial_indent="#   - ",
                subsequent_indent="#     ",
                break_long_words=False,
                break_on_hyphens=False,
            )
    lines += ["", "format_version: 1", f"extends: {imported.extends}", "values:"]
    for name, value in sorted(imported.values.items(), key=lambda item: item[0] != UNRESOLVED):
        origin = imported.origins.get(name)
        comment = f"  # {printable(origin)}" if origin else ""
        if isinstance(value, list) and value:
            lines += [f"  {name}:{comment}", *(f"    - {_scalar(item)}" for item in value)]
        else:
            lines.append(f"  {name}: {_scalar(value)}{comment}")
    return "\n".join(lines) + "\n"


def _scalar(value: Any) -> str:
    """Text is quoted unless every YAML reader takes it for text."""
    if isinstance(value, dict):
        return json.dumps(value)
    is_plain = not isinstance(value, str) or re.fullmatch(r"(--|[A-Za-z/])[\w./=,-]+", value)
    style = None if is_plain else '"'
    text = yaml.safe_dump([value], default_style=style, allow_unicode=True, width=float("inf"))
    return text.removeprefix("- ").rstrip("\n")


def _grouped(notes: list[Note]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for note in sorted(notes, key=lambda note: note.line):
        by_reason.setdefault(note.reason, []).append(f"{note.name} (line {note.line})")
    return [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]
