"""A tied embedding and head whose backward allocates one full-size gradient, not three."""

from typing import Any

import torch
from torch import Tensor, nn


def look_up(embedding: nn.Embedding, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `ids`, and the weight to use as the head."""
    hooked = (
        embedding._forward_hooks or embedding._forward_pre_hooks or "forward" in vars(embedding)
    )
    # CPU only: `index_add_` on a GPU is nondeterministic, so a resume would not be exact.
    if hooked or type(embedding) is not nn.Embedding or not ids.is_cpu:
        return embedding(ids), embedding.weight
    return _Tied.apply(embedding.weight, ids)


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        return weight[ids], weight.detach()

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, grad_head: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        return grad_head.index_add_(0, ids.flatten(), grad_rows.flatten(0, -2)), None
