"""Naming, finding and describing checkpoints. What is inside one belongs to the task."""

import hashlib
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from toolkit.support import files
from toolkit.support.files import local_path
from toolkit.support.findings import UserError
from toolkit.support.redaction import with_secrets

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_READERS = 16


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint.

    Attributes:
        step: The optimizer steps that it has taken.
        path: Its folder, as an absolute path.
    """

    step: int
    path: Path

    @classmethod
    def at(cls, path: Path) -> Self | None:
        """The checkpoint in this folder, if it is one."""
        is_one = (path / MANIFEST).is_file()
        return cls(read_manifest(path)["step"], path.absolute()) if is_one else None

    def damage(self) -> str | None:
        """What is wrong with its files, if anything. It reads them all, to verify checksums."""
        return find_damage(self.path)

    @property
    def settings(self) -> Mapping[str, Any]:
        """The settings of the run that saved it."""
        return read_manifest(self.path)["settings"]

    @property
    def data_fingerprint(self) -> Any:
        """The `data_fingerprint` that `prepare` returned in the run that saved it."""
        return read_manifest(self.path)["data_fingerprint"]

    @property
    def prepared(self) -> Mapping[str, Any]:
        """All that `prepare` returned then. An old checkpoint has only its run's last, if any."""
        if "prepared" in (manifest := read_manifest(self.path)):
            return manifest["prepared"]
        with suppress(UserError), files.read_versioned(self.path.parents[1] / "run.json", 1) as run:
            return run["prepared"]
        return {}


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:06}"


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Complete checkpoints, oldest first. Partial ones have a hidden name, and are not listed."""
    found = [
        Checkpoint(int(match[1]), manifest.parent)
        for manifest in folder.glob(f"checkpoints/step-*/{MANIFEST}")
        if (match := re.fullmatch(r"step-(\d+)", manifest.parent.name))
    ]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def write_manifest(path: Path, step: int, facts: Mapping[str, Any]) -> None:
    contents = (f for f in sorted(path.rglob("*")) if f.is_file() and f != path / MANIFEST)
    sizes = {str(file.relative_to(path)): file.stat().st_size for file in contents}
    manifest = {"format_version": FORMAT_VERSION, "step": step, **facts, "files": sizes}
    files.write_json(path / MANIFEST, {**manifest, "sha256": _checksums(path, sizes)})


def read_manifest(path: Path) -> dict[str, Any]:
    keys = ("step", "recipe", "settings", "data_fingerprint", "files")
    with files.read_versioned(path / MANIFEST, FORMAT_VERSION, *keys) as manifest:
        return with_secrets(manifest)


def find_checkpoint(wanted: str, folder: Path, checksums: bool = True) -> Checkpoint:
    """What `--resume-from-checkpoint` names: `latest` in `folder`, a run folder or a checkpoint.

    For a run folder, this returns the newest checkpoint that is not damaged.
    """
    path = folder if wanted == "latest" else local_path(wanted).absolute()
    candidates = [path] if (path / MANIFEST).is_file() else [c.path for c in list_checkpoints(path)]
    if not candidates:
        state = "holds no complete checkpoint" if path.exists() else "does not exist"
        known = ", ".join(checkpoint.path.name for checkpoint in list_checkpoints(folder))
        raise UserError(
            f"--resume-from-checkpoint {wanted}: {path} {state}.",
            f"{folder / 'checkpoints'} has {known}."
            if known
            else "Check the path and --output-dir, or drop the flag to start afresh.",
            code="resume",
        )
    problems = []
    for candidate in reversed(candidates):
        if not (damage := find_damage(candidate, checksums)):
            return Checkpoint(read_manifest(candidate)["step"], candidate)
        problems.append(f"The checkpoint {candidate} is damaged: {damage}.")
    other = "an earlier one" if candidates == [path] else "a copy"
    fix = f"Copy it again, or give --resume-from-checkpoint {other}."
    raise UserError("\n".join(problems), fix, code="resume")


def find_damage(path: Path, checksums: bool = True) -> str | None:
    """What is wrong with a checkpoint, if anything. Without checksums, only sizes are checked."""
    try:
        manifest = read_manifest(path)
        for name, size in manifest["files"].items():
            if not (path / name).is_file() or (path / name).stat().st_size != size:
                return f"{name} is missing or has changed size"
        expected = dict(manifest.get("sha256", {})) if checksums else {}
    # Not every UserError: a newer format version must fail, not fall back to an older checkpoint.
    except (files.Damaged, AttributeError, TypeError, ValueError):
        return f"{MANIFEST} cannot be read"
    try:
        found = _checksums(path, expected)
    except OSError as error:
        return f"{Path(error.filename or path).name} cannot be read ({error.strerror})"
    changed = [name for name in expected if found[name] != expected[name]]
    return f"{changed[0]} does not match its checksum" if changed else None


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    from concurrent.futures import ThreadPoolExecutor

    def checksum(name: str) -> str:
        stat = (folder / name).stat()
        return _sha256(folder / name, (stat.st_ino, stat.st_size, stat.st_ctime_ns))

    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(names, pool.map(checksum, names), strict=True))


@lru_cache(maxsize=2**14)
def _sha256(path: Path, _version: tuple[int, ...]) -> str:
    """Cached: planning, checks and pruning all need it, and a file may take a minute to read."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
