"""Gemma2 pretraining on MindSpore, as a task for the loop."""

import math
import resource
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import mindspore as ms
from mindspore import Tensor

from toolkit import Run, Tally, Task, UserError, Worker
from toolkit_megatron.data.samples import IGNORED, Samples
from toolkit_megatron.engines.mindspore import storage, weights
from toolkit_megatron.engines.mindspore.mesh import join
from toolkit_megatron.engines.mindspore.model import Gemma2
from toolkit_megatron.engines.mindspore.optimizer import MOMENTS, ShardedAdamW
from toolkit_megatron.engines.mindspore.parallel import Stream, split_axis
from toolkit_megatron.saved.export import write_model_files
from toolkit_megatron.settings import PretrainSettings

_ADAM = "adam"  # In a checkpoint: a folder for each moment, laid out as the weights are.
_mesh = cache(join)  # Both hooks need it, and a worker joins once.


def build_model(run: Run[PretrainSettings], worker: Worker) -> Gemma2:
    settings = run.settings
    mesh = _mesh(worker, settings.tensor_model_parallel_size)
    dtype = ms.bfloat16 if settings.precision == "bf16" else ms.float32
    stream = Stream(mesh.tensor, settings.sequence_parallel)
    model = Gemma2(settings, stream, dtype, settings.activation_checkpointing)
    if "weights" in run.prepared:
        weights.fill(model, settings, weights.stored_weights(run.prepared["weights"]))
    elif not run.resume:
        drawn = weights.random_weights(settings.seed, settings.init_method_std)
        weights.fill(model, settings, drawn)
    return model


def build_task(run: Run[PretrainSettings], worker: Worker, model: object) -> Task:
    if not isinstance(model, Gemma2):
        raise UserError(
            f"build_model returned a {type(model).__module__}.{type(model).__name__}, "
            "which the mindspore engine cannot train.",
            "Wrap the hook and change the Gemma2 that it returns, or implement build_task too.",
        )
    if dict(model.parameters_and_names()).keys() != run.settings.weight_shapes().keys():
        raise UserError(
            "build_model added or removed weights, which the mindspore engine could not save.",
            "Change only their values, or implement build_task too.",
        )
    return PretrainTask(run, worker, model)


class PretrainTask(Task):
    def __init__(self, run: Run[PretrainSettings], worker: Worker, model: Gemma2) -> None:
        self.run, self.settings, self.worker, self.model = run, run.settings, worker, model
        self.samples = Samples(run.prepared["corpus"], run.settings)
        self.mesh = _mesh(worker, run.settings.tensor_model_parallel_size)
        self.weights = dict(model.parameters_and_names())
        self.optimizer = ShardedAdamW(self.weights, self.mesh.data, run.settings)
        self._differentiate = ms.value_and_grad(model, None, list(self.weights.values()))
        self._step = 0

    @property
    def data_rank(self) -> int:
        return self.mesh.data.rank

    def train_samples(self, step: int) -> Sequence[int]:
        size = self.settings.global_batch_size
        return range((step - 1) * size, step * size)

    def eval_samples(self) -> Sequence[int]:
        return range(self.samples.eval_count)

    def backward(self, step: int, micro_batches: Sequence[Sequence[int]]) -> Tally:
        self._step = step
        totals: dict[str, Tensor] = {}

        def accumulate(inputs: Tensor, labels: Tensor) -> Tensor:
            loss, gradients = self._differentiate(inputs, labels)
            for name, gradient in zip(self.weights, gradients, strict=True):
                totals[name] = totals[name] + gradient if name in totals else gradient
            return loss

        tally = self._tally(accumulate, micro_batches, training=True)
        for name in self.weights:
            gradient = totals.pop(name)
            if self.model.stream.is_split and split_axis(name) is None:
                gradient = self.mesh.tensor.all_reduce(gradient)  # Each saw some of the tokens.
            self.optimizer.receive(name, gradient)
        return tally

    def scale_gradients(self, factor: float) -> float:
        mine = sum(
            square
            for name, square in self.optimizer.squared_norms().items()
            if split_axis(name) is not None or self.mesh.tensor.rank == 0  # Copies count once.
        )
        norm = math.sqrt(sum(share for (share,) in self.exchange([mine]))) * factor
        limit = self.settings.clip_grad or math.inf
        self.optimizer.scale(factor * min(1.0, limit / (norm + 1e-6)))
        return norm

    def update(self, learning_rate: float) -> None:
        self.optimizer.update(self._step, learning_rate)

    def evaluate(self, micro_batches: Sequence[Sequence[int]]) -> Tally:
        return self._tally(self.model, micro_batches, training=False)

    def save(self, folder: Path) -> None:
        write = partial(storage.write, arch=self.settings, mesh=self.mesh)
        write(folder, part=self.weights.__getitem__)
        for moment in MOMENTS:
            write(folder / _ADAM / moment, part=partial(self.optimizer.moment, moment=moment))

    def load(self, folder: Path) -> None:
        weights.fill(self.model, self.settings, storage.read(folder, self.settings))
        for moment in MOMENTS:
            stored = storage.read(folder / _ADAM / moment, self.settings)
            for name, values in weights.parts(self.settings, self.mesh.tensor, stored):
                self.optimizer.set_moment(name, moment, values)

    def export(self, folder: Path) -> None:
        storage.write(folder, self.settings, self.mesh, self.weights.__getitem__)
        if self.worker.rank == 0:
            write_model_files(self.run, folder)

    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        return self.mesh.exchange(values)

    def peak_memory_bytes(self) -> int:
        if self.worker.device != "cpu":
            return ms.runtime.max_memory_allocated()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return resident if sys.platform == "darwin" else resident * 1024

    def _tally(
        self,
        loss_of: Callable[[Tensor, Tensor], Tensor],
        micro_batches: Sequence[Sequence[int]],
        training: bool,
    ) -> Tally:
        self.model.set_train(training)
        total, count = 0.0, 0
        # Only ranks with the same samples communicate in a pass, so an empty one can be skipped.
        for samples in filter(len, micro_batches):
            inputs, labels = self.samples.batch(samples, training)
            total += float(loss_of(Tensor(inputs, ms.int32), Tensor(labels, ms.int32)))
            count += int((labels != IGNORED).sum())
        return Tally(total, count, count) if self.mesh.tensor.rank == 0 else Tally()
