"""The decoder of every family, for one device. Its weights have transformers' names, less `model.`.

Shapes: B batch, S sequence, H hidden, N heads, D head size, V vocabulary.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.training.torch.kernels import (
    CappedAttention,
    ChunkedLoss,
    rms_norm,
    rotate,
    soft_cap,
    swiglu,
)
from toolkit_megatron.engines.torch.positions import Attend, Context, Rotary, rotary_tables
from toolkit_megatron.families.architecture import Architecture


class RMSNorm(nn.Module):
    """The gain is applied in fp32."""

    def __init__(self, arch: Architecture, size: int) -> None:
        super().__init__()
        self.eps, self.offset = arch.norm_epsilon, float(arch.add_rmsnorm_offset)
        self.weight = nn.Parameter(torch.full((size,), 1 - self.offset))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, self.offset)


class Attention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.head_size, self.has_norms = arch.kv_channels, arch.qk_layernorm
        queries = arch.num_attention_heads * arch.kv_channels
        keys = arch.num_query_groups * arch.kv_channels
        self.q_proj = nn.Linear(arch.hidden_size, queries, bias=arch.add_qkv_bias)
        self.k_proj = nn.Linear(arch.hidden_size, keys, bias=arch.add_qkv_bias)
        self.v_proj = nn.Linear(arch.hidden_size, keys, bias=arch.add_qkv_bias)
        self.o_proj = nn.Linear(queries, arch.hidden_size, bias=False)
        if self.has_norms:
            self.q_norm = RMSNorm(arch, arch.kv_channels)
            self.k_norm = RMSNorm(arch, arch.kv_channels)

    def forward(self, x: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        # The number of heads is left open: under tensor parallelism a worker has only some.
        q, k, v = (
            project(x).flatten(0, 1).unflatten(0, (-1, len(rotary[0])))  # One row for each sample.
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k, v = (t.unflatten(-1, (-1, self.head_size)) for t in (q, k, v))  # [B, S, N, D]
        if self.has_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, *rotary), rotate(k, *rotary)
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.o_proj(mixed.transpose(1, 2).reshape(*x.shape[:2], -1))


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.gate = swiglu if arch.swiglu else _geglu
        self.gate_proj = nn.Linear(arch.hidden_size, arch.ffn_hidden_size, bias=False)
        self.up_proj = nn.Linear(arch.hidden_size, arch.ffn_hidden_size, bias=False)
        self.down_proj = nn.Linear(arch.ffn_hidden_size, arch.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate(self.gate_proj(x), self.up_proj(x)))


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


class Layer(nn.Module):
    """All layers run the same code, so that they can share a compiled graph."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.has_post_norms = arch.post_norm
        self.self_attn = Attention(arch)
        self.mlp = MLP(arch)
        self.input_layernorm = RMSNorm(arch, arch.hidden_size)
        self.post_attention_layernorm = RMSNorm(arch, arch.hidden_size)
        if self.has_post_norms:
            self.pre_feedforward_layernorm = RMSNorm(arch, arch.hidden_size)
            self.post_feedforward_layernorm = RMSNorm(arch, arch.hidden_size)

    def forward(self, x: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        mixed = self.self_attn(self.input_layernorm(x), rotary=rotary, attend=attend)
        if not self.has_post_norms:
            x = x + mixed
            return x + self.mlp(self.post_attention_layernorm(x))
        x = x + self.post_attention_layernorm(mixed)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Decoder(nn.Module):
    """A tied model has no `lm_head`, so there is no tie that sharding could break."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.embed_tokens = nn.Embedding(arch.vocab_size, arch.hidden_size)
        # A dict, so that a pipeline stage can drop layers without renumbering the rest.
        self.layers = nn.ModuleDict({str(i): Layer(arch) for i in range(arch.num_layers)})
        self.norm = RMSNorm(arch, arch.hidden_size)
        if not arch.is_tied:
            self.lm_head = nn.Linear(arch.hidden_size, arch.vocab_size, bias=False)
        self.attention = CappedAttention(arch.attention_scale, arch.attn_logit_softcapping)
        self.loss: nn.Module = ChunkedLoss(arch.output_logit_softcapping)
        self.context = Context()
        self.sequence_parts = 1  # How many ranks share the stream (sequence parallelism).
        self.look_up: Callable[[nn.Embedding, Tensor], tuple[Tensor, Tensor]] = look_up
        self._cache: dict[object, Any] = {}

    def forward(
        self, x: Tensor, labels: Tensor | None = None, starts: Tensor | None = None
    ) -> Tensor:
        """From tokens [B, S]: the loss summed over `labels` [B, S], or else logits [B, S, V].

        A model that lacks its first layer takes hidden states, and one that lacks its last
        returns them. Position i is trained to predict `labels[:, i]`. It attends to no position
        before `starts[:, i]`.
        """
        head = self.embed_tokens.weight if hasattr(self, "embed_tokens") else None
        if "0" in self.layers and self.arch.is_tied:
            x, head = self.look_up(self.embed_tokens, x)
        elif "0" in self.layers:
            x = self.embed_tokens(x)
        if "0" in self.layers and self.arch.input_embeds_norm:
            # The scale is rounded to x's dtype, as in the published model.
            x = x * torch.tensor(self.arch.hidden_size**0.5, dtype=x.dtype)
        windows = {name: self.arch.window(int(name)) for name in self.layers}
        positions = {w: self.positions(w, x, starts) for w in dict.fromkeys(windows.values())}
        for name, layer in self.layers.items():
            x = layer(x, *positions[windows[name]])
        if str(self.arch.num_layers - 1) not in self.layers:
            return x
        x, head = self.norm(x), head if self.arch.is_tied else self.lm_head.weight
        assert head is not None
        if labels is None:
            return soft_cap(F.linear(x, head), self.arch.output_logit_softcapping)
        return self.loss(x, head, labels)

    def positions(
        self, window: int | None, x: Tensor, starts: Tensor | None = None
    ) -> tuple[Rotary, Attend]:
        """The rotary tables and the attention function of the layers that have this window."""
        length = x.shape[1] * self.sequence_parts * self.context.parts
        key = length, window, x.device, x.dtype
        if ("rotary", key) not in self._cache:
            places = self.context.places(length, x.device)
            self._cache["rotary", key] = rotary_tables(self.arch, bool(window), places, x.dtype)
        if starts is not None or ("attend", key) not in self._cache:
            attend = self.context.attention(self.attention, length, window, x.device, starts)
            if starts is not None:  # It serves one micro-batch.
                return self._cache["rotary", key], attend
            self._cache["attend", key] = attend
        return self._cache["rotary", key], self._cache["attend", key]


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
