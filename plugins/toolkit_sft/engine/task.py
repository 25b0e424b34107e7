"""Supervised fine-tuning as a task for the loop."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple
from itertools import compress, pairwise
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
from toolkit_sft.data.batches import Passes, spread
from toolkit_sft.data.grouping import Grouping
from toolkit_sft.data.order import Order
from toolkit_sft.data.prefixes import CPU_COSTS, GPU_COSTS, UNFUSED_COSTS, Costs, Pass, tokens_in
from toolkit_sft.data.store import TOKENIZER, Split
from toolkit_sft.engine import linear_attention
from toolkit_sft.engine.branches import Branches, run_passes
from toolkit_sft.engine.export import write_final
from toolkit_sft.engine.fast import lora, trial
from toolkit_sft.engine.gradients import WorkingCopies
from toolkit_sft.engine.model import decoder_of
from toolkit_sft.engine.optimizer import Optimizer
from toolkit_sft.engine.packing import Packing
from toolkit_sft.engine.scoring import Scorer
from toolkit_sft.engine.suitability import SEES_AHEAD
from toolkit_sft.engine.vocabulary import plain, untrained_findings
from toolkit_sft.planning.fast_path import (
    keeps_first_masks,
    why_plain,
    why_plain_at_first,
    why_unshared,
)
from toolkit_sft.planning.inspection import Vocabulary
from toolkit_sft.settings import SftSettings, kind_of

MicroBatches = Sequence[Sequence[int]]


class SftTask(TorchTask):
    model: Scorer

    def __init__(self, run: Run[SftSettings], worker: Worker, model: Any) -> None:
        self.settings = run.settings
        given, prepared = run.prepared.get("stand_ins", {}), RunFolder(run.folder).prepared
        kind = kind_of(self.settings)
        rows = given.get("rows") and Split.in_memory(given["rows"], kind)
        self.train, self.dev = (rows or Split(prepared, name) for name in ("train", "dev"))
        if kind == "examples":  # `toolkit eval` measures other models on a preference tune's data.
            self.train, self.dev = self.train.as_examples(), self.dev.as_examples()
        self._order = Order(self.train, self.settings)
        self._groupings: dict[bool, Grouping] = {}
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
        self.figures: list[Tensor] = []
        """What each pass of the last `accumulate` measured beside its loss."""
        self._computed_tokens = 0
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
        may_share = self.settings.shared_prefixes and not self.settings.fsdp
        if self.model.fast and may_share and not why_unshared(config, self.settings.max_length):
            given.get("share_prefixes", trial.share_prefixes)(self.model, self.tuner)
        self.uses_all_parameters, self._copies = self.model.fast is not None, None
        if self.model.fast and self.dtype != torch.float32 and not self.settings.fsdp:
            with self.model.autocast(self.device):
                matrices = lora.adapter_matrices(model.get_decoder())
            self._copies = WorkingCopies(matrices, self.dtype) if matrices else None
        if self.model.fast and compiled:
            with self.working_weights():
                trial.compile_layers(self.model, self.tuner)
        if isinstance(self.model, FSDPModule):
            self.model.reshard()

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
        return self._order.batch(step)

    def arrange_samples(self, samples: Sequence[int]) -> Passes | None:
        if not (self.settings.packing or self.model.shares_prefixes):
            return None
        return self._share_of(samples, training=True) or [[]]

    def eval_samples(self) -> Sequence[int]:
        return range(len(self.dev))

    def grouping(self, training: bool) -> Grouping:
        if training not in self._groupings:
            s, split = self.settings, self.train if training else self.dev
            size = s.micro_batch_size if training else s.per_device_eval_batch_size
            is_fast = self.model.fast is not None
            self._groupings[training] = Grouping.of(split, s, size, is_fast, self._sharing_costs())
        return self._groupings[training]

    def packed(self, split: Split, samples: Sequence[int]) -> Packing:
        # Only the fast path's own kernels are known to leave the padding out of the result.
        most = self.settings.max_length if self.model.fast else 0
        return Packing([each for at in samples for each in split.answers(at)], self.device, most)

    def score(self, batch: Packing, samples: Sequence[int], training: bool) -> tuple[Tensor, int]:
        """A pass's summed loss, and the count that the step's mean divides by."""
        total = self.model(batch)
        if training and self.model.router_loss is not None:
            self.figures.append(self.model.router_loss)
        return total, batch.targets

    def loss(self, samples: Sequence[int], training: bool) -> Loss:
        if self._copies:
            self._copies.collect()
        batch = self.packed(self.train if training else self.dev, samples)
        return Loss(*self.score(batch, samples, training), batch.tokens)

    def accumulate(self, micro_batches: MicroBatches, training: bool) -> Tally:
        self.figures, grouping = [], self.grouping(training)
        with self.working_weights():
            if passes := grouping.shared(micro_batches):
                tokens = sum(grouping.split.length(at) for batch in micro_batches for at in batch)
                tally = Tally(*self._accumulate_shared(passes, training), tokens)
            else:
                tally = super().accumulate(micro_batches, training)
                # An empty micro-batch ran on a stand-in, which does not count.
                self.figures = [*compress(self.figures, map(len, micro_batches))]
        if training:
            self._computed_tokens = tokens_in(passes) if passes else tally.tokens
        return tally

    def _accumulate_shared(self, passes: list[Pass], training: bool) -> tuple[float, int]:
        total, targets = torch.zeros((), dtype=torch.float64, device=self.device), []

        def forward(batch: Branches) -> Tensor | None:
            if self._copies:
                self._copies.collect()
            if not batch.targets:
                self.model(batch, "hidden")
                return None
            loss, count = self.score(batch, batch.samples, training)
            total.add_(loss.detach())
            targets.append(count)
            return self.with_loss_scale(loss)

        run_passes(passes, self.grouping(training).split.answers, self.device, forward)
        return total.item(), sum(targets)

    def backward(self, step: int, micro_batches: MicroBatches) -> Tally:
        tally = super().backward(step, micro_batches)
        self._router_share = sum(self.figures) if self.model.router_weight else 0.0, tally.targets
        sum_gradients(self._trained.values())
        return tally

    def update(self, learning_rate: float) -> None:
        self._optimizer.lend_gradients()
        super().update(learning_rate)
        self.model.zero_grad()

    def evaluate(self, micro_batches: MicroBatches) -> Tally:
        """One source at a time, so that each gets a loss of its own."""
        samples, tallies = self._of_all_ranks(micro_batches), []
        for source, bounds in enumerate(pairwise(self.dev.starts)):
            if own := [sample for sample in samples if sample in range(*bounds)]:
                tallies.append(tally := self.evaluate_share(own, self._share_of(own, False)))
                loss, targets = self._by_source.get(source, (0.0, 0))
                self._by_source[source] = loss + tally.loss, targets + tally.targets
        return Tally(*map(sum, zip(*map(astuple, tallies), strict=True)))

    def evaluate_share(self, samples: Sequence[int], mine: MicroBatches) -> Tally:
        """`samples` are all ranks'."""
        return super().evaluate(mine)

    def metrics(self, event: str, loss: float) -> Mapping[str, float]:
        found = super().metrics(event, loss)
        if event == "eval":
            return {**found, **self._losses_by_source()}
        shares = self.exchange([self._computed_tokens, *map(float, self._router_share)])
        computed, total, targets = map(sum, zip(*shares, strict=True))
        routers = {"aux_loss": total / max(targets, 1)} if self.model.router_weight else {}
        return {**found, "computed_tokens": int(computed), **routers}

    def startup_findings(self) -> Sequence[Finding]:
        findings = [*super().startup_findings(), *self._untrained]
        if not self.model.loss:
            message = "This model's head is unusual, so logits are made at every position."
            fix = "The loss is the same, in more memory."
            findings.append(Finding("warning", "whole-logits", message, fix))
        if self.model.shares_prefixes and self._has_a_plugin_s_loss():
            message = "The run goes on without shared prefixes: a plugin has replaced the loss."
            fix = "It takes more time and may take more memory than the plan says."
            findings.append(Finding("warning", "plain-path", message, fix))
        if self._sharing_costs() is UNFUSED_COSTS:
            message = "Without the variable-length flash kernel, only long prefixes are shared."
            findings.append(Finding("info", "unfused-prefixes", message))
        if self.model.sees_ahead:
            message = f"{self.settings.model_name} {SEES_AHEAD}, so its loss is misleadingly low."
            fix = "Stop the run, and give a causal language model."
            findings.append(Finding("warning", "not-causal", message, fix))
        return findings

    def load(self, folder: Path) -> None:
        self.load_into(folder, self.state_to_save())

    def load_into(self, folder: Path, state: dict[str, Any]) -> None:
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

    def _sharing_costs(self) -> Costs | None:
        if not (self.model.fast and self.model.shares_prefixes) or self._has_a_plugin_s_loss():
            return None
        if self.device.type == "cpu":
            return CPU_COSTS
        return GPU_COSTS if self.model.fast.attention.has_varlen else UNFUSED_COSTS

    def _has_a_plugin_s_loss(self) -> bool:
        """A wrapper of `build_task` may have replaced `loss`, which shared passes do not call."""
        return getattr(self.loss, "__func__", None) is not SftTask.loss

    def _share_of(self, samples: Sequence[int], training: bool) -> Passes:
        shares = self.grouping(training).deal(samples, self.worker.world_size)
        # Under FSDP each pass is a collective, so all ranks must make equally many.
        return spread(shares[self.data_rank], max(map(len, shares)) if self.settings.fsdp else 0)

    def _of_all_ranks(self, micro_batches: MicroBatches) -> list[int]:
        """The loop deals held-out samples in turn, which parts those that share a prefix."""
        mine = [sample for batch in micro_batches for sample in batch]
        (most,) = max(self.exchange([len(mine)]))
        shares = self.exchange([*mine, *[-1] * (int(most) - len(mine))])
        return sorted(int(sample) for share in shares for sample in share if sample >= 0)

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

    def working_weights(self) -> AbstractContextManager[None]:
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
