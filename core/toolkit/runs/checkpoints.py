"""Naming, finding and describing checkpoints. What is inside one belongs to the task."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit import files
from toolkit.files import user_path
from toolkit.findings import UserError

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
FINAL = "final"
SUPERSEDED = "superseded"


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint. `path` is its folder, as an absolute path."""

    step: int
    path: Path

    @property
    def settings(self) -> Mapping[str, Any]:
        """The settings of the run that saved it."""
        return read_manifest(self.path)["settings"]


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:06}"


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Oldest first. Unfinished ones have another name, and no manifest until the last moment."""
    found = [
        Checkpoint(int(match[1]), manifest.parent)
        for manifest in folder.glob(f"checkpoints/step-*/{MANIFEST}")
        if (match := re.fullmatch(r"step-(\d+)", manifest.parent.name))
    ]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def write_manifest(path: Path, step: int, facts: Mapping[str, Any]) -> None:
    sizes = {str(f.relative_to(path)): f.stat().st_size for f in path.rglob("*") if f.is_file()}
    manifest = {"format_version": FORMAT_VERSION, "step": step, **facts, "files": sizes}
    files.write_json(path / MANIFEST, manifest)


def read_manifest(path: Path) -> dict[str, Any]:
    keys = ("step", "recipe", "settings", "data_fingerprint", "files")
    return files.read_versioned(path / MANIFEST, FORMAT_VERSION, keys)


def find_checkpoint(wanted: str, folder: Path) -> Checkpoint:
    """What `--resume-from-checkpoint` names: `latest` in `folder`, a run folder or a checkpoint."""
    path = folder if wanted == "latest" else user_path(wanted).absolute()
    if not (path / MANIFEST).is_file():
        found = list_checkpoints(path)
        if not found:
            state = "holds no complete checkpoint" if path.exists() else "does not exist"
            known = ", ".join(checkpoint.path.name for checkpoint in list_checkpoints(folder))
            raise UserError(
                f"--resume-from-checkpoint {wanted}: {path} {state}.",
                f"{folder / 'checkpoints'} has {known}."
                if known
                else "Check the path and --output-dir, or drop the flag to start afresh.",
                code="resume",
            )
        path = found[-1].path
    manifest = read_manifest(path)
    for name, size in manifest["files"].items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            raise UserError(
                f"The checkpoint {path} is damaged: {name} is missing or has changed size.",
                "Copy it again, or give --resume-from-checkpoint an earlier one.",
                code="resume",
            )
    return Checkpoint(manifest["step"], path)
