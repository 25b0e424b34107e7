"""Public, for workers on the torch engine. Import it inside `build_model` or `build_task`."""

from toolkit.training.torch.loss import ChunkedLoss
from toolkit.training.torch.task import Loss, TorchTask

__all__ = ["ChunkedLoss", "Loss", "TorchTask"]
