"""Text files and folders of them, as a stream of documents."""

import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

from toolkit.data import json_records
from toolkit.data.hub import HubDataset
from toolkit.data.record import Record
from toolkit.data.records import JSON_SUFFIXES, data_suffix, parquet_rows
from toolkit.data.sources import find_files
from toolkit.support.decoding import Notify, read_blocks
from toolkit.support.files import local_path
from toolkit.support.findings import Finding, UserError

PIECE_CHARS = 1 << 18
CHUNK_CHARS, _CHUNK_PIECES = 1 << 20, 1 << 14
MOST_PROBLEMS = 20
_PLAIN = (".txt", ".text", ".md", ".rst")
_MAX_RECORD_CHARS = 1 << 27
_TABLES = (".csv", ".tsv", ".xlsx", ".arrow")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_PREVIEW_CHARS, _PREVIEW_FILES = 1 << 22, 64
_FORMATS = "plain text (.txt, .md), JSONL or Parquet"


class Piece(NamedTuple):
    """A document, or part of a long one."""

    text: str
    first: bool
    last: bool


@dataclass(frozen=True)
class Lines:
    """Whole lines of a JSONL file, not parsed yet, so that another process can do that."""

    path: Path
    key: str
    before: int  # The number of earlier lines in the file.
    text: str


Chunk = Lines | list[Piece | Finding]
"""About a megabyte of one file. The same file always gives the same chunks."""


