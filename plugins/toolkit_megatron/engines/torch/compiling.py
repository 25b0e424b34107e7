"""Enables tuned kernels and compiled layers that pass their checks, and recomputation."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import _symmetric_memory
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from toolkit.training.torch import ChunkedLoss, Tuner
from toolkit_megatron.engines.torch.model import Decoder, Layer
from toolkit_megatron.settings import PretrainSettings

COMPILED = "compiled layers"
_OVERLAPPED = "compiled layers that overlap their collectives"


def can_compile(model: Decoder, tuner: Tuner) -> bool:
    """All layers share the code checked on the first, so no plugin may have altered any."""
    return tuner.unaltered(
        COMPILED, model.layers.named_modules(prefix="layers"), "toolkit_megatron."
    )


def tune(
    model: Decoder, settings: PretrainSettings, mesh: DeviceMesh, tuner: Tuner, compiles: bool
) -> None:
    parts = settings.tensor_model_parallel_size
    heads = settings.num_attention_heads // parts, settings.num_query_groups // parts
    windows = map(settings.window, range(settings.num_layers))
    slides = any(window and window < settings.seq_length for window in windows)
    is_cut = settings.context_parallel_size > 1 or settings.reset_attention_mask
    model.attention.tune(tuner, *heads, settings.kv_channels, windows=slides, pieces=is_cut)
    if isinstance(model.loss, ChunkedLoss):
        model.loss.tune(tuner, settings.vocab_size // parts, bool(settings.torch_compile))
    compiled = _compile(model, settings, mesh["tp"], tuner) if compiles else None
    for layer in model.layers.values():
        if compiled:
            layer.forward = partial(_compiled_in_training, compiled, layer)
        if settings.activation_checkpointing:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _compile(
    model: Decoder, settings: PretrainSettings, mesh: DeviceMesh, tuner: Tuner
) -> Callable[..., Tensor] | None:
    """The check uses a real micro-batch's shape, so training reuses its graph."""
    name, layer = next(iter(model.layers.items()))
    length, starts = settings.local_length // model.sequence_parts, None
    if settings.reset_attention_mask:
        shape = settings.micro_batch_size, settings.local_length
        starts = torch.zeros(shape, dtype=torch.int64, device=tuner.device)
    x = tuner.random(settings.micro_batch_size, length, settings.hidden_size)
    inputs = layer, x, *model.positions(settings.window(int(name)), x, starts)
    if isinstance(layer, FSDPModule):
        layer.unshard()
    attempt = partial(tuner.compile, parameters=[*layer.parameters()])
    compiled = None
    if tuner.agreed(_can_overlap(settings, tuner.device)):
        with warnings.catch_warnings(action="ignore"):  # Deprecated, but Inductor still asks.
            _symmetric_memory.enable_symm_mem_for_group(mesh.get_group().group_name)
        compiled = attempt(_OVERLAPPED, Layer.forward, *inputs, _micro_pipeline_tp=True)
    compiled = compiled or attempt(COMPILED, Layer.forward, *inputs)
    if isinstance(layer, FSDPModule):
        layer.reshard()
    return compiled


def _can_overlap(settings: PretrainSettings, device: torch.device) -> bool:
    """Whether async tensor parallelism, which overlaps collectives with matmuls, can be used.

    The workers read each other's memory, so they must share a node and its links.
    """
    parts = settings.tensor_model_parallel_size
    if device.type == "cpu" or parts == 1 or settings.nproc % parts or settings.deterministic:
        return False
    first = device.index - device.index % parts
    peers = (peer for peer in range(first, first + parts) if peer != device.index)
    linked = all(torch.cuda.can_device_access_peer(device.index, peer) for peer in peers)
    return settings.sequence_parallel and linked


def _compiled_in_training(compiled: Callable[..., Tensor], layer: Any, *args: Any) -> Tensor:
    """Evaluation has other shapes and no backward pass, and would compile graphs of its own."""
    return (compiled if layer.training else Layer.forward)(layer, *args)
