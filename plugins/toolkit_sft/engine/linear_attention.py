"""Which kernels run a model's Gated DeltaNet layers, on the fast path and in its own code."""

import inspect
import sys
from typing import Any

from torch import nn

from toolkit.training.torch import Tuner
from toolkit.training.torch.kernels import DeltaNet

_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


def tune(model: nn.Module, tuner: Tuner) -> DeltaNet | None:
    if (net := _first_net(model)) is None:
        return None
    kernel = DeltaNet(net.num_k_heads, net.head_k_dim, net.num_v_heads, net.head_v_dim)
    kernel.tune(tuner, net.conv_kernel_size)
    if not kernel.uses_fla:
        leave_fla_out(model)
    return kernel


def leave_fla_out(model: nn.Module) -> None:
    """transformers calls fla wherever it is installed: untried, and in 5.17 even on a CPU."""
    if (net := _first_net(model)) is not None:
        family = vars(sys.modules[type(net).__module__])
        family.update({name: torch_version(family[name]) for name in _RULES if name in family})


def torch_version(rule: Any) -> Any:
    """transformers wraps each rule to choose a package, and `kernels` wraps that in a module."""
    if isinstance(rule, nn.Module):
        rule = inspect.getclosurevars(rule.forward).nonlocals.get("func", rule)
    return inspect.unwrap(rule)


def _first_net(model: nn.Module) -> Any:
    nets = (m for m in model.modules() if type(m).__name__.endswith("GatedDeltaNet"))
    return next((net for net in nets if type(net).__module__.startswith("transformers.")), None)
