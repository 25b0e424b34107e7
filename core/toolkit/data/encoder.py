"""Turns chunks of text into tokens: the part of tokenizing that runs on every core."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from toolkit.data.documents import MOST_PROBLEMS, Chunk, Lines, Piece, contents
from toolkit.data.indexed import token_type
from toolkit.data.journal import Encoded
from toolkit.data.tokenizer import Tokenizer
from toolkit.support.findings import Finding, UserError

_BATCH_CHARS, _BATCH_PIECES = 1 << 21, 4096


class Task(NamedTuple):
    chunks: list[Chunk | Encoded]  # The ends of files are passed through.
    only_check: bool


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    ending: list[int]  # The tokens after each document.

    @staticmethod
    def of(tokenizer: Tokenizer, append_eod: bool) -> "Encoder":
        ending, eos = tokenizer.suffix, tokenizer.special_id("eos")
        if not append_eod or eos in ending:
            return Encoder(tokenizer, ending)
        if eos is None:
            message = "The tokenizer has no token to end documents with."
            fix = "Set eos_token in its tokenizer_config.json."
            raise UserError(message, fix, code="tokenizer")
        return Encoder(tokenizer, [*ending, eos])

    def __call__(self, task: Task) -> tuple[list[Encoded], list[Finding]]:
        """The tokens of the chunks before the first bad record, and the problems of all."""
        good: list[tuple[Chunk | Encoded, list[Piece]]] = []
        problems: list[Finding] = []
        for chunk in task.chunks:
            items = [] if isinstance(chunk, Encoded) else [*contents(chunk)]
            problems += [item for item in items if isinstance(item, Finding)]
            if not (problems or task.only_check):
                good.append((chunk, [item for item in items if isinstance(item, Piece)]))
        # Across chunks, so that small files are encoded in batches too.
        sequences = self._sequences(chain.from_iterable(pieces for _, pieces in good))
        try:
            done = [self._packed(chunk, pieces, sequences) for chunk, pieces in good]
        except UserError as error:
            return [], error.findings
        return done, problems[:MOST_PROBLEMS]

    def _sequences(self, pieces: Iterable[Piece]) -> Iterator[list[int]]:
        for batch in _batches(pieces):
            try:
                encoded = self.tokenizer.encode(piece.text for piece in batch)
            except Exception as error:  # The library raises no narrower type.
                message = f"The tokenizer cannot encode the text: {error}"
                raise UserError(message, "Use another tokenizer.", code="tokenizer") from None
            for piece, ids in zip(batch, encoded, strict=True):
                yield self.tokenizer.prefix * piece.first + ids + self.ending * piece.last

    def _packed(
        self, chunk: Chunk | Encoded, pieces: list[Piece], sequences: Iterator[list[int]]
    ) -> Encoded:
        if isinstance(chunk, Encoded):
            return chunk
        dtype = token_type(self.tokenizer.vocab_size)
        arrays = [np.asarray(ids, dtype) for ids in islice(sequences, len(pieces))]
        return Encoded(
            chunk_digest(chunk),
            tokens=b"".join(array.tobytes() for array in arrays),
            lengths=np.array([*map(len, arrays)], "<i4").tobytes(),
            ends_document=bytes(piece.last for piece in pieces),
        )


def chunk_digest(chunk: Chunk) -> bytes:
    """A SHA-256 of all that decides a chunk's documents."""
    if isinstance(chunk, Lines):
        return hashlib.sha256(f"{json.dumps(chunk.key)}{chunk.text}".encode()).digest()
    digest = hashlib.sha256()
    for item in chunk:
        digest.update(
            f"{item.first:d}{item.last:d}{len(item.text)}:{item.text}".encode()
            if isinstance(item, Piece)
            else b"problem"
        )
    return digest.digest()


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, chars = [], 0
    for piece in pieces:
        batch.append(piece)
        chars += len(piece.text)
        if chars >= _BATCH_CHARS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, chars = [], 0
    yield batch
