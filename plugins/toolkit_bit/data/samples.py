"""Cuts byte files into rows of bits. A training row depends only on the seed and its index."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toolkit import UserError
from toolkit.data import Blend, shuffled
from toolkit_bit.data.bits import FRAME, Array, encode
from toolkit_bit.settings import BitSettings

_MOST_HELD_OUT = 0.05  # The fraction of a source that has no validation split.
_FINGERPRINT_BLOCKS, _FINGERPRINT_BLOCK_BYTES = 1024, 1 << 16


@dataclass(frozen=True)
class ByteFile:
    """One source, as `run.prepared` holds it."""

    name: str
    weight: float | None
    path: str
    held_out_path: str | None = None


def check_size(name: str, size: int, settings: BitSettings) -> None:
    share = _MOST_HELD_OUT if settings.eval_bytes else 0
    if size < (needed := math.ceil(math.ceil(settings.seq_length / FRAME) / (1 - share))):
        message = f"{name} has {size:,} bytes; --seq-length {settings.seq_length} needs {needed:,}."
        fix = "Give more data, put small files in one folder, or lower --seq-length."
        raise UserError(message, fix, code="data")


class Samples:
    """A row starts at a byte's first bit, and runs on across the ends of documents."""

    def __init__(self, corpus: Sequence[ByteFile], settings: BitSettings) -> None:
        self._settings = settings
        self._row_bytes = math.ceil(settings.seq_length / FRAME)
        sizes = [Path(source.path).stat().st_size for source in corpus]
        self._weights = [source.weight or size for source, size in zip(corpus, sizes, strict=True)]
        self._train: list[Array] = []
        self._held_out: list[Array] = []
        for source, size, weight in zip(corpus, sizes, self._weights, strict=True):
            check_size(source.name, size, settings)
            data = np.memmap(source.path, np.uint8, "r")
            share = math.ceil(settings.eval_bytes * weight / sum(self._weights))
            if source.held_out_path and Path(source.held_out_path).stat().st_size:
                self._train.append(data)
                self._held_out.append(np.memmap(source.held_out_path, np.uint8, "r")[:share])
            else:
                cut = size - min(share, int(size * _MOST_HELD_OUT))
                self._train.append(data[:cut])
                self._held_out.append(data[cut:])
        self._blend = Blend(self._weights)
        # Rows hold whole bytes and never overlap, so `bits_per_byte` is a true code length.
        step = settings.seq_length // FRAME
        self._eval_rows = [
            (data, slice(at, at + step))
            for data in self._held_out
            for at in range(0, len(data), step)
        ]
        self.eval_count = len(self._eval_rows)
        self.train_bytes = sum(map(len, self._train))
        self.eval_bytes = sum(map(len, self._held_out))
        rows = settings.max_steps * settings.global_batch_size
        self.epochs = rows * self._row_bytes / self.train_bytes

    def batch(self, samples: Sequence[int], training: bool) -> tuple[Array, NDArray[np.bool_]]:
        """Bits [samples, seq_length], and which of them are real. Padding is on the right."""
        length = self._settings.seq_length
        data = np.zeros((len(samples), self._row_bytes), np.uint8)
        real = np.zeros((len(samples), length), np.bool_)
        for row, sample in enumerate(samples):
            source, span = self._training_row(sample) if training else self._eval_rows[sample]
            size = len(source[span])
            data[row, :size], real[row, : size * FRAME] = source[span], True
        return encode(data)[:, :length], real

    def fingerprint(self) -> str:
        """A hash of the content, not the paths. Splits over 64 MiB are sampled at even strides."""
        digest = hashlib.sha256(repr(self._weights).encode())
        for data in (*self._train, *self._held_out):
            digest.update(f"/{len(data)}/".encode())
            stride = max(_FINGERPRINT_BLOCK_BYTES, len(data) // _FINGERPRINT_BLOCKS)
            for start in range(0, len(data), stride):
                digest.update(data[start : start + _FINGERPRINT_BLOCK_BYTES].tobytes())
        return digest.hexdigest()

    def _training_row(self, position: int) -> tuple[Array, slice]:
        source, served = self._blend.locate(position)
        data, size, seed = self._train[source], self._row_bytes, f"{self._settings.seed}/{source}"
        # Each epoch cuts the rows at another offset, so that a byte is met in other contexts.
        count = max(1, len(data) // size - 1)
        offset = shuffled(served // count, len(data) - count * size + 1, f"{seed}/offset")
        start = offset + size * shuffled(served, count, seed)
        return data, slice(start, start + size)
