"""The text of each record of a JSON or Parquet file, or what is wrong with the record."""

import json
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from toolkit.decoding import MAX_LINE_CHARS, split_lines
from toolkit.findings import Finding, UserError

Record = str | Finding

_ONE_PER_LINE = 'Each line must be one JSON object, such as {"text": "..."}.'


def json_lines(path: Path, blocks: Iterable[str], key: str) -> Iterator[Record]:
    for number, line in split_lines(path, blocks):
        # Files that were joined with `cat` have a byte-order mark in the middle.
        if line := line.removeprefix("\ufeff").strip():
            where = f"{path}, line {number}"
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                yield _bad(where, f"not valid JSON ({_reason(error)})", _ONE_PER_LINE)
            else:
                yield _text_of(record, key, where)


def json_array(path: Path, blocks: Iterable[str], key: str) -> Iterator[Record]:
    convert = "Convert it to one object on each line: jq -c '.[]' FILE > FILE.jsonl"
    held, size = [], 0
    for block in blocks:
        held.append(block)
        if (size := size + len(block)) > MAX_LINE_CHARS:
            raise UserError(f"{path} is too large to read as one array.", convert, code="format")
    try:
        records = json.loads("".join(held), strict=False)
    except (ValueError, RecursionError) as error:
        where = f"{path}, line {getattr(error, 'lineno', 1)}"
        fix = "Give one array of objects, or one object on each line."
        yield _bad(where, f"not a valid JSON array ({_reason(error)})", fix)
        return
    for number, record in enumerate(records, 1):
        yield _text_of(record, key, f"{path}, item {number}")


def parquet_rows(path: Path, key: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            if (column := _match(key, names)) is None:
                yield _missing(str(path), "column", key, names)
                return
            batches = file.iter_batches(batch_size=256, columns=[column])
            cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
            for number, cell in enumerate(cells, 1):
                yield _checked(cell, column, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{path} cannot be read as Parquet: {error}",
            "Copy or download it again.",
            code="format",
        ) from None


def _text_of(record: object, key: str, where: str) -> Record:
    if not isinstance(record, dict):
        return _bad(where, f"{reprlib.repr(record)} is not a JSON object", _ONE_PER_LINE)
    if (name := _match(key, record)) is None:
        return _missing(where, "key", key, record)
    return _checked(record[name], name, where)


def _checked(value: object, name: str, where: str) -> Record:
    if not isinstance(value, str):
        shown = "null" if value is None else reprlib.repr(value)
        return _bad(where, f'"{name}" is {shown}, not a string', "Correct or remove the record.")
    try:
        value.encode()
    except UnicodeEncodeError:
        return _bad(where, f'"{name}" holds half of a surrogate pair', "Correct the \\u escape.")
    return value


def _match(key: str, names: Iterable[str]) -> str | None:
    """`key` itself, or the one name that differs from it only in case or padding."""
    similar = [name for name in names if name.strip().lower() == key.lower()]
    return key if key in similar else similar[0] if len(similar) == 1 else None


def _missing(where: str, kind: str, key: str, names: Iterable[str]) -> Finding:
    present = ", ".join(list(names)[:10]) or "none"
    return _bad(
        where, f'no {kind} "{key}" (it has: {present})', "--json-key names the one with the text."
    )


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "nested too deeply" if isinstance(error, RecursionError) else "a number is too long"


def _bad(where: str, problem: str, fix: str) -> Finding:
    return Finding("error", "record", f"{where}: {problem}.", fix)
