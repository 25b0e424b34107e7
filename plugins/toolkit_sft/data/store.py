"""The tokenized sequences that the driver hands to the workers, and their order in each step."""

import hashlib
import json
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toolkit.data import shuffled
from toolkit_sft.settings import SftSettings

TOKENIZER = "tokenizer"
_TOKENS, _SPLITS = "tokens.bin", ("train", "dev")
# It says which version of the encoder wrote the tokens. Version 1 wrote no such file.
_ENCODING, _VERSION = "encoding.json", 2
FILES = (_TOKENS, *(f"{name}.npy" for name in _SPLITS), TOKENIZER, _ENCODING)
_SUPERVISED = 1 << 31  # The top bit of a token.


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._ends = folder, array("q", [0])
        self._file = (folder / _TOKENS).open("wb")
        self.largest_id = 0

    def add(self, ids: list[int], supervised: list[bool]) -> None:
        tokens = np.array(ids, np.uint32) | np.array(supervised, np.uint32) * np.uint32(_SUPERVISED)
        self._file.write(tokens.tobytes())
        self._ends.append(self._ends[-1] + len(ids))
        self.largest_id = max(self.largest_id, max(ids))

    def finish(self, **splits: Iterable[int]) -> str:
        """Each split lists sequence indices, in `add` order. Returns a hash of all the data."""
        self._file.close()
        ends = np.array(self._ends, np.int64)
        for name, members in splits.items():
            chosen = np.fromiter(members, np.int64)
            spans = np.stack([ends[chosen], ends[chosen + 1]], axis=1)
            np.save(self._folder / f"{name}.npy", spans)
        (self._folder / _ENCODING).write_text(json.dumps({"version": _VERSION}))
        return fingerprint(self._folder)


def fingerprint(folder: Path) -> str:
    with (folder / _TOKENS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    for name in _SPLITS:
        digest.update(name.encode() + np.load(folder / f"{name}.npy").tobytes())
    return digest.hexdigest()


def is_from_earlier_encoder(folder: Path) -> bool:
    return (folder / _TOKENS).is_file() and not (folder / _ENCODING).exists()


class Split:
    def __init__(self, folder: Path, name: str) -> None:
        self._spans = np.load(folder / f"{name}.npy")
        self._tokens = np.memmap(folder / _TOKENS, np.uint32, "r")

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """A sequence's ids, and which of them are supervised."""
        tokens = self._tokens[slice(*self._spans[index])].astype(np.int64)
        return tokens % _SUPERVISED, tokens >= _SUPERVISED


def batch_of(step: int, count: int, settings: SftSettings) -> list[int]:
    """The indices of a step's sequences, out of `count`. An epoch's last batch may be short."""
    size = settings.global_batch_size
    epoch, batch = divmod(step - 1, settings.steps_per_epoch(count))
    positions = range(count)[batch * size : (batch + 1) * size]
    return [shuffled(epoch * count + at, count, settings.seed) for at in positions]
