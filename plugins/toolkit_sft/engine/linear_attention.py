"""Chooses the kernels for Gated DeltaNet layers, on the fast path and in transformers' code."""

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
    """Stops transformers calling fla, which it does unchecked if installed; 5.17 even on a CPU."""
    if (net := _first_net(model)) is not None:
        family = vars(sys.modules[type(net).__module__])
        family.update({name: torch_version(family[name]) for name in _RULES if name in family})


def torch_version(rule: Any) -> Any:
    """Unwraps a delta rule to its plain torch form, past transformers' and `kernels`' wrappers."""
    if isinstance(rule, nn.Module):
        rule = inspect.getclosurevars(rule.forward).nonlocals.get("func", rule)
    return inspect.unwrap(rule)


def _first_net(model: nn.Module) -> Any:
    nets = (m for m in model.modules() if type(m).__name__.endswith("GatedDeltaNet"))
    return next((net for net in nets if type(net).__module__.startswith("transformers.")), None)
