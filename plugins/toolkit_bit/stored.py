"""The plugin's JSON files, each of which carries a format version."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolkit import UserError


def write(path: Path, version: int, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": version, **content}, indent=2)
    path.write_text(text + "\n", encoding="utf-8")


@contextmanager
def reading(path: Path, newest: int) -> Iterator[dict[str, Any]]:
    """A key or a value that the block cannot use is reported as damage to the file."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) > newest:
            message = f"{path} has format version {version}; this release reads up to {newest}."
            raise UserError(message, "Upgrade training-toolkit.", code="format-version")
        yield content
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = " ".join(str(error).splitlines()[:3])
        message = f"{path} is damaged ({type(error).__name__}: {reason})."
        raise UserError(message, "Restore it from a copy.", code="damaged") from None
