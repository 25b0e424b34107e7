"""Datasets on the Hugging Face hub, as the files that hold a split.

Splits follow the rules of `datasets`, except where those put a test file into training: it reads
`Test.csv`, and `training/test.csv`, as training data.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

from toolkit.data import hub_client
from toolkit.data.record import Record
from toolkit.data.records import data_suffix, read_records
from toolkit.support.files import local_path
from toolkit.support.findings import Finding, UserError, did_you_mean

_NAME = re.compile(r"(hf:)?([\w][\w.-]*/[\w][\w.-]*)(?::([^:]*)(?::([^:]+))?)?")
_FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_NOT_DATA = re.compile(r"(.*/)?(\..*|dataset_infos?\.json|dataset_dict\.json|config\.json)")
_SHARDED = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*")
_QUICK_BYTES = 1 << 26
_SAMPLE_RECORDS = 1000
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
        if not match[1] and (local_path(match[2]).parent.exists() or data_suffix(name) in _FORMATS):
            return None
        return cls(name, match[2], match[3] or None, match[4])

    def files(self, split: str = "train") -> list[str]:
        """The split's paths in the repository: none if it has no such split. Fetches no data."""
        splits = self._splits()
        if self.split and not splits.get(self.split):
            message = f"{self.name}: the dataset has no split {self.split}."
            raise UserError(message, f"Its splits: {', '.join(splits)}.", code="data")
        found = splits.get(self.split or split, [])
        shards = [int(match[1]) for path in found if (match := re.search(r"\d-of-(\d+)", path))]
        if len(found) < max(shards, default=0):
            message = f"{self.name}: only {len(found)} of its {max(shards)} files can be found."
            raise UserError(message, "Run it once where the hub can be reached.", code="hub")
        return found

    def origin(self, split: str = "train") -> Finding:
        """Says which files the split is read from. Raises `UserError` if it has none."""
        if not (paths := self.files(split)):
            fix = f"Name one of {', '.join(self._splits())}, as "
            fix += f"{self.repository}:{self.config or ''}:SPLIT."
            raise UserError(f"{self.name} has no {split} split.", fix, code="data")
        more = f" and {len(paths) - 3:,} more" if paths[3:] else ""
        message = f"{self.name} is read from {', '.join(paths[:3])}{more}."
        if hub_client.listing_of(self.repository).is_complete:
            return Finding("info", "hub", message)
        message += " The hub cannot be reached, so those are only the files in its cache."
        return Finding("warning", "hub", message, "Check that their download was complete.")

    def download(self, split: str = "train") -> list[Path]:
        """The split's files in the hub's cache."""
        return [hub_client.download(self.repository, path) for path in self.files(split)]

    def is_quick(self, split: str = "train") -> bool:
        """Whether `download` has at most 64 MiB left to fetch."""
        sizes = hub_client.listing_of(self.repository).sizes
        absent = [
            path for path in self.files(split) if not hub_client.cached(self.repository, path)
        ]
        return sum(sizes[path] for path in absent) <= _QUICK_BYTES

    def sample(self, split: str = "train", columns: Collection[str] = ()) -> list[Record]:
        """The split's first 1,000 records or fewer. It fetches only the start of one file."""
        self.origin(split)
        path, records = self.files(split)[0], list[Record]()
        with hub_client.head_of(self.repository, path, _SAMPLE_RECORDS) as (head, is_cut):
            try:
                for record in islice(read_records(head, lambda _: None, columns), _SAMPLE_RECORDS):
                    records.append(replace(record, path=Path(self.repository, path)))
            except UserError:
                if not (is_cut and records):
                    raise
        return records[:-1] if is_cut and 1 < len(records) < _SAMPLE_RECORDS else records

    def _splits(self) -> dict[str, list[str]]:
        from fsspec.utils import glob_translate

        listing = hub_client.listing_of(self.repository)
        paths = [path for path in listing.sizes if not _NOT_DATA.fullmatch(path)]
        paths = [path for path in paths if data_suffix(path) in _FORMATS]
        if not paths:
            message = f"{self.name} has no Parquet, JSON, CSV or text files."
            raise UserError(message, "Save it as one of those, and give the path.", code="data")
        config = self._choose(listing.configs or {"default": {}})
        prefix = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
        paths = sorted(path.removeprefix(prefix) for path in paths if path.startswith(prefix))
        sizes = {path: listing.sizes[prefix + path] for path in paths}
        splits = {} if config.get("data_files") else _by_name(sizes)
        try:
            for split, pattern in _declared(config.get("data_files") or []):
                glob = re.compile(glob_translate(pattern.removeprefix("./")))
                splits.setdefault(split, []).extend(filter(glob.match, paths))
        except (KeyError, TypeError, AttributeError, ValueError):
            message = f"{self.name}: the data_files of its card cannot be read."
            raise UserError(message, "Download its files, and give a path.", code="data") from None
        return {name: [prefix + p for p in dict.fromkeys(found)] for name, found in splits.items()}

    def _choose(self, configs: dict[str, Any]) -> dict[str, Any]:
        marked = [name for name, c in configs.items() if c.get("default") or name == "default"]
        wanted = self.config or next(iter(marked or (configs if len(configs) == 1 else ())), None)
        if wanted in configs:
            return configs[wanted]
        known = f"Write {self.repository}:CONFIG with one of: {', '.join(list(configs)[:20])}."
        problem = f"no configuration {wanted}" if wanted else "several configurations"
        fix = did_you_mean(wanted or "", configs, known)
        raise UserError(f"{self.repository} has {problem}.", fix, code="data")


def _declared(data_files: Any) -> Iterator[tuple[str, str]]:
    """Each split and glob of a card: a glob, a list of globs or of entries, or a mapping."""
    if isinstance(data_files, dict) and "path" not in data_files:
        data_files = [{"split": split, "path": path} for split, path in data_files.items()]
    for entry in _listed(data_files):
        entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
        yield from ((entry["split"].strip(), pattern) for pattern in _listed(entry["path"]))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_name(sizes: dict[str, int]) -> dict[str, list[str]]:
    """Infer splits from the names of shards, else of folders and files."""
    splits: dict[str, list[str]] = {}
    for path in sizes:
        if shard := _SHARDED.fullmatch(path):
            known = (split for split, words in _SPLIT_WORDS.items() if shard[1].lower() in words)
            splits.setdefault(next(known, shard[1]), []).append(path)
    if not any(map(_splits_named, splits)):  # Such as data/shard-00000-of-00009.
        splits = {}
    for path in () if splits else sizes:
        *folders, name = (_splits_named(part) for part in path.split("/"))
        named = [found[0] for found in (*reversed(folders), name) if len(found) == 1] or name
        if named:  # Held-out data must not be trained on, whichever part of its path says so.
            split = next((split for split in named if split != "train"), "train")
            splits.setdefault(split, []).append(path)
    splits = splits or {"train": [*sizes]}
    return {split: _of_one_format(found, sizes) for split, found in splits.items()}


def _splits_named(name: str) -> list[str]:
    words = set(re.split(r"[^a-z]+", name.lower()))
    return [split for split, known in _SPLIT_WORDS.items() if words & known]


def _of_one_format(paths: list[str], sizes: dict[str, int]) -> list[str]:
    """Files of other formats are copies, or are far smaller and describe the data."""
    total = Counter[str]()
    for path in paths:
        total[data_suffix(path)] += sizes[path]
    large = [suffix for suffix in total if 20 * total[suffix] >= max(total.values())]
    kind = min(large, key=_FORMATS.index, default="")
    return [path for path in paths if data_suffix(path) == kind]
