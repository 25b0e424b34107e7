"""What a data setting names: files, folders, and blends of them with weights."""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from toolkit.data.indexed import TokenFile
from toolkit.support.files import local_path
from toolkit.support.findings import Finding, UserError, did_you_mean, unreadable
from toolkit.support.ownership import RUN_ENTRIES, is_run_folder

T = TypeVar("T")

_CACHE_ENTRY = re.compile(r"(tokens|bytes|digests|listings|examples|selections)-v\d+/[0-9a-f]{32}")


def find_files(name: str, skip: Callable[[Path], None] = lambda path: None) -> list[Path]:
    """The file of this name, or every file in this folder that is not hidden, in order.

    Follows symlinks, except in cycles. Runs and caches are left out. So are pipes and devices,
    which are given to `skip`. Raises `UserError` if `name` is not a file or a folder.
    """
    path = local_path(name)
    if path.is_file():
        return [path]
    if path.is_dir():
        return sorted(_walk(path, set(), skip))
    if path.exists():
        raise UserError(f"{name} is a pipe or a device.", "Save it as a file.", code="data")
    beside = [str(other) for other in path.parent.glob("*")]
    fix = did_you_mean(str(path), beside, f"Paths start from {Path.cwd()}.")
    raise UserError(f"{name} does not exist.", fix, code="data")


def find_blend(data_path: Sequence[str], find: Callable[[str, float | None], T]) -> list[T]:
    """`find(name, weight)` for each source of a blend. One `UserError` reports all that fail."""
    found, problems = [], list[Finding]()
    for weight, name in parse_blend(data_path):
        try:
            found.append(find(name, weight))
        except UserError as error:
            problems += error.findings
        except OSError as error:
            problems += unreadable(error).findings
    if problems:
        raise UserError.of(problems)
    return found


def parse_blend(
    data_path: Sequence[str], flag: str = "--data-path"
) -> list[tuple[float | None, str]]:
    """Megatron's two forms: `a b`, and `0.3 a 0.7 b`. Errors name `flag`."""
    words = [word for item in data_path for word in _words(item, flag)]
    weights = [_weight(word) for word in words]
    if not any(w is not None and not _exists(word) for w, word in zip(weights, words, strict=True)):
        return [(None, word) for word in words]
    if len(words) % 2 or not all(weight and 0 < weight < math.inf for weight in weights[::2]):
        raise UserError(
            f"{flag} {shlex.join(words)}: each path needs a weight above 0 before it.",
            f"Write it as: {flag} 0.3 first 0.7 second",
            code="data",
        )
    return list(zip(weights[::2], words[1::2], strict=True))


def _walk(folder: Path, seen: set[Path], skip: Callable[[Path], None]) -> Iterator[Path]:
    seen.add(folder.resolve())
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        if is_run_folder(folder):  # The user may keep data there too.
            entries = [path for path in entries if path.name not in RUN_ENTRIES]
    except OSError as error:
        raise unreadable(error) from None
    for path in entries:
        if _CACHE_ENTRY.match(f"{folder.name}/{path.name}"):
            continue
        if path.is_dir():
            if path.resolve() not in seen:
                yield from _walk(path, seen, skip)
        elif path.exists() and not path.is_file():
            skip(path)
        else:
            yield path  # A broken link too, so that it is reported.


def _words(item: str, flag: str) -> list[str]:
    """The launcher leaves $DATA_PATH unquoted, so one value may hold a whole blend."""
    if not item.strip():
        raise UserError(f"{flag} is empty.", "Is a shell variable unset?", code="data")
    words = item.split()
    blend = _weight(words[0]) is not None or all(map(_exists, words))
    return words if blend and not _exists(item) else [item]


def _exists(name: str) -> bool:
    try:
        path = local_path(name)
        return path.exists() or TokenFile.find(path) is not None
    except OSError:  # A long blend is too long to be a file's name.
        return False


def _weight(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None
