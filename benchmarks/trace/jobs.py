"""The real jobs' own tasks on the pretend device, with zeros for their data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers.initialization import no_init_weights

from benchmarks.speed.inputs import qwen3_5
from benchmarks.trace.device import NAME
from toolkit import CompileSettings, Run, Worker
from toolkit.plugins.registry import Registry
from toolkit.settings.roles import MEMORY_SAVERS, with_role
from toolkit.training.torch import ChunkedLoss, Loss, TorchTask
from toolkit.training.torch.kernels import delta
from toolkit_bit.engine import task as bit_task
from toolkit_bit.engine.model import BitTransformer
from toolkit_bit.settings import BitSettings
from toolkit_megatron.engines.torch import rehearsal as pretrain_rehearsal
from toolkit_megatron.engines.torch import task as pretrain_task
from toolkit_megatron.settings import PretrainSettings
from toolkit_sft.engine import rehearsal as sft_rehearsal
from toolkit_sft.engine.model import make_trainable
from toolkit_sft.engine.objectives import objective_of
from toolkit_sft.engine.preferences import PreferenceTask
from toolkit_sft.engine.task import SftTask
from toolkit_sft.settings import DpoSettings, SftSettings

Job = tuple[Run[Any], Callable[[Worker], TorchTask]]


def _run(recipe: str, kind: type[CompileSettings], changes: dict[str, Any]) -> Run[Any]:
    values = Registry.discover().find(recipe).values
    savers = dict.fromkeys(with_role(kind, *MEMORY_SAVERS), False)  # As planned for H100s.
    planned = {"torch_compile": True, **savers}
    settings = kind(**{**values, **planned, **changes})
    return Run(recipe, settings.model_copy(update={"device": NAME}), prepared={"corpus": []})


def pretraining(recipe: str, **changes: Any) -> Job:
    run = _run(recipe, PretrainSettings, changes)
    run = replace(run, prepared=pretrain_rehearsal.stand_in(run, lambda _: None))
    return run, lambda w: pretrain_task.PretrainTask(
        run, w, pretrain_task.build_on_meta(run.settings)
    )


def bit(**changes: Any) -> Job:
    run = _run("bit-transformer", BitSettings, {"data_path": ["zeros"], **changes})

    def batch(samples: range, _training: bool) -> tuple[Any, Any]:
        shape = len(samples), run.settings.seq_length
        return np.zeros(shape, np.uint8), np.ones(shape, bool)

    def build(worker: Worker) -> TorchTask:
        with torch.device(worker.device):  # FSDP can move a CPU's tensors to CUDA, but not here.
            model = BitTransformer(run.settings)
        with patch.object(bit_task, "Samples", lambda *_: SimpleNamespace(batch=batch)):
            return bit_task.BitTask(run, worker, model)

    return run, build


def qwen(num_layers: int = 24, fla: bool = True, dpo: bool = False, **changes: Any) -> Job:
    """With torch's AdamW, since bitsandbytes has kernels only for real devices."""
    changes = {"optim": "adamw_torch", "shared_prefixes": False, **changes}
    run = _run("qwen-lora-sft", DpoSettings if dpo else SftSettings, changes)
    rows = sft_rehearsal.longest_examples(run.settings)
    given = {"rows": rows, "calibrate": sft_rehearsal.assume_a_usual_head}
    run = replace(run, prepared={"stand_ins": given})

    def build(worker: Worker) -> TorchTask:
        with no_init_weights(), torch.device(worker.device):
            auto = transformers.AutoModelForCausalLM
            base = auto.from_config(qwen3_5(num_layers), dtype=torch.bfloat16)
        base.tie_weights()
        if run.settings.gradient_checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        with patch.object(delta, "find_spec", find_spec if fla else lambda _: None):
            model = make_trainable(base, run.settings)
            if objective := objective_of(run.settings):
                return PreferenceTask(run, worker, model, objective)
            return SftTask(run, worker, model)

    return run, build


class _Head(TorchTask):
    """Gemma2-9B's loss alone, on its whole vocabulary."""

    def __init__(self, run: Run[PretrainSettings], worker: Worker) -> None:
        s = self.settings = run.settings
        head = nn.Linear(s.hidden_size, s.vocab_size, False, worker.device, torch.bfloat16)
        super().__init__(run, worker, head)
        self._loss = ChunkedLoss(s.output_logit_softcapping)
        self._loss.tune(self.tuner, s.vocab_size, bool(s.torch_compile))

    def parallelize(self, policy: MixedPrecisionPolicy) -> None:
        pass

    def train_samples(self, step: int) -> range:
        return range(1)

    def loss(self, samples: Any, training: bool) -> Loss:
        self.model.zero_grad()  # Adding up passes is not the loss's work.
        weight, length = self.model.get_parameter("weight"), self.settings.seq_length
        hidden: Tensor = weight.new_empty(length, weight.shape[1]).requires_grad_()
        labels = torch.empty(length, dtype=torch.long, device=self.device)
        return Loss(self._loss(hidden, weight, labels), length, length)


def loss(**changes: Any) -> Job:
    run = _run("gemma2-9b", PretrainSettings, {"nproc": 1, **changes})
    return run, lambda worker: _Head(run, worker)


JOBS: dict[str, Callable[..., Job]] = {
    "gemma2": partial(pretraining, "gemma2-9b"),
    "llama3": partial(pretraining, "llama3-8b", reshard_each_pass=True),
    "qwen3": partial(pretraining, "qwen3-8b", reshard_each_pass=True),
    "qwen": qwen,
    "bit": bit,
    "loss": loss,
}
