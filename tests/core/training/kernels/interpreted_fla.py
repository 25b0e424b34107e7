"""Under TRITON_INTERPRET=1: how far fla's DeltaNet is from the plain one, on CPU tensors."""

import json
import sys

import fla.modules.causal_conv1d
import fla.ops.gated_delta_rule  # noqa: F401
import torch
import triton

from toolkit.training.torch.kernels import DeltaNet
from toolkit.training.torch.tuning import relative_error


class Index(int):
    """Compiled, a loop's index is a tensor, which the kernels cast."""

    def to(self, _):
        return int(self)


triton.runtime.Autotuner._bench = lambda *_, **__: [0.0] * 3  # Timing needs a driver.
for name, module in [*sys.modules.items()]:
    if name.startswith(("fla.ops.", "fla.modules.")):
        module.range = lambda *bounds: map(Index, range(*map(int, bounds)))

torch.manual_seed(0)
qkv, weight = torch.randn(1, 80, 16 + 16 + 32), torch.randn(64, 4)
g, beta = -torch.rand(1, 80, 2), torch.rand(1, 80, 2)
leaves, upstream = [x.requires_grad_() for x in (qkv, g, beta)], torch.randn(1, 80, 2, 16)
results = []
for uses_fla in (True, False):
    out = DeltaNet(1, 16, 2, 16, uses_fla)(qkv, weight, g, beta)
    results.append([out, *torch.autograd.grad(out, leaves, upstream)])
print(json.dumps([*map(relative_error, *results)]))
