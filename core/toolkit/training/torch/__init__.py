"""Public, for workers on the torch engine. Import it inside `build_model` or `build_task`."""

from toolkit.training.torch.kernels import ChunkedLoss
from toolkit.training.torch.sampling import stream_tokens
from toolkit.training.torch.storage import write_safetensors
from toolkit.training.torch.task import DTYPES, Loss, TorchTask
from toolkit.training.torch.tuning import Tuner
from toolkit.training.torch.weights import read_safetensors, read_weights

__all__ = [
    "DTYPES",
    "ChunkedLoss",
    "Loss",
    "TorchTask",
    "Tuner",
    "read_safetensors",
    "read_weights",
    "stream_tokens",
    "write_safetensors",
]
