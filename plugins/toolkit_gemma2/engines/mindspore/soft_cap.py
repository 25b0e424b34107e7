"""Gemma2's limit on attention scores and on logits."""

import mindspore as ms
from mindspore import Tensor, ops

from toolkit_gemma2.engines.mindspore import cpu


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """`cap × tanh(x / cap)`. A cap of 0 is none."""
    tanh = cpu.tanh if ms.get_current_device().device_target == "CPU" else ops.tanh
    return tanh(x * (1 / cap)) * cap if cap else x


def soft_cap_backward(grad: Tensor, capped: Tensor, cap: float) -> Tensor:
    """From the gradient of what `soft_cap` returned, that of what it was given."""
    return grad * (capped * capped * -(cap**-2) + 1) if cap else grad
