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
from transformers.activations import GELUTanh

from toolkit.training.torch.kernels import DeltaNet, rms_norm, rotate, swiglu
from toolkit_sft.engine.branches import Branches
from toolkit_sft.engine.fast import lora, tree_delta
from toolkit_sft.engine.fast.attention import Attention
from toolkit_sft.engine.packing import Packing

Project = Callable[..., Sequence[Tensor]]  # As `lora.project`.
_MLP = "mlp.gate_proj", "mlp.up_proj", "mlp.gate_up_proj", "mlp.down_proj"


@dataclass(frozen=True)
class Half:
    name: str
    compute: Callable[..., Any]
    """Takes the layer, a `Project`, the norms' gain offset, and tensors [T, ...]."""
    names: tuple[str, ...]
    """The linear layers that `compute` projects through, in order, where a family has them."""

    def linears(self, layer: Any) -> list[Any]:
        paths = (name.split(".") for name in self.names)
        found = (getattr(getattr(layer, owner), name, None) for owner, name in paths)
        return [linear for linear in found if linear is not None]

    def __call__(self, layer: Any, offset: float, *tensors: Tensor) -> Any:
        return self.compute(layer, lora.project, offset, *tensors)


@dataclass(frozen=True)
class Block:
    """Runs decoder layers, and holds what they all share in one forward pass."""

    packing: Packing
    cos: Tensor
    sin: Tensor
    gain_offset: float
    attention: Attention
    delta_net: DeltaNet | None
    call: Callable[..., Any] = Half.__call__
    """Runs a half: eagerly by default, or through `CompiledHalves`."""
    last: bool = False
    """Whether this is the last layer, whose output is computed only at supervised positions."""

    def run(self, layer: Any, x: Tensor) -> Tensor:
        """transformers' `layer` on x [T, H]."""
        if hasattr(layer, "linear_attn"):
            after, mixed = _AFTER_DELTA_NET, self._delta_net(layer, x)
        elif self.last and self.packing.on_cpu and self._has_queries_apart(layer):
            after, mixed = _AFTER_ATTENTION, self._attend_where_scored(layer, x)
        else:
            after, mixed = _AFTER_ATTENTION, self._attend(layer, x)
        if self._is_done:
            return x[:0]
        return self.call(after, layer, self.gain_offset, self._scored(x), *mixed)

    @property
    def _is_done(self) -> bool:
        """An unsupervised trunk's last layer only leaves keys or a state to the branches."""
        return self.last and not self.packing.targets

    def _scored(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.packing.scored) if self.last else x

    def _delta_net(self, layer: Any, x: Tensor) -> list[Tensor]:
        def mix(qkv: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
            assert self.delta_net
            return self.delta_net(qkv, layer.linear_attn.conv1d.weight[:, 0], decay, beta)

        gate, *inputs = self.call(_BEFORE_DELTA_NET, layer, self.gain_offset, x)
        if isinstance(self.packing, Branches) and self.delta_net:
            mixed = tree_delta.mix(self.packing, self.delta_net, layer.linear_attn, *inputs)
        else:
            mixed = self.packing.apart(mix, *inputs)
        return [self._scored(t) for t in (mixed, gate)]

    def _attend(self, layer: Any, x: Tensor) -> list[Tensor]:
        q, k, v, *gate = self.call(
            _BEFORE_ATTENTION, layer, self.gain_offset, x, self.cos, self.sin
        )
        if isinstance(self.packing, Branches):
            k = k.to(v.dtype)
            if past := self.packing.past.tensors.get(layer):
                k, v = torch.cat([past[0], k]), torch.cat([past[1], v])
            self.packing.keep(layer, k, v)
        if self._is_done:
            return []
        mixed = self.attention(layer.self_attn, self.packing, q, k, v)
        return [self._scored(t) for t in (mixed, *gate)]

    def _has_queries_apart(self, layer: Any) -> bool:
        is_plain = not (self.attention.cap or isinstance(self.packing, Branches))
        return is_plain and hasattr(layer.self_attn, "q_proj")

    def _attend_where_scored(self, layer: Any, x: Tensor) -> list[Tensor]:
        """Computes queries only at supervised positions."""
        attention, offset = layer.self_attn, self.gain_offset
        normed = partial(_normed, getattr(layer, "input_layernorm", None), offset)
        (q,) = lora.project([attention.q_proj], *normed(self._scored(x)))
        k, v = lora.project([attention.k_proj, attention.v_proj], *normed(x))
        q, *gate = _queries(attention, offset, q, self._scored(self.cos), self._scored(self.sin))
        k, v = _keys_and_values(attention, offset, k, v, self.cos, self.sin)
        return [self.attention.at_scored(attention, self.packing, q, k, v), *gate]


def normalize(module: Any, offset: float, x: Tensor) -> Tensor:
    return _norm(module, offset)(x, module.weight)


def _norm(module: Any, offset: float) -> Callable[[Tensor, Tensor], Tensor]:
    """What `module` computes, as a function of its input and its weight."""
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    return partial(rms_norm, eps=eps, offset=offset)


def _normed(norm: Any, offset: float, x: Tensor) -> tuple[Any, ...]:
    """The function and the inputs for `project`. OLMo2 has no norm before its projections."""
    return (_same, x) if norm is None else (_norm(norm, offset), x, norm.weight)


def _same(x: Tensor) -> Tensor:
    return x


def _before_attention(
    layer: Any, project: Project, offset: float, x: Tensor, cos: Tensor, sin: Tensor
) -> list[Tensor]:
    attention, normed = layer.self_attn, _normed(getattr(layer, "input_layernorm", None), offset, x)
    if hasattr(attention, "qkv_proj"):
        (qkv,), width = project([attention.qkv_proj], *normed), attention.head_dim
        shared = attention.config.num_key_value_heads * width
        q, k, v = qkv.split([attention.config.num_attention_heads * width, shared, shared], dim=1)
    else:
        q, k, v = project([attention.q_proj, attention.k_proj, attention.v_proj], *normed)
    q, *gate = _queries(attention, offset, q, cos, sin)
    return [q, *_keys_and_values(attention, offset, k, v, cos, sin), *gate]


def _queries(attention: Any, offset: float, q: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """[T, N, D]. Qwen3.5 has a gate beside each query."""
    q, *gate = q.unflatten(1, (attention.config.num_attention_heads, -1)).split(
        attention.head_dim, dim=-1
    )
    q = _with_head_norm(getattr(attention, "q_norm", None), offset, q)
    return [rotate(q, cos, sin), *(t.contiguous() for t in gate)]


def _keys_and_values(
    attention: Any, offset: float, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    k, v = (t.unflatten(1, (-1, attention.head_dim)) for t in (k, v))
    return rotate(_with_head_norm(getattr(attention, "k_norm", None), offset, k), cos, sin), v


def _with_head_norm(norm: Any, offset: float, x: Tensor) -> Tensor:
    """Over each head, or in OLMo2 over all heads at once."""
    if norm is None:
        return x
    if len(norm.weight) == x.shape[-1]:
        return normalize(norm, offset, x)
    return normalize(norm, offset, x.flatten(1)).view(x.shape)


def _after_attention(
    layer: Any, project: Project, offset: float, x: Tensor, *mixed_and_gate: Tensor
) -> Tensor:
    (out,) = project([layer.self_attn.o_proj], _merge_heads, *mixed_and_gate)
    if not hasattr(layer, "post_feedforward_layernorm"):
        return _with_mlp(layer, project, offset, x + out)
    # Gemma and OLMo2 normalize each branch's output, and use the same name for another norm.
    x = x + normalize(layer.post_attention_layernorm, offset, out)
    normed = _normed(getattr(layer, "pre_feedforward_layernorm", None), offset, x)
    return x + normalize(layer.post_feedforward_layernorm, offset, _mlp(layer, project, *normed))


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
    return x + _mlp(layer, project, *_normed(layer.post_attention_layernorm, offset, x))


def _mlp(layer: Any, project: Project, *normed: Any) -> Tensor:
    mlp = layer.mlp
    if hasattr(mlp, "gate_up_proj"):
        return project([mlp.down_proj], _swiglu_of_halves, *project([mlp.gate_up_proj], *normed))[0]
    gated = _geglu if isinstance(mlp.act_fn, GELUTanh) else swiglu
    return project([mlp.down_proj], gated, *project([mlp.gate_proj, mlp.up_proj], *normed))[0]


def _swiglu_of_halves(both: Tensor) -> Tensor:
    return swiglu(*both.chunk(2, dim=-1))


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


_BEFORE_ATTENTION = Half(
    "before attention", _before_attention, tuple(f"self_attn.{n}_proj" for n in (*"qkv", "qkv"))
)
_AFTER_ATTENTION = Half("after attention", _after_attention, ("self_attn.o_proj", *_MLP))
_BEFORE_DELTA_NET = Half(
    "before DeltaNet", _before_delta_net, tuple(f"linear_attn.in_proj_{n}" for n in ("qkv", *"zab"))
)
_AFTER_DELTA_NET = Half("after DeltaNet", _after_delta_net, ("linear_attn.out_proj", *_MLP))
