"""The optimizers that `--optim` can name, and their state as tensors that load in place."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from toolkit_sft.settings import SftSettings

_BITSANDBYTES = {
    "paged_adamw_8bit": "PagedAdamW8bit",
    "paged_adamw_32bit": "PagedAdamW32bit",
    "adamw_8bit": "AdamW8bit",
    "adamw_bnb_8bit": "AdamW8bit",
}


class Optimizer:
    """bitsandbytes does not support DTensor, so under FSDP it is given each rank's local shards."""

    def __init__(self, parameters: dict[str, nn.Parameter], settings: SftSettings) -> None:
        self._is_torch = settings.optim not in _BITSANDBYTES
        self._shards: list[tuple[nn.Parameter, Tensor]] = []
        self._named: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            if self._is_torch or not isinstance(parameter, DTensor):
                self._named[name] = parameter
            elif (shard := parameter.to_local().detach()).numel():
                self._named[f"{name}@{dist.get_rank()}"] = shard
                self._shards.append((parameter, shard))
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self._named.values() if p.ndim > 1]},
            {"params": [p for p in self._named.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        options: dict[str, Any] = {
            "lr": settings.learning_rate,
            "betas": (settings.adam_beta1, settings.adam_beta2),
            "eps": settings.adam_eps,
            "weight_decay": settings.weight_decay,
        }
        self.inner: Any
        if self._is_torch:
            self.inner = torch.optim.AdamW(groups, fused=True, **options)
        else:
            from bitsandbytes import optim

            self.inner = getattr(optim, _BITSANDBYTES[settings.optim])(groups, **options)
            self.inner.step = self._step_without_waiting
        self._allocate()

    def lend_gradients(self) -> None:
        """Set each local shard's `.grad` from its DTensor parameter's gradient."""
        for parameter, shard in self._shards:
            assert isinstance(parameter.grad, DTensor)
            shard.grad = parameter.grad.to_local()

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The state by parameter name: the live tensors, and tensor copies of step counters."""
        return {
            name: {
                key: value if isinstance(value, Tensor) else torch.tensor(value)
                for key, value in self.inner.state[parameter].items()
                if not key.startswith("qmap")  # Constants.
            }
            for name, parameter in self._named.items()
        }

    def restore_counters(self, state: dict[str, dict[str, Tensor]]) -> None:
        if not self._is_torch:
            for name, parameter in self._named.items():
                self.inner.state[parameter]["step"] = int(state[name]["step"])

    @torch.no_grad()
    def _step_without_waiting(self) -> None:
        """Like bitsandbytes' `step`, but syncs with the GPU once, not after each parameter."""
        for group_index, group in enumerate(self.inner.param_groups):
            for index, parameter in enumerate(group["params"]):
                if parameter.grad is not None:
                    self.inner.prefetch_state(parameter)
                    self.inner.update_step(group, parameter, group_index, index)
        if self.inner.is_paged and any(p.is_cuda for p in self._named.values()):
            torch.cuda.synchronize()  # The host reads paged state directly, when it saves.

    def _allocate(self) -> None:
        """Allocates the state before the first step, so that a checkpoint can load into it."""
        for group_index, group in enumerate(self.inner.param_groups):
            for index, parameter in enumerate(group["params"]):
                if self._is_torch:
                    self.inner.state[parameter] = {
                        "step": torch.zeros((), device=parameter.device),
                        "exp_avg": torch.zeros_like(parameter),
                        "exp_avg_sq": torch.zeros_like(parameter),
                    }
                else:
                    self.inner.init_state(group, parameter, group_index, index)
