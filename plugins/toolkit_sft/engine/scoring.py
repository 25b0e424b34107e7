"""The summed loss of any causal LM, with logits only where a token is supervised."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.training.torch import ChunkedLoss

_TINY, _HUGE = 2.0**-10, 2.0**30


class Scorer(nn.Module):
    """The model runs its own forward pass, and we take what it hands to its head."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype
        self.loss: ChunkedLoss | None = None

    def forward(self, ids: Tensor, positions: Tensor | None, labels: Tensor | None) -> Tensor:
        """ids [B, S]; positions [N] in the flattened batch, and the labels [N] that follow them.

        With no labels, the result is the model's logits.
        """
        if positions is None or labels is None:
            return self._logits(ids)
        if self.loss is None:
            logits = self._logits(ids).flatten(0, 1)[positions]
            return F.cross_entropy(logits.float(), labels, reduction="sum")
        head, taken = self.model.get_output_embeddings(), []

        def take(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :0]

        with head.register_forward_pre_hook(take):
            self._logits(ids)
        hidden = taken[0].flatten(0, 1)[positions].to(self.dtype)
        bias = None if head.bias is None else head.bias.to(self.dtype)
        return self.loss(hidden, head.weight.to(self.dtype), labels, bias)

    @torch.no_grad()
    def calibrate(self, device: torch.device) -> None:
        """Measure what the model does to its head's output, as each family names it differently.

        If that is more than a scale and a soft cap, `loss` stays None, and whole logits are used.
        """
        head = self.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            return
        ramp = torch.linspace(-100, 100, head.out_features, device=device)
        ramp[:2] = torch.tensor([_TINY, _HUGE])
        self.eval()
        with head.register_forward_hook(lambda *args: ramp.expand_as(args[-1]).clone()):
            seen = self(torch.ones((1, 2), dtype=torch.long, device=device), None, None)[0, -1]
        scale, ceiling = seen[0].item() / _TINY, seen[1].item()
        scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale
        cap = ceiling if ceiling < scale * _HUGE / 2 else 0.0
        expected = cap * torch.tanh(scale * ramp / cap) if cap else scale * ramp
        if (
            scale > 0
            and seen.shape == ramp.shape
            and torch.allclose(seen.float(), expected, 1e-5, 1e-5)
        ):
            self.loss = ChunkedLoss(cap, scale=scale)

    def _logits(self, ids: Tensor) -> Tensor:
        # Padding is on the right, where no causal layer sees it, recurrent ones included. So no
        # mask is needed, and attention keeps its fastest kernel.
        with torch.autocast(ids.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            return self.model(input_ids=ids, use_cache=False).logits
