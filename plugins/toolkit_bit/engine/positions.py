"""Parameter-free position encodings: rotary for the sequence, and a bit's phase in its byte."""

from functools import lru_cache

import torch
from torch import Tensor

from toolkit_bit.data.bits import FRAME

_ROTARY_BASE = 10_000


def phase_signal(start: int, stop: int, width: int, device: torch.device) -> Tensor:
    """[positions, width]: one of nine orthogonal patterns of ±1, by the bit's place in its byte."""
    return _walsh_rows(width, device)[torch.arange(start, stop, device=device) % FRAME]


def turns(start: int, stop: int, seq_length: int, head_size: int, device: torch.device) -> Tensor:
    """[positions, 1, head size / 2, 2]: the cosine and sine by which `rotate` turns each pair."""
    return _turns(max(seq_length, stop), head_size, device)[start:stop]


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary positions for x [batch, positions, heads, head size], on neighbouring channels."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # Inductor fuses no complex numbers.
        signs = 2 * torch.arange(2, device=x.device) - 1
        turned = pairs * turns[..., :1] + pairs.flip(-1) * (turns[..., 1:] * signs)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(-2).to(x.dtype)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # A table cached during inference must work in training too.
def _walsh_rows(width: int, device: torch.device) -> Tensor:
    rows = [[(-1.0) ** (row & i).bit_count() for i in range(width)] for row in range(1, FRAME + 1)]
    return torch.tensor(rows, device=device)


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _turns(length: int, head_size: int, device: torch.device) -> Tensor:
    speeds = _ROTARY_BASE ** -(torch.arange(0, head_size, 2, dtype=torch.float64) / head_size)
    angles = torch.arange(length)[:, None, None] * speeds
    return torch.stack([angles.cos(), angles.sin()], dim=-1).to(device, torch.float32)
