"""Supervised fine-tuning as a task for the loop."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from toolkit import Finding, Run, Tally, Worker
from toolkit.data import shuffled
from toolkit.training.torch import Loss, TorchTask
from toolkit_sft.data.store import PREPARED, TOKENIZER, Split
from toolkit_sft.engine.export import write_final
from toolkit_sft.engine.optimizer import Optimizer
from toolkit_sft.engine.scoring import Scorer
from toolkit_sft.settings import SftSettings


class SftTask(TorchTask):
    model: Scorer

    def __init__(self, run: Run[SftSettings], worker: Worker, model: nn.Module) -> None:
        self.settings = run.settings
        self.train, self.dev = (Split(run.folder / PREPARED, name) for name in ("train", "dev"))
        dtype = torch.bfloat16 if run.settings.precision == "bf16" else torch.float32
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                # Else peft widens each input to fp32, only for autocast to narrow it again.
                layer.cast_input_dtype_enabled = False
        super().__init__(run, worker, Scorer(model, dtype))
        self.model.calibrate(self.device)
        if isinstance(self.model, FSDPModule):
            self.model.reshard()

    def parallelize(self, policy: MixedPrecisionPolicy) -> None:
        if not self.settings.fsdp:
            if not self.settings.load_in_4bit:
                self.model.to(self.device)  # A plugin's build_model may have left it elsewhere.
            return
        mesh = init_device_mesh(self.device.type, (self.worker.world_size,))
        stacks = (m for m in self.model.model.get_decoder().modules() if type(m) is nn.ModuleList)
        for block in max(stacks, key=lambda stack: len([*stack.parameters()]), default=()):
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(self.model, mesh=mesh, mp_policy=policy)

    def build_optimizer(self) -> torch.optim.Optimizer:
        named = self.model.model.named_parameters()
        self._trained = {name: parameter for name, parameter in named if parameter.requires_grad}
        self._optimizer = Optimizer(self._trained, self.settings)
        return self._optimizer.inner

    def train_samples(self, step: int) -> Sequence[int]:
        count, size = len(self.train), self.settings.global_batch_size
        epoch, batch = divmod(step - 1, self.settings.steps_per_epoch(count))
        positions = range(count)[batch * size : (batch + 1) * size]
        return [shuffled(epoch * count + at, count, self.settings.seed) for at in positions]

    def eval_samples(self) -> Sequence[int]:
        return range(len(self.dev))

    def loss(self, samples: Sequence[int], training: bool) -> Loss:
        sequences = [(self.train if training else self.dev)[sample] for sample in samples]
        shape = len(sequences), max(len(tokens) for tokens, _ in sequences)
        # Masked by position, so the padding's id does not matter, even if it is EOS.
        ids, supervised = np.zeros(shape, np.int64), np.zeros(shape, np.bool_)
        for row, (tokens, learnt) in enumerate(sequences):
            ids[row, : len(tokens)], supervised[row, : len(tokens)] = tokens, learnt
        targets = np.flatnonzero(supervised)  # Never the first of a row, which is the prompt's.
        arrays = ids, targets - 1, ids.flat[targets]
        total = self.model(*(torch.from_numpy(array).to(self.device) for array in arrays))
        return Loss(total, len(targets), sum(len(tokens) for tokens, _ in sequences))

    def backward(self, step: int, micro_batches: Sequence[Sequence[int]]) -> Tally:
        tally = super().backward(step, micro_batches)
        for parameter in self._trained.values():
            if parameter.grad is None:  # Such as an expert that no token of this worker chose.
                parameter.grad = torch.zeros_like(parameter)
        if self.worker.world_size > 1 and not self.settings.fsdp:
            # Once a step, however many passes it had.
            for pending in [dist.all_reduce(p.grad, async_op=True) for p in self._trained.values()]:
                pending.wait()
        return tally

    def update(self, learning_rate: float) -> None:
        self._optimizer.lend_gradients()
        super().update(learning_rate)
        self.model.zero_grad()

    def evaluate(self, micro_batches: Sequence[Sequence[int]]) -> Tally:
        samples = [sample for batch in micro_batches for sample in batch]
        size = self.settings.per_device_eval_batch_size
        # From the most that any worker can have, so that all make as many passes.
        passes = math.ceil(len(micro_batches) * self.settings.micro_batch_size / size)
        return super().evaluate([samples[at * size : (at + 1) * size] for at in range(passes)])

    def review(self, step: int, loss: float) -> Sequence[Finding]:
        if step > 1 or self.model.loss is not None:
            return ()
        message = "This model's head is of an unusual kind, so logits are made at every position."
        return [
            Finding("warning", "whole-logits", message, "The loss is the same, in more memory.")
        ]

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        state = self._state()
        dcp.load(state, checkpoint_id=folder)
        self._optimizer.restore_counters(state["optimizer"])

    def export(self, folder: Path) -> None:
        model, weights = self.model.model, {}
        tensors: dict[str, Any] = self._trained
        if not isinstance(model, PeftModel):  # With its buffers, and a tied weight only once.
            tied = {name for name, _ in model.named_parameters(remove_duplicate=False)}
            tied -= {name for name, _ in model.named_parameters()}
            tensors = {name: t for name, t in model.state_dict().items() if name not in tied}
        for name, tensor in tensors.items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if self.worker.rank == 0:
                weights[name] = whole.detach().cpu()
        if self.worker.rank == 0:
            base, tokenizer = self.run.prepared["weights"], self.run.folder / PREPARED / TOKENIZER
            write_final(folder, model, weights, Path(base), tokenizer)

    def _state(self) -> dict[str, Any]:
        """What is trained, and no more: the base comes from `--model-name`."""
        weights = {name: parameter.detach() for name, parameter in self._trained.items()}
        return {"model": weights, "optimizer": self._optimizer.state()}
