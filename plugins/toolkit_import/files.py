"""Looks into the files that a launcher or a config names."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from toolkit import UserError
from toolkit.data import read_records

_ROWS_SEEN = 200


def read_json(path: Path) -> Any:
    if not path.is_file():  # Reading a pipe or a device could take for ever.
        raise OSError("it is not a file")
    return json.loads(path.read_bytes())


def first_rows(paths: Iterable[Path]) -> Iterator[dict[str, Any]]:
    """The plan reports a file that cannot be read."""
    for path in filter(Path.is_file, paths):
        with suppress(UserError, OSError):
            for record in islice(read_records(path, lambda _: None, ()), _ROWS_SEEN):
                if isinstance(record.value, dict):
                    yield record.value
