"""What `--data-path` names, and how each file becomes bytes. Nothing here writes or downloads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from toolkit import Finding, UserError
from toolkit.data import HubDataset, Text, parse_blend, user_path
from toolkit_bit.settings import WIKITEXT, BitSettings

_JSON_LINES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
_LOCAL_WIKITEXT = (
    "Pass a local copy with --data-path: wiki.train.raw, or the hub's train-*.parquet files."
)


@dataclass(frozen=True)
class File:
    """`raw` is the bytes on disk, `gzip` those unpacked, and `records` the text of each record."""

    path: Path
    form: Literal["raw", "gzip", "records"]
    why_not_records: str = ""


@dataclass(frozen=True)
class Source:
    name: str
    weight: float | None  # With none, sources are mixed in proportion to their sizes.
    content: tuple[File, ...] | HubDataset | Text  # Text is the built-in text.


def find_sources(settings: BitSettings) -> list[Source]:
    """Raises one `UserError` for all the names that are wrong."""
    sources, problems = [], list[Finding]()
    for weight, name in parse_blend(settings.data_path):
        try:
            sources.append(Source(name, weight, _content(name, settings)))
        except UserError as error:
            problems += error.findings
        except OSError as error:
            problems += unreadable(error).findings
    if problems:
        raise UserError.of(problems)
    return sources


def classify(paths: Iterable[Path], settings: BitSettings) -> tuple[File, ...]:
    return tuple(File(p, "raw") if settings.raw_bytes else _classify(p, settings) for p in paths)


def records_of(path: Path, settings: BitSettings) -> Text:
    return Text(str(path), (path,), settings.json_key)


def unreadable(error: OSError) -> UserError:
    message = f"Cannot read {error.filename}: {error.strerror}."
    return UserError(message, "Check the path and its permissions.", code="unreadable")


def _content(name: str, settings: BitSettings) -> tuple[File, ...] | HubDataset | Text:
    path = user_path(name)
    if path.is_dir() or path.is_file():
        paths = sorted(_walk(path, set())) if path.is_dir() else [path]
        if not (filled := [path for path in paths if path.stat().st_size]):
            raise UserError(f"{name} is empty.", "Give some data to train on.", code="data")
        return classify(filled, settings)
    if dataset := HubDataset.parse(name):
        _check_reachable(dataset)
        return dataset
    return Text.find(name)  # It says what is wrong with any other name.


def _check_reachable(dataset: HubDataset) -> None:
    try:
        found = dataset.files()
    except UserError as error:
        if dataset.name != WIKITEXT:
            raise
        raise UserError.of(replace(f, fix=_LOCAL_WIKITEXT) for f in error.findings) from None
    if not found:
        fix = "Name another, as OWNER/NAME:CONFIG:SPLIT."
        raise UserError(f"{dataset.name} has no train split.", fix, code="data")


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Every file that is not hidden. Links are followed, unless they lead back."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and path.resolve() not in seen:
            yield from _walk(path, seen)
        elif path.is_file() or not path.exists():  # A broken link is reported, not skipped.
            yield path


def _classify(path: Path, settings: BitSettings) -> File:
    name = path.name.lower()
    with path.open("rb") as stream:
        plain = File(path, "gzip" if stream.read(3) == b"\x1f\x8b\x08" else "raw")
    if name.endswith(".parquet"):
        return File(path, "records")
    if not name.endswith(_JSON_LINES):
        return plain
    try:
        next(records_of(path, settings).pieces(lambda _: None))
    except UserError as error:  # Any file is valid input, and preflight warns of this one.
        return replace(plain, why_not_records=error.findings[0].message)
    return File(path, "records")
