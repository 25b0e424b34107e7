"""Shards the plain model for one rank: by pipeline stage, context, tensor, then FSDP2."""

import math
from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from toolkit.training.torch import ChunkedLoss
from toolkit_megatron.engines.torch.model import Decoder, RMSNorm
from toolkit_megatron.engines.torch.positions import Context
from toolkit_megatron.families.architecture import Architecture
from toolkit_megatron.settings import PretrainSettings

_BY_HEAD = Shard(2)  # Of queries and keys, [B, S, N, D].
_ALIGNED_ROWS = 64  # A GPU's products are several times slower at odd sizes.


def build_mesh(settings: PretrainSettings) -> DeviceMesh:
    """Tensor-parallel peers are neighbours in rank, and so share a node's fast links.

    Context-parallel peers come next. They are neighbours along "dp", over which FSDP2 shards.
    """
    sizes = {
        "pp": settings.pipeline_model_parallel_size,
        "dp": settings.fsdp_size,
        "tp": settings.tensor_model_parallel_size,
    }
    return init_device_mesh(settings.device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def parallelize(
    model: Decoder, settings: PretrainSettings, mesh: DeviceMesh, policy: MixedPrecisionPolicy
) -> None:
    _keep_stage(model, settings.stage_layers(mesh.get_local_rank("pp")))
    if (parts := settings.context_parallel_size) > 1:
        sizes = settings.world_size // (parts * mesh["tp"].size()), parts, mesh["tp"].size()
        finer = init_device_mesh(settings.device, sizes, mesh_dim_names=("rest", "cp", "tp"))
        model.context = Context(finer["cp"])
    if settings.tensor_model_parallel_size > 1:
        _split_tensors(model, mesh["tp"], settings.sequence_parallel)
    policy = replace(policy, cast_forward_inputs=False)  # Already in the weights' dtype.
    # Even a lone worker uses FSDP2 in bf16: it keeps the fp32 masters and casts them.
    if mesh.size() > 1 or settings.precision != "fp32":
        for module in (*model.layers.values(), model):
            fully_shard(module, mesh=mesh["dp"], mp_policy=policy)


def _keep_stage(model: Decoder, layers: range) -> None:
    """The first and the last stage each keep a copy of a tied embedding."""
    is_last, is_tied = layers.stop == model.arch.num_layers, model.arch.is_tied
    for name in [name for name in model.layers if int(name) not in layers]:
        del model.layers[name]
    if layers.start > 0 and not (is_last and is_tied):
        del model.embed_tokens
    if not is_last:
        del model.norm
        if not is_tied:
            del model.lm_head


def _split_tensors(model: Decoder, mesh: DeviceMesh, sequence_parallel: bool) -> None:
    # The residual stream's placement between blocks, where it is a plain local tensor. Sharded, it
    # is [B × parts, S / parts, H]: collectives along the first dimension need no reordering copy.
    stream = Shard(0) if sequence_parallel else Replicate()
    gather = partial(PrepareModuleInput, input_layouts=stream, desired_input_layouts=Replicate())
    model.sequence_parts = mesh.size() if sequence_parallel else 1
    for module in filter(None, (getattr(model, n, None) for n in ("embed_tokens", "lm_head"))):
        rows = distribute_tensor(module.weight.data, mesh, [Shard(0)], src_data_rank=None)
        module.weight = nn.Parameter(rows, module.weight.requires_grad)
    if hasattr(model, "embed_tokens"):
        table = model.embed_tokens
        table.forward = partial(_look_up_own_rows, table, stream)  # type: ignore[method-assign]
    for layer in model.layers.values():
        plan = {
            "self_attn": gather(),
            "self_attn.q_proj": ColwiseParallel(),
            "self_attn.k_proj": ColwiseParallel(),
            "self_attn.v_proj": ColwiseParallel(),
            "self_attn.o_proj": RowwiseParallel(output_layouts=stream),
            "mlp": gather(),
            "mlp.gate_proj": ColwiseParallel(),
            "mlp.up_proj": ColwiseParallel(),
            "mlp.down_proj": RowwiseParallel(output_layouts=stream),
        }
        parallelize_module(layer, mesh, plan)
    for name, norm in model.named_modules():
        if isinstance(norm, RMSNorm):
            _replicate(norm, mesh, _BY_HEAD if ".self_attn." in name else stream)
    model.loss = _VocabularyParallelLoss(model.arch, mesh, stream)


def _own_words(vocabulary: int, mesh: DeviceMesh) -> range:
    """The rows of this rank's shard. The last is short if the ranks do not divide them."""
    each = -(-vocabulary // mesh.size())
    return range(vocabulary)[mesh.get_local_rank() * each :][:each]


def _look_up_own_rows(table: nn.Embedding, stream: Placement, ids: Tensor) -> Tensor:
    """DTensor's own lookup would make a gradient for the whole vocabulary on every worker."""
    assert isinstance(table.weight, DTensor)
    mesh, rows = table.weight.device_mesh, table.weight.to_local()
    ids = ids - _own_words(len(table.weight), mesh).start
    if stream.is_shard():
        ids = ids.reshape(len(ids) * mesh.size(), -1)
    held = ids.clamp(0, len(rows) - 1)
    share = F.embedding(held, rows) * (ids == held)[..., None]
    return DTensor.from_local(share, mesh, [Partial()]).redistribute(mesh, [stream]).to_local()


def _replicate(norm: RMSNorm, mesh: DeviceMesh, inputs: Placement) -> None:
    """Replicates the norm's weight. If its input is sharded, the ranks' gradients are summed."""
    norm.weight = nn.Parameter(
        DTensor.from_local(norm.weight.data, mesh, [Replicate()]), norm.weight.requires_grad
    )
    norm.register_forward_pre_hook(lambda _, args: DTensor.from_local(args[0], mesh, [inputs]))
    norm.register_forward_hook(lambda _, args, out: out.to_local())


class _VocabularyParallelLoss(ChunkedLoss):
    def __init__(self, arch: Architecture, mesh: DeviceMesh, stream: Placement) -> None:
        super().__init__(arch.output_logit_softcapping, mesh.get_group())
        self.mesh, self.stream, self._padding = mesh, stream, 0
        if arch.vocab_size % mesh.size():
            self.words = _own_words(arch.vocab_size, mesh)
            padded = math.ceil(arch.vocab_size / mesh.size() / _ALIGNED_ROWS) * _ALIGNED_ROWS
            self._padding = padded - len(self.words)

    def forward(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        """The head has no bias, and all of its rows are trained."""
        assert isinstance(weight, DTensor)
        spread = DTensor.from_local(hidden, self.mesh, [self.stream])
        # Each rank's vocabulary shard contributes a partial gradient at every position.
        whole = spread.full_tensor(grad_placements=[Partial()])
        rows = weight.to_local()
        if self._padding:  # Here alone, so that weights and checkpoints have the same shape always.
            rows = F.pad(rows, (0, 0, 0, self._padding))
        return super().forward(whole, rows, labels)
