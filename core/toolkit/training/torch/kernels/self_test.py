"""`toolkit doctor --test`: the checks that a run makes, at the built-in recipes' sizes."""

import torch
from torch import Tensor

from toolkit.training.torch import Tuner, dtype_of
from toolkit.training.torch.kernels import (
    CappedAttention,
    ChunkedLoss,
    DeltaNet,
    rms_norm,
    rotate,
    swiglu,
)


def run(device: str, precision: str) -> dict[str, str | None]:
    """By name, why each tuned path failed, or None."""
    place = torch.device("cpu" if device == "cpu" else f"{device}:0")
    tuner = Tuner(place, dtype_of(precision), lambda values: [[*values]])
    x, weight = tuner.random(512, 8, 256), tuner.random(256).detach()
    angles = tuner.random(512, 1, 64).detach()
    name = "compiled norm, rotary positions and SwiGLU"
    tuner.compile(name, _elementwise, x, weight, angles.cos(), angles.sin())
    ChunkedLoss(cap=30.0).tune(tuner, vocabulary=32_000, compiled=True)
    CappedAttention(scale=1 / 16, cap=50.0).tune(tuner, heads=2, groups=1, size=256)
    CappedAttention(scale=0.09, cap=0).tune(tuner, heads=4, groups=1, size=128, windows=False)
    DeltaNet(key_heads=16, key_size=128, value_heads=16, value_size=128).tune(tuner, taps=4)
    return tuner.trials


def _elementwise(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return swiglu(rotate(rms_norm(x, weight, 1e-6, offset=1.0), cos, sin), x)
