"""Supervised fine-tuning as a task for the loop."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from toolkit import Finding, Run, RunFolder, Tally, UserError, Worker
from toolkit.training.torch import Loss, TorchTask, dtype_of, sum_gradients
from toolkit_sft.data.batches import Packer, Passes, batch_of, spread
from toolkit_sft.data.store import TOKENIZER, Split
from toolkit_sft.engine import linear_attention
from toolkit_sft.engine.export import write_final
from toolkit_sft.engine.fast import lora, trial
from toolkit_sft.engine.gradients import WorkingCopies
from toolkit_sft.engine.model import decoder_of
from toolkit_sft.engine.optimizer import Optimizer
from toolkit_sft.engine.packing import Packing
from toolkit_sft.engine.scoring import Scorer
from toolkit_sft.engine.suitability import SEES_AHEAD
from toolkit_sft.engine.vocabulary import plain, untrained_findings
from toolkit_sft.planning.fast_path import keeps_first_masks, why_plain, why_plain_at_first
from toolkit_sft.planning.inspection import Vocabulary
from toolkit_sft.settings import SftSettings


class SftTask(TorchTask):
    model: Scorer

    def __init__(self, run: Run[SftSettings], worker: Worker, model: Any) -> None:
        self.settings = run.settings
        given, prepared = run.prepared.get("stand_ins", {}), RunFolder(run.folder).prepared
        rows = given.get("rows") and Split.in_memory(given["rows"])
        self.train, self.dev = (rows or Split(prepared, name) for name in ("train", "dev"))
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                # Else peft widens each input to fp32, only for autocast to narrow it again.
                layer.cast_input_dtype_enabled = False
        self._untrained = _untrained_rows(model, run)  # Before FSDP shards the tables.
        config = model.config.get_text_config()
        # The plan already reported unsupported models. `parallelize` checks for altered ones.
        self._known = self.settings.fast_path and not why_plain(config)
        if keeps_first_masks(run):
            self._known = self._known and not why_plain_at_first(config, self.settings.max_length)
            lora.leave_4bit_to_peft(model)
        dtype = dtype_of(self.settings.precision)
        super().__init__(run, worker, Scorer(model, dtype, self.settings.router_aux_loss_coef))
        self._router_losses: list[Tensor] = []
        self._by_source: dict[int, tuple[float, int]] = {}  # The held-out loss and targets so far.
        self._router_share: tuple[Any, int] = 0.0, 0
        delta_net = linear_attention.tune(model, self.tuner)
        given.get("calibrate", Scorer.calibrate)(self.model, self.device)
        compiled = bool(self.settings.torch_compile)
        if self.tuner.agreed(self.model.loss is not None) and self.model.loss:
            self.model.loss.tune(
                self.tuner, len(plain(model.get_output_embeddings()).weight), compiled
            )
            if self._known:
                given.get("speed_up", trial.speed_up)(self.model, self.tuner, delta_net)
        self.uses_all_parameters, self._copies = self.model.fast is not None, None
        if self.model.fast and self.dtype != torch.float32 and not self.settings.fsdp:
            with self.model.autocast(self.device):
                matrices = lora.adapter_matrices(model.get_decoder())
            self._copies = WorkingCopies(matrices, self.dtype) if matrices else None
        if self.model.fast and compiled:
            with self._working_weights():
                trial.compile_layers(self.model, self.tuner)
        if isinstance(self.model, FSDPModule):
            self.model.reshard()
        self._packer = self._packer_of(self.train, self.settings.micro_batch_size)
        self._dev_packer = self._packer_of(self.dev, self.settings.per_device_eval_batch_size)

    def parallelize(self, policy: MixedPrecisionPolicy) -> None:
        self._known = self._known and trial.unaltered(self.model.model.get_decoder(), self.tuner)
        if not self.settings.fsdp:
            if not getattr(self.model.model, "is_quantized", False):
                self.model.to(self.device)  # A plugin's build_model may have left it elsewhere.
            return
        mesh = init_device_mesh(self.device.type, (self.worker.world_size,))
        stacks = (m for m in decoder_of(self.model.model).modules() if type(m) is nn.ModuleList)
        for block in max(stacks, key=lambda stack: len([*stack.parameters()]), default=()):
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(self.model, mesh=mesh, mp_policy=policy)

    def build_optimizer(self) -> torch.optim.Optimizer:
        named = self.model.model.named_parameters()
        self._trained = {name: parameter for name, parameter in named if parameter.requires_grad}
        self._optimizer = Optimizer(self._trained, self.settings)
        return self._optimizer.inner

    def train_samples(self, step: int) -> Sequence[int]:
        return batch_of(step, self.train, self.settings)

    def arrange_samples(self, samples: Sequence[int]) -> Passes | None:
        if not self._packer:
            return None
        shares = self._packer.deal(samples, self.worker.world_size)
        # Under FSDP each pass is a collective, so all ranks must make equally many.
        return spread(shares[self.data_rank], max(map(len, shares)) if self.settings.fsdp else 1)

    def eval_samples(self) -> Sequence[int]:
        return range(len(self.dev))

    def loss(self, samples: Sequence[int], training: bool) -> Loss:
        split = self.train if training else self.dev
        if self._copies:
            self._copies.collect()
        # Only the fast path's own kernels are known to leave the padding out of the result.
        most = self.settings.max_length if self.model.fast else 0
        batch = Packing([split[sample] for sample in samples], self.device, most)
        total = self.model(batch)
        if training and self.model.router_loss is not None:
            self._router_losses.append(self.model.router_loss)
        return Loss(total, len(batch.labels), batch.tokens)

    def accumulate(self, micro_batches: Sequence[Sequence[int]], training: bool) -> Tally:
        self._router_losses.clear()
        with self._working_weights():
            tally = super().accumulate(micro_batches, training)
        if self._router_losses:  # An empty micro-batch ran on a stand-in, which does not count.
            passes = zip(self._router_losses, micro_batches, strict=False)
            self._router_share = (
                sum(loss for loss, samples in passes if len(samples)),
                tally.targets,
            )
        return tally

    def backward(self, step: int, micro_batches: Sequence[Sequence[int]]) -> Tally:
        tally = super().backward(step, micro_batches)
        sum_gradients(self._trained.values())
        return tally

    def update(self, learning_rate: float) -> None:
        self._optimizer.lend_gradients()
        super().update(learning_rate)
        self.model.zero_grad()

    def evaluate(self, micro_batches: Sequence[Sequence[int]]) -> Tally:
        """One source at a time, so that each gets a loss of its own."""
        samples = [sample for batch in micro_batches for sample in batch]
        size, tallies = self.settings.per_device_eval_batch_size, []
        for source, bounds in enumerate(pairwise(self.dev.starts)):
            own = [sample for sample in samples if sample in range(*bounds)]
            passes = [own[at : at + size] for at in range(0, len(own), size)]
            passes = self._dev_packer.pack(own) if self._dev_packer else passes
            if self.settings.fsdp:
                passes = spread(passes, int(max(self.exchange([len(passes)]))[0]))
            if passes:
                tallies.append(tally := super().evaluate(passes))
                loss, targets = self._by_source.get(source, (0.0, 0))
                self._by_source[source] = loss + tally.loss, targets + tally.targets
        return Tally(*map(sum, zip(*map(astuple, tallies), strict=True)))

    def metrics(self, event: str, loss: float) -> Mapping[str, float]:
        found = super().metrics(event, loss)
        if event == "eval":
            return {**found, **self._losses_by_source()}
        if not self.model.router_weight:
            return found
        shares = self.exchange([*map(float, self._router_share)])
        total, targets = map(sum, zip(*shares, strict=True))
        return {**found, "aux_loss": total / max(targets, 1)}

    def startup_findings(self) -> Sequence[Finding]:
        findings = [*super().startup_findings(), *self._untrained]
        if not self.model.loss:
            message = "This model's head is unusual, so logits are made at every position."
            fix = "The loss is the same, in more memory."
            findings.append(Finding("warning", "whole-logits", message, fix))
        if self.model.sees_ahead:
            message = f"{self.settings.model_name} {SEES_AHEAD}, so its loss is misleadingly low."
            fix = "Stop the run, and give a causal language model."
            findings.append(Finding("warning", "not-causal", message, fix))
        return findings

    def load(self, folder: Path) -> None:
        state = self.state_to_save()
        keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        saved = {key.removeprefix("model.") for key in keys if key.startswith("model.")}
        if others := {name for name in saved - {*state["model"]} if ".lora_" in name}:
            message = f"{folder} has an adapter where this run has none, at {min(others)}."
            raise UserError(message, "Resume with the same model and settings.", code="resume")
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
            base, tokenizer = (
                self.run.prepared["weights"],
                RunFolder(self.run.folder).prepared / TOKENIZER,
            )
            write_final(folder, model, weights, Path(base), tokenizer)

    def _packer_of(self, split: Split, micro_batch_size: int) -> Packer | None:
        if not (self.settings.packing and len(split)):
            return None
        return Packer.of(split, micro_batch_size, is_padded=not self.model.fast)

    def _losses_by_source(self) -> dict[str, float]:
        """For the evaluation that has just ended. Labels are base names, if those differ."""
        names, sums, self._by_source = self.dev.names, self._by_source, {}
        if len(names) == 1:
            return {}
        short = [Path(name).name for name in names]
        labels = short if all(short) and len({*short}) == len(names) else names
        mine = [figure for at in range(len(names)) for figure in sums.get(at, (0.0, 0))]
        totals = np.sum(self.exchange(mine), axis=0).reshape(-1, 2).tolist()
        return {
            f"loss/{n}": loss / count
            for n, (loss, count) in zip(labels, totals, strict=True)
            if count
        }

    def _working_weights(self) -> AbstractContextManager[None]:
        return self._copies.in_use() if self._copies else nullcontext()

    def state_to_save(self) -> dict[str, Any]:
        """Only trainable weights and optimizer state: the base comes from `--model-name`."""
        weights = {name: parameter.detach() for name, parameter in self._trained.items()}
        return {"model": weights, "optimizer": self._optimizer.state()}


def _untrained_rows(model: Any, run: Run[SftSettings]) -> list[Finding]:
    """The check that the plan could not make, since the weights were not downloaded yet."""
    vocabulary = Vocabulary.of(run.prepared)
    if run.resume or not vocabulary.unchecked:
        return []
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return [*untrained_findings([*dict.fromkeys(plain(m).weight for m in layers)], vocabulary)]


def tune_foreign_task(task: object, model: nn.Module) -> None:
    """Checks fla's kernels for a derived recipe's own task, which runs transformers' code."""
    if isinstance(task, TorchTask) and not isinstance(task, SftTask):
        linear_attention.tune(model, task.tuner)
