"""A per-user index of run folders, for finding runs by name. It is only a cache."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from toolkit.runs.folder import RUN_FILE
from toolkit.support.files import default_cache, local_path
from toolkit.support.findings import UserError, did_you_mean


def remember(folder: Path) -> None:
    with suppress(OSError, RuntimeError):  # A compute node may have no home.
        path = os.fsencode(folder.resolve())
        entry = default_cache() / "runs" / hashlib.sha256(path).hexdigest()[:16]
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(path)


def known_runs() -> list[Path]:
    """The indexed runs, and any others within two levels of `outputs/`."""
    found = []
    with suppress(RuntimeError):
        for entry in default_cache().glob("runs/*"):
            with suppress(OSError):
                found.append(Path(os.fsdecode(entry.read_bytes())))
    return _runs_among([*found, *runs_under(Path("outputs"))])


def runs_under(folder: Path) -> list[Path]:
    return _runs_among([folder, *folder.glob("*/"), *folder.glob("*/*/")])


def find_run(text: str) -> Path:
    """A run folder, or the name of a known one."""
    if text and _is_run(path := local_path(text)):
        return path.absolute()
    known = known_runs()
    named = [folder for folder in known if folder.name == text]
    if len(named) == 1:
        return named[0]
    if named:
        fix = f"Give its path: {' or '.join(map(str, named))}."
        raise UserError(f"{len(named)} runs are named {text}.", fix, code="run")
    fix = did_you_mean(text, [folder.name for folder in known], "`toolkit runs` lists them.")
    raise UserError(f"{text!r} is not a run folder, or the name of one.", fix, code="run")


def _runs_among(folders: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(folder.resolve() for folder in folders if _is_run(folder)))


def _is_run(folder: Path) -> bool:
    """A queued or preparing run has `.control/`, but no `run.json` yet."""
    return any(os.access(folder / name, os.F_OK) for name in (RUN_FILE, ".control"))
