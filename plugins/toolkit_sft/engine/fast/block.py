"""One decoder layer of the families that the fast path knows, on packed tokens.

A layer is two halves, before and after the attention that mixes its tokens. A half works on each
token independently, so it is compiled once for any number and any lengths of examples.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from toolkit.training.torch.kernels import DeltaNet, rms_norm, rotate, swiglu
from toolkit_sft.engine.fast import lora
from toolkit_sft.engine.packing import Packing

Project = Callable[..., Sequence[Tensor]]  # As `lora.project`.
_MLP = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"


@dataclass(frozen=True)
class Half:
    name: str
    compute: Callable[..., Any]
    """Takes the layer, a `Project`, the norms' gain offset, and tensors [T, ...]."""
    linears: tuple[str, ...]
    """The names of the linear layers that `compute` projects through, in order."""

    def __call__(self, layer: Any, offset: float, *tensors: Tensor) -> Any:
        return self.compute(layer, lora.project, offset, *tensors)


@dataclass(frozen=True)
class Block:
    """Runs decoder layers, and holds what they all share in one forward pass."""

    packing: Packing
    cos: Tensor
    sin: Tensor
    gain_offset: float
    delta_net: DeltaNet | None
    call: Callable[..., Any] = Half.__call__
    """Runs a half: eagerly by default, or through `CompiledHalves`."""
    last: bool = False
    """Whether this is the last layer, whose output is computed only at supervised positions."""

    def run(self, layer: Any, x: Tensor) -> Tensor:
        """transformers' `layer` on x [T, H]."""
        if hasattr(layer, "linear_attn"):
            after, mixed = _AFTER_DELTA_NET, self._delta_net(layer, x)
        elif self.last and self.packing.on_cpu:
            after, mixed = _AFTER_ATTENTION, self._attend_where_scored(layer, x)
        else:
            after, mixed = _AFTER_ATTENTION, self._attend(layer, x)
        return self.call(after, layer, self.gain_offset, self._scored(x), *mixed)

    def _scored(self, x: Tensor) -> Tensor:
        return x[self.packing.scored] if self.last else x

    def _delta_net(self, layer: Any, x: Tensor) -> list[Tensor]:
        def mix(qkv: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
            assert self.delta_net
            return self.delta_net(qkv, layer.linear_attn.conv1d.weight[:, 0], decay, beta)

        gate, *inputs = self.call(_BEFORE_DELTA_NET, layer, self.gain_offset, x)
        return [self._scored(t) for t in (self.packing.apart(mix, *inputs), gate)]

    def _attend(self, layer: Any, x: Tensor) -> list[Tensor]:
        q, k, v, *gate = self.call(
            _BEFORE_ATTENTION, layer, self.gain_offset, x, self.cos, self.sin
        )
        mixed = self.packing.apart(partial(_attend, layer.self_attn), q, k, v)
        return [self._scored(t) for t in (mixed, *gate)]

    def _attend_where_scored(self, layer: Any, x: Tensor) -> list[Tensor]:
        """Computes queries only at supervised positions."""
        attention, packing, offset = layer.self_attn, self.packing, self.gain_offset
        normed = _norm(layer.input_layernorm, offset), layer.input_layernorm.weight
        (q,) = lora.project([attention.q_proj], normed[0], self._scored(x), normed[1])
        k, v = lora.project([attention.k_proj, attention.v_proj], normed[0], x, normed[1])
        q, *gate = _queries(attention, offset, q, self._scored(self.cos), self._scored(self.sin))
        k, v = _keys_and_values(attention, offset, k, v, self.cos, self.sin)
        outputs = []
        asking = (t.split(packing.scored_counts) for t in (q, self._scored(packing.positions)))
        seen = (t.split(packing.lengths) for t in (k, v, packing.positions))
        for queries, at, keys, values, places in zip(*asking, *seen, strict=True):
            q, k, v = (t.transpose(0, 1)[None] for t in (queries, keys, values))
            out = F.scaled_dot_product_attention(
                q, k, v, places <= at[:, None], scale=attention.scaling, enable_gqa=True
            )
            outputs.append(out[0].transpose(0, 1))
        return [torch.cat(outputs), *gate]


def normalize(module: Any, offset: float, x: Tensor) -> Tensor:
    return _norm(module, offset)(x, module.weight)


def _norm(module: Any, offset: float) -> Callable[[Tensor, Tensor], Tensor]:
    """What `module` computes, as a function of its input and its weight."""
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    return partial(rms_norm, eps=eps, offset=offset)


def _attend(attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Calls the kernel that --attn-implementation names. Given no mask, every kernel is causal."""
    kernel = ALL_ATTENTION_FUNCTIONS[attention.config._attn_implementation]
    heads = (t.transpose(1, 2) for t in (q, k, v))
    return kernel(attention, *heads, None, scaling=attention.scaling)[0]


def _before_attention(
    layer: Any, project: Project, offset: float, x: Tensor, cos: Tensor, sin: Tensor
) -> list[Tensor]:
    attention, norm = layer.self_attn, layer.input_layernorm
    linears = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = project(linears, _norm(norm, offset), x, norm.weight)
    q, *gate = _queries(attention, offset, q, cos, sin)
    return [q, *_keys_and_values(attention, offset, k, v, cos, sin), *gate]


def _queries(attention: Any, offset: float, q: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """[T, N, D]. Qwen3.5 has a gate beside each query."""
    q, *gate = q.unflatten(1, (attention.config.num_attention_heads, -1)).split(
        attention.head_dim, dim=-1
    )
    if hasattr(attention, "q_norm"):
        q = normalize(attention.q_norm, offset, q)
    return [rotate(q, cos, sin), *(t.contiguous() for t in gate)]


def _keys_and_values(
    attention: Any, offset: float, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    k, v = (t.unflatten(1, (-1, attention.head_dim)) for t in (k, v))
    if hasattr(attention, "k_norm"):
        k = normalize(attention.k_norm, offset, k)
    return rotate(k, cos, sin), v


def _after_attention(
    layer: Any, project: Project, offset: float, x: Tensor, *mixed_and_gate: Tensor
) -> Tensor:
    (out,) = project([layer.self_attn.o_proj], _merge_heads, *mixed_and_gate)
    return _with_mlp(layer, project, offset, x + out)


def _merge_heads(x: Tensor, gate: Tensor | None = None) -> Tensor:
    return (x if gate is None else x * gate.sigmoid()).flatten(1)


def _before_delta_net(layer: Any, project: Project, offset: float, x: Tensor) -> list[Tensor]:
    net, norm = layer.linear_attn, layer.input_layernorm
    linears = net.in_proj_qkv, net.in_proj_z, net.in_proj_a, net.in_proj_b
    qkv, gate, a, b = project(linears, _norm(norm, offset), x, norm.weight)
    decay = -net.A_log.float().exp() * F.softplus(a.float() + net.dt_bias)
    return [gate, qkv, decay, b.sigmoid()]


def _after_delta_net(
    layer: Any, project: Project, offset: float, x: Tensor, mixed: Tensor, gate: Tensor
) -> Tensor:
    net = layer.linear_attn

    def gated(mixed: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return swiglu(gate, _norm(net.norm, 0.0)(mixed, weight).flatten(1))

    (out,) = project([net.out_proj], gated, mixed, gate, net.norm.weight)
    return _with_mlp(layer, project, offset, x + out)


def _with_mlp(layer: Any, project: Project, offset: float, x: Tensor) -> Tensor:
    mlp, norm = layer.mlp, layer.post_attention_layernorm
    gate, up = project([mlp.gate_proj, mlp.up_proj], _norm(norm, offset), x, norm.weight)
    return x + project([mlp.down_proj], swiglu, gate, up)[0]


_BEFORE_ATTENTION = Half(
    "before attention", _before_attention, tuple(f"self_attn.{n}_proj" for n in "qkv")
)
_AFTER_ATTENTION = Half("after attention", _after_attention, ("self_attn.o_proj", *_MLP))
_BEFORE_DELTA_NET = Half(
    "before DeltaNet", _before_delta_net, tuple(f"linear_attn.in_proj_{n}" for n in ("qkv", *"zab"))
)
_AFTER_DELTA_NET = Half("after DeltaNet", _after_delta_net, ("linear_attn.out_proj", *_MLP))
