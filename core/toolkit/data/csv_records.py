"""Tables as spreadsheets save them: any of four delimiters, and perhaps a title on top."""

import csv
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from toolkit.data.record import Record
from toolkit.support.decoding import Notify, split_lines
from toolkit.support.findings import Finding, UserError

_DELIMITERS = {",": "a comma", ";": "a semicolon", "\t": "a tab", "|": "a bar"}
_HEADER_WITHIN = 30
_QUOTE = 'Put the whole cell in "quotes", and double each quote inside it.'

Lines = Iterator[tuple[int, str | None]]


def read(
    path: Path, blocks: Iterable[str], notify: Notify, columns: Collection[str], max_chars: int
) -> Iterator[Record]:
    lines = split_lines(blocks, max_chars)
    top = list(islice(lines, _HEADER_WITHIN))
    texts = [text or "" for _, text in top]
    if not "".join(texts).strip():
        return
    at, delimiter = _find_header(path, texts, columns)
    # Excel's "sep=;" hint is not a title.
    if any(text.strip(delimiter + ' "') and not text.startswith("sep=") for text in texts[:at]):
        message = f"{path}: the header is on line {at + 1}, and the title above it is not read."
        notify(Finding("info", "title", message))
    header = _cells(texts[at], delimiter)
    names = [name.strip() for name in header]
    keys = [Record.key(name) for name in names]
    if twice := next((key for key in keys if key in columns and keys.count(key) > 1), None):
        message = f'{path}, line {at + 1}: two columns are named "{twice}".'
        raise UserError(message, "Rename or remove one.", code="format")

    padded = all(name.startswith(" ") for name in texts[at].split(delimiter)[1:]) and len(names) > 1
    csv.field_size_limit(max(csv.field_size_limit(), max_chars))
    needed = max(index for index, name in enumerate(names, 1) if name)
    for row in _rows(path, chain(top[at + 1 :], lines), delimiter, padded, max_chars, len(names)):
        cells = row.value
        if row.problem:
            yield row
        elif [Record.key(cell.removeprefix("\ufeff")[:200]) for cell in cells] == keys:
            notify(Finding("info", "title", f"{path}: a repeat of the header is not read."))
        elif not "".join(cells).strip():
            continue
        elif len(cells) < needed or "".join(cells[needed:]).strip():
            problem = f"the header has {needed} cells, and this row has {len(cells)}"
            fix = f"Add what is missing, or quote a cell that holds {_DELIMITERS[delimiter]}."
            yield Record(path, row.line, None, problem, fix)
        else:
            named = (name or f"column {number}" for number, name in enumerate(names[:needed], 1))
            yield Record(path, row.line, dict(zip(named, cells, strict=False)))


def _find_header(path: Path, texts: list[str], columns: Collection[str]) -> tuple[int, str]:
    """The header is the first line with two known column names, else one, else several cells."""
    candidates = []
    for at, text in enumerate(texts):
        for delimiter in _DELIMITERS:
            cells = _cells(text, delimiter)
            known = len({Record.key(cell) for cell in cells} & set(columns))
            filled = sum(bool(cell.strip()) for cell in cells)
            if known or filled > 1:
                candidates.append((-min(known, 2), at, -known, -filled, delimiter))
    best = min(candidates, default=None)
    if best is None or (columns and not best[0]):
        first = repr(next(text for text in texts if text.strip())[:100])
        raise UserError(
            f"{path} is neither JSON nor a table with a known column. It starts: {first}",
            f"A table needs a header row. Known names: {', '.join(sorted(columns)) or 'any'}.",
            code="header",
        )
    return best[1], best[-1]


def _cells(text: str, delimiter: str) -> list[str]:
    return next(csv.reader([text[:10_000]], delimiter=delimiter, skipinitialspace=True), [])


def _rows(
    path: Path, lines: Lines, delimiter: str, padded: bool, max_chars: int, width: int
) -> Iterator[Record]:
    """Each row as a list of cells. A quoted cell may run over several lines."""
    taken: list[tuple[int, str]] = []
    chars = 0

    def feed() -> Iterator[str]:
        nonlocal chars
        for number, text in lines:
            taken.append((number, text or ""))
            chars += len(text or "") + 1
            if text is None or chars > max_chars:
                raise csv.Error(f"it runs past {max_chars:,} characters")
            yield text + "\n"

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        taken.clear()
        chars = 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            line, text = taken[0]
            if "runs past" in str(error):
                raise _lost(path, taken, str(error)) from None
            if len(taken) > 1 or "expected after" not in str(error):
                raise _lost(path, taken, "a quote is out of place") from None
            if delimiter != "\t":
                yield Record(path, line, None, "a quote is out of place", _QUOTE)
                continue
            cells = text.split("\t")  # Plain TSV has no quoting: "Hi," she said
        if (
            delimiter == "\t"
            and taken[1:]
            and {t.count("\t") for _, t in taken} == {width - 1} != {0}
        ):
            raise _lost(path, taken, "these may be one quoted row, or a row on each line")
        yield Record(path, taken[0][0], cells)


def _lost(path: Path, taken: list[tuple[int, str]], reason: str) -> UserError:
    first, last = taken[0][0], taken[-1][0]
    span = f"lines {first} to {last}" if last > first else f"line {first}"
    message = f"{path}, {span}: the row's end cannot be found, since {reason}."
    return UserError(message, _QUOTE, code="format")
