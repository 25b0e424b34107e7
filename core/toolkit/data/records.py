"""JSON, CSV and Parquet files as a stream of records, each with its place in the file."""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from toolkit.data import csv_records, json_records
from toolkit.data.record import Record
from toolkit.support.decoding import read_blocks
from toolkit.support.findings import Finding, UserError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_CHARS = 1 << 24


def read_records(
    path: Path,
    notify: Callable[[Finding], None],
    columns: Collection[str] = (),
    max_chars: int = _MAX_CHARS,
) -> Iterator[Record]:
    """Yield every record, valid or not. Raises `UserError` if the next one cannot be located.

    A table's header is its first row with names from `columns`, spelt as `Record.key` gives them.
    `notify` is told what was guessed or skipped. A record over `max_chars` is invalid.
    """
    suffix = data_suffix(path)
    if suffix == ".parquet" or _starts_with(path, b"PAR1"):
        return parquet_rows(path)
    if suffix in (".xlsx", ".xls", ".ods", ".arrow"):
        fix = "Save it as CSV, JSONL or Parquet."
        raise UserError(f"{path} is a {suffix} file, which is not read.", fix, code="format")
    blocks = read_blocks(path, notify)
    head = next((block for block in _accumulated(blocks) if block.strip()), "")
    blocks = chain([head], blocks)
    looks_like_json = re.match(r'\s*(\[\s*)*\{\s*"', head)
    if looks_like_json or suffix in JSON_SUFFIXES:
        return json_records.read(path, head, blocks, max_chars)
    return csv_records.read(path, blocks, notify, columns, max_chars)


def data_suffix(path: Path | str) -> str:
    return Path(re.sub(r"(\.zstd?)?(\.gz)?$", "", Path(path).name.lower())).suffix


def parquet_rows(path: Path, only: Callable[[str], bool] | None = None) -> Iterator[Record]:
    """Reads only the columns whose names pass `only`, or all columns if none does."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns = list(filter(only, file.schema_arrow.names)) or None
            batches = file.iter_batches(batch_size=256, columns=columns)
            rows = (row for batch in batches for row in _as_written(batch).to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(path, number, {k: _own(v) for k, v in row.items()}, unit="row")
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"{path} cannot be read as Parquet: {error}",
            "Copy or download it again.",
            code="format",
        ) from None


def _as_written(batch: Any) -> Any:
    """Cast to strings: timestamps (Python's lose precision) and float32 (which gains digits)."""
    import pyarrow

    for at, field in enumerate(batch.schema):
        if pyarrow.types.is_temporal(field.type) or pyarrow.types.is_float32(field.type):
            batch = batch.set_column(at, field.name, batch.column(at).cast(pyarrow.string()))
    return batch


def _own(value: Any) -> Any:
    """Drop null values, which Parquet fills in for keys that only other rows have."""
    if isinstance(value, dict):
        return {key: _own(item) for key, item in value.items() if item is not None}
    return [_own(item) for item in value] if isinstance(value, list) else value


def _accumulated(blocks: Iterator[str]) -> Iterator[str]:
    """Prefix each block with the earlier blocks' newlines, to preserve line numbers."""
    lines = 0
    for block in blocks:
        yield "\n" * lines + block
        lines += block.count("\n")


def _starts_with(path: Path, magic: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(magic)) == magic
    except OSError:  # `read_blocks` reports the error.
        return False
