"""The part of a task that is the same for any torch model."""

import hashlib
import math
import resource
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.training.task import MicroBatches, Tally, Task, Worker
from toolkit.training.torch import storage

_UNSHARDED_GRADIENTS = 1 << 27  # Elements: 512 MiB.


@dataclass(frozen=True)
class Loss:
    """One micro-batch's loss, summed over its `targets` supervised tokens. Never a mean."""

    total: Tensor
    targets: int
    tokens: int


class TorchTask(Task):
    """FSDP2 with fp32 masters, AdamW, clipping and checkpoints.

    A subclass implements `train_samples` and `loss`, and `eval_samples` if it holds some out.
    """

    uses_all_parameters = False
    """Set it if every pass does. Small gradients are then reduced once a step, not once a pass."""

    def __init__(self, run: Run[Settings], worker: Worker, model: nn.Module) -> None:
        self.run, self.worker, self.model = run, worker, model
        self.device = torch.device(worker.device)
        self.dtype = torch.bfloat16 if run.settings.precision == "bf16" else torch.float32
        self.parallelize(MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32))
        for module in self._sharded_modules():
            # Sum over the workers, where FSDP would average: the loop does the one division.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
        self.optimizer = self.build_optimizer()

    @abstractmethod
    def loss(self, samples: Sequence[int], training: bool) -> Loss:
        """Call `self.model` on some samples, training or held-out ones. There is at least one."""

    def parallelize(self, policy: MixedPrecisionPolicy) -> None:
        """Shard `self.model` in place and put it on `self.device`."""
        mesh = init_device_mesh(self.device.type, (self.worker.world_size,))
        fully_shard(self.model.float(), mesh=mesh, mp_policy=policy)

    def build_optimizer(self) -> torch.optim.Optimizer:
        settings = self.run.settings
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trainable if p.ndim > 1]},
            {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(
            groups,
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def copies(self, parameter: Tensor) -> int:
        """How many workers hold this worker's shard of `parameter`, so that it counts once."""
        if not isinstance(parameter, DTensor):
            return self.worker.world_size
        layout = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return math.prod(size for size, placement in layout if placement.is_replicate())

    def final_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors by name, gathered one at a time. Rank 0's are written."""
        for name, tensor in self.model.state_dict().items():
            yield name, tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    @property
    def data_rank(self) -> int:
        return self.worker.rank

    def backward(self, step: int, micro_batches: MicroBatches) -> Tally:
        # Dropout is a function of the step, so a checkpoint needs no generator state.
        key = f"{self.run.settings.seed}/{step}/{self.data_rank}".encode()
        torch.manual_seed(int.from_bytes(hashlib.sha256(key).digest()[:8]))
        self.model.train()
        return self.accumulate(micro_batches, training=True)

    def evaluate(self, micro_batches: MicroBatches) -> Tally:
        self.model.eval()
        with torch.no_grad():
            tally = self.accumulate(micro_batches, training=False)
        for module in self._sharded_modules():
            module.reshard()  # With no backward pass, FSDP leaves the root's weights gathered.
        return tally

    def accumulate(self, micro_batches: MicroBatches, training: bool) -> Tally:
        """Run each micro-batch forward and, in training, backward."""
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        targets = tokens = 0
        patient = self._sharded_modules() if training and self._can_hold_gradients() else []
        for count, samples in enumerate(micro_batches, start=1):
            for module in patient:  # They are reduced once, after the step's last pass.
                module.set_requires_gradient_sync(count == len(micro_batches), recurse=False)
            # A worker with nothing to do still joins the collectives, on a sample of no weight.
            loss = self.loss(samples if len(samples) else self._any_sample(training), training)
            if training:
                (loss.total if len(samples) else loss.total * 0).backward()
            if len(samples):
                total += loss.total.detach()
                targets, tokens = targets + loss.targets, tokens + loss.tokens
        return Tally(total.item(), targets, tokens)

    def scale_gradients(self, factor: float) -> float:
        shards = [(p, _local(p.grad)) for p in self.model.parameters() if p.grad is not None]
        squares = torch.zeros((), dtype=torch.float64, device=self.device)
        for parameter, grad in shards:
            # Row by row, then in fp64: one fp32 sum over a large matrix loses digits on the CPU.
            rows = torch.linalg.vector_norm(grad, dim=-1)
            squares += rows.double().square().sum() / self.copies(parameter)
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item()) * factor
        if limit := self.run.settings.clip_grad:
            factor *= min(1.0, limit / (norm + 1e-6))
        for _, grad in shards:
            grad.mul_(factor)
        return norm

    def update(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_to_save(self) -> dict[str, Any]:
        """A checkpoint's live tensors, under "model" and "optimizer", each by parameter name."""
        return storage.live_state(self.model, self.optimizer)

    def save(self, folder: Path) -> None:
        storage.write_state(folder, self.state_to_save())

    def begin_background_save(self, folder: Path) -> Callable[[], None] | None:
        return storage.begin_writing_state(folder, self.state_to_save(), self.run.settings.nproc)

    def load(self, folder: Path) -> None:
        storage.load_state(folder, self.model, self.optimizer)

    def export(self, folder: Path) -> None:
        weights = self.final_weights()
        if self.worker.rank == 0:
            storage.write_safetensors(folder, weights)
        for _ in weights:  # The other workers take part in each gather.
            pass

    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        if self.worker.world_size == 1:
            return [[*map(float, values)]]
        mine = torch.tensor(values, dtype=torch.float64, device="cpu")
        everyone = [torch.empty_like(mine) for _ in range(self.worker.world_size)]
        dist.all_gather(everyone, mine)
        return [theirs.tolist() for theirs in everyone]

    def peak_memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def _any_sample(self, training: bool) -> Sequence[int]:
        return (self.train_samples(1) if training else self.eval_samples())[:1]

    def _can_hold_gradients(self) -> bool:
        """Whether they are small enough to stay unsharded between passes, as an adapter's are."""
        trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        shared = self.uses_all_parameters and self.run.settings.data_parallel_size > 1
        return shared and trained <= _UNSHARDED_GRADIENTS

    def _sharded_modules(self) -> list[FSDPModule]:
        return [module for module in self.model.modules() if isinstance(module, FSDPModule)]


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
