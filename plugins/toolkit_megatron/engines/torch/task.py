"""Pretraining as a task for the loop."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy

from toolkit import Run, Tally, UserError, Worker
from toolkit.training.torch import Loss, TorchTask
from toolkit_megatron.data.samples import IGNORED, Samples
from toolkit_megatron.engines.torch import compiling, weights
from toolkit_megatron.engines.torch.model import Decoder
from toolkit_megatron.engines.torch.muon import MuonWithAdamW
from toolkit_megatron.engines.torch.parallelize import build_mesh, parallelize
from toolkit_megatron.engines.torch.pipeline import Pipeline
from toolkit_megatron.families.architecture import transformers_name
from toolkit_megatron.saved.export import write_model_files
from toolkit_megatron.settings import PretrainSettings


def build_on_meta(settings: PretrainSettings) -> Decoder:
    with torch.device("meta"):
        return Decoder(settings)


class PretrainTask(TorchTask):
    run: Run[PretrainSettings]
    model: Decoder
    uses_all_parameters = True

    def __init__(self, run: Run[PretrainSettings], worker: Worker, model: object) -> None:
        if not isinstance(model, Decoder):
            raise UserError(
                f"build_model returned a {type(model).__name__}, which this task cannot train.",
                "Wrap the hook and change the model that it returns, or implement build_task too.",
            )
        self.settings = run.settings
        given = run.prepared.get("stand_ins", {})  # Set by --rehearse.
        self.samples = given.get("samples") or Samples(run.prepared["corpus"], run.settings)
        self._end_token = run.prepared.get("end_token")
        self._fill = given.get("fill", weights.fill)
        if adapt := given.get("adapt"):
            adapt(model)
        self.mesh = build_mesh(run.settings)
        self.keeps_weights_gathered = not run.settings.reshard_each_pass
        super().__init__(run, worker, model)
        compiling.tune(model, self.settings, self.mesh, self.tuner, self._compiles)
        self.pipeline = None
        if self.settings.pipeline_model_parallel_size > 1:
            self.pipeline = Pipeline(
                model, self.settings, self.mesh, self.device, self.dtype, self.with_loss_scale
            )

    def parallelize(self, policy: MixedPrecisionPolicy) -> None:
        # A plugin's build_model may bring weights of its own.
        empty = [tensor.is_meta for tensor in (*self.model.parameters(), *self.model.buffers())]
        if not all(empty) and (any(empty) or self.settings.load):
            raise UserError(
                "build_model gave the model weights, which --load or random ones would replace.",
                "Leave them all on the meta device, or give them all values and drop --load.",
            )
        wanted = bool(self.settings.torch_compile)
        self._compiles = wanted and compiling.can_compile(self.model, self.tuner)
        # `toolkit eval` needs no fp32 masters, which would be 34 GiB of the 9B model.
        evaluates = self.run.prepared.get("evaluates_only")
        if not evaluates:
            parallelize(self.model, self.settings, self.mesh, policy)
        dtype = self.dtype if evaluates else torch.float32
        if not any(empty):
            self.model.to(self.device, dtype)
            return
        self.model.to(dtype).to_empty(device=self.device)
        if "weights" in self.run.prepared:
            self._fill(self.model, weights.stored_weights(self.run.prepared["weights"]))
        else:
            s = self.settings
            drawn = weights.random_weights(s.seed, s.init_method_std, s.add_rmsnorm_offset)
            # A checkpoint is loaded later. Until then, the compiled layer's trial needs values.
            first_layer = next(iter(self.model.layers.values()))
            self._fill(first_layer if self.run.resume else self.model, drawn)

    def build_optimizer(self) -> torch.optim.Optimizer:
        adamw = super().build_optimizer()
        if not self.settings.uses_muon:
            return adamw
        matrices = [p for p in self.model.layers.parameters() if p.ndim == 2 and p.requires_grad]
        return MuonWithAdamW(adamw, matrices, self.mesh)

    @property
    def data_rank(self) -> int:
        return self.mesh.get_local_rank("dp") // self.settings.context_parallel_size

    def train_samples(self, step: int) -> Sequence[int]:
        size = self.settings.global_batch_size
        return range((step - 1) * size, step * size)

    def eval_samples(self) -> Sequence[int]:
        return range(self.samples.eval_count)

    def loss(self, samples: Sequence[int], training: bool) -> Loss:
        *batch, count = self._batch(samples, training, len(samples))
        return Loss(self.model(*(tensor for tensor in batch if tensor is not None)), count, count)

    def accumulate(self, micro_batches: Sequence[Sequence[int]], training: bool) -> Tally:
        if self.pipeline:
            samples = [sample for batch in micro_batches for sample in batch]
            # The schedule's shapes are fixed, so the last held-out batch is padded with empty rows.
            rows = self.settings.micro_batches * self.settings.micro_batch_size
            inputs, labels, starts, count = self._batch(samples, training, rows)
            tally = Tally(self.pipeline.run(inputs, labels, starts, training), count, count)
        else:
            tally = super().accumulate(micro_batches, training)
        counts = self.mesh.get_local_rank("tp") == 0 and (not self.pipeline or self.pipeline.last)
        return tally if counts else Tally()

    def copies(self, parameter: Tensor) -> int:
        embedding = self.settings.is_tied and getattr(self.model, "embed_tokens", None)
        on_two_stages = self.pipeline and embedding and parameter is embedding.weight
        return super().copies(parameter) * (2 if on_two_stages else 1)

    def final_weights(self) -> Iterator[tuple[str, Tensor]]:
        whole = super().final_weights()
        for name, tensor in self.pipeline.gather(whole) if self.pipeline else whole:
            yield transformers_name(name), tensor

    def export(self, folder: Path) -> None:
        super().export(folder)
        if self.worker.rank == 0:
            write_model_files(self.run, folder)

    def _batch(
        self, samples: Sequence[int], training: bool, rows: int
    ) -> tuple[Tensor, Tensor, Tensor | None, int]:
        """This worker's inputs, labels and document starts, in `rows` rows; and its label count."""

        def own(whole: NDArray[Any], blank: int = 0) -> Tensor:
            mine = self.model.context.own(torch.from_numpy(whole))
            return F.pad(mine, (0, 0, 0, rows - len(samples)), value=blank)

        inputs, labels = map(own, self.samples.batch(samples, training), (0, IGNORED))
        count, starts = int((labels != IGNORED).sum()), None
        if self.settings.reset_attention_mask:
            starts = own(self.samples.document_starts(samples, training, self._end_token))
            starts = starts.to(self.device, non_blocking=True)
        inputs, labels = (x.to(self.device, non_blocking=True) for x in (inputs, labels))
        return inputs, labels, starts, count
