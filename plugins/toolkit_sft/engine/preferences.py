"""Preference tuning: the fine-tune's task, with an `Objective` in place of cross-entropy."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from transformers import PretrainedConfig

from toolkit import Answers, Objective, Run, Tally, UserError, Worker
from toolkit_sft.data.batches import spread
from toolkit_sft.data.store import Example, Split
from toolkit_sft.engine import reference
from toolkit_sft.engine.branches import Branches, run_passes
from toolkit_sft.engine.packing import Packing
from toolkit_sft.engine.task import MicroBatches, SftTask
from toolkit_sft.settings import SftSettings

_FIGURES = 6  # As `_figures` sums them.


class PreferenceTask(SftTask):
    """A sample is a pair or a rated answer, and the loop's loss is the mean over samples."""

    def __init__(
        self, run: Run[SftSettings], worker: Worker, model: Any, objective: Objective
    ) -> None:
        _turn_dropout_off(model)
        super().__init__(run, worker, model)
        if objective.needs_kl and not (objective.needs_reference and self.train.kind == "rated"):
            message = f"{type(objective).__name__} sets needs_kl, which is for rated answers."
            raise UserError(message, "Extend lora-kto, and leave needs_reference on.")
        self.objective, self._kl = objective, 0.0
        self._held_out: list[Tensor] = []  # The figures of the evaluation so far.
        self._reference = None
        if objective.needs_reference:
            self._reference = reference.Reference(run, self._trained, self.train, self.dev)

    def backward(self, step: int, micro_batches: MicroBatches) -> Tally:
        self._look_ahead(self.train_samples(step), micro_batches, training=True)
        return super().backward(step, micro_batches)

    def evaluate_share(self, samples: Sequence[int], mine: MicroBatches) -> Tally:
        self._look_ahead(samples, mine, training=False)
        tally = super().evaluate_share(samples, mine)
        self._held_out += self.figures
        return tally

    def score(self, batch: Packing, samples: Sequence[int], training: bool) -> tuple[Tensor, int]:
        split = self.train if training else self.dev
        log_probs, lengths = self._token_log_probs(batch, split)
        known = self._reference and self._sent(self._reference.log_probs(training)[[*samples]])
        is_good = self._sent([split.ratings(sample) for sample in samples])
        answers = Answers(log_probs, lengths, is_good, known, self._kl)
        losses, rewards = self.objective.score(answers)
        if losses.shape != (len(samples),) or rewards.shape != is_good.shape:
            name, shapes = type(self.objective).__name__, f"{[*losses.shape]}, {[*rewards.shape]}"
            message = f"{name}.score returned the shapes {shapes} for answers {[*is_good.shape]}."
            raise UserError(message, "Return a loss for each sample, and a reward for each answer.")
        self.figures.append(_figures(rewards.detach(), answers))
        return losses.sum(), len(samples)

    def metrics(self, event: str, loss: float) -> Mapping[str, float]:
        found, figures = dict(super().metrics(event, loss)), self.figures
        if event == "eval":
            figures, self._held_out = self._held_out, []
        mine = torch.stack(figures).sum(dim=0).tolist() if figures else [0.0] * _FIGURES
        good, goods, bad, bads, right, kl = np.sum(self.exchange(mine), axis=0).tolist()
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
        self.load_into(folder, super().state_to_save())
        if self._reference:
            self._reference.load(folder)

    def _look_ahead(self, samples: Sequence[int], mine: MicroBatches, training: bool) -> None:
        """The passes without gradients that a batch needs first. `samples` are all ranks'."""
        if not self._reference:
            return
        split, known = self.grouping(training).split, self._reference.log_probs(training)
        own = [sample for batch in mine for sample in batch]
        new = [sample for sample in dict.fromkeys(samples) if known[sample, 0] > 0]
        asked, self._kl = sorted({*new} & {*own}), 0.0
        estimates = self.objective.needs_kl and len(samples) > 1
        crossed = self._crossed_here(own, samples, training) if estimates else []
        if not (new or estimates):
            return
        with self._reference.in_use():  # One call for both, so that they share their prompts.
            wanted = [sequence for sample in asked for sequence in split.answers(sample)]
            known[asked], first = np.split(
                self._log_probs(wanted + crossed, training), [len(asked)]
            )
        of_each_rank = self.exchange(known[new].ravel().tolist())
        known[new] = np.min(of_each_rank, axis=0).reshape(-1, split.answer_count)
        if estimates:
            ratios = self._log_probs(crossed, training) - first
            total = np.sum(self.exchange([ratios.sum(dtype=np.float64)]))
            self._kl = max(0.0, float(total) / len(samples))

    def _crossed_here(
        self, own: Sequence[int], samples: Sequence[int], training: bool
    ) -> list[Example]:
        """This rank's prompts, each with the answer of an earlier sample in the batch."""
        # A repeated sample may be on several ranks, and falls to the first.
        holds = np.array(self.exchange(np.isin(samples, own).tolist()))
        places = np.flatnonzero(holds.argmax(axis=0) == self.data_rank)
        # Held-out samples are not shuffled, so a neighbour may answer the same prompt.
        split, back = (self.train, 1) if training else (self.dev, len(samples) // 2)
        most = self.settings.max_length
        return [_crossed(split[samples[at]], split[samples[at - back]], most) for at in places]

    @torch.no_grad()
    def _log_probs(self, sequences: Sequence[Example], training: bool) -> NDArray[np.float32]:
        """[samples, answers], without dropout. `training` says whose memory limit applies."""
        usual, order, sums = self.grouping(training), list[int](), list[Tensor]()
        split = Split.in_memory(sequences or usual.split.answers(0), usual.split.kind)
        grouping, count = usual.over(split), len(sequences) // split.answer_count
        micro_batches = grouping.micro_batches(range(count))
        if self.settings.fsdp:  # Each pass is a collective.
            micro_batches = spread(micro_batches, int(max(self.exchange([len(micro_batches)]))[0]))

        def forward(batch: Packing, samples: Sequence[int]) -> None:
            if not (batch.targets and samples):
                self.model(batch, "hidden")
                return
            order.extend(samples)
            sums.append(self._token_log_probs(batch, split)[0].sum(dim=-1))

        def of_branches(batch: Branches) -> None:
            forward(batch, batch.samples)

        self.model.eval()
        with self.working_weights():
            if passes := grouping.shared(micro_batches):
                run_passes(passes, split.answers, self.device, of_branches)
            for samples in () if passes else micro_batches:
                forward(self.packed(split, samples or [0]), samples)
        for module in self._sharded_modules():
            module.reshard()
        found = np.zeros((count, split.answer_count), np.float32)
        if sums:
            found[order] = torch.cat(sums).tolist()
        return found

    def _token_log_probs(self, batch: Packing, split: Split) -> tuple[Tensor, Tensor]:
        """[B, A, S], and the answers' lengths [B, A]."""
        lengths = np.array([*filter(None, batch.scored_counts)]).reshape(-1, split.answer_count)
        is_real = np.arange(lengths.max()) < lengths[..., None]
        losses = self.model(batch, "losses")
        padded = losses.new_zeros(is_real.size).index_copy(
            0, self._sent(np.flatnonzero(is_real)), -losses
        )
        return padded.view(is_real.shape), self._sent(lengths)

    def _sent(self, values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.asarray(values)).to(self.device, non_blocking=True)


def _turn_dropout_off(model: nn.Module) -> None:
    """The model's own, which the reference has none of. The adapter's is the user's choice."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        vars(module).update(_zero_rates(module))
        # Falcon's layers read their config. The model that generates has the one that is saved.
        config = vars(module).get("config")
        rates = _zero_rates(config) if isinstance(config, PretrainedConfig) else {}
        if rates and not hasattr(module, "generate"):
            vars(module)["config"] = copy.copy(config)
            vars(module.config).update(rates)


def _zero_rates(owner: object) -> dict[str, float]:
    rates = (key for key, value in vars(owner).items() if isinstance(value, float) and value)
    return {key: 0.0 for key in rates if re.search("dropout|layerdrop|pdrop", key)}


def _crossed(asked: Example, answered: Example, most: int) -> Example:
    """One sample's prompt with another's answer."""
    (prompt, _), (ids, supervised) = asked, answered
    start, answer = asked[1].argmax(), slice(supervised.argmax(), None)
    marks = np.append(np.zeros(start, bool), supervised[answer])
    return np.append(prompt[:start], ids[answer])[:most], marks[:most]


def _figures(rewards: Tensor, answers: Answers) -> Tensor:
    """The good answers' rewards and count, the bad ones', the samples that are right, and KL."""
    good, bad = answers.is_good, ~answers.is_good
    right = torch.where(good, rewards, -rewards).sum(dim=1) > 0
    kl = torch.full_like(right, answers.kl, dtype=torch.float64)
    parts = rewards * good, good, rewards * bad, bad, right, kl
    return torch.stack([part.sum(dtype=torch.float64) for part in parts])
