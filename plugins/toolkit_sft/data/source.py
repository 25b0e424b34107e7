"""What `--train-file` and `--dev-file` name, as records."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from toolkit import Finding, UserError
from toolkit.data import HubDataset, Record, find_files, read_records, user_path
from toolkit_sft.data import builtin


def read_source(
    name: str, split: str, columns: Collection[str], notify: Callable[[Finding], None]
) -> Iterator[Record]:
    """`split` is the one to take from a hub dataset whose name gives none."""
    if name == builtin.NAME:
        yield from (Record(Path(name), line, row) for line, row in enumerate(builtin.rows(), 1))
        return
    for path in _files(name, split, notify):
        yield from read_records(path, notify, columns)


def _files(name: str, split: str, notify: Callable[[Finding], None]) -> list[Path]:
    path = user_path(name)
    if not path.is_file() and (dataset := HubDataset.parse(name)):
        if not (paths := dataset.files(split)):
            fix = f"Name one: {dataset.repository}:{dataset.config or ''}:SPLIT"
            raise UserError(f"{name} has no {split} split.", fix, code="data")
        more = f" and {len(paths) - 3:,} more" if paths[3:] else ""
        notify(Finding("info", "hub", f"{name} is read from {', '.join(paths[:3])}{more}."))
        return dataset.download(split)
    if path.is_dir():
        raise UserError(f"{name} is a folder.", "Name one file.", code="data")
    return find_files(name)
