"""What `--data-path` names, and how each file becomes bytes. Nothing here writes or downloads."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

from toolkit import Finding, UserError
from toolkit.data import HubDataset, Record, Text, find_blend, find_files, read_records, user_path
from toolkit_bit.settings import WIKITEXT, BitSettings

_JSON = (".jsonl", ".ndjson", ".json")
_SNIFFED_RECORDS = 20
_LOCAL_WIKITEXT = (
    "Pass a local copy with --data-path: wiki.train.raw, or the hub's train-*.parquet files."
)


@dataclass(frozen=True)
class File:
    """`form`: `raw` is read as is, `gzip` is decompressed, `records` gives each record's text."""

    path: Path
    form: Literal["raw", "gzip", "records"]
    lacks_text: bool = False  # It is named as JSON, but its records have no --json-key.


@dataclass(frozen=True)
class DataSource:
    name: str
    weight: float | None  # With none, sources are mixed in proportion to their sizes.
    content: tuple[File, ...] | HubDataset | Text  # Text is the built-in text.


def find_sources(settings: BitSettings) -> list[DataSource]:
    """Raises one `UserError` for all the names that are wrong."""
    return find_blend(
        settings.data_path, lambda n, weight: DataSource(n, weight, _content(n, settings))
    )


def classify(paths: Iterable[Path], settings: BitSettings) -> tuple[File, ...]:
    return tuple(File(p, "raw") if settings.raw_bytes else _classify(p, settings) for p in paths)


def no_text(
    severity: Literal["error", "warning"], paths: Sequence[Path], settings: BitSettings
) -> Finding:
    message = f'In {listed(paths)}, the first records have no key "{settings.json_key}"'
    message += "." if severity == "error" else ", so the bytes are taken as they are."
    fix = "Name the text's key with --json-key, or pass --raw-bytes."
    return Finding(severity, "record", message, fix)


def listed(paths: Sequence[Path]) -> str:
    names = ", ".join(path.name for path in paths[:5])
    return f"{names} and {len(paths) - 5} more" if paths[5:] else names


def _content(name: str, settings: BitSettings) -> tuple[File, ...] | HubDataset | Text:
    path = user_path(name)
    if path.is_dir() or path.is_file():
        if not (filled := [path for path in find_files(name) if path.stat().st_size]):
            raise UserError(f"{name} is empty.", "Give some data to train on.", code="data")
        return classify(filled, settings)
    if dataset := HubDataset.parse(name):
        _check_reachable(dataset)
        return dataset
    return Text.find(name)  # Raises a helpful error for an unknown name.


def _check_reachable(dataset: HubDataset) -> None:
    try:
        dataset.origin()
    except UserError as error:
        if dataset.name != WIKITEXT:
            raise
        raise UserError.of(replace(f, fix=_LOCAL_WIKITEXT) for f in error.findings) from None


def _classify(path: Path, settings: BitSettings) -> File:
    name = path.name.lower()
    with path.open("rb") as stream:
        plain = File(path, "gzip" if stream.read(3) == b"\x1f\x8b\x08" else "raw")
    if name.endswith(".parquet"):
        return File(path, "records")
    if not name.removesuffix(".gz").removesuffix(".zst").removesuffix(".zstd").endswith(_JSON):
        return plain
    # Any file is valid input, so JSON that holds no documents is bytes. Preflight says so.
    if _has_key(path, settings.json_key):
        return File(path, "records")
    return replace(plain, lacks_text=True)


def _has_key(path: Path, key: str) -> bool:
    with suppress(UserError):
        for record in islice(read_records(path, lambda _: None), _SNIFFED_RECORDS):
            if isinstance(record.value, dict) and Record.key(key) in map(Record.key, record.value):
                return True
    return False
