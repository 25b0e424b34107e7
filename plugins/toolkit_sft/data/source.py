"""What `--train-file` and `--dev-file` name: sources, their files, and the records in those."""

import re
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from toolkit import Finding, UserError
from toolkit.data import (
    HubDataset,
    Record,
    Text,
    find_files,
    parse_blend,
    read_records,
    user_path,
)
from toolkit_sft.data import builtin
from toolkit_sft.data.conversation import Document
from toolkit_sft.data.layouts import CONVERSATIONS

Notify = Callable[[Finding], None]

_PROSE = re.compile(r".*\.(txt|text|md|rst)(\.gz|\.zstd?)?", re.I)
_RECORDS = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz|\.zstd?)?", re.I)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict))(\.\w+)?", re.I)
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SLICED = re.compile(r"(.+)\[(-?\d{1,18}%?)?:(-?\d{1,18}%?)?\]")
_CONTEXT_CHARS, _FIRST_RECORDS, _MOST_NAMED = 200, 3, 5


class Named(NamedTuple):
    name: str
    weight: float | None


@dataclass(frozen=True)
class Source:
    """A file, a folder, a hub dataset or the built-in rows."""

    name: str
    files: tuple[Path, ...] = ()
    given: tuple[Record, ...] = ()
    """Records that are in no file here: the built-in ones, or a sample of a hub dataset."""
    bounds: tuple[str, str] = ("", "")
    """The two sides of a slice of its rows, such as `[:500]` or `[90%:]`."""

    def records(self, columns: Collection[str], notify: Notify) -> Iterator[Record]:
        """A text file comes as `Document`s: one, or several consecutive parts if it is long."""
        count = 0
        if any(bound.startswith("-") or bound.endswith("%") for bound in self.bounds):
            count = sum(1 for _ in self._all_records(columns, lambda _: None))
        start, stop = (_position(bound, count) for bound in self.bounds)
        yield from islice(self._all_records(columns, notify), start, stop)

    def _all_records(self, columns: Collection[str], notify: Notify) -> Iterator[Record]:
        yield from self.given
        for path in self.files:
            if _is_prose(path, columns):
                yield from _parts(path, notify)
            else:
                yield from read_records(path, notify, columns)


def parse_sources(flag: str, text: str) -> list[Named]:
    """`a`, `a b` or `0.3 a 0.7 b`, quoted as in a shell. One name alone needs no quotes."""
    try:
        words = [text] if _exists(_unsliced(text)) else shlex.split(text)
    except ValueError:
        words = [text]
    if not words[1:] or not any(map(_is_a_word_of_a_blend, words[:-1])):
        return [Named(text, None)]
    sources = [Named(name, weight) for weight, name in parse_blend(words, flag)]
    distinct: dict[Path, Named] = {}
    for source in sources:
        place = user_path(source.name).absolute()
        if distinct.setdefault(place, source) is not source and source.weight:
            raise UserError(f"{flag} names {source.name} twice.", "Give it once.", code="data")
    return [*distinct.values()]


def find_source(
    name: str, split: str, notify: Notify, columns: Collection[str], may_sample: bool = False
) -> Source:
    """`split` is the one to take from a hub dataset or a folder that has several."""
    if _exists(name) or not (sliced := _SLICED.fullmatch(name)):
        return _whole_source(name, split, notify, columns, may_sample)
    whole = _whole_source(sliced[1], split, notify, columns, may_sample)
    if text := next((path for path in whole.files if _is_prose(path, columns)), None):
        message = f"{name} takes a slice of the rows, and {text.name} is plain text with none."
        raise UserError(message, "Drop the slice.", code="data")
    if whole.given and whole.name not in builtin.SETS:  # A dry run has only the first rows.
        return replace(whole, name=name)
    return replace(whole, name=name, bounds=(sliced[2] or "", sliced[3] or ""))


def _position(bound: str, count: int) -> int | None:
    """As in `datasets`, a percentage goes to the nearest row."""
    if not bound:
        return None
    at = round(int(bound[:-1]) * count / 100) if bound.endswith("%") else int(bound)
    return max(0, count + at) if at < 0 else at


