"""Reads saved weights, without the optimizer state that would triple the memory."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError

import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import Tensor

from toolkit.data import safetensors_files
from toolkit.support.findings import UserError
from toolkit.training.task import Task
from toolkit.training.torch.task import TorchTask


def read_safetensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a Hugging Face folder by name, one at a time."""
    for path in safetensors_files(folder, code="damaged"):
        with safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                yield key, file.get_tensor(key)


def read_weights(checkpoint: Path, weights: Mapping[str, Tensor]) -> None:
    """Fill `weights` from a checkpoint's "model" state, in one process, whatever its sharding."""
    with _explained(checkpoint):
        keys = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
        saved = {key.removeprefix("model.") for key in keys if key.startswith("model.")}
        if others := saved - {*weights}:
            message = f"{checkpoint} holds weights that the model lacks, such as {min(others)}."
            raise UserError(message, "If a plugin added them, use the run's final/.", code="load")
        dcp.load({"model": dict(weights)}, checkpoint_id=checkpoint, no_dist=True)


def load_for_evaluation(task: Task, checkpoint: Path) -> None:
    """Load only the weights, unless the task has its own `load`."""
    with _explained(checkpoint):
        if isinstance(task, TorchTask) and type(task).load is TorchTask.load:
            dcp.load({"model": task.model.state_dict()}, checkpoint_id=checkpoint)
        else:
            task.load(checkpoint)


@contextmanager
def _explained(checkpoint: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except (dcp.CheckpointException, OSError, EOFError, UnpicklingError) as error:
        cause: BaseException = error
        if isinstance(error, dcp.CheckpointException):  # Which is not an Exception.
            cause = next(iter(error.failures.values()))[0]
        message = f"{checkpoint} cannot be loaded: {' '.join(str(cause).split())[:300]}"
        raise UserError(message, "Copy it again, or name another.", code="load") from None
