"""Fused forward and backward for linear layers with LoRA adapters, saving few activations.

The layers' common input comes from a cheap function, such as a norm. Only that function's own
inputs are saved, and the backward pass calls it again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from toolkit_sft.engine.fast import dropout

_ADAPTER = "default"


@dataclass(frozen=True)
class _Layer:
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    quant_state: Any
    """bitsandbytes', if `weight` is packed in 4 bits."""
    scale: float = 0.0
    rate: float = 0.0


def project(
    layers: Sequence[nn.Module], function: Callable[..., Tensor], *inputs: Tensor
) -> Sequence[Tensor]:
    """Each of `layers` applied to `function(*inputs)`, which is [T, H].

    Any trainable parameter that `function` uses must be among `inputs`.
    """
    if not all(map(_is_plain, layers)):  # Such as DoRA, GPTQ or a trained base: their own code.
        x = function(*inputs)
        return [layer(x) for layer in layers]
    parts = [_take_apart(layer) for layer in layers]
    adapters = [matrix for _, pair in parts for matrix in pair]
    return _Projection.apply([layer for layer, _ in parts], function, *adapters, *inputs)


def project_plainly(
    masks: list[Tensor | None],
    layers: Sequence[nn.Module],
    function: Callable[..., Tensor],
    *inputs: Tensor,
) -> Sequence[Tensor]:
    """`project` in plain ops, for torch.compile. Pops one dropout mask per layer from `masks`."""

    def thinned(mask: Tensor | None, *inputs: Tensor) -> Tensor:
        x = function(*inputs)
        return x if mask is None else x * mask

    x, outputs = function(*inputs), []
    for layer in layers:
        mask = masks.pop(0)
        if not _is_plain(layer):
            outputs.append(layer(x))
            continue
        base, (a, b) = _take_apart(layer)
        if base.quant_state is None:
            out = F.linear(x.to(base.dtype), base.weight, base.bias)
        else:  # Its own backward pass unpacks the weight again, so that none is saved.
            out = _base_of(layer)(x.to(base.dtype))
        if a is not None and b is not None:
            # Recomputed in the backward pass: saving these would double a layer's memory.
            kept = checkpoint(thinned, mask, *inputs, use_reentrant=False)
            out = torch.addmm(out, kept.to(a.dtype) @ a.T, b.T, alpha=base.scale)
        outputs.append(out)
    return outputs


def draw_mask(layer: Any, like: Tensor) -> Tensor | None:
    """The dropout mask that `project` would draw for `layer`, on as many tokens as `like`."""
    if not (_has_adapter(layer) and _is_plain(layer)) or not (rate := _rate(layer)):
        return None
    shaped = like.new_empty(()).expand(len(like), layer.in_features)
    return dropout.as_mask(dropout.draw(shaped, rate), shaped)


def adapter_matrices(model: nn.Module) -> list[Any]:
    """The A and B, as linear layers, of each adapter that `project` runs itself."""
    fused: Any = (m for m in model.modules() if _has_adapter(m) and _is_plain(m))
    halves = (half[_ADAPTER] for layer in fused for half in (layer.lora_A, layer.lora_B))
    return [half for half in halves if half.weight.requires_grad]


def leave_4bit_to_peft(model: Any) -> None:
    for layer in filter(_is_4bit, model.modules()):
        layer.is_unfused = True


def is_switched(layer: Any) -> bool:
    """Whether peft has disabled or merged the layer's adapter, or made another one active."""
    return isinstance(layer, lora.LoraLayer) and (
        layer.disable_adapters or layer.merged or layer.active_adapters != [_ADAPTER]
    )


def _rate(layer: Any) -> float:
    dropping = layer.lora_dropout[_ADAPTER]
    return getattr(dropping, "p", 0.0) if dropping.training else 0.0


def _is_4bit(layer: Any) -> bool:
    """bitsandbytes' layer, or peft's around it. By name, since bitsandbytes is optional."""
    return type(layer).__name__ == "Linear4bit"


def _has_adapter(layer: Any) -> bool:
    return type(layer) is lora.Linear or (isinstance(layer, lora.LoraLayer) and _is_4bit(layer))


def _base_of(layer: Any) -> Any:
    return layer.base_layer if _has_adapter(layer) else layer


