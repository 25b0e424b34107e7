"""Writing files and folders so that a reader sees them whole or not at all."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from toolkit.support.findings import UserError
from toolkit.support.redaction import redact_values


def user_path(text: str | Path) -> Path:
    """A path as a user wrote it, with `~` expanded. `~nobody` is a missing file, not a crash."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def local_path(text: str | Path) -> Path:
    """`user_path` for what can only be a path. Raises `UserError` for a URL or a NUL."""
    if is_url(str(text)):
        fix = "Give a path on this machine. Mount remote storage, or copy the files."
        raise UserError(f"{redact_values(str(text))} is a URL, and not a path.", fix, code="path")
    if "\0" in str(text):
        raise UserError(f"{str(text)!r} holds a NUL character.", "Correct the path.", code="path")
    return user_path(text)


def is_url(text: str) -> bool:
    """`Path` turns `s3://a` into `s3:/a`, so that counts too, unless there is a folder `s3:`."""
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]{1,30}:)/(/?)", text)
    return bool(match and (match[2] or not Path(match[1]).is_dir()))


def default_cache() -> Path:
    """The user's cache folder, for files that can be regenerated."""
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


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A binary file to write, which takes the name `path` only if the block ends without error."""
    partial = partial_path(path)
    try:
        with partial.open("wb") as stream:
            yield stream
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as stream:
        stream.write(text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_versioned(path: Path, version: int, content: Mapping[str, Any]) -> None:
    """Write `content` atomically, as a JSON object with a `format_version`."""
    write_json(path, {"format_version": version, **content})


class Damaged(UserError):
    pass


@contextmanager
def read_versioned(path: Path, newest: int, *keys: str) -> Iterator[dict[str, Any]]:
    """The content of a `write_versioned` file. Raises `UserError` if its version is above `newest`.

    A missing key from `keys`, or a key, type or value error in the block, is reported as damage.
    """
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        if (version := stored["format_version"]) > newest:
            message = f"{path} has format version {version}; this release reads up to {newest}."
            raise UserError(message, "Upgrade training-toolkit.", code="format-version")
        if missing := [key for key in keys if key not in stored]:
            raise KeyError(missing[0])
        yield stored
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = " ".join(str(error).splitlines()[:3])
        message = f"{path} is damaged ({type(error).__name__}: {reason})."
        fix = "Restore it from a copy, or choose another checkpoint or folder."
        raise Damaged(message, fix, code="damaged") from error


def publish_folder(partial: Path, target: Path) -> None:
    """Sync `partial` to disk and name it `target`. Only an empty folder is ever replaced."""
    for path in (*partial.rglob("*"), partial):
        sync(path)
    partial.rename(target)
    sync(target.parent)


def is_disk_full(path: Path) -> bool:
    """Whether too little is left for the smallest of a run's files."""
    try:
        return shutil.disk_usage(path).free < 2**16
    except OSError:
        return False


def nearest_existing(path: Path) -> Path:
    """`path` or its closest ancestor that exists: where a new folder would be created."""
    return next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
