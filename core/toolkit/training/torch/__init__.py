"""Public, for workers on the torch engine. Import it inside `build_model` or `build_task`."""

from toolkit.training.torch.kernels import ChunkedLoss
from toolkit.training.torch.replicas import sum_gradients
from toolkit.training.torch.sampling import stream_tokens
from toolkit.training.torch.storage import write_safetensors
from toolkit.training.torch.task import Loss, TorchTask, dtype_of
from toolkit.training.torch.tuning import Tuner
from toolkit.training.torch.weights import read_safetensors, read_weights

__all__ = [
    "ChunkedLoss",
    "Loss",
    "TorchTask",
    "Tuner",
    "dtype_of",
    "read_safetensors",
    "read_weights",
    "stream_tokens",
    "sum_gradients",
    "write_safetensors",
]