def _whole_source(
    name: str, split: str, notify: Notify, columns: Collection[str], may_sample: bool
) -> Source:
    if name in builtin.SETS:
        rows = enumerate(builtin.SETS[name](), 1)
        return Source(name, given=tuple(Record(Path(name), line, row) for line, row in rows))
    path = user_path(name)
    if not (dataset := not path.is_file() and HubDataset.parse(name)):
        found = find_files(name)
        return Source(name, tuple(_shards(name, found, split, notify) if path.is_dir() else found))
    notify(dataset.origin(split))
    is_text = _PROSE.fullmatch(dataset.files(split)[0])  # It has no records to take a sample of.
    if may_sample and not is_text and not dataset.is_quick(split):
        sample = dataset.sample(split, columns)
        message = f"A dry run reads only the first {len(sample):,} rows of {name}."
        fix = "The plan counts rows and steps for those. `toolkit data check` reads them all."
        notify(Finding("warning", "sample", message, fix))
        return Source(name, given=tuple(sample))
    return Source(name, tuple(dataset.download(split)))


def without_files_of(source: Source, held_out: list[Source], notify: Notify) -> Source:
    """A folder of training data may well hold the dev file too."""
    theirs = {path.resolve() for other in held_out for path in other.files}
    kept = tuple(path for path in source.files if path.resolve() not in theirs)
    if not kept or kept == source.files or not user_path(_unsliced(source.name)).is_dir():
        return source
    message = f"{source.name} holds the files of --dev-file, which are not trained on."
    notify(Finding("info", "skipped", message))
    return replace(source, files=kept)


def _unsliced(name: str) -> str:
    sliced = None if _exists(name) else _SLICED.fullmatch(name)
    return sliced[1] if sliced else name


def _exists(name: str) -> bool:
    with suppress(OSError):  # A long blend is too long to be a file's name.
        return user_path(name).exists()
    return False


def _is_a_word_of_a_blend(word: str) -> bool:
    """Rather than the start of a mistyped name that has a space in it."""
    with suppress(ValueError):
        return float(word) is not None
    return _exists(word) or bool(Path(word).suffix or ":" in word or HubDataset.parse(word))


def _shards(name: str, found: list[Path], split: str, notify: Notify) -> list[Path]:
    data = [
        path
        for path in found
        if (_RECORDS.fullmatch(path.name) or _PROSE.fullmatch(path.name))
        and not _ABOUT_THE_DATA.fullmatch(path.name)
    ]
    fix = "A folder gives its JSONL, JSON, CSV, TSV, Parquet and text files."
    if not data:
        raise UserError(f"{name} holds no data files.", fix, code="data")
    if others := sorted({*found} - {*data}):
        message = f"In {name}, these are not read as data: {_listed(others)}."
        is_usual = all(_ABOUT_THE_DATA.fullmatch(path.name) for path in others)
        notify(Finding("info" if is_usual else "warning", "skipped", message, fix))
    splits = {path: _split_of(path.relative_to(user_path(name))) for path in data}
    if "train" not in splits.values() or {*splits.values()} <= {"train", None}:
        return data
    if split != "train" and split not in splits.values():
        split = "test"
    wanted = {split, None} if split == "train" else {split}
    left_out = [path for path in data if splits[path] not in wanted]
    message = f"In {name}, these are not of the {split} split, and are not read: "
    notify(
        Finding("warning", "skipped", message + f"{_listed(left_out)}.", "Name them to use them.")
    )
    return [path for path in data if splits[path] in wanted]


def _split_of(path: Path) -> str | None:
    """Held-out data must not be trained on, whichever part of its path says so."""
    words = {*re.split(r"[^a-z]+", str(path).lower())}
    return next((s for s in ("test", "validation", "train") if words & _SPLIT_WORDS[s]), None)


def _listed(paths: list[Path]) -> str:
    more = f" and {len(paths) - _MOST_NAMED:,} more" * bool(paths[_MOST_NAMED:])
    return ", ".join(path.name for path in paths[:_MOST_NAMED]) + more


def _is_prose(path: Path, columns: Collection[str]) -> bool:
    """Not if it holds JSON records or a table of examples, which spreadsheets save as .txt."""
    if not _PROSE.fullmatch(path.name):
        return False
    if {".md", ".rst"} & {*map(str.lower, path.suffixes)}:  # Markdown's own tables are prose.
        return True
    with suppress(UserError):
        for record in islice(read_records(path, lambda _: None, columns), _FIRST_RECORDS):
            row = record.value
            # Prose may have a line that reads "Question", and so be a table of one column.
            known = {*map(Record.key, row)} & {*columns} if isinstance(row, dict) else set()
            is_json = record.line == 1 and not record.problem  # Line 1 of a table is its header.
            if is_json or len(known) > 1 or known & {*CONVERSATIONS}:
                return False
    return True


def _parts(path: Path, notify: Notify) -> Iterator[Record]:
    line, before = 1, ""
    for piece in Text(str(path), (path,)).pieces(notify):
        yield Record(path, line, Document(piece.text, before, piece.last))
        line, before = line + piece.text.count("\n"), piece.text[-_CONTEXT_CHARS:]
