"""The BitTransformer: a causal transformer on bits, made of reversible layers."""

from collections.abc import Callable
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit_bit.data.bits import FRAME
from toolkit_bit.engine.reversible import Arithmetic, Trail, couple
from toolkit_bit.settings import Architecture


class KeysAndValues:
    """One layer's KV cache, for generation."""

    def __init__(self, capacity: int) -> None:
        self.length, self._capacity = 0, capacity

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append keys and values [batch, heads, positions, head size]; return all cached."""
        batch, heads, count, size = keys.shape
        if not self.length:
            self._held = keys.new_empty(2, batch, heads, self._capacity, size)
        start, self.length = self.length, self.length + count
        self._held[0, :, :, start : self.length] = keys
        self._held[1, :, :, start : self.length] = values
        return self._held[0, :, :, : self.length], self._held[1, :, :, : self.length]


class Branch(nn.Module):
    """Half of a layer. `compute` is the part that is compiled, for training."""

    compiled: Callable[..., Tensor] | None = None
    compute: Callable[..., Tensor]

    def tables(self, x: Tensor) -> tuple[Tensor, ...]:
        """Extra arguments of `compute`, such as the rotary table."""
        return ()

    def forward(self, x: Tensor) -> Tensor:
        if self.compiled and self.training:
            return self.compiled(self, x, *self.tables(x))
        return self.compute(x, *self.tables(x))


class Attention(Branch):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape, self.heads = shape, shape.num_heads
        self.norm = nn.LayerNorm(shape.d_model)
        self.qkv = nn.Linear(shape.d_model, 3 * shape.d_model, bias=False)
        self.out = nn.Linear(shape.d_model, shape.d_model, bias=False)
        self.dropout = nn.Dropout(shape.dropout)

    def tables(self, x: Tensor, start: int = 0) -> tuple[Tensor, ...]:
        shape = self.shape
        return (turns(start, start + x.shape[1], shape.seq_length, shape.head_size, x.device),)

    def forward(self, x: Tensor, cache: KeysAndValues | None = None) -> Tensor:
        """Once `cache` is not empty, `x` must hold a single position."""
        if cache is None:
            return super().forward(x)
        return self.compute(x, self.tables(x, cache.length)[0], cache)

    def compute(self, x: Tensor, turns: Tensor, cache: KeysAndValues | None = None) -> Tensor:
        heads, start = self.heads, cache.length if cache else 0
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3 * heads, -1)).chunk(3, dim=2)
        q, k = rotate(q, turns), rotate(k, turns)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))  # [batch, heads, positions, size]
        if cache:
            k, v = cache.extend(k, v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=start == 0)
        return self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))


class FeedForward(Branch):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(shape.d_model)
        self.up = nn.Linear(shape.d_model, shape.dim_feedforward, bias=False)
        self.out = nn.Linear(shape.dim_feedforward, shape.d_model, bias=False)
        self.dropout = nn.Dropout(shape.dropout)

    def compute(self, x: Tensor) -> Tensor:
        return self.dropout(self.out(F.gelu(self.up(self.norm(x)))))


class Layer(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(shape), FeedForward(shape)

    def forward(self, x1: Tensor, x2: Tensor, trail: Trail) -> tuple[Tensor, Tensor]:
        return couple(self.attention, self.feed_forward, x1, x2, trail)


class BitTransformer(nn.Module):
    """Every row of bits starts at a byte's first bit."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(2, shape.d_model)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.num_layers))
        self.head = nn.Linear(shape.d_model, 2, bias=False)
        self.arithmetic = Arithmetic()
        for name, module in self.layers.named_modules():
            if isinstance(module, nn.Linear):
                # Scaled so that, at any depth, all branches together add less than the input.
                gain = (2 * shape.num_layers) ** -0.5 if name.endswith(".out") else 1
                nn.init.normal_(module.weight, std=gain * module.in_features**-0.5)
        nn.init.normal_(self.head.weight, std=1 / shape.d_model)  # Initial logits are near 0.

    def forward(self, bits: Tensor) -> Tensor:
        """bits [batch, n] give logits [batch, n, 2]: each bit's, from the bits before it."""
        trail = Trail(self.arithmetic if self.training else Arithmetic())
        x1 = x2 = trail.begin(self.embed(bits[:, :-1]), self.head.weight.dtype)
        for layer in self.layers:
            x1, x2 = layer(x1, x2, trail)
        return self.read_out(*trail.end(x1, x2))

    def new_cache(self) -> list[KeysAndValues]:
        return [KeysAndValues(self.shape.seq_length) for _ in self.layers]

    def predict(self, bits: Tensor, cache: list[KeysAndValues]) -> Tensor:
        """The logits [batch, 2] of the bit after `bits`. `cache` is new, or one bit behind."""
        x1 = x2 = self.embed(bits, start=cache[0].length)
        dtype = self.head.weight.dtype
        for layer, held in zip(self.layers, cache, strict=True):
            x1 = x1 + layer.get_submodule("attention")(x2.to(dtype), held)
            x2 = x2 + layer.get_submodule("feed_forward")(x1.to(dtype))
        return self.read_out(x1[:, -1], x2[:, -1])

    def embed(self, bits: Tensor, start: int = 0) -> Tensor:
        """Embeds positions `start` to n. Each gets the previous bit; position 0 only its phase."""
        x = self.embedding(bits[:, max(0, start - 1) :]).float()
        x = x if start else F.pad(x, (0, 0, 1, 0))
        return x + phase_signal(start, bits.shape[1] + 1, self.shape.d_model, bits.device)

    def read_out(self, x1: Tensor, x2: Tensor) -> Tensor:
        """In fp32: with two logits, that costs nothing."""
        with torch.autocast(x1.device.type, enabled=False):
            x = F.layer_norm((x1 + x2).float(), (self.shape.d_model,))
            return F.linear(x, self.head.weight.float())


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
