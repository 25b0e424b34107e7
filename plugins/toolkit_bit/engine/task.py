"""BitTransformer pretraining as a task for the loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from toolkit import Finding, Run, Tally, UserError, Worker
from toolkit.training.torch import Loss, TorchTask
from toolkit_bit.data.bits import FRAME, PARITY
from toolkit_bit.data.samples import ByteFile, Samples
from toolkit_bit.data.telemetry import SAMPLE_BYTES, SAMPLE_COUNT, Reading, Sample, measure
from toolkit_bit.engine.compiling import can_compile, compile_layers
from toolkit_bit.engine.gate import Monitor
from toolkit_bit.engine.model import BitTransformer
from toolkit_bit.engine.sampler import Sampler
from toolkit_bit.saved.config import Config
from toolkit_bit.settings import BitSettings


class BitTask(TorchTask):
    run: Run[BitSettings]
    model: BitTransformer

    def __init__(self, run: Run[BitSettings], worker: Worker, model: object) -> None:
        if not isinstance(model, BitTransformer):
            raise UserError(
                f"build_model returned a {type(model).__name__}, which this task cannot train.",
                "Wrap the hook and change the model that it returns, or implement build_task too.",
            )
        self.keeps_weights_gathered = not run.settings.reshard_each_pass
        super().__init__(run, worker, model)
        if self._compiles:
            compile_layers(model, run.settings, self.tuner)
        self.samples = Samples([ByteFile(**file) for file in run.prepared["corpus"]], run.settings)
        self.monitor = Monitor(run.settings)
        # (summed loss, count) of the parity bits: per micro-batch, and totalled per event type.
        self._parity_of_batches: list[Tensor] = []
        self._parity = {e: torch.zeros(2, dtype=torch.float64) for e in ("metrics", "eval")}

    def parallelize(self, policy: MixedPrecisionPolicy) -> None:
        mesh = init_device_mesh(self.device.type, (self.worker.world_size,))
        self._compiles = self.run.settings.torch_compile and can_compile(self.model, self.tuner)
        policy = replace(policy, cast_forward_inputs=False)  # Already in the weights' dtype.
        for module in (*self.model.layers, self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy)

    def train_samples(self, step: int) -> Sequence[int]:
        size = self.run.settings.global_batch_size
        return range((step - 1) * size, step * size)

    def eval_samples(self) -> Sequence[int]:
        return range(self.samples.eval_count)

    def loss(self, samples: Sequence[int], training: bool) -> Loss:
        bits, real = map(torch.from_numpy, self.samples.batch(samples, training))
        count = int(real.sum())
        bits, real = (x.to(self.device, non_blocking=True) for x in (bits.long(), real))
        losses = F.cross_entropy(self.model(bits).flatten(0, 1), bits.flatten(), reduction="none")
        losses = losses.view_as(real) * real
        parity = [losses.detach()[:, PARITY].sum(), real[:, PARITY].sum()]
        self._parity_of_batches.append(torch.stack(parity))
        return Loss(losses.sum(), targets=count, tokens=count)

    def accumulate(self, micro_batches: Sequence[Sequence[int]], training: bool) -> Tally:
        self._parity_of_batches.clear()
        self._parity["metrics"].zero_()
        tally = super().accumulate(micro_batches, training)
        parities = torch.stack(self._parity_of_batches).cpu()
        for samples, parity in zip(micro_batches, parities, strict=True):
            if len(samples):  # An empty micro-batch ran on a dummy sample, which does not count.
                self._parity["metrics" if training else "eval"] += parity
        return tally

    def review(self, step: int, loss: float) -> Sequence[Finding]:
        if not self.monitor.due(step):
            return ()
        reading = measure(self._sample(step), loss)
        # All ranks use rank 0's reading: devices may round differently, but must stop together.
        return self.monitor.review(step, Reading(*self.exchange(astuple(reading))[0]))

    def metrics(self, event: str, loss: float) -> Mapping[str, float]:
        total, count = map(sum, zip(*self.exchange(self._parity[event].tolist()), strict=True))
        self._parity[event].zero_()
        return {
            **super().metrics(event, loss),
            "bits_per_byte": FRAME * loss / math.log(2),
            "parity_bits_per_byte": total / count / math.log(2),
            **(self.monitor.take_metrics() if event == "metrics" else {}),
        }

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.worker.rank == 0:
            self.monitor.save(folder)

    def begin_background_save(self, folder: Path) -> Callable[[], None] | None:
        if self.worker.rank == 0:
            self.monitor.save(folder)
        return super().begin_background_save(folder)

    def load(self, folder: Path) -> None:
        super().load(folder)
        self.monitor.load(folder)

    def export(self, folder: Path) -> None:
        super().export(folder)
        if self.worker.rank == 0:
            Config.model_validate(self.run.settings.model_dump()).write(folder)

    def _sample(self, step: int) -> Sample:
        """Unshards the weights once; otherwise FSDP would all-gather them for every bit."""
        sharded = [module for module in self.model.modules() if isinstance(module, FSDPModule)]
        for module in sharded:
            module.unshard()
        self.model.eval()
        seed = self.run.settings.seed + step
        sample = Sampler(self.model, count=SAMPLE_COUNT, seed=seed).take(SAMPLE_BYTES)
        for module in sharded:
            module.reshard()
        return sample
