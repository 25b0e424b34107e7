"""The words of `--data-path`, as sources and their weights."""

import math
import shlex
from collections.abc import Sequence

from toolkit.data.indexed import TokenFile
from toolkit.files import user_path
from toolkit.findings import UserError


def parse_blend(data_path: Sequence[str]) -> list[tuple[float | None, str]]:
    """Megatron's two forms: `a b`, and `0.3 a 0.7 b`."""
    words = [word for item in data_path for word in _words(item)]
    weights = [_weight(word) for word in words]
    if not any(w is not None and not _exists(word) for w, word in zip(weights, words, strict=True)):
        return [(None, word) for word in words]
    if len(words) % 2 or not all(weight and 0 < weight < math.inf for weight in weights[::2]):
        raise UserError(
            f"--data-path {shlex.join(words)}: each path needs a weight above 0 before it.",
            "Write it as: --data-path 0.3 first 0.7 second",
            code="data",
        )
    return list(zip(weights[::2], words[1::2], strict=True))


def _words(item: str) -> list[str]:
    """The launcher leaves $DATA_PATH unquoted, so one value may hold a whole blend."""
    if not item.strip():
        raise UserError("--data-path is empty.", "Is a shell variable unset?", code="data")
    words = item.split()
    blend = _weight(words[0]) is not None or all(map(_exists, words))
    return words if blend and not _exists(item) else [item]


def _exists(name: str) -> bool:
    try:
        path = user_path(name)
        return path.exists() or TokenFile.find(path) is not None
    except OSError:  # A long blend is too long to be a file's name.
        return False


def _weight(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None
