"""Stand-ins for the data, the weights and GPU-only kernels, for `--rehearse`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit import Run
from toolkit.training.torch.kernels import CappedAttention
from toolkit_megatron.engines.torch.model import Decoder
from toolkit_megatron.settings import PretrainSettings


def stand_in(run: Run[PretrainSettings], say: Callable[[str], None]) -> dict[str, Any]:
    stand_ins: dict[str, Any] = {"samples": _Zeros(run.settings), "fill": lambda *_: None}
    say("zeros for the data, and weights that are neither drawn nor read")
    if run.settings.device == "cuda":
        stand_ins["adapt"] = as_on_a_gpu
        say("for a GPU's attention kernel, a function that keeps the same tensors")
    return {"corpus": [], "stand_ins": stand_ins}


def as_on_a_gpu(model: Decoder) -> None:
    model.attention = _Flex(scale=1, cap=1)
    model.look_up = lambda table, ids: (table(ids), table.weight)


class _Flex(CappedAttention):
    def over(self, length: int, window: int | None, device: torch.device, **_: Any) -> Any:
        return FlexAttention.apply


class _Zeros:
    eval_count = 0

    def __init__(self, settings: PretrainSettings) -> None:
        self._length = settings.seq_length

    def batch(self, samples: Sequence[int], training: bool) -> Any:
        return np.zeros((2, len(samples), self._length), np.int64)

    def document_starts(self, samples: Sequence[int], *_: object) -> Any:
        return self.batch(samples, True)[0]


class FlexAttention(torch.autograd.Function):
    """Saves what flex attention does: its inputs, output and log-sum-exp, but not the scores."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if k.shape != v.shape or q.shape[1] % k.shape[1] or q.shape[3] != k.shape[3]:
            raise ValueError(f"attention cannot take q {q.shape}, k {k.shape} and v {v.shape}")
        out = torch.empty_like(q)
        ctx.save_for_backward(q, k, v, out, q.new_empty(q.shape[:-1], dtype=torch.float32))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))
