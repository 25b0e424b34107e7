"""Gemma2, written for one device. Its weights have transformers' names, less `model.`.

Shapes: B batch, S sequence, H hidden, N heads, D head size, V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.training.torch import ChunkedLoss
from toolkit_gemma2.architecture import Architecture
from toolkit_gemma2.engines.torch.attention import attend, soft_cap
from toolkit_gemma2.engines.torch.embedding import look_up


class RMSNorm(nn.Module):
    """The gain is 1 + w, applied in fp32."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.eps = arch.norm_epsilon
        self.weight = nn.Parameter(torch.zeros(arch.hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), self.eps).to(x.dtype)


def rotate(x: Tensor, base: float) -> Tensor:
    """Rotary positions on [B, N, S, D], pairing channel i with channel i + D/2."""
    length, size = x.shape[-2:]
    frequencies = 1 / base ** (torch.arange(0, size, 2, device=x.device).float() / size)
    angles = torch.outer(torch.arange(length, device=x.device).float(), frequencies)  # [S, D/2]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.arch, self.window = arch, arch.window(layer)
        queries = arch.num_attention_heads * arch.kv_channels
        keys = arch.num_query_groups * arch.kv_channels
        self.q_proj = nn.Linear(arch.hidden_size, queries, bias=False)
        self.k_proj = nn.Linear(arch.hidden_size, keys, bias=False)
        self.v_proj = nn.Linear(arch.hidden_size, keys, bias=False)
        self.o_proj = nn.Linear(queries, arch.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        arch = self.arch
        # The number of heads is left open: under tensor parallelism a worker has only some.
        q, k, v = (
            project(x).unflatten(-1, (-1, arch.kv_channels)).transpose(1, 2)  # [B, N, S, D]
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotate(q, arch.rotary_base), rotate(k, arch.rotary_base)
        scale = arch.query_pre_attn_scalar**-0.5
        mixed = attend(q, k, v, scale, arch.attn_logit_softcapping, self.window)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(arch.hidden_size, arch.ffn_hidden_size, bias=False)
        self.up_proj = nn.Linear(arch.hidden_size, arch.ffn_hidden_size, bias=False)
        self.down_proj = nn.Linear(arch.ffn_hidden_size, arch.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.gelu(self.gate_proj(x), approximate="tanh") * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.self_attn = Attention(arch, layer)
        self.mlp = MLP(arch)
        self.input_layernorm = RMSNorm(arch)
        self.post_attention_layernorm = RMSNorm(arch)
        self.pre_feedforward_layernorm = RMSNorm(arch)
        self.post_feedforward_layernorm = RMSNorm(arch)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x)))
        x = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return x


class Gemma2(nn.Module):
    """The embedding is the output layer too, so there is no tie that sharding could break."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.embed_tokens = nn.Embedding(arch.vocab_size, arch.hidden_size)
        # By name and not by position, so that a pipeline stage can drop some and rename none.
        self.layers = nn.ModuleDict({str(i): Layer(arch, i) for i in range(arch.num_layers)})
        self.norm = RMSNorm(arch)
        self.loss: nn.Module = ChunkedLoss(arch.output_logit_softcapping)

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """From tokens [B, S]: the loss summed over `labels` [B, S], or else logits [B, S, V].

        A model that lacks its first layer takes hidden states, and one that lacks its last
        returns them. Position i is trained to predict `labels[:, i]`.
        """
        head = self.embed_tokens.weight if hasattr(self, "embed_tokens") else None
        if "0" in self.layers:
            x, head = look_up(self.embed_tokens, x)
            # Rounded, as published.
            x = x * torch.tensor(self.arch.hidden_size**0.5, dtype=x.dtype)
        for layer in self.layers.values():
            x = layer(x)
        if str(self.arch.num_layers - 1) not in self.layers:
            return x
        assert head is not None
        x = self.norm(x)
        if labels is None:
            logits = F.linear(x, head)
            return soft_cap(logits, self.arch.output_logit_softcapping)
        return self.loss(x, head, labels)
