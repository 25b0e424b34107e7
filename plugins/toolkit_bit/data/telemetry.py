"""Negentropy (K), LZ complexity (C) and symbiosis (S): 0 to 1, to detect collapse and noise.

They do not judge content. docs/reference/bit-transformer.md gives formulas and typical values.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from toolkit_bit.data.bits import PARITY, Array, decode, encode

SAMPLE_BYTES = 64  # C depends on the length, and the gate's floors were calibrated at this one.
SAMPLE_COUNT = 8


@dataclass(frozen=True)
class Sample:
    """Sampled bits, in rows of whole bytes, and the model's log-odds of a 1 at each bit."""

    bits: Array
    log_odds: NDArray[np.float64]


@dataclass(frozen=True)
class Reading:
    negentropy: float
    lz_complexity: float
    symbiosis: float
    parity_error_rate: float


def measure(sample: Sample, loss: float = 0.0) -> Reading:
    """`loss` is the model's loss on real data, in nats per bit, if known."""
    data, wrong = decode(sample.bits)
    surprise = max(_surprise(sample.log_odds, encode(data)), loss) / math.log(2)
    k = 1 - surprise if surprise < 1 else 0.0  # A NaN gives 0 too.
    c = float(np.mean([lz_complexity(np.unpackbits(row).tobytes()) for row in data]))
    return Reading(k, c, 2 * k * c / (k + c), float(wrong.mean()))


def lz_complexity(bits: bytes) -> float:
    """The phrase count, relative to its asymptote for fair coin flips; at most 1."""
    return min(1.0, count_phrases(bits) * math.log2(len(bits)) / len(bits))


def count_phrases(symbols: bytes) -> int:
    """Lempel and Ziv's 1976 parsing: each phrase is the shortest that has not begun earlier."""
    count = start = 0
    while start < len(symbols):
        end = start + 1
        while end < len(symbols) and symbols.find(symbols[start:end], 0, end - 1) >= 0:
            end += 1
        count, start = count + 1, end
    return count


def _surprise(log_odds: NDArray[np.float64], correct: Array) -> float:
    """The predictions' mean entropy or their overconfidence, whichever is more, in nats.

    A diverged model is often sure of its noise. Only parity bits have a right answer to check that
    against: overconfidence is their cross-entropy minus their entropy.
    """
    with np.errstate(invalid="ignore"):
        if_zero, if_one = np.logaddexp(0, log_odds), np.logaddexp(0, -log_odds)
        entropy = np.exp(-if_zero) * if_zero + np.exp(-if_one) * if_one
        excess = (np.where(correct, if_one, if_zero) - entropy)[:, PARITY]
        return float(np.maximum(entropy.mean(), excess.mean()))
