"""Tables as spreadsheets save them: any of four delimiters, and perhaps a title on top."""

import csv
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from toolkit.data.record import Record
from toolkit.decoding import Notify, split_lines
from toolkit.findings import Finding, UserError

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
    # Excel's hint, "sep=;", is no title.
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
    for line, cells in _rows(path, chain(top[at + 1 :], lines), delimiter, padded, max_chars):
        if not "".join(cells).strip():
            continue
        if [Record.key(cell.removeprefix("\ufeff")[:200]) for cell in cells] == keys:
            notify(Finding("info", "title", f"{path}: a repeat of the header is not read."))
            continue
        needed = max(index for index, name in enumerate(names, 1) if name)
        if len(cells) < needed or "".join(cells[needed:]).strip():
            problem = f"the row has {len(cells)} cells, and the header has {needed}"
            fix = f"Add what is missing, or quote a cell that holds {_DELIMITERS[delimiter]}."
            yield Record(path, line, None, problem, fix)
        else:
            yield Record(path, line, {n: c for n, c in zip(names, cells, strict=False) if n})


def _find_header(path: Path, texts: list[str], columns: Collection[str]) -> tuple[int, str]:
    """The first line with two known names, else the first with one, else the first with cells."""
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
    path: Path, lines: Lines, delimiter: str, padded: bool, max_chars: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells. A quoted cell may run over several lines."""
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
            (first, text), last = taken[0], taken[-1][0]
            if delimiter != "\t" or first != last or "expected after" not in str(error):
                reason = str(error) if "runs past" in str(error) else "a quote is out of place"
                span = f"lines {first} to {last}" if last > first else f"line {first}"
                message = f"{path}, {span}: the row's end cannot be found, since {reason}."
                raise UserError(message, _QUOTE, code="format") from None
            cells = text.split("\t")  # Plain TSV has no quoting: "Hi," she said
        yield taken[0][0], cells
