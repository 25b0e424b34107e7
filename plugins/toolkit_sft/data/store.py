"""A run's `prepared/`: the tokenized sequences that the driver hands to the workers."""

import hashlib
import json
import shutil
from bisect import bisect_right
from collections.abc import Sequence
from copy import copy
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from toolkit import read_versioned, write_versioned
from toolkit_sft.settings import Kind

TOKENIZER, TOKENS = "tokenizer", "tokens.bin"
_SPLITS = {"train": "train.npy", "dev": "dev.npy"}
# It says which version of the encoder wrote the tokens. Version 1 wrote no such file.
_ENCODING, _VERSION = "encoding.json", 2
# Each split's sources, in the order of its sequences. Older runs have one source, and no such file.
_SOURCES, _SOURCES_VERSION = "sources.json", 1
# The first training sample of each row, and then their count. Absent if each row has just one.
_ROWS = "rows.npy"
FILES = (TOKENS, *_SPLITS.values(), TOKENIZER, _ENCODING, _SOURCES, _ROWS)
# A split has a line for each sample: a sequence's start and end; those and 1 if its answer is good;
# or a chosen sequence's start and end, and a rejected one's.
_KINDS: dict[int, Kind] = {2: "examples", 3: "rated", 4: "pairs"}
_SUPERVISED = 1 << 31  # The top bit of a token.
_BLOCK = 1 << 20

Example = tuple[NDArray[np.int64], NDArray[np.bool_]]


class Part(NamedTuple):
    """One source's samples in a split."""

    name: str
    weight: float | None
    spans: NDArray[np.int64]
    row_sizes: NDArray[Any] | None = None
    """How many of them each row has, if they are to stay together."""


def pack(ids: ArrayLike, supervised: ArrayLike) -> bytes:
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
    sizes = [part.row_sizes for part in train if part.row_sizes is not None]
    if any((each > 1).any() for each in sizes):
        np.save(folder / _ROWS, np.concatenate([[0], *sizes]).cumsum(dtype=np.int64))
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


class _Joined:
    """Files of tokens, read as if they were end to end. No sequence is in two of them."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._maps = [np.memmap(file, np.uint32, "r") for file in files if token_count(file)]
        self._starts = [0, *accumulate(map(len, self._maps))]

    def __getitem__(self, span: slice) -> NDArray[np.uint32]:
        at = bisect_right(self._starts, span.start) - 1
        return self._maps[at][span.start - self._starts[at] : span.stop - self._starts[at]]


class Split:
    """A sample is one sequence, or a chosen and a rejected one."""

    rows: NDArray[np.int64] | None = None
    """The index of each row's first sample, and then the split's length. None if each has one."""

    def __init__(self, folder: Path, name: str, tokens: Sequence[Path] = ()) -> None:
        """`tokens` are the folders that hold them, until `assemble` has joined those."""
        spans = np.load(folder / _SPLITS[name], mmap_mode="r")
        files = [each / TOKENS for each in tokens or [folder]]
        self._hold(_Joined(files), spans, _sources(folder, name))
        if name == "train" and (folder / _ROWS).exists():
            self.rows = np.load(folder / _ROWS, mmap_mode="r")

    @classmethod
    def in_memory(cls, sequences: Sequence[Example], kind: Kind = "examples") -> Self:
        """Pairs are consecutive sequences, and rated answers are all good."""
        tokens = b"".join(pack(*sequence) for sequence in sequences)
        bounds = np.cumsum([0, *(len(ids) for ids, _ in sequences)])
        columns = [bounds[:-1], bounds[1:], *[np.ones_like(bounds[1:])] * (kind == "rated")]
        spans = np.stack(columns, axis=1)
        split = cls.__new__(cls)
        split._hold(
            np.frombuffer(tokens, np.uint32), spans.reshape(-1, 4) if kind == "pairs" else spans, []
        )
        return split

    def _hold(self, tokens: Any, spans: NDArray[Any], sources: list[Any]) -> None:
        self._tokens, self._spans = tokens, spans
        self.kind = _KINDS[spans.shape[1]]
        self.answer_count = 2 if self.kind == "pairs" else 1
        sources = sources or [{"name": "", "weight": None, "sequences": len(spans)}]
        self.names: list[str] = [source["name"] for source in sources]
        self.weights: list[float] = [source["weight"] for source in sources if source["weight"]]
        self.starts: list[int] = [0, *accumulate(source["sequences"] for source in sources)]
        """The index of each source's first sample, and then the split's length."""

    def as_examples(self) -> Self:
        """Only the answers that are chosen, or rated as good."""
        if self.kind == "examples":
            return self
        good = np.flatnonzero(self._spans[:, 2]) if self.kind == "rated" else np.arange(len(self))
        split = copy(self)
        split._spans, split.starts = self._spans[good, :2], good.searchsorted(self.starts).tolist()
        split.kind, split.answer_count = "examples", 1
        return split

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Example:
        """The ids of a sample's first sequence, and which of them are supervised."""
        return unpack(self._tokens[self._slices(index)[0]])

    def answers(self, index: int) -> list[Example]:
        """Each with its prompt."""
        return [unpack(self._tokens[span]) for span in self._slices(index)]

    def ratings(self, index: int) -> list[bool]:
        return [bool(self._spans[index, 2])] if self.kind == "rated" else [True, False]

    def lengths(self, index: int) -> list[int]:
        return [span.stop - span.start for span in self._slices(index)]

    def length(self, index: int) -> int:
        return sum(self.lengths(index))

    def longest(self, count: int, of_a_pair: np.ufunc = np.add) -> list[int]:
        """The `count` largest lengths of samples, from the largest down."""
        found = np.zeros(0, np.int64)
        for start in range(0, len(self), _BLOCK):
            spans = self._spans[start : start + _BLOCK, : 2 * self.answer_count]
            lengths = of_a_pair.reduce(spans[:, 1::2] - spans[:, ::2], axis=1)
            found = np.sort(np.concatenate([found, lengths]))[::-1][:count]
        return [*map(int, found)]

    def _slices(self, index: int) -> list[slice]:
        line = self._spans[index].tolist()
        return [slice(*line[2 * at : 2 * at + 2]) for at in range(self.answer_count)]
