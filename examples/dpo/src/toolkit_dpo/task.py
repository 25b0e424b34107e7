"""DPO as a task. A sample is a pair, so the loop's loss is the mean over pairs."""

import shutil
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from toolkit import Run, Tally, UserError, Worker
from toolkit.data import shuffled
from toolkit.training.torch import Loss, TorchTask, sum_gradients
from toolkit_dpo.pairs import Pair, read_pairs


class Encoded(NamedTuple):
    chosen: Tensor
    rejected: Tensor
    prompt_length: int


class DpoTask(TorchTask):
    model: Any  # A peft model.

    def __init__(self, run: Run[Any], worker: Worker, model: Any) -> None:
        super().__init__(run, worker, model)
        self.settings = run.settings
        self.tokenizer_folder = run.folder / run.prepared["tokenizer"]
        self.tokenizer: Any = AutoTokenizer.from_pretrained(
            self.tokenizer_folder, trust_remote_code=run.settings.trust_remote_code
        )
        self.train, self.dev = (
            [self._encode(pair) for pair in read_pairs(name)] if name else []
            for name in (run.settings.train_file, run.settings.dev_file)
        )
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.margins: dict[str, list[float]] = {"metrics": [], "eval": []}

    def parallelize(self, policy: object) -> None:
        """Each worker keeps the whole model, which is on its device already."""

    def train_samples(self, step: int) -> Sequence[int]:
        size, seed = self.settings.global_batch_size, self.settings.seed
        return [shuffled(at, len(self.train), seed) for at in range((step - 1) * size, step * size)]

    def eval_samples(self) -> Sequence[int]:
        return range(len(self.dev))

    def loss(self, samples: Sequence[int], training: bool) -> Loss:
        pairs = [(self.train if training else self.dev)[sample] for sample in samples]
        rows = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
        starts = [pair.prompt_length for pair in pairs] * 2
        with torch.no_grad(), self.model.disable_adapter():
            self.model.eval()
            reference = self._log_probabilities(rows, starts)
        self.model.train(training)
        rewards = self.settings.beta * (self._log_probabilities(rows, starts) - reference)
        margins = rewards[: len(pairs)] - rewards[len(pairs) :]
        self.margins["metrics" if training else "eval"] += margins.tolist()
        return Loss(-F.logsigmoid(margins).sum(), len(pairs), sum(map(len, rows)))

    def backward(self, step: int, micro_batches: Sequence[Sequence[int]]) -> Tally:
        self.margins["metrics"].clear()
        tally = super().backward(step, micro_batches)
        sum_gradients(self.trained.values())
        return tally

    def evaluate(self, micro_batches: Sequence[Sequence[int]]) -> Tally:
        # An empty one would be filled with a stand-in, whose margin must not be counted.
        return super().evaluate([samples for samples in micro_batches if samples])

    def metrics(self, event: str, loss: float) -> Mapping[str, float]:
        margins, self.margins[event] = self.margins[event], []
        shares = self.exchange([sum(margins), sum(margin > 0 for margin in margins), len(margins)])
        total, right, count = map(sum, zip(*shares, strict=True))
        return {"reward_margin": total / count, "reward_accuracy": right / count}

    def state_to_save(self) -> dict[str, Any]:
        """Without the frozen base, which comes from --model-name."""
        state = super().state_to_save()
        return {**state, "model": {name: state["model"][name] for name in self.trained}}

    def load(self, folder: Path) -> None:
        dcp.load(self.state_to_save(), checkpoint_id=folder)

    def export(self, folder: Path) -> None:
        if self.worker.rank == 0:
            self.model.save_pretrained(folder, save_embedding_layers=False)
            shutil.copytree(self.tokenizer_folder, folder, dirs_exist_ok=True)

    def _log_probabilities(self, rows: list[Tensor], starts: list[int]) -> Tensor:
        """Of each row's tokens from its start on. Padding is on the right, where none sees it."""
        ids = pad_sequence(rows, batch_first=True).to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            logits = self.model(input_ids=ids, use_cache=False).logits  # [rows, length, vocabulary]
        sums = [
            F.cross_entropy(scores[start - 1 : end - 1].float(), row[start:end], reduction="sum")
            for scores, row, start, end in zip(logits, ids, starts, map(len, rows), strict=True)
        ]
        return -torch.stack(sums)

    def _encode(self, pair: Pair) -> Encoded:
        def tokens(*answers: str) -> list[int]:
            turns = [{"role": "user", "content": pair.prompt}]
            turns += [{"role": "assistant", "content": answer} for answer in answers]
            options = {"add_generation_prompt": not answers, "return_dict": False}
            return self.tokenizer.apply_chat_template(turns, **options)

        prompt, chosen, rejected = tokens(), tokens(pair.chosen), tokens(pair.rejected)
        if (length := max(len(chosen), len(rejected))) > self.settings.max_length:
            fix = "Raise --max-length, or remove the row."
            raise UserError.of([pair.record.error(f"the pair has {length:,} tokens", fix)])
        # A template may end the prompt differently once an answer follows it.
        start = len(commonprefix([prompt, chosen, rejected]))  # noqa: RUF071 (these are no paths)
        return Encoded(torch.tensor(chosen), torch.tensor(rejected), start)
