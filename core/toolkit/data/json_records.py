"""JSON records in a stream: one on each line, in an array, or one after another over many lines."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from toolkit.data.record import Record
from toolkit.support.decoding import split_lines
from toolkit.support.findings import UserError

MAX_DEPTH = 64
_CORRECT = "Correct or remove the record."
# Files that were joined with `cat` have a byte-order mark in the middle.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([][{}])')  # Strings match too, and give "".
_DEPTHS = {"[": 1, "{": 1, "]": -1, "}": -1}
_FIRST_TRY_CHARS = 1 << 12


class _Decimal(float):
    """A number that prints as the file has it, so that an answer of 1.50 does not become 1.5."""

    written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __str__(self) -> str:
        return self.written


class _Refused(Exception):
    """Valid JSON that is no usable record."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise _Refused(f"the key {json.dumps(key[:60])} appears twice, with two values")
    return found


_DECODER = json.JSONDecoder(strict=False, parse_float=_Decimal, object_pairs_hook=_object)
_SCANNER = json.JSONDecoder(strict=False, parse_int=str)  # Only finds where a value ends.


def read(path: Path, head: str, blocks: Iterable[str], max_chars: int) -> Iterator[Record]:
    """`head` is the first of `blocks`."""
    if has_a_record_on_each_line(head):
        return read_lines(path, 0, blocks, max_chars)
    return _Stream(path, iter(blocks), max_chars).records()


def read_lines(path: Path, before: int, blocks: Iterable[str], max_chars: int) -> Iterator[Record]:
    """A record from each line of `blocks`, which start after `before` lines of the file."""
    for number, line in split_lines(blocks, max_chars):
        if line is None:
            yield _too_long(path, before + number, max_chars)
        elif _NOT_SPACE.search(line):
            yield _decode(path, before + number, line.removeprefix("\ufeff").strip())


def has_a_record_on_each_line(head: str) -> bool:
    first, _, rest = head.lstrip().partition("\n")
    if first.startswith("["):  # An array, unless it is complete and more lines follow.
        return bool(rest.strip()) and _is_json(first)
    if not first.startswith("{") or _is_json(first):
        return True
    # A broken first line, or the first line of an object that goes on over several.
    return not re.match(r'\s*["}\]]|\s*[ \t][{\[]', rest)


def _is_json(text: str) -> bool:
    try:
        _refuse_if_too_deep(text)
        _SCANNER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _decode(path: Path, line: int, text: str) -> Record:
    try:
        _refuse_if_too_deep(text)
        value = _DECODER.decode(text)
    except (ValueError, RecursionError, _Refused) as error:
        return Record(path, line, None, _reason(error, line), _CORRECT)
    return Record(path, line, value)


def _refuse_if_too_deep(text: str) -> None:
    """Check the first value's depth before parsing, since libraries raise the recursion limit."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    depth = 0
    for match in _BRACKET.finditer(text):
        depth += _DEPTHS.get(match[1], 0)
        if depth > MAX_DEPTH:
            raise RecursionError
        if depth <= 0:
            return


def _reason(error: Exception, line: int) -> str:
    if isinstance(error, json.JSONDecodeError):
        place = f"line {line + error.lineno - 1}, " if error.lineno > 1 else ""
        return f"not valid JSON ({error.msg.removesuffix(' at')} at {place}column {error.colno})"
    if isinstance(error, RecursionError):
        return f"the record is nested more than {MAX_DEPTH} deep"
    return str(error) if isinstance(error, _Refused) else "a number is too long"


def _too_long(path: Path, line: int, max_chars: int) -> Record:
    return Record(path, line, None, f"the record is over {max_chars:,} characters", _CORRECT)


def _hiding(bad: Record) -> UserError:
    return UserError.of([bad.error(bad.problem, "Correct it: it hides the records beside it.")])


class _Stream:
    """The items of arrays, or bare values, through a window that holds about one of them."""

    def __init__(self, path: Path, blocks: Iterator[str], max_chars: int) -> None:
        self._path, self._blocks, self._max_chars = path, blocks, max_chars
        self._text, self._at, self._line = "", 0, 1
        self._indent: int | None = 0  # None once the line has had any text.

    def records(self) -> Iterator[Record]:
        opened_at = 0
        while mark := self._next_mark():
            if mark == "," or mark == ("]" if opened_at else "["):
                opened_at = opened_at if mark == "," else 0 if opened_at else self._line
                self._advance(1)
            else:
                yield self._value()
        if opened_at:
            message = f"{self._path}, line {opened_at}: the array is never closed."
            raise UserError(message, "The file may be cut short. Copy it again.", code="format")

    def _value(self) -> Record:
        line, size = self._line, _FIRST_TRY_CHARS
        while True:
            text = self._peek(size)
            try:
                _refuse_if_too_deep(text)
                end = _SCANNER.raw_decode(text)[1]
            except (json.JSONDecodeError, RecursionError) as error:
                if len(text) < size or not _needs_more(error, size):
                    return self._skip(
                        Record(self._path, line, None, _reason(error, line), _CORRECT)
                    )
                if size == self._max_chars:
                    return self._skip(_too_long(self._path, line, size))
                size = min(4 * size, self._max_chars)
            else:
                self._advance(end)
                return _decode(self._path, line, text[:end])

    def _skip(self, bad: Record) -> Record:
        """Skip a bad record, up to the line that closes the array or starts the next record."""
        if self._indent is None:
            raise _hiding(bad)
        indent, depth = self._indent, 0
        while text := self._rest_of_line():
            stripped = text.lstrip()
            if self._line > bad.line and self._indent == 0:
                level = len(text) - len(stripped)
                if stripped.startswith("{") and (depth <= 0 or level <= indent):
                    break
                if stripped.startswith("]") and (
                    depth <= 0 or not self._peek(4096).strip("] \n\t")
                ):
                    break
            closed = False
            for mark in _BRACKET.findall(text) if len(text) < self._max_chars else ():
                if mark == "{" and closed:
                    raise _hiding(bad)
                depth += {"{": 1, "}": -1}.get(mark, 0)
                closed = closed or (mark == "}" and depth == 0)
            self._advance(len(text))
        if self._line > bad.line + 1:
            return replace(
                bad, problem=f"{bad.problem}; it is taken to end at line {self._line - 1}"
            )
        return bad

    def _rest_of_line(self) -> str:
        """With its line end, or as much of it as a record may have."""
        size = 256
        while "\n" not in (text := self._peek(size)) and len(text) == size < self._max_chars:
            size = min(4 * size, self._max_chars)
        return "".join(text.partition("\n")[:2])

    def _next_mark(self) -> str:
        while text := self._peek(256):
            found = _NOT_SPACE.search(text)
            self._advance(found.start() if found else len(text))
            if found:
                return found[0]
        return ""

    def _peek(self, size: int) -> str:
        if len(self._text) - self._at < size:
            parts = [self._text[self._at :]]
            missing = size - len(parts[0])
            while missing > 0 and (block := next(self._blocks, "")):
                parts.append(block)
                missing -= len(block)
            self._text, self._at = "".join(parts), 0
        return self._text[self._at : self._at + size]

    def _advance(self, count: int) -> None:
        passed = self._text[self._at : self._at + count]
        self._at, self._line = self._at + count, self._line + passed.count("\n")
        _, newline, last = passed.rpartition("\n")
        before = 0 if newline else self._indent
        self._indent = None if before is None or last.strip() else before + len(last)


def _needs_more(error: Exception, size: int) -> bool:
    """Whether the error may only mean that the window ends inside the value."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos > size - 16
    )
