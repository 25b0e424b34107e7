"""Megatron's indexed dataset: token ids in `PREFIX.bin`, and where sequences lie in `PREFIX.idx`.

The index is a header, each sequence's length (int32), each sequence's byte offset (int64), and
the number of the sequence at which each document starts, with one past the last (int64).
"""

import filecmp
import hashlib
import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from toolkit.support import files
from toolkit.support.findings import UserError

SUFFIX = "_text_document"
_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type code, sequences, document boundaries.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_UINT16, _INT32 = 8, 4
_UINT16_VOCABULARY = 65500  # Megatron's own threshold.
_BLOCK = 1 << 20  # Sequences that are checked or written at a time.
_REMAKE = "Copy both files again, or remake them with `toolkit data preprocess`."


def _part(prefix: Path | str, extension: str) -> Path:
    return Path(f"{prefix}{extension}")  # Not with_suffix(): a prefix may hold a dot.


class TokenFile:
    """A memory-mapped pair of `files`. `tokens` is every sequence, end to end."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        index, data = self.files = _part(prefix, ".idx"), _part(prefix, ".bin")
        try:
            with index.open("rb") as stream:
                header = stream.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
            magic, version, code, count, boundaries = _HEADER.unpack(header)
            if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
                raise self._damaged(index, "is not a Megatron index of token ids")
            if index.stat().st_size < _HEADER.size + 12 * count + 8 * boundaries:
                raise self._damaged(index, "is cut short")
            if count == 0:
                raise self._damaged(index, "lists no documents")
            dtype = np.dtype(_TYPES[code])
            lengths = np.memmap(index, "<i4", "r", _HEADER.size, (count,))
            self._offsets = np.memmap(index, "<i8", "r", _HEADER.size + 4 * count, (count,))
            whole = np.memmap(index, "u1", "r")  # A map of its own could not be empty.
            self._documents = whole[_HEADER.size + 12 * count :][: 8 * boundaries].view("<i8")
            total = int(lengths.sum(dtype=np.int64))
            if int(self._offsets[-1]) != (total - int(lengths[-1])) * dtype.itemsize or total < 1:
                raise self._damaged(index, "has offsets that do not add up to its lengths")
            for start in range(0, count, _BLOCK):
                part, offsets = lengths[start : start + _BLOCK], self._offsets[start:][: _BLOCK + 1]
                sizes = part[: len(offsets) - 1].astype(np.int64) * dtype.itemsize
                if part.min() < 0 or (np.diff(offsets) != sizes).any():
                    raise self._damaged(index, "has offsets that do not add up to its lengths")
            if (size := data.stat().st_size) != total * dtype.itemsize:
                expected = total * dtype.itemsize
                raise self._damaged(data, f"has {size:,} bytes, where its index says {expected:,}")
            self.tokens: NDArray[np.integer[Any]] = np.memmap(data, dtype, "r")
        except OSError as error:
            raise UserError(
                f"Cannot read {error.filename}: {error.strerror}.", _REMAKE, code="token-file"
            ) from None
        self.sequence_count: int = count

    @staticmethod
    def find(path: Path) -> Path | None:
        """The prefix that `path` means: with or without `.bin` or `.idx`, or `_text_document`."""
        # Megatron makes the folder PREFIX/cache/ beside the pair.
        taken = path.exists() and not (path.is_dir() and [*path.iterdir()] == [path / "cache"])
        candidates = [] if taken else [path]
        if path.suffix in (".bin", ".idx"):
            candidates.append(path.with_suffix(""))
        if not taken:
            candidates += [_part(prefix, SUFFIX) for prefix in candidates]
        for prefix in candidates:
            if _part(prefix, ".idx").exists() or _part(prefix, ".bin").exists():
                return prefix
        return None

    def sequence_start(self, sequence: int) -> int:
        """Where a sequence starts in `tokens`. One past the last sequence gives the end."""
        if sequence == self.sequence_count:
            return len(self.tokens)
        return int(self._offsets[sequence]) // self.tokens.itemsize

    def document_starts(self, start: int, stop: int) -> NDArray[np.int64]:
        """The sorted positions in `tokens`, within [start, stop), at which a document begins."""
        # Not np.searchsorted, which would copy these arrays whole because they are not aligned.
        size = self.tokens.itemsize
        first, end = (
            bisect_left(self._offsets, min(int(at), len(self.tokens)) * size)
            for at in (start, stop)
        )
        low = max(0, bisect_right(self._documents, first) - 1)
        sequences = self._documents[low : bisect_left(self._documents, end)]
        sequences = sequences[(first <= sequences) & (sequences < end)]  # It may be damaged.
        return np.unique(np.asarray(self._offsets[sequences], np.int64)) // size

    def largest_id(self) -> int:
        """The largest token id: exact up to 16 million tokens, and sampled evenly above that."""
        return max(int(block.max()) for block in self._sample(1 << 18))

    def fingerprint(self) -> str:
        """A hash of the sizes and an even sample of the tokens. It ignores names and dates."""
        digest = hashlib.sha256(f"{self.sequence_count}/{len(self.tokens)}".encode())
        for block in self._sample(1 << 16):
            digest.update(block.astype("<i8").tobytes())
        return digest.hexdigest()

    def _sample(self, block: int) -> Iterator[NDArray[np.integer[Any]]]:
        for start in range(0, len(self.tokens), max(block, len(self.tokens) // 64)):
            yield self.tokens[start : start + block]

    @staticmethod
    def _damaged(path: Path, problem: str) -> UserError:
        return UserError(f"{path} {problem}.", _REMAKE, code="token-file")


def token_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype(_TYPES[_type_code(vocab_size)])


def _type_code(vocab_size: int) -> int:
    return _UINT16 if vocab_size < _UINT16_VOCABULARY else _INT32


def index_blocks(vocab_size: int, lengths: ArrayLike, boundaries: ArrayLike) -> Iterator[bytes]:
    """The content of an .idx file, a part at a time."""
    counts, starts = np.asarray(lengths, "<i4"), np.asarray(boundaries, "<i8")
    yield _HEADER.pack(_MAGIC, 1, _type_code(vocab_size), len(counts), len(starts))
    yield counts.tobytes()
    offset = 0
    for start in range(0, len(counts), _BLOCK):
        sizes = counts[start : start + _BLOCK].astype("<i8") * token_type(vocab_size).itemsize
        yield (offset + np.cumsum(sizes) - sizes).astype("<i8").tobytes()
        offset += int(sizes.sum())
    yield starts.tobytes()


@contextmanager
def replacing_index(prefix: Path, content: Iterable[bytes]) -> Iterator[None]:
    """The block renames the new .bin into place, and the new .idx then follows it."""
    index = _part(prefix, ".idx")
    with files.atomic_file(index) as stream:
        stream.writelines(content)
        stream.flush()
        files.sync(Path(stream.name))  # A full disk must show before the old pair is touched.
        # A crash between the renames must not leave new tokens beside another index.
        if index.exists() and not filecmp.cmp(index, stream.name, shallow=False):
            index.unlink(missing_ok=True)
        yield


@contextmanager
def writing(prefix: Path) -> Iterator[None]:
    """Reports a failure to write the pair as a `UserError`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {_part(prefix, '.bin')}: {error.strerror}.",
            "Free some space, or choose another place for the tokens.",
            code="unwritable",
        ) from None


class TokenWriter:
    def __init__(self, data: IO[bytes], vocab_size: int) -> None:
        self._data, self._type = data, token_type(vocab_size)
        self.lengths, self.boundaries = array("i"), array("q", [0])

    def add(self, ids: Sequence[int], ends_document: bool) -> None:
        if ids:
            self._data.write(np.asarray(ids, self._type).tobytes())
            self.lengths.append(len(ids))
        if ends_document and len(self.lengths) > self.boundaries[-1]:
            self.boundaries.append(len(self.lengths))


@contextmanager
def write_tokens(prefix: Path, vocab_size: int) -> Iterator[TokenWriter]:
    """Writes a pair from token ids, atomically. Text goes through `tokenizing.py` instead."""
    with writing(prefix), ExitStack() as last:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_file(_part(prefix, ".bin")) as data:
            yield (writer := TokenWriter(data, vocab_size))
            data.flush()
            index = index_blocks(vocab_size, writer.lengths, writer.boundaries)
            last.enter_context(replacing_index(prefix, index))
