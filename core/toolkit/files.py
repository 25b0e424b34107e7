"""Writing files and folders so that a reader sees them whole or not at all."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from toolkit.findings import UserError


def user_path(text: str | Path) -> Path:
    """A path as a user wrote it, with `~` expanded. `~nobody` is a missing file, not a crash."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def default_cache() -> Path:
    """The user's folder for what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "training-toolkit")


def partial_path(path: Path) -> Path:
    """A hidden, unique name beside `path`, to write under before renaming."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    partial = partial_path(path)
    try:
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_versioned(path: Path, newest: int, keys: tuple[str, ...]) -> dict[str, Any]:
    """One of our stored JSON files, which must hold `keys` and a format that we know."""
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        if stored["format_version"] > newest:
            raise UserError(
                f"{path} has format version {stored['format_version']}; "
                f"this release reads up to {newest}.",
                "Upgrade training-toolkit.",
                code="format-version",
            )
        if missing := [key for key in keys if key not in stored]:
            raise KeyError(missing[0])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({type(error).__name__}: {error}).",
            "Restore it from a copy, or choose another checkpoint or folder.",
            code="damaged",
        ) from error
    return stored


def publish_folder(partial: Path, target: Path) -> None:
    """Sync `partial` to disk and give it the name `target`, replacing any folder of that name."""
    for path in (*partial.rglob("*"), partial):
        sync(path)
    replaced = partial_path(target)
    if target.exists():
        target.rename(replaced)
    partial.rename(target)
    sync(target.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """It loses its name first, so that no reader finds half of it."""
    shutil.rmtree(path.rename(partial_path(path)), ignore_errors=True)


def is_disk_full(path: Path) -> bool:
    """Whether too little is left for the smallest of a run's files."""
    try:
        return shutil.disk_usage(path).free < 2**16
    except OSError:
        return False


def nearest_existing(path: Path) -> Path:
    """`path` or its closest ancestor that exists: where a new folder would be created."""
    return next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
