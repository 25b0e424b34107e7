"""Gemma2, written for one device. Its weights have transformers' names, less `model.`.

Shapes: B batch, S sequence, H hidden, N heads, D head size, V vocabulary.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.training.torch.kernels import CappedAttention, ChunkedLoss, rms_norm, rotate, soft_cap
from toolkit_megatron.weights.architecture import Architecture

Rotary = tuple[Tensor, Tensor]  # Cosines and sines, [S, 1, D / 2].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class RMSNorm(nn.Module):
    """The gain is 1 + w, applied in fp32."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.eps = arch.norm_epsilon
        self.weight = nn.Parameter(torch.zeros(arch.hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, offset=1.0)


class Attention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.head_size = arch.kv_channels
        queries = arch.num_attention_heads * arch.kv_channels
        keys = arch.num_query_groups * arch.kv_channels
        self.q_proj = nn.Linear(arch.hidden_size, queries, bias=False)
        self.k_proj = nn.Linear(arch.hidden_size, keys, bias=False)
        self.v_proj = nn.Linear(arch.hidden_size, keys, bias=False)
        self.o_proj = nn.Linear(queries, arch.hidden_size, bias=False)

    def forward(self, x: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        # The number of heads is left open: under tensor parallelism a worker has only some.
        q, k, v = (
            project(x).flatten(0, 1).unflatten(0, (-1, len(rotary[0])))  # Whole sequences.
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k, v = (t.unflatten(-1, (-1, self.head_size)) for t in (q, k, v))  # [B, S, N, D]
        q, k = rotate(q, *rotary), rotate(k, *rotary)
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.o_proj(mixed.transpose(1, 2).reshape(*x.shape[:2], -1))


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(arch.hidden_size, arch.ffn_hidden_size, bias=False)
        self.up_proj = nn.Linear(arch.hidden_size, arch.ffn_hidden_size, bias=False)
        self.down_proj = nn.Linear(arch.ffn_hidden_size, arch.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.gelu(self.gate_proj(x), approximate="tanh") * self.up_proj(x))


class Layer(nn.Module):
    """All layers run the same code, so that one compiled graph serves them all."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.self_attn = Attention(arch)
        self.mlp = MLP(arch)
        self.input_layernorm = RMSNorm(arch)
        self.post_attention_layernorm = RMSNorm(arch)
        self.pre_feedforward_layernorm = RMSNorm(arch)
        self.post_feedforward_layernorm = RMSNorm(arch)

    def forward(self, x: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        mixed = self.self_attn(self.input_layernorm(x), rotary=rotary, attend=attend)
        x = x + self.post_attention_layernorm(mixed)
        x = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return x


class Gemma2(nn.Module):
    """The embedding is the output layer too, so there is no tie that sharding could break."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.embed_tokens = nn.Embedding(arch.vocab_size, arch.hidden_size)
        # A dict, so that a pipeline stage can drop layers without renumbering the rest.
        self.layers = nn.ModuleDict({str(i): Layer(arch) for i in range(arch.num_layers)})
        self.norm = RMSNorm(arch)
        self.attention = CappedAttention(
            arch.query_pre_attn_scalar**-0.5, arch.attn_logit_softcapping
        )
        self.loss: nn.Module = ChunkedLoss(arch.output_logit_softcapping)
        self.sequence_parts = 1  # How many ranks share each sequence (sequence parallelism).
        self.look_up: Callable[[nn.Embedding, Tensor], tuple[Tensor, Tensor]] = look_up
        self._positions: dict[object, tuple[Rotary, Attend]] = {}

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """From tokens [B, S]: the loss summed over `labels` [B, S], or else logits [B, S, V].

        A model that lacks its first layer takes hidden states, and one that lacks its last
        returns them. Position i is trained to predict `labels[:, i]`.
        """
        head = self.embed_tokens.weight if hasattr(self, "embed_tokens") else None
        if "0" in self.layers:
            x, head = self.look_up(self.embed_tokens, x)
            # The scale is rounded to x's dtype, as in the published model.
            x = x * torch.tensor(self.arch.hidden_size**0.5, dtype=x.dtype)
        for name, layer in self.layers.items():
            x = layer(x, *self.positions(int(name), x))
        if str(self.arch.num_layers - 1) not in self.layers:
            return x
        assert head is not None
        x = self.norm(x)
        if labels is None:
            logits = F.linear(x, head)
            return soft_cap(logits, self.arch.output_logit_softcapping)
        return self.loss(x, head, labels)

    def positions(self, layer: int, x: Tensor) -> tuple[Rotary, Attend]:
        """A layer's rotary tables and attention function, cached by length and window."""
        length, window = x.shape[1] * self.sequence_parts, self.arch.window(layer)
        if (key := (length, window, x.device, x.dtype)) not in self._positions:
            attend = self.attention.over(length, window, x.device)
            self._positions[key] = _rotary(self.arch, length, x), attend
        return self._positions[key]


def _rotary(arch: Architecture, length: int, like: Tensor) -> Rotary:
    channels = torch.arange(0, arch.kv_channels, 2, device=like.device).float()
    frequencies = 1 / arch.rotary_base ** (channels / arch.kv_channels)
    angles = torch.outer(torch.arange(length, device=like.device).float(), frequencies)[:, None]
    return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


def look_up(embedding: nn.Embedding, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `ids`, and the weight to use as the head."""
    hooked = (
        embedding._forward_hooks or embedding._forward_pre_hooks or "forward" in vars(embedding)
    )
    # CPU only: `index_add_` on a GPU is nondeterministic, so a resume would not be exact.
    if hooked or type(embedding) is not nn.Embedding or not ids.is_cpu:
        return embedding(ids), embedding.weight
    return _Tied.apply(embedding.weight, ids)


class _Tied(torch.autograd.Function):
    """Its backward pass allocates one gradient of the embedding's size, and not three."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        return weight[ids], weight.detach()

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, grad_head: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        return grad_head.index_add_(0, ids.flatten(), grad_rows.flatten(0, -2)), None