@dataclass(frozen=True)
class Text:
    """A file, a folder, a hub dataset or the built-in text. A plain-text file is one document.

    Attributes:
        name: What the user called it.
        files: The files to read.
        key: In JSON and Parquet, the key that holds each record's document.
        skipped: Files in the folder that are not read as data.
        hub: A hub dataset, whose files are not downloaded until they are read.
    """

    name: str
    files: tuple[Path, ...]
    key: str = "text"
    skipped: tuple[Path, ...] = ()
    hub: HubDataset | None = None

    @classmethod
    def find(cls, name: str, key: str = "text") -> Self:
        if name == BUILTIN:
            return cls(name, ())
        if not local_path(name).exists() and (hub := HubDataset.parse(name)):
            return cls(name, (), key, hub=hub)
        pipes: list[Path] = []
        found = find_files(name, pipes.append)
        if local_path(name).is_file():
            return cls(name, tuple(found), key)
        wanted = {
            file
            for file in found
            if data_suffix(file) in (*_PLAIN, *JSON_SUFFIXES, ".parquet")
            and not _ABOUT_THE_DATA.fullmatch(file.name)
        }
        if not wanted:
            raise UserError(f"{name} holds no data files.", f"Give {_FORMATS}.", code="data")
        skipped = (*pipes, *(file for file in found if file not in wanted))
        return cls(name, tuple(sorted(wanted)), key, skipped)

    def fetched(self, say: Callable[[str], None] = lambda line: None) -> Self:
        """With a hub dataset's files downloaded."""
        if not self.hub:
            return self
        self.hub.origin()  # Raises if there is no train split.
        say(f"Fetching {self.name}")
        return replace(self, files=tuple(self.hub.download()), hub=None)

    def check(self) -> list[Finding]:
        """Problems in the first few megabytes. `pieces` finds the rest."""
        if self.hub:
            return Finding.gather(self._check_hub(self.hub))
        findings: list[Finding] = []
        if self.skipped:
            names = ", ".join(file.name for file in self.skipped[:5])
            more = f" and {len(self.skipped) - 5} more" if self.skipped[5:] else ""
            message = f"In {self.name}, these are not read as data: {names}{more}."
            findings.append(Finding("warning", "skipped", message, f"A folder gives {_FORMATS}."))
        sampled = self.files[:: -(-len(self.files) // _PREVIEW_FILES) or 1]
        try:
            for _ in self._read(sampled, findings.append, _PREVIEW_CHARS // max(1, len(sampled))):
                pass
        except UserError as error:
            findings += error.findings
        return findings

    def pieces(self, notify: Notify) -> Iterator[Piece]:
        """Every document. Bad records are collected, and raised together as a `UserError`."""
        text = self.fetched()
        return text._read(text.files, notify)

    def _check_hub(self, hub: HubDataset) -> Iterator[Finding]:
        yield hub.origin()
        if (suffix := data_suffix(hub.files()[0])) in _TABLES:
            raise UserError(f"{self.name} is {suffix} tables.", f"Give {_FORMATS}.", code="format")
        if suffix not in _PLAIN:
            problems = [p for p in _texts(hub.sample(), self.key) if isinstance(p, Finding)]
            yield from _alike_merged(
                problems[:MOST_PROBLEMS], "at least " * bool(problems[MOST_PROBLEMS:])
            )

    def _read(self, files: tuple[Path, ...], notify: Notify, chars: int = 0) -> Iterator[Piece]:
        if self.name == BUILTIN:
            yield from (Piece(text, True, True) for text in python_reference())
            return
        problems: list[Finding] = []
        any_text = False
        for path in files:
            read = 0
            for item in _parsed(_read_file(path, self.key, notify)):
                if isinstance(item, Finding):
                    problems.append(item)
                    if len(problems) == MOST_PROBLEMS:
                        raise refusal(problems)
                    continue
                any_text, read = True, read + len(item.text)
                if not problems:
                    yield item
                if chars and read > chars:
                    break
        if problems:
            raise refusal(problems)
        if not any_text and files == self.files:
            raise no_text(self)


def chunks(text: Text, path: Path | None, notify: Notify) -> Iterator[Chunk]:
    """One of the text's files, or with None, a text that has no files."""
    held, chars = list[Piece | Finding](), 0
    for item in _read_file(path, text.key, notify) if path else text.pieces(notify):
        if isinstance(item, Lines):  # Such a file gives nothing else, except for a last error.
            yield item
            continue
        held.append(item)
        chars += len(item.text) if isinstance(item, Piece) else 0
        if chars >= CHUNK_CHARS or len(held) == _CHUNK_PIECES:
            yield held
            held, chars = [], 0
    if held:
        yield held


def contents(chunk: Chunk) -> Iterator[Piece | Finding]:
    return _parsed([chunk] if isinstance(chunk, Lines) else chunk)


def char_count(chunk: Chunk) -> int:
    if isinstance(chunk, Lines):
        return len(chunk.text)
    return sum(len(item.text if isinstance(item, Piece) else item.message) for item in chunk)


def refusal(problems: list[Finding]) -> UserError:
    at_least = "at least " * (len(problems) >= MOST_PROBLEMS)
    return UserError.of(_alike_merged(problems[:MOST_PROBLEMS], at_least))


def no_text(text: Text) -> UserError:
    return UserError(f"{text.name} holds no text.", "Check the file.", code="data")


def _alike_merged(problems: list[Finding], at_least: str) -> list[Finding]:
    """Report a missing key once, not for every record."""
    kinds = {problem.message.rpartition(": no key")[2] for problem in problems}
    if len(kinds) > 1 or len(problems) < 4:
        more = Finding("info", "record", f"Reading stopped at {MOST_PROBLEMS} problems.")
        return [*problems, more] if at_least else problems
    first = problems[0]
    message = f"{first.message} So it is with {at_least}{len(problems) - 1} more records."
    return [Finding("error", first.code, message, first.fix)]


def _read_file(path: Path, key: str, notify: Notify) -> Iterator[Piece | Finding | Lines]:
    try:
        yield from _items(path, key, notify)
    except UserError as error:
        yield from error.findings


def _parsed(items: Iterable[Piece | Finding | Lines]) -> Iterator[Piece | Finding]:
    for item in items:
        if isinstance(item, Lines):
            records = json_records.read_lines(
                item.path, item.before, [item.text], _MAX_RECORD_CHARS
            )
            yield from _pieces(records, item.key)
        else:
            yield item


def _items(path: Path, key: str, notify: Notify) -> Iterable[Piece | Finding | Lines]:
    suffix = data_suffix(path)
    if suffix == ".parquet":
        return _pieces(parquet_rows(path, lambda name: Record.key(name) == Record.key(key)), key)
    if suffix in _TABLES:
        raise UserError(f"{path} is a {suffix} table.", f"Convert it to {_FORMATS}.", code="format")
    blocks = read_blocks(path, notify)
    head = next(blocks, "")
    blocks = chain([head], blocks)
    looks_like_json = re.match(r'\s*\{\s*"[^\n]*\}\s*?(\n|$)', head)
    if suffix in JSON_SUFFIXES or (looks_like_json and suffix not in _PLAIN):
        if json_records.has_a_record_on_each_line(head):
            return _lines(path, key, blocks)
        return _pieces(json_records.read(path, head, blocks, _MAX_RECORD_CHARS), key)
    if looks_like_json:
        message = f"{path} looks like JSONL, but is read as plain text because of its name."
        notify(Finding("warning", "format", message, "Rename it to .jsonl to read its records."))
    return _cut(blocks)


def _lines(path: Path, key: str, blocks: Iterable[str]) -> Iterator[Lines]:
    before, held, chars = 0, list[str](), 0
    for block in blocks:
        if end := block.rfind("\n") + 1:
            yield Lines(path, key, before, "".join([*held, block[:end]]))
            before, held, chars = before + block.count("\n"), [], 0
        if chars <= _MAX_RECORD_CHARS:  # Enough of a longer line is kept for it to be refused.
            held.append(block[end:])
            chars += len(block) - end
    if chars:
        yield Lines(path, key, before, "".join(held))


def _pieces(records: Iterable[Record], key: str) -> Iterator[Piece | Finding]:
    for document in _texts(records, key):
        yield from [document] if isinstance(document, Finding) else _cut(document)


def _texts(records: Iterable[Record], key: str) -> Iterator[Finding | list[str]]:
    for record in records:
        yield record.error(record.problem, record.fix) if record.problem else _text_of(record, key)


def _text_of(record: Record, key: str) -> Finding | list[str]:
    fields, correct = record.value, "Correct or remove the record."
    if not isinstance(fields, dict):
        return record.error(f"{reprlib.repr(fields)} is not a JSON object", correct)
    names = [key] if key in fields else [n for n in fields if Record.key(n) == Record.key(key)]
    if len(names) != 1:
        problem = f'no key "{key}" (it has: {", ".join(list(fields)[:10]) or "none"})'
        return record.error(problem, "--json-key names the one with the text.")
    text = fields[names[0]]
    if not isinstance(text, str):
        shown = "null" if text is None else reprlib.repr(text)
        return record.error(f'"{names[0]}" is {shown}, not a string', correct)
    try:
        text.encode()
    except UnicodeEncodeError:
        return record.error(f'"{names[0]}" holds half of a surrogate pair', correct)
    return [text]


def _cut(blocks: Iterable[str]) -> Iterator[Piece]:
    """One document in pieces of bounded size. A blank document gives none."""
    held, first = "", True
    for block in blocks:
        held, start = held + block, 0
        while len(held) - start > PIECE_CHARS:
            end = start + _good_cut(held[start : start + PIECE_CHARS])
            yield Piece(held[start:end], first, False)
            start, first = end, False
        held = held[start:]
    if not first or held.strip():
        yield Piece(held, first, True)


def _good_cut(text: str) -> int:
    """Just before a run of white space, where tokenizers split anyway; a line's end if possible."""
    for space in "\n ":
        end = len(text[: max(0, text.rfind(space))].rstrip())
        if end > len(text) // 2:
            return end
    return len(text)


BUILTIN = "builtin:python-reference"


def python_reference() -> Iterator[str]:
    """One document for each topic.

    Long topics quote short ones whole. Each paragraph is kept once, so that held-out text has not
    been trained on.
    """
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UserError(
            "This Python was installed without pydoc_data, which holds the built-in text.",
            "Give some text of your own with --data-path.",
            code="data",
        ) from None
    seen: set[str] = set()
    for name in sorted(topics):
        paragraphs = [p for p in dict.fromkeys(topics[name].split("\n\n")) if p not in seen]
        seen.update(paragraphs)
        if paragraphs:
            yield "\n\n".join(paragraphs)
