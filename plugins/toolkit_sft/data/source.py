"""What `--train-file` and `--dev-file` name, as records."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from toolkit import Finding, UserError
from toolkit.data import HubDataset, Record, find_files, read_records, user_path
from toolkit_sft.data import builtin


def read_source(
    name: str,
    split: str,
    columns: Collection[str],
    notify: Callable[[Finding], None],
    may_sample: bool = False,
) -> Iterator[Record]:
    """`split` is the one to take from a hub dataset whose name gives none."""
    if name == builtin.NAME:
        yield from (Record(Path(name), line, row) for line, row in enumerate(builtin.rows(), 1))
        return
    path = user_path(name)
    if dataset := not path.is_file() and HubDataset.parse(name):
        notify(dataset.origin(split))
        if may_sample and not dataset.is_quick(split):
            yield from (sample := dataset.sample(split, columns))
            message = f"A dry run reads only the first {len(sample):,} rows of {name}."
            fix = "The plan counts rows and steps for those. `toolkit data check` reads them all."
            return notify(Finding("warning", "sample", message, fix))
    elif path.is_dir():
        raise UserError(f"{name} is a folder.", "Name one file.", code="data")
    for file in dataset.download(split) if dataset else find_files(name):
        yield from read_records(file, notify, columns)
