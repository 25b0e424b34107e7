"""Public: operations that have a plain implementation, and a tuned one for some devices.

Each starts plain. Its `tune` switches to the tuned one once a `Tuner` has checked it.
"""

from toolkit.training.torch.kernels.attention import CappedAttention, soft_cap
from toolkit.training.torch.kernels.delta import DeltaNet
from toolkit.training.torch.kernels.elementwise import rms_norm, rotate, swiglu
from toolkit.training.torch.kernels.loss import ChunkedLoss

__all__ = ["CappedAttention", "ChunkedLoss", "DeltaNet", "rms_norm", "rotate", "soft_cap", "swiglu"]
