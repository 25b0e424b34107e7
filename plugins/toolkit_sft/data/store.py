"""A run's `prepared/`: the tokenized sequences that the driver hands to the workers."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from toolkit import read_versioned, write_versioned

TOKENIZER, TOKENS = "tokenizer", "tokens.bin"
_SPLITS = {"train": "train.npy", "dev": "dev.npy"}
# It says which version of the encoder wrote the tokens. Version 1 wrote no such file.
_ENCODING, _VERSION = "encoding.json", 2
# Each split's sources, in the order of its sequences. Older runs have one source, and no such file.
_SOURCES, _SOURCES_VERSION = "sources.json", 1
FILES = (TOKENS, *_SPLITS.values(), TOKENIZER, _ENCODING, _SOURCES)
_SUPERVISED = 1 << 31  # The top bit of a token.
_BLOCK = 1 << 20

Example = tuple[NDArray[np.int64], NDArray[np.bool_]]


class Part(NamedTuple):
    """One source's sequences in a split."""

    name: str
    weight: float | None
    spans: NDArray[np.int64]


def pack(ids: list[int], supervised: list[bool]) -> bytes:
    marks = np.array(supervised, np.uint32) * np.uint32(_SUPERVISED)
    return (np.array(ids, np.uint32) | marks).tobytes()


def unpack(tokens: NDArray[np.uint32]) -> Example:
    wide = tokens.astype(np.int64)
    return wide % _SUPERVISED, wide >= _SUPERVISED


def token_count(file: Path) -> int:
    return file.stat().st_size // np.dtype(np.uint32).itemsize


def write_splits(folder: Path, tokens: list[Path], train: list[Part], dev: list[Part]) -> str:
    """Writes all but the tokens and the tokenizer. Returns a hash of all the data."""
    sources = {}
    for (split, file), parts in zip(_SPLITS.items(), (train, dev), strict=True):
        np.save(folder / file, np.concatenate([part.spans for part in parts]))
        sources[split] = [
            {"name": part.name, "weight": part.weight, "sequences": len(part.spans)}
            for part in parts
        ]
    write_versioned(folder / _SOURCES, _SOURCES_VERSION, sources)
    (folder / _ENCODING).write_text(json.dumps({"version": _VERSION}))
    return fingerprint(folder, tokens)


def assemble(parts: Sequence[Path], tokenizer: Path, target: Path) -> None:
    """Makes `prepared/` of a folder with the splits, followed by those that hold the tokens."""
    for name in FILES:
        shutil.rmtree(target / name, ignore_errors=True)
        (target / name).unlink(missing_ok=True)  # The driver keeps a link to the old file.
        if name == TOKENIZER and tokenizer.exists():
            shutil.copytree(tokenizer, target / name)
        elif name != TOKENS and (parts[0] / name).exists():
            shutil.copyfile(parts[0] / name, target / name)
    with (target / TOKENS).open("wb") as joined:
        for part in parts[1:]:
            with (part / TOKENS).open("rb") as tokens:
                shutil.copyfileobj(tokens, joined, _BLOCK)


def fingerprint(folder: Path, tokens: Sequence[Path] = ()) -> str:
    """`tokens` are the files that will make up the folder's own."""
    digest = hashlib.sha256()
    for path in tokens or [folder / TOKENS]:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    for split, name in _SPLITS.items():
        digest.update(split.encode() + np.load(folder / name).tobytes())
    sources = _sources(folder, "train")
    if sources[1:] and sources[0]["weight"]:
        weights = [Fraction(str(source["weight"])) for source in sources]
        shares = [str(weight / sum(weights)) for weight in weights]
        digest.update(json.dumps([shares, [source["sequences"] for source in sources]]).encode())
    return digest.hexdigest()


def is_from_earlier_encoder(folder: Path) -> bool:
    return (folder / TOKENS).is_file() and not (folder / _ENCODING).exists()


def _sources(folder: Path, split: str) -> list[dict[str, Any]]:
    if not (folder / _SOURCES).exists():
        return []
    with read_versioned(folder / _SOURCES, _SOURCES_VERSION, split) as stored:
        return [*stored[split]]


class Split:
    def __init__(self, folder: Path, name: str) -> None:
        spans = np.load(folder / _SPLITS[name], mmap_mode="r")
        self._hold(np.memmap(folder / TOKENS, np.uint32, "r"), spans, _sources(folder, name))

    @classmethod
    def in_memory(cls, examples: Sequence[Example]) -> Self:
        tokens = b"".join(pack(ids.tolist(), learnt.tolist()) for ids, learnt in examples)
        spans = [*pairwise(accumulate((len(ids) for ids, _ in examples), initial=0))]
        split = cls.__new__(cls)
        split._hold(np.frombuffer(tokens, np.uint32), np.array(spans), [])
        return split

    def _hold(self, tokens: NDArray[Any], spans: NDArray[Any], sources: list[Any]) -> None:
        self._tokens, self._spans = tokens, spans
        sources = sources or [{"name": "", "weight": None, "sequences": len(spans)}]
        self.names: list[str] = [source["name"] for source in sources]
        self.weights: list[float] = [source["weight"] for source in sources if source["weight"]]
        self.starts: list[int] = [0, *accumulate(source["sequences"] for source in sources)]
        """The index of each source's first sequence, and then the split's length."""

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Example:
        """A sequence's ids, and which of them are supervised."""
        return unpack(self._tokens[slice(*self._spans[index])])

    def length(self, index: int) -> int:
        start, end = self._spans[index]
        return int(end - start)

    def longest(self, count: int) -> list[int]:
        """The `count` largest lengths, from the largest down."""
        found = np.zeros(0, np.int64)
        for start in range(0, len(self), _BLOCK):
            lengths = np.diff(self._spans[start : start + _BLOCK]).ravel()
            found = np.sort(np.concatenate([found, lengths]))[::-1][:count]
        return [*map(int, found)]