def _is_plain(layer: Any) -> bool:
    if _has_adapter(layer):
        only_ours = len(layer.lora_A) == 1 and _ADAPTER in layer.lora_A
        if layer.lora_variant or not only_ours or layer.lora_bias[_ADAPTER] or is_switched(layer):
            return False
    base = _base_of(layer)
    is_known = type(base) is nn.Linear or _is_4bit(base)
    if not is_known or any(p.requires_grad for p in base.parameters()):
        return False
    device = base.weight.device.type  # Autocast does not apply to `_Projection`'s in-place ops.
    cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    if _is_4bit(base):
        return base.compute_dtype == (cast or torch.float32) and not hasattr(base, "is_unfused")
    return cast in (False, base.weight.dtype)


def _take_apart(layer: Any) -> tuple[_Layer, tuple[Tensor | None, Tensor | None]]:
    base = _base_of(layer)
    dtype = base.compute_dtype if _is_4bit(base) else base.weight.dtype
    own = base.weight, base.bias, dtype, base.weight.quant_state if _is_4bit(base) else None
    if base is layer:
        return _Layer(*own), (None, None)
    a, b = (half[_ADAPTER].weight.to(dtype) for half in (layer.lora_A, layer.lora_B))
    rate = _rate(layer)
    return _Layer(*own, layer.scaling[_ADAPTER] / (1 - rate), rate), (a, b)


def _unpacked(weight: Tensor, quant_state: Any, dtype: torch.dtype) -> Tensor:
    if quant_state is None:
        return weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, quant_state).to(dtype)


class _Projection(torch.autograd.Function):
    """x W' + scale × dropout(x) A' B' for each layer. `tensors` are each A and B, then inputs."""

    @staticmethod
    def forward(
        ctx: Any, layers: list[_Layer], function: Callable[..., Tensor], *tensors: Any
    ) -> tuple[Tensor, ...]:
        x = function(*tensors[2 * len(layers) :]).to(layers[0].dtype).contiguous()
        outputs, saved = [], []
        for layer, a, b in zip(layers, tensors[::2], tensors[1::2], strict=False):
            bias = None if layer.bias is None else layer.bias.to(x.dtype)
            outputs.append(F.linear(x, _unpacked(layer.weight, layer.quant_state, x.dtype), bias))
            low = dropped = None
            if a is not None:
                dropped = dropout.draw(x, layer.rate)
                with dropout.applied(x, dropped) as thinned:
                    low = (thinned @ a.T).mul_(layer.scale)  # [T, rank]
                outputs[-1].addmm_(low, b.T)
            saved += [layer.weight, a, b, low, dropped]
        ctx.save_for_backward(*saved, *tensors[2 * len(layers) :])
        ctx.function, ctx.scales = function, [layer.scale for layer in layers]
        ctx.quant_states = [layer.quant_state for layer in layers]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = list(ctx.saved_tensors), ctx.needs_input_grad[2 + 2 * len(grads) :]
        inputs = [
            tensor.detach().requires_grad_(needed)
            for tensor, needed in zip(saved[5 * len(grads) :], wanted, strict=True)
        ]
        with torch.enable_grad():
            x = ctx.function(*inputs).to(grads[0].dtype).contiguous()
        grad_x, results = None, []
        for index, (grad, scale) in enumerate(zip(grads, ctx.scales, strict=True)):
            weight, a, b, low, dropped = saved[5 * index : 5 * index + 5]
            if x.requires_grad:
                weight = _unpacked(weight, ctx.quant_states[index], grad.dtype)
                grad_x = grad @ weight if grad_x is None else grad_x.addmm_(grad, weight)
            if a is None:
                results += [None, None]
                continue
            grad_low = (grad @ b).mul_(scale)
            with dropout.applied(x, dropped) as thinned:
                results += [grad_low.T @ thinned, grad.T @ low]
            if grad_x is not None:
                dropout.add_product(grad_x, grad_low, a, dropped)
        asking = [tensor for tensor in inputs if tensor.requires_grad]
        found = iter(torch.autograd.grad(x, asking, grad_x) if asking else ())
        return None, None, *results, *(next(found) if needed else None for needed in wanted)
