"""Datasets on the Hugging Face hub, as the files that hold a split.

This avoids the `datasets` library. Where a card declares no files, that picks different ones (both
`Train.csv` and `Test.csv` for training, for example), which would change stored runs' data.
"""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Self

from toolkit.data.records import data_suffix
from toolkit.support.files import user_path
from toolkit.support.findings import UserError, did_you_mean
from toolkit.support.redaction import redact

_NAME = re.compile(r"(hf:)?([\w][\w.-]*/[\w][\w.-]*)(?::([^:]*)(?::([^:]+))?)?")
_FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_NOT_DATA = re.compile(r"(.*/)?(\..*|dataset_infos?\.json|dataset_dict\.json|config\.json)")
# The words by which the hub tells a file's split from its path.
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}


@dataclass(frozen=True)
class HubDataset:
    """A dataset on the Hugging Face hub: `[hf:]owner/name[:config[:split]]`.

    Attributes:
        name: What the user called it.
        repository: "owner/name".
        config: Its configuration, if the name gives one.
        split: If the name gives one, it replaces the split that a caller asks for.
    """

    name: str
    repository: str
    config: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """None if `name` is or looks like a path, so a mistyped path never goes to the hub."""
        match = _NAME.fullmatch(name)
        if name.startswith("hf:") and not match:
            fix = "Write it as hf:OWNER/NAME, hf:OWNER/NAME:CONFIG or hf:OWNER/NAME:CONFIG:SPLIT."
            raise UserError(f"{name} is not the name of a hub dataset.", fix, code="data")
        if not match:
            return None
        if not match[1] and (user_path(match[2]).parent.exists() or data_suffix(name) in _FORMATS):
            return None
        return cls(name, match[2], match[3] or None, match[4])

    def files(self, split: str = "train") -> list[str]:
        """The split's paths in the repository: none if it has no such split. Fetches no data."""
        splits = self._splits()
        if self.split and not splits.get(self.split):
            message = f"{self.name}: the dataset has no split {self.split}."
            raise UserError(message, f"Its splits: {', '.join(splits)}.", code="data")
        found = splits.get(self.split or split, [])
        # Offline, the files are those in the cache, where a download may have been cut short.
        shards = [int(match[1]) for path in found if (match := re.search(r"\d-of-(\d+)", path))]
        if len(found) < max(shards, default=0):
            message = f"{self.name}: only {len(found)} of its {max(shards)} files can be found."
            raise UserError(message, "Run it once where the hub can be reached.", code="hub")
        return found

    def download(self, split: str = "train") -> list[Path]:
        """The split's files in the hub's cache."""
        return [_download(self.repository, path) for path in self.files(split)]

    def _splits(self) -> dict[str, list[str]]:
        paths, configs = _listing(self.repository)
        paths = [p for p in paths if data_suffix(p) in _FORMATS and not _NOT_DATA.fullmatch(p)]
        if not paths:
            message = f"{self.name} has no Parquet, JSON, CSV or text files."
            raise UserError(message, "Save it as one of those, and give the path.", code="data")
        config = self._choose(configs or {"default": {}})
        prefix = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
        paths = [path for path in paths if path.startswith(prefix)]
        declared = config.get("data_files")
        if not declared:
            return _by_name(paths)
        splits: dict[str, list[str]] = {}
        for entry in _listed(declared):
            entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
            patterns = [prefix + p.replace("**/", "*") for p in _listed(entry["path"])]
            found = [path for path in paths if any(fnmatchcase(path, p) for p in patterns)]
            splits.setdefault(entry["split"], []).extend(found)
        return splits

    def _choose(self, configs: dict[str, Any]) -> dict[str, Any]:
        marked = [name for name, c in configs.items() if c.get("default") or name == "default"]
        wanted = self.config or next(iter(marked or (configs if len(configs) == 1 else ())), None)
        if wanted in configs:
            return configs[wanted]
        known = f"Write {self.repository}:CONFIG with one of: {', '.join(list(configs)[:20])}."
        problem = f"no configuration {wanted}" if wanted else "several configurations"
        fix = did_you_mean(wanted or "", configs, known)
        raise UserError(f"{self.repository} has {problem}.", fix, code="data")


def _by_name(paths: list[str]) -> dict[str, list[str]]:
    """Infer splits from file names, else folder names. Uses one format: the rest are copies."""
    kind = min(map(data_suffix, paths), key=_FORMATS.index, default="")
    paths = [path for path in paths if data_suffix(path) == kind]
    splits: dict[str, list[str]] = {}
    for path in paths:
        for part in reversed(path.lower().split("/")):
            words = set(re.split(r"[^a-z]+", part))
            if split := next((s for s, known in _SPLIT_WORDS.items() if words & known), None):
                splits.setdefault(split, []).append(path)
                break
    return splits or {"train": paths}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@cache
def _listing(repository: str) -> tuple[list[str], dict[str, Any]]:
    """The repository's files, and the configurations that its card declares."""
    from huggingface_hub import HfApi, snapshot_download
    from huggingface_hub.repocard import metadata_load

    try:
        info = HfApi().dataset_info(repository, timeout=20)
        paths = [sibling.rfilename for sibling in info.siblings or ()]
        card = info.card_data.to_dict() if info.card_data else {}
    except Exception as error:  # The hub's client raises its own errors and its HTTP library's.
        try:
            folder = Path(snapshot_download(repository, repo_type="dataset", local_files_only=True))
        except Exception:
            raise _unreachable(repository, error) from None
        paths = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        card = (metadata_load(folder / "README.md") if "README.md" in paths else None) or {}
    return sorted(paths), {str(c["config_name"]): c for c in card.get("configs") or ()}


def _download(repository: str, path: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        if "README.md" in _listing(repository)[0]:  # Offline, the card says which files are which.
            hf_hub_download(repository, "README.md", repo_type="dataset")
        return Path(hf_hub_download(repository, path, repo_type="dataset"))
    except Exception as error:
        raise _unreachable(repository, error) from None


def _unreachable(repository: str, error: Exception) -> UserError:
    reason = redact(str(error).strip().partition("\n")[0])
    return UserError(
        f"{repository} is not a path here, and the hub did not give that dataset: {reason}",
        "Check the name, the network and HF_TOKEN, or give the path of a local copy.",
        code="hub",
    )
