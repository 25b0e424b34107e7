"""The summed loss of any causal LM, with logits only where a token is supervised."""

import math
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.training.torch import ChunkedLoss
from toolkit_sft.engine import routers
from toolkit_sft.engine.fast.decoder import FastDecoder
from toolkit_sft.engine.packing import Packing
from toolkit_sft.engine.vocabulary import plain, trained_rows

_Wanted = Literal["loss", "losses", "hidden", "logits"]
_TINY, _HUGE = 2.0**-10, 2.0**30
_TRIAL_IDS = [[10, 11, 12], [10, 13, 14]]
_ROUNDING = 0.05  # Relative, and well above bf16's.


class Scorer(nn.Module):
    """Computes the loss from the head's input, taken from the fast path or the model's forward."""

    def __init__(self, model: Any, dtype: torch.dtype, router_weight: float | None = None) -> None:
        """`router_weight` is that of the load-balancing loss, or None for the model's own."""
        super().__init__()
        self.model, self.dtype = model, dtype
        own = routers.own_coefficient(model)
        self._has_routers = own is not None
        self.router_weight = (own or 0.0) if router_weight is None or own is None else router_weight
        self.router_loss: Tensor | None = None
        """The last training pass's summed load-balancing loss, without its weight."""
        self.loss: ChunkedLoss | None = None
        self.fast: FastDecoder | None = None
        self.shares_prefixes = False
        self.sees_ahead = False

    def forward(self, batch: Packing, want: _Wanted = "loss") -> Tensor:
        """The loss; or the losses, the head's input or the logits at the supervised positions.

        In training, the loss has the load-balancing loss's gradient too, but not its value.
        """
        if not (want == "loss" and self._balancing):
            return self._score(batch, want)
        with routers.by_example(self.model, batch) as sums:
            loss = self._score(batch, want)
        if not sums:  # This model of the family has only dense layers.
            return loss
        self.router_loss = sums[0].detach()
        return loss + self.router_weight * (sums[0] - self.router_loss)

    @property
    def _balancing(self) -> bool:
        return bool(self.training and self.router_weight)

    def _score(self, batch: Packing, want: str) -> Tensor:
        if want == "logits" or self.loss is None:
            logits = batch.unpadded(self._logits(batch), scored=True)
            if want == "logits":
                return logits
            reduction = "sum" if want == "loss" else "none"
            return F.cross_entropy(logits.float(), batch.labels, reduction=reduction)
        layer, hidden = self.model.get_output_embeddings(), self._hidden(batch).to(self.dtype)
        if want == "hidden":
            return hidden
        head = plain(layer)
        bias = None if head.bias is None else head.bias.to(self.dtype)
        rows = trained_rows(layer)
        rows = rows and (rows[0], rows[1].to(self.dtype))
        inputs = hidden, head.weight.to(self.dtype), batch.labels, bias, rows
        if want == "losses":
            return self.loss.per_token(*inputs)
        if batch.counts is not None:
            return (self.loss.per_token(*inputs) * batch.counts).sum(dtype=torch.float64).float()
        return self.loss(*inputs)

    @torch.no_grad()
    def calibrate(self, device: torch.device) -> None:
        """Measure the model's logit scale and soft cap, since each family names them differently.

        If the model does more than that to its logits, `loss` stays None and full logits are used.
        The same pass shows whether a first token's result depends on the tokens after it.
        """
        layer, inputs = self.model.get_output_embeddings(), []
        if not isinstance(head := plain(layer), nn.Linear):
            return
        ramp = torch.linspace(-100, 100, len(head.weight), device=device)
        ramp[:2] = torch.tensor([_TINY, _HUGE])

        def replace(_: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
            inputs.append(args[0].float())
            return ramp.expand_as(output).clone()

        self.eval()
        with layer.register_forward_hook(replace):
            examples = [(np.array(ids), np.arange(len(ids)) > 0) for ids in _TRIAL_IDS]
            seen = self(Packing(examples, device), "logits")[0]
        if [x.shape[:-1] for x in inputs] != [np.shape(_TRIAL_IDS)]:  # Not once, on [B, S, H].
            return
        one, other = inputs[0][:, 0]
        self.sees_ahead = bool((one - other).norm() > _ROUNDING * one.norm())
        if type(head) is not nn.Linear:
            return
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

    def autocast(self, device: torch.device) -> torch.autocast:
        narrow = self.dtype != torch.float32
        return torch.autocast(device.type, self.dtype if narrow else torch.bfloat16, narrow)

    def _hidden(self, batch: Packing) -> Tensor:
        if self.fast:
            with self.autocast(batch.ids.device):
                return self.fast(batch)
        taken = []

        def take(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :0]

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            self._logits(batch)
        return batch.unpadded(taken[0], scored=True)

    def _logits(self, batch: Packing) -> Tensor:
        options = {"output_router_logits": self._balancing} if self._has_routers else {}
        with self.autocast(batch.ids.device):
            return self.model(input_ids=batch.padded(batch.ids), use_cache=False, **options).logits
