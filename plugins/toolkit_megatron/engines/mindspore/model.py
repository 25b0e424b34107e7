"""One tensor-parallel rank's shard of Gemma2. Weights have transformers' names, less `model.`.

Weights are fp32, and are cast where they are used. The stream is [T, H], with T = B × S tokens.
Shapes: B batch, S sequence, H hidden, G key heads, R query heads for each, D head size.
"""

from functools import cache

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

from toolkit_megatron.engines.mindspore.attention import BlockedAttention
from toolkit_megatron.engines.mindspore.loss import VocabularyParallelLoss, locate
from toolkit_megatron.engines.mindspore.parallel import Stream
from toolkit_megatron.families.architecture import Architecture


def _weight(*shape: int) -> Parameter:
    return Parameter(initializer("zeros", shape, ms.float32))


class Linear(nn.Cell):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _weight(outputs, inputs)

    def construct(self, x: Tensor) -> Tensor:
        return ops.dense(x, self.weight.astype(x.dtype))


class RMSNorm(nn.Cell):
    """The gain is 1 + w, applied in fp32."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.eps = arch.norm_epsilon
        self.weight = _weight(arch.hidden_size)

    def construct(self, x: Tensor) -> Tensor:
        exact = x.float()
        scale = ops.rsqrt(ops.mean(ops.square(exact), -1, True) + self.eps)
        return (exact * scale * (self.weight + 1)).astype(x.dtype)


def rotate(x: Tensor, base: float) -> Tensor:
    """Rotary positions on [..., S, D], pairing channel i with channel i + D/2."""
    length, size = x.shape[-2:]
    cos, sin = _rotations(length, size, base, x.dtype)
    first, second = ops.split(x, size // 2, -1)
    return x * cos + ops.cat([second, first], -1) * sin


@cache
def _rotations(length: int, size: int, base: float, dtype: ms.Type) -> tuple[Tensor, Tensor]:
    frequencies = (base ** -(np.arange(0, size, 2) / size)).astype(np.float32)
    angles = np.outer(np.arange(length, dtype=np.float32), frequencies)  # [S, D/2]
    cos, sin = np.cos(angles), np.sin(angles)
    return Tensor(np.hstack([cos, cos])).astype(dtype), Tensor(np.hstack([-sin, sin])).astype(dtype)


class Attention(nn.Cell):
    def __init__(self, arch: Architecture, layer: int, workers: int) -> None:
        super().__init__()
        self.arch, self.groups = arch, arch.num_query_groups // workers
        queries = arch.num_attention_heads // workers * arch.kv_channels
        self.q_proj = Linear(arch.hidden_size, queries)
        self.k_proj = Linear(arch.hidden_size, self.groups * arch.kv_channels)
        self.v_proj = Linear(arch.hidden_size, self.groups * arch.kv_channels)
        self.o_proj = Linear(queries, arch.hidden_size)
        cap, window = arch.attn_logit_softcapping, arch.window(layer)
        self.attend = BlockedAttention(arch.attention_scale, cap, window)

    def construct(self, x: Tensor, length: int) -> Tensor:
        tokens, size, base = x.shape[0], self.arch.kv_channels, self.arch.rotary_base
        heads = (tokens // length, length, self.groups)
        q = self.q_proj(x).reshape(*heads, -1, size).permute(0, 2, 3, 1, 4)  # [B, G, R, S, D]
        k = self.k_proj(x).reshape(*heads, size).permute(0, 2, 1, 3)  # [B, G, S, D]
        v = self.v_proj(x).reshape(*heads, size).permute(0, 2, 1, 3)
        mixed = self.attend(rotate(q, base), rotate(k, base), v)
        return self.o_proj(mixed.permute(0, 3, 1, 2, 4).reshape(tokens, -1))


class MLP(nn.Cell):
    def __init__(self, arch: Architecture, workers: int) -> None:
        super().__init__()
        self.gate_proj = Linear(arch.hidden_size, arch.ffn_hidden_size // workers)
        self.up_proj = Linear(arch.hidden_size, arch.ffn_hidden_size // workers)
        self.down_proj = Linear(arch.ffn_hidden_size // workers, arch.hidden_size)

    def construct(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.gelu(self.gate_proj(x), approximate="tanh") * self.up_proj(x))


class Layer(nn.Cell):
    def __init__(self, arch: Architecture, layer: int, stream: Stream) -> None:
        super().__init__()
        self.stream = stream
        self.self_attn = Attention(arch, layer, stream.group.size)
        self.mlp = MLP(arch, stream.group.size)
        self.input_layernorm = RMSNorm(arch)
        self.post_attention_layernorm = RMSNorm(arch)
        self.pre_feedforward_layernorm = RMSNorm(arch)
        self.post_feedforward_layernorm = RMSNorm(arch)

    def construct(self, x: Tensor, length: int) -> Tensor:
        enter, leave = self.stream.enter, self.stream.leave
        mixed = leave(self.self_attn(enter(self.input_layernorm(x)), length))
        x = x + self.post_attention_layernorm(mixed)
        fed = leave(self.mlp(enter(self.pre_feedforward_layernorm(x))))
        return x + self.post_feedforward_layernorm(fed)


class Embedding(nn.Cell):
    """Vocabulary-parallel: a token in another rank's shard gives zeros here."""

    def __init__(self, arch: Architecture, stream: Stream) -> None:
        super().__init__()
        self.group = stream.group
        self.weight = _weight(arch.vocab_size // self.group.size, arch.hidden_size)

    def construct(self, tokens: Tensor) -> Tensor:
        row, mine = locate(tokens, self.weight.shape[0], self.group)
        return ops.gather(self.weight, row, 0) * mine[:, None]


class Gemma2(nn.Cell):
    """The embedding is the output layer too."""

    def __init__(
        self, arch: Architecture, stream: Stream, dtype: ms.Type, recompute: bool = False
    ) -> None:
        super().__init__()
        self.stream, self.compute_dtype, self.recomputes = stream, dtype, recompute
        self.embedding_scale = Tensor(arch.hidden_size**0.5, ms.float32).astype(dtype)
        self.embed_tokens = Embedding(arch, stream)
        self.layers = nn.CellList([Layer(arch, i, stream) for i in range(arch.num_layers)])
        self.norm = RMSNorm(arch)
        self.loss = VocabularyParallelLoss(arch.output_logit_softcapping, stream.group)

    def construct(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """The summed loss. Both are [B, S]: position i is trained to predict `labels[:, i]`."""
        x = self.embed_tokens(tokens.reshape(-1)).astype(self.compute_dtype)
        x = self.stream.leave(x) * self.embedding_scale
        length = tokens.shape[1]
        for layer in self.layers:
            again = self.recomputes and self.training
            x = ms.recompute(layer, x, length) if again else layer(x, length)
        x = self.stream.enter(self.norm(x))
        return self.loss(x, self.embed_tokens.weight, labels.reshape(-1))
