"""A setting that names a pretrained model: a Hugging Face folder, or a repository on the hub."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.support.files import local_path
from toolkit.support.findings import UserError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelSource:
    """A setting that names a pretrained model: a folder, or a repository on the hub.

    Attributes:
        flag: The setting's flag, for error messages.
        name: Its value. A hub name may end in `@REVISION`: a branch, a tag or a commit.
        fix: What the flag takes, for error messages.
        code: The code of those errors.
    """

    flag: str
    name: str
    fix: str
    code: str = "model"

    def local_folder(self) -> Path | None:
        """None for a hub name. A mistyped path is an error here, and is not sent to the hub."""
        name, path = self.name, local_path(self.name)
        repository = name.partition("@")[0]
        if path.is_dir():
            return path.absolute()
        is_path = name.startswith((".", "/", "~")) or repository.count("/") > 1 or " " in name
        if path.exists() or is_path:
            problem = "is not a folder" if path.exists() else "does not exist"
            raise UserError(f"{self.flag} {name} {problem}.", self.fix, code=self.code)
        return None

    def location(self) -> tuple[str, str | None]:
        """What `from_pretrained` takes: an absolute path or a repository, and its revision."""
        if folder := self.local_folder():
            return str(folder), None
        repository, _, revision = self.name.partition("@")
        return repository, revision or None

    def download_file(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        repository, revision = self.location()
        return self._from_hub(lambda: hf_hub_download(repository, file, revision=revision))

    def download(self, *patterns: str) -> Path:
        """A folder with the repository's top-level files that match."""
        from huggingface_hub import snapshot_download

        wanted: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": "*/*"}
        repository, revision = self.location()
        return self._from_hub(lambda: snapshot_download(repository, revision=revision, **wanted))

    def _from_hub(self, download: Callable[[], Any]) -> Path:
        try:
            return Path(download())
        except Exception as error:  # The hub's client raises its own errors and its HTTP library's.
            reason = str(error).strip().partition("\n")[0]
            token = "by the owner of HF_TOKEN" if os.environ.get("HF_TOKEN") else "and HF_TOKEN set"
            raise UserError(
                f"{self.flag} {self.name} is not a folder, and the hub did not give it: {reason}",
                "Check the name and the network. "
                f"A gated model needs its licence accepted {token}.",
                code=self.code,
            ) from None


def safetensors_files(folder: Path, code: str = "model") -> list[Path]:
    """A Hugging Face folder's weight files, each checked to exist and not be truncated."""
    from safetensors import SafetensorError, safe_open

    path = folder / _INDEX
    try:
        names = {_SINGLE}
        if path.exists() and not (folder / _SINGLE).exists():
            names = set(json.loads(path.read_bytes())["weight_map"].values())
        paths = sorted(folder.absolute() / name for name in names)
        for path in paths:
            with safe_open(path, framework="numpy"):
                pass
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        problem = f"is damaged ({error})" if path.exists() else "is missing"
        fix = "Download or copy it again."
        if any(folder.glob("pytorch_model*.bin")):
            fix = "Weights in .bin files must be saved again as safetensors."
        raise UserError(f"{path} {problem}.", fix, code=code) from None
    return paths
