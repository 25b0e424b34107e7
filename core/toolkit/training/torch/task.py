"""The part of a task that is the same for any torch model."""

import hashlib
import inspect
import math
import resource
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from toolkit.runs.run import Run
from toolkit.settings.common import Settings, is_fp16
from toolkit.support.findings import Finding, UserError
from toolkit.training.task import MicroBatches, Tally, Task, Worker
from toolkit.training.torch import storage
from toolkit.training.torch.loss_scale import LossScale
from toolkit.training.torch.tuning import Tuner

_UNSHARDED_GRADIENTS = 1 << 27  # Elements: 512 MiB.


def dtype_of(precision: str) -> torch.dtype:
    """torch's type for a value of `--precision`."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]


@dataclass(frozen=True)
class Loss:
    """One micro-batch's loss.

    Attributes:
        total: The sum over its supervised tokens. Never a mean.
        targets: The count of supervised tokens.
        tokens: The count of input tokens, without padding.
    """

    total: Tensor
    targets: int
    tokens: int


class TorchTask(Task):
    """FSDP2 with fp32 masters, AdamW, clipping, fp16's loss scaling and checkpoints.

    A subclass implements `train_samples` and `loss`, and `eval_samples` if it holds some out.
    """

    uses_all_parameters = False
    """Set if every pass uses every parameter. Small models then reduce gradients once per step."""
    keeps_weights_gathered = False
    """Set it if memory has room for the whole model and its gradients, and every pass uses all of
    it. Weights are then gathered and cast, and gradients reduced, once a step.
    """
    scales_loss = True
    _loss_scale: LossScale | None = None
    _was_scaled = False

    def __init__(self, run: Run[Settings], worker: Worker, model: nn.Module) -> None:
        self.run, self.worker, self.model = run, worker, model
        self.device = torch.device(worker.device)
        self.dtype = torch.bfloat16 if run.settings.precision == "bf16" else torch.float32
        if is_fp16(run.settings):
            self.dtype = torch.float16
            self._loss_scale = LossScale.read(run.resume.path) if run.resume else LossScale()
        self.parallelize(MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32))
        for module in self._sharded_modules():
            # Sum over the workers, where FSDP would average: the loop does the one division.
            if worker.world_size > 1:  # A lone worker would copy its gradients to divide by 1.
                module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            if self.keeps_weights_gathered:
                module.set_reshard_after_forward(False, recurse=False)
        self.optimizer = self.build_optimizer()
        self._note_own_rates()  # Before `load` or a step can overwrite them.

    @cached_property
    def tuner(self) -> Tuner:
        """Checks tuned paths while the task is built. The user is told what it decided."""
        return Tuner(self.device, self.dtype, self.exchange)

    def startup_findings(self) -> Sequence[Finding]:
        # A subclass may have given the name to something of its own.
        return [*self.tuner.findings()] if isinstance(self.tuner, Tuner) else []

    @abstractmethod
    def loss(self, samples: Sequence[int], training: bool) -> Loss:
        """Run `self.model` on one micro-batch, training or held-out. `samples` is never empty."""

    def parallelize(self, policy: MixedPrecisionPolicy) -> None:
        """Shard `self.model` in place and put it on `self.device`."""
        mesh = init_device_mesh(self.device.type, (self.worker.world_size,))
        fully_shard(self.model.float(), mesh=mesh, mp_policy=policy)

    def build_optimizer(self) -> torch.optim.Optimizer:
        """A parameter group's own `lr` is its peak. The others peak at `--learning-rate`."""
        settings = self.run.settings
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trainable if p.ndim > 1]},
            {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(
            groups,
            lr=settings.learning_rate,
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def copies(self, parameter: Tensor) -> int:
        """How many ranks hold this shard of `parameter`, so the gradient norm counts it once."""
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
        # Seed dropout from the step, so that a checkpoint needs no RNG state.
        key = f"{self.run.settings.seed}/{step}/{self.data_rank}".encode()
        self.model.train()
        while True:
            torch.manual_seed(int.from_bytes(hashlib.sha256(key).digest()[:8]))
            tally = self.accumulate(micro_batches, training=True)
            if not (self._loss_scale and self._overflowed(self._loss_scale, tally)):
                return tally
            self.model.zero_grad()  # Retry at the lower scale, instead of skipping the batch.

    def with_loss_scale(self, loss: Tensor) -> Tensor:
        """The loss times fp16's loss scale. A custom `accumulate` calls `backward` on this."""
        self._was_scaled = True
        return loss * self._loss_scale.value if self._loss_scale else loss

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
            last = count == len(micro_batches)
            for module in patient if last or count == 1 else ():
                module.set_requires_gradient_sync(last, recurse=False)
                if self.keeps_weights_gathered:
                    module.set_reshard_after_backward(last, recurse=False)
            # A rank with an empty micro-batch still joins the collectives, with a zero loss.
            loss = self.loss(samples if len(samples) else self._any_sample(training), training)
            if training:
                self.with_loss_scale(loss.total if len(samples) else loss.total * 0).backward()
            if len(samples):
                total += loss.total.detach()
                targets, tokens = targets + loss.targets, tokens + loss.tokens
        return Tally(total.item(), targets, tokens)

    def scale_gradients(self, factor: float) -> float:
        trained = [(p, _local(p.grad)) for p in self.model.parameters() if p.grad is not None]
        grads = [grad for _, grad in trained]
        squares = torch.zeros((), dtype=torch.float64, device=self.device)
        if grads:
            copies = torch.tensor([self.copies(parameter) for parameter, _ in trained])
            squares += (_squared_norms(grads) / copies.to(self.device, non_blocking=True)).sum()
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item()) * factor
        if limit := self.run.settings.clip_grad:
            factor *= min(1.0, limit / (norm + 1e-6))
        if grads:
            torch._foreach_mul_(grads, factor)
        return norm

    def update(self, learning_rate: float) -> None:
        self._note_own_rates()
        peak = self.run.settings.learning_rate
        for index, group in enumerate(self.optimizer.param_groups):
            own = self._own_rates[self.optimizer, index]
            group["lr"] = learning_rate if own is None or not peak else own * learning_rate / peak
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_to_save(self) -> dict[str, Any]:
        """A checkpoint's live tensors, under "model" and "optimizer", each by parameter name."""
        return storage.live_state(self.model, self.optimizer)

    def metrics(self, event: str, loss: float) -> Mapping[str, float]:
        scale = self._loss_scale
        return {"loss_scale": scale.value} if scale and event == "metrics" else {}

    def save(self, folder: Path) -> None:
        self._save_loss_scale(folder)
        storage.write_state(folder, self.state_to_save())

    def begin_background_save(self, folder: Path) -> Callable[[], None] | None:
        self._save_loss_scale(folder)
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

    @cached_property
    def _own_rates(self) -> dict[tuple[torch.optim.Optimizer, int], float | None]:
        """By group. They are not kept in the groups, which a subclass may save and load."""
        return {}

    def _note_own_rates(self) -> None:
        """Notes the rate of each new group. If all have one rate, it is only a placeholder."""
        groups = getattr(self.optimizer, "param_groups", ())
        for index, group in enumerate(groups):
            if (self.optimizer, index) not in self._own_rates:
                rate = group.get("lr")
                # By identity, since a rate of its own may well equal the optimizer's usual one.
                usual = inspect.signature(type(self.optimizer)).parameters.get("lr")
                is_default = rate is getattr(self.optimizer, "defaults", {}).get("lr")
                inherited = is_default and (not rate or (usual and rate is usual.default))
                shared = inherited or all(other.get("lr") == rate for other in groups)
                self._own_rates[self.optimizer, index] = None if shared else float(rate)

    def _any_sample(self, training: bool) -> Sequence[int]:
        return (self.train_samples(1) if training else self.eval_samples())[:1]

    def _can_hold_gradients(self) -> bool:
        """Whether gradients may stay unsharded across micro-batches, to be reduced only once."""
        if self.keeps_weights_gathered:
            return True
        trained = (p.numel() for p in self.model.parameters() if p.requires_grad)
        shared = self.uses_all_parameters and self.run.settings.data_parallel_size > 1
        return shared and sum(trained) <= _UNSHARDED_GRADIENTS

    def _overflowed(self, scale: LossScale, tally: Tally) -> bool:
        """Unscale the gradients. On overflow, lower the scale and return whether to retry."""
        if not self._was_scaled:
            message = f"{self.run.recipe} does not scale its loss, which --precision fp16 needs."
            raise UserError(message, "Pass --precision bf16, or have it call with_loss_scale.")
        grads = [_local(p.grad) for p in self.model.parameters() if p.grad is not None]
        if grads:
            torch._foreach_mul_(grads, 1 / scale.value)
        here = tally.loss, _squared_norms(grads).sum().item() if grads else 0.0
        loss, squares = map(sum, zip(*self.exchange(here), strict=True))
        if math.isfinite(squares):
            scale.count_good_step()
            return False
        return math.isfinite(loss) and scale.lower()  # No scale fixes a non-finite loss.

    def _save_loss_scale(self, folder: Path) -> None:
        if self._loss_scale and self.worker.rank == 0:
            self._loss_scale.write(folder)

    def _sharded_modules(self) -> list[FSDPModule]:
        return [module for module in self.model.modules() if isinstance(module, FSDPModule)]


def _squared_norms(grads: list[Tensor]) -> Tensor:
    if not grads[0].is_cpu:
        return torch.stack(torch._foreach_norm(grads)).double().square()
    # Row by row, then in fp64: one fp32 sum over a large matrix loses digits on the CPU.
    rows = (torch.linalg.vector_norm(grad, dim=-1) for grad in grads)
    return torch.stack([norms.double().square().sum() for norms in rows])


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
