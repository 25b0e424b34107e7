"""Preference tuning: the fine-tune's task, with an `Objective` in place of cross-entropy."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from toolkit import Answers, Objective, Run, Tally, UserError, Worker
from toolkit.training.torch import Loss
from toolkit_sft.data.batches import spread
from toolkit_sft.data.store import Example, Split
from toolkit_sft.engine import reference
from toolkit_sft.engine.packing import Packing
from toolkit_sft.engine.task import MicroBatches, SftTask
from toolkit_sft.settings import SftSettings

# Sums over the samples: rewards and counts of the good and of the bad answers, samples that are
# ranked correctly, and the KL estimate.
_FIGURES = 6


class PreferenceTask(SftTask):
    """A sample is a pair or a rated answer, and the loop's loss is the mean over samples."""

    def __init__(
        self, run: Run[SftSettings], worker: Worker, model: Any, objective: Objective
    ) -> None:
        super().__init__(run, worker, model)
        self.objective, self._reference, self._kl = objective, None, 0.0
        self._sums = {event: self._no_sums() for event in ("metrics", "eval")}
        if objective.needs_reference:
            splits = {"train": self.train, "dev": self.dev}
            data = str(run.prepared.get("data_fingerprint"))
            self._reference = reference.Reference(self._trained, splits, data)
            if "evaluated_tokenizer" in run.prepared and not run.resume:
                self._reference.load(_checkpoint_to_evaluate(run))

    def backward(self, step: int, micro_batches: MicroBatches) -> Tally:
        self._look_ahead(self.train_samples(step), micro_batches, training=True)
        return super().backward(step, micro_batches)

    def evaluate(self, micro_batches: MicroBatches) -> Tally:
        mine = [sample for batch in micro_batches for sample in batch]
        shares = self.exchange([*mine, *[-1] * (self.settings.global_batch_size - len(mine))])
        samples = sorted(int(sample) for share in shares for sample in share if sample >= 0)
        self._look_ahead(samples, micro_batches, training=False)
        return super().evaluate(micro_batches)

    def accumulate(self, micro_batches: MicroBatches, training: bool) -> Tally:
        if training:
            self._sums["metrics"] = self._no_sums()
        self._is_real = iter([bool(len(batch)) for batch in micro_batches])
        return super().accumulate(micro_batches, training)

    def loss(self, samples: Sequence[int], training: bool) -> Loss:
        event = "metrics" if training else "eval"
        before, loss = self._sums[event], super().loss(samples, training)
        if not next(self._is_real, True):  # An empty micro-batch runs on a stand-in.
            self._sums[event] = before
        return loss

    def score(self, batch: Packing, training: bool) -> Loss:
        split, name = (self.train, "train") if training else (self.dev, "dev")
        samples, log_probs, lengths = self._answers(batch, split)
        if not samples:
            return Loss(log_probs.sum(), 0, 0)
        known = self._reference and self._sent(self._reference.log_probs[name][samples])
        is_good = self._sent(torch.tensor([split.ratings(sample) for sample in samples]))
        losses, rewards = self.objective.score(Answers(log_probs, lengths, is_good, known, self._kl))
        if losses.shape != (len(samples),) or rewards.shape != is_good.shape:
            message = f"{type(self.objective).__name__}.score returned the shapes "
            message += f"{[*losses.shape]} and {[*rewards.shape]}, for answers of {[*is_good.shape]}."
            raise UserError(message, "Return a loss for each sample, and a reward for each answer.")
        event = "metrics" if training else "eval"
        self._sums[event] = self._sums[event] + _figures(rewards.detach(), is_good, self._kl)
        return Loss(losses.sum(), len(samples), sum(map(split.length, samples)))

    def metrics(self, event: str, loss: float) -> Mapping[str, float]:
        found = dict(super().metrics(event, loss))
        sums, self._sums[event] = self._sums[event].tolist(), self._no_sums()
        good, goods, bad, bads, right, kl = np.sum(self.exchange(sums), axis=0).tolist()
        samples = max((goods + bads) / self.train.answer_count, 1)
        found |= {"reward_chosen": good / goods} if goods else {}
        found |= {"reward_rejected": bad / bads} if bads else {}
        found |= {"reward_margin": good / goods - bad / bads} if goods and bads else {}
        found["reward_accuracy"] = right / samples
        return found | {"kl": kl / samples} if self.objective.needs_kl else found

    def state_to_save(self) -> dict[str, Any]:
        own = {reference.KEY: self._reference.state()} if self._reference else {}
        return {**super().state_to_save(), **own}

    def load(self, folder: Path) -> None:
        super().load(folder)
        if self._reference:
            self._reference.load(folder)

    def _look_ahead(self, samples: Sequence[int], mine: MicroBatches, training: bool) -> None:
        """The passes without gradients that a batch needs first. `samples` are all ranks'."""
        if not self._reference:
            return
        split, name = (self.train, "train") if training else (self.dev, "dev")
        known, own = self._reference.log_probs[name], {*(s for batch in mine for s in batch)}
        new = [sample for sample in dict.fromkeys(samples) if known[sample, 0] > 0]
        crossed = _crossed(split, samples, self.settings.max_length, self.objective.needs_kl)
        if not (new or crossed):
            return
        # A sample that is twice in a batch may be on two ranks.
        places = range(self.data_rank, len(crossed), self.worker.world_size)
        asked = [sample for sample in new if sample in own]
        rows = [*((split.answers(s)) for s in asked), *([crossed[at]] for at in places)]
        self.model.eval()
        with self._reference.in_use():
            first = self._log_probs(rows)
        if new:
            found = torch.ones(len(new), split.answer_count, device="cpu")
            found[[*map(new.index, asked)]] = first[: len(asked), : split.answer_count]
            if self.worker.world_size > 1:
                dist.all_reduce(found, dist.ReduceOp.MIN)
            known[new] = found
        self._kl = 0.0
        if crossed:
            ratios = self._log_probs(rows[len(asked) :]) - first[len(asked) :]
            total = sum(share for (share,) in self.exchange([ratios.double().sum().item()]))
            self._kl = max(0.0, total / len(crossed))

    def _no_sums(self) -> Tensor:
        return torch.zeros(_FIGURES, dtype=torch.float64, device=self.device)

    def _sent(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)
