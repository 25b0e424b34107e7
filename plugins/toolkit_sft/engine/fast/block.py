"""One decoder layer of the families that the fast path knows, on packed tokens."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from toolkit_sft.engine.fast import delta
from toolkit_sft.engine.fast.elementwise import Elementwise
from toolkit_sft.engine.fast.lora import project
from toolkit_sft.engine.packing import Packing

_HAS_FLA = find_spec("fla") is not None


@dataclass(frozen=True)
class Block:
    """What one pass needs in every layer."""

    packing: Packing
    cos: Tensor
    sin: Tensor
    ops: Elementwise
    gain_offset: float
    last: bool = False
    """The last layer's output is needed only at the scored places, and has only those."""

    def run(self, layer: Any, x: Tensor) -> Tensor:
        """transformers' `layer` on x [T, H]."""
        mix = self._delta_net if hasattr(layer, "linear_attn") else self._attention
        x = self._scored(x) + mix(layer, x)
        mlp = layer.mlp
        gate, up = self._normed((mlp.gate_proj, mlp.up_proj), layer.post_attention_layernorm, x)
        return x + project([mlp.down_proj], self.ops.swiglu, gate, up)[0]

    def norm(self, module: Any) -> Callable[[Tensor, Tensor], Tensor]:
        """What `module` computes, as a function of its input and its weight."""
        return partial(self.ops.norm, eps=_epsilon(module), offset=self.gain_offset)

    def _normed(self, layers: tuple[Any, ...], norm: Any, x: Tensor) -> Any:
        return project(layers, self.norm(norm), x, norm.weight)

    def _scored(self, x: Tensor) -> Tensor:
        return x[self.packing.scored] if self.last else x

    def _attention(self, layer: Any, x: Tensor) -> Tensor:
        attention, norm, size = layer.self_attn, layer.input_layernorm, layer.self_attn.head_dim
        few = self.last and self.packing.on_cpu  # Only the scored places ask.
        asking = self._scored if few else _same
        if few:
            (q,) = self._normed((attention.q_proj,), norm, asking(x))
            k, v = self._normed((attention.k_proj, attention.v_proj), norm, x)
        else:
            q, k, v = self._normed((attention.q_proj, attention.k_proj, attention.v_proj), norm, x)
        q = q.unflatten(1, (attention.config.num_attention_heads, -1))
        # Qwen3.5 has a gate beside each query.
        q, *gate = q.split(size, dim=-1)
        k, v = (t.unflatten(1, (-1, size)) for t in (k, v))  # [T, N, D]
        if hasattr(attention, "q_norm"):
            q = self.norm(attention.q_norm)(q, attention.q_norm.weight)
            k = self.norm(attention.k_norm)(k, attention.k_norm.weight)
        q = self.ops.rotate(q, asking(self.cos), asking(self.sin))
        k = self.ops.rotate(k, self.cos, self.sin)
        if few:
            inputs = [self._attend_scored(attention, q, k, v), *gate]
        else:
            mixed = self.packing.apart(partial(_attend, attention), q, k, v)
            inputs = [self._scored(t) for t in (mixed, *gate)]
        return project([attention.o_proj], _merge_heads, *inputs)[0]

    def _attend_scored(self, attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        packing, outputs = self.packing, []
        asking = (t.split(packing.scored_counts) for t in (q, self._scored(packing.positions)))
        seen = (t.split(packing.lengths) for t in (k, v, packing.positions))
        for queries, at, keys, values, places in zip(*asking, *seen, strict=True):
            q, k, v = (t.transpose(0, 1)[None] for t in (queries, keys, values))
            out = F.scaled_dot_product_attention(
                q, k, v, places <= at[:, None], scale=attention.scaling, enable_gqa=True
            )
            outputs.append(out[0].transpose(0, 1))
        return torch.cat(outputs)

    def _delta_net(self, layer: Any, x: Tensor) -> Tensor:
        net = layer.linear_attn
        layers = net.in_proj_qkv, net.in_proj_z, net.in_proj_a, net.in_proj_b
        qkv, gate, a, b = self._normed(layers, layer.input_layernorm, x)
        decay = -net.A_log.float().exp() * F.softplus(a.float() + net.dt_bias)
        mixed = self.packing.apart(
            partial(_recur, net, self.packing.on_cpu), qkv, decay, b.sigmoid()
        )

        def gated(mixed: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
            normed = self.ops.norm(mixed, weight, _epsilon(net.norm))
            return self.ops.swiglu(gate, normed.flatten(1))

        inputs = self._scored(mixed), self._scored(gate), net.norm.weight
        return project([net.out_proj], gated, *inputs)[0]


def _attend(attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """By the kernel that --attn-implementation names. With no mask, each of them is causal."""
    kernel = ALL_ATTENTION_FUNCTIONS[attention.config._attn_implementation]
    heads = (t.transpose(1, 2) for t in (q, k, v))
    return kernel(attention, *heads, None, scaling=attention.scaling)[0]


def _recur(net: Any, on_cpu: bool, qkv: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    def heads(mixed: Tensor) -> list[Tensor]:
        parts = mixed.split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
        sizes = net.head_k_dim, net.head_k_dim, net.head_v_dim
        return [part.unflatten(2, (-1, size)) for part, size in zip(parts, sizes, strict=True)]

    def mix(qkv: Tensor, weight: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        if on_cpu:
            q, k, v = heads(delta.convolve(qkv, weight))
            return delta.delta_rule(q, k, v, decay, beta)
        # transformers hands these two to the kernels that it finds.
        family = sys.modules[type(net).__module__]
        q, k, v = heads(family.causal_conv1d_fn(qkv.mT, weight, None, activation="silu").mT)
        rule = family.torch_chunk_gated_delta_rule
        return rule(q, k, v, g=decay, beta=beta, use_qk_l2norm_in_kernel=True)[0]

    inputs = qkv, net.conv1d.weight[:, 0], decay, beta
    if _HAS_FLA and not on_cpu:
        return mix(*inputs)
    # In plain torch it has little arithmetic, and would save more than all the rest of the layer.
    return checkpoint(mix, *inputs, use_reentrant=False)


def _epsilon(norm: Any) -> float:
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon


def _same(x: Tensor) -> Tensor:
    return x


def _merge_heads(x: Tensor, gate: Tensor | None = None) -> Tensor:
    return (x if gate is None else x * gate.sigmoid()).flatten(1)
