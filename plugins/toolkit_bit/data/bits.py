"""Bytes as the model sees them: 8 data bits, the highest first, and an even parity bit."""

import numpy as np
from numpy.typing import NDArray

FRAME = 9  # Bits for one byte.
PARITY = slice(FRAME - 1, None, FRAME)  # The parity bits of a row that starts with a byte.

Array = NDArray[np.uint8]


def encode(data: Array) -> Array:
    """Bytes [..., n] become bits [..., 9n]."""
    bits = np.unpackbits(data[..., None], axis=-1)
    parity = np.bitwise_xor.reduce(bits, axis=-1, keepdims=True)
    return np.concatenate([bits, parity], axis=-1).reshape(*data.shape[:-1], -1)


def decode(bits: Array) -> tuple[Array, NDArray[np.bool_]]:
    """Bits [..., 9n] become bytes [..., n], and whether each one's parity is wrong."""
    frames = bits.reshape(*bits.shape[:-1], -1, FRAME)
    return np.packbits(frames[..., :-1], axis=-1)[..., 0], frames.sum(axis=-1) % 2 == 1
