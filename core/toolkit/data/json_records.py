"""JSON records in a stream: one on each line, in an array, or one after another over many lines."""

import json
import re
from collections.abc import Iterable, Iterator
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
    """A float that keeps its source text, so that an answer of 1.50 does not become 1.5."""

    written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __str__(self) -> str:
        return self.written


class _Refused(Exception):
    """Valid JSON that is not a usable record."""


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
    if not _has_a_record_on_each_line(head):
        yield from _Stream(path, iter(blocks), max_chars).records()
        return
    for number, line in split_lines(blocks, max_chars):
        if line is None:
            yield Record(path, number, None, _too_long(max_chars), _CORRECT)
        elif _NOT_SPACE.search(line):
            yield _decode(path, number, line.removeprefix("\ufeff").strip())


def _has_a_record_on_each_line(head: str) -> bool:
    first, _, rest = head.lstrip().partition("\n")
    if first.startswith("["):  # An array, unless it is complete and more lines follow.
        return bool(rest.strip()) and _is_json(first)
    if not first.startswith("{") or _is_json(first):
        return True
    # A broken first line, or the first line of an object that goes on over several.
    return not re.match(r'\s*["}\]]|\s*\n?[ \t]+[{\[]', rest)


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
    """Check the first value's depth before parsing: libraries may raise the recursion limit."""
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


def _too_long(max_chars: int) -> str:
    return f"the record is over {max_chars:,} characters"


class _Stream:
    """Parses array items, or concatenated values, from a buffer of about one record."""

    def __init__(self, path: Path, blocks: Iterator[str], max_chars: int) -> None:
        self._path, self._blocks, self._max_chars = path, blocks, max_chars
        self._text, self._at, self._line = "", 0, 1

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
                    raise self._unreadable(line, _reason(error, line)) from None
                if size == self._max_chars:
                    raise self._unreadable(line, _too_long(size)) from None
                size = min(4 * size, self._max_chars)
            else:
                self._advance(end)
                return _decode(self._path, line, text[:end])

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
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def _unreadable(self, line: int, problem: str) -> UserError:
        fix = "Correct it. Outside JSONL, there is no telling where the next record starts."
        return UserError.of([Record(self._path, line).error(problem, fix)])


def _needs_more(error: Exception, size: int) -> bool:
    """Whether the parse may have failed only because the buffer ends mid-record."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos > size - 16
    )
