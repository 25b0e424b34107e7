"""Cuts token files into samples. A training sample depends only on the seed and its index."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import UserError
from toolkit.data import Blend, TokenFile, shuffled
from toolkit_megatron.settings import PretrainSettings

IGNORED = -100  # The label of a padded position.
_FEW_SEQUENCES = 100


@dataclass(frozen=True)
class _Part:
    name: str
    file: TokenFile
    span: slice

    @property
    def tokens(self) -> NDArray[np.integer[Any]]:
        return self.file.tokens[self.span]


def split_points(file: TokenFile, train: float, held_out: float) -> tuple[int, int]:
    """Where the training tokens end, and where the held-out ones do.

    The cuts fall between sequences, where Megatron puts them. A file of a few long sequences,
    such as one book, cannot be divided that way and is cut by its tokens.
    """
    shares = (train, min(1.0, train + held_out))
    if file.sequence_count < _FEW_SEQUENCES:
        first, second = (round(share * len(file.tokens)) for share in shares)
    else:
        first, second = (file.sequence_start(round(s * file.sequence_count)) for s in shares)
    return first, second


def check_size(name: str, file: TokenFile, settings: PretrainSettings) -> None:
    count, _ = split_points(file, *settings.split_shares)
    if count <= settings.seq_length:
        raise UserError(
            f"{name} has {count:,} tokens to train on; one sample has {settings.seq_length:,}.",
            "Give more text, or lower --seq-length.",
            code="data",
        )


class Samples:
    """A sample is `seq_length` tokens, with labels shifted by one. It may span documents."""

    def __init__(self, corpus: Sequence[Mapping[str, Any]], settings: PretrainSettings) -> None:
        self._settings, length = settings, settings.seq_length
        self._train: list[_Part] = []
        held_out: list[_Part] = []
        for source in corpus:
            file = TokenFile(Path(source["prefix"]))
            if source.get("all_held_out"):  # For `toolkit eval --data`.
                middle, end = 0, len(file.tokens)
            else:
                middle, end = split_points(file, *settings.split_shares)
                check_size(source["name"], file, settings)
            self._train.append(_Part(source["name"], file, slice(0, middle)))
            held_out.append(_Part(source["name"], file, slice(middle, end)))
        self._counts = [(len(part.tokens) - 1) // length for part in self._train]
        weights = [s["weight"] or count for s, count in zip(corpus, self._counts, strict=True)]
        self._blend = Blend(weights)
        self.train_count = sum(self._counts)
        self._held_out = self._choose_held_out(held_out, weights)
        self.eval_count = len(self._held_out)

    def batch(self, samples: Sequence[int], training: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        """Inputs and labels, each [samples, seq_length]. A short sample is padded on the right."""
        length = self._settings.seq_length
        inputs = np.zeros((len(samples), length), np.int64)
        labels = np.full((len(samples), length), IGNORED, np.int64)
        for row, sample in enumerate(samples):
            part, index = self._locate(sample, training)
            tokens = part.tokens[index * length : (index + 1) * length + 1]
            # A sharded embedding would silently return zeros for an out-of-range id.
            if tokens.min() < 0 or tokens.max() >= self._settings.vocab_size:
                bad = tokens.min() if tokens.min() < 0 else tokens.max()
                raise out_of_vocabulary(part.name, int(bad), self._settings.vocab_size)
            inputs[row, : len(tokens) - 1], labels[row, : len(tokens) - 1] = tokens[:-1], tokens[1:]
        return inputs, labels

    def document_starts(
        self, samples: Sequence[int], training: bool, end_token: int | None
    ) -> NDArray[Any]:
        """[samples, seq_length]: for each position, where in the sample its document starts.

        One starts after each `end_token`, as in Megatron, and wherever the file's index says so.
        """
        length = self._settings.seq_length
        starts = np.zeros((len(samples), length), np.int64)
        for row, sample in zip(starts, samples, strict=True):
            part, index = self._locate(sample, training)
            first = part.span.start + index * length
            indexed = part.file.document_starts(first, first + length) - first
            ended = np.flatnonzero(part.file.tokens[first : first + length - 1] == end_token) + 1
            row[indexed], row[ended] = indexed, ended
        return np.maximum.accumulate(starts, axis=1)

    def _locate(self, sample: int, training: bool) -> tuple[_Part, int]:
        if not training:
            return self._held_out[sample]
        source, served = self._blend.locate(sample)
        seed = f"{self._settings.seed}/{source}"
        return self._train[source], shuffled(served, self._counts[source], seed)

    def _choose_held_out(self, parts: list[_Part], weights: list[float]) -> list[tuple[_Part, int]]:
        """The first samples of each source's held-out tokens: at most its share of the budget."""
        settings = self._settings
        budget = settings.eval_iters * settings.global_batch_size
        chosen = [
            (part, index)
            for part, weight in zip(parts, weights, strict=True)
            for index in range(
                min(
                    -(-(len(part.tokens) - 1) // settings.seq_length),
                    max(1, round(budget * weight / sum(weights))),
                )
            )
        ][:budget]
        if budget and settings.split_shares[1] and not chosen:
            message = f"--split {settings.split} leaves no tokens to evaluate on."
            raise UserError(message, "Raise its second number, or give more text.", code="data")
        return chosen


def out_of_vocabulary(name: str, token: int, vocab_size: int) -> UserError:
    return UserError(
        f"{name} holds token id {token:,}, outside the vocabulary of {vocab_size:,}.",
        "Use the tokenizer that made it, and a --vocab-size that covers it.",
        code="vocabulary",
    )
