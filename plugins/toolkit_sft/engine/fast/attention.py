"""Causal attention within each example of a pass. Queries, keys and values are [T, N, D]."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from toolkit.training.torch import Tuner
from toolkit.training.torch.kernels import CappedAttention
from toolkit_sft.engine.branches import Branches
from toolkit_sft.engine.fast import tree_attention
from toolkit_sft.engine.packing import Packing
from toolkit_sft.planning.fast_path import FAMILIES, WIDENED_LENGTH

_TRIAL_LENGTHS, _TRIAL_WINDOW = (300, 7, 150), 100
_WIDEST_FLASH_HEAD = 256


class Attention:
    """Gives the result of the kernel that --attn-implementation names."""

    def __init__(self, config: Any) -> None:
        self._config, self._family = config, FAMILIES[config.model_type]
        self._kernel = config._attn_implementation
        is_capped = self._family.caps_scores and self._kernel != "sdpa"  # sdpa leaves the cap out.
        self.cap: float = (is_capped and config.attn_logit_softcapping) or 0.0
        self.has_varlen = False

    def __call__(self, module: Any, packing: Packing, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, window = q.to(v.dtype), k.to(v.dtype), self._window(module, packing)
        if isinstance(packing, Branches):
            scores = tree_attention.Scores(module.scaling, self.cap, window)
            return tree_attention.attend(packing, scores, self.has_varlen, q, k, v)
        if self.has_varlen and (window or len(packing.lengths) > 1):
            return _varlen(packing, module.scaling, window, q, k, v)
        return packing.apart(partial(self._batched, module, window), q, k, v)

    def at_scored(self, module: Any, packing: Packing, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`q` has only the supervised positions. For a CPU, and a model with no cap."""
        outputs, window = [], self._window(module, packing)
        asking = (t.split(packing.scored_counts) for t in (q, packing.positions[packing.scored]))
        seen = (t.split(packing.lengths) for t in (k, v, packing.positions))
        for queries, at, keys, values, places in zip(*asking, *seen, strict=True):
            q, k, v = (t.transpose(0, 1)[None] for t in (queries, keys, values))
            mask = places <= at[:, None]
            if window:
                mask &= places > at[:, None] - window
            out = _on_cpu(q, k, v, attn_mask=mask, scale=module.scaling)
            outputs.append(out[0].transpose(0, 1))
        return torch.cat(outputs)

    def tune(self, tuner: Tuner, module: Any) -> None:
        """torch's own flash attention takes examples end to end, from Ampere on."""
        if tuner.device.type == "cpu" or tuner.dtype == torch.float32 or self.cap:
            return
        is_recent = torch.cuda.get_device_capability(tuner.device)[0] >= 8
        if not tuner.agreed(is_recent and module.head_dim <= _WIDEST_FLASH_HEAD):
            return
        examples = [(np.zeros(n, np.int64), np.arange(n) > 0) for n in _TRIAL_LENGTHS]
        packing, windows = Packing(examples, tuner.device), (None, _TRIAL_WINDOW)
        heads = self._config.num_attention_heads, *[self._config.num_key_value_heads] * 2
        inputs = (tuner.random(packing.tokens, count, module.head_dim) for count in heads)

        def padded(*qkv: Tensor) -> list[Tensor]:
            return [packing.apart(partial(self._batched, module, w), *qkv) for w in windows]

        def end_to_end(*qkv: Tensor) -> list[Tensor]:
            return [_varlen(packing, module.scaling, w, *qkv) for w in windows]

        self.has_varlen = tuner.passes("variable-length attention", padded, end_to_end, *inputs)

    def _window(self, module: Any, packing: Packing) -> int | None:
        """None unless it hides something in this pass."""
        owner = self._config if self._family.has_one_window else module
        window = getattr(owner, "sliding_window", None)
        return window if window and window < packing.longest else None

    def _batched(self, module: Any, window: int | None, *qkv: Tensor) -> Tensor:
        """[B, S, N, D] in and out. Given no mask, each of transformers' kernels is causal."""
        q, k, v = (t.transpose(1, 2) for t in qkv)
        if "flash" in self._kernel:
            options = {"sliding_window": window, "softcap": self.cap or None}
        elif window or self._kernel == "eager":
            attend = CappedAttention(module.scaling, self.cap).over(q.shape[2], window, q.device)
            return attend(q, k, v).transpose(1, 2)
        elif q.is_cpu:
            return _on_cpu(q, k, v, is_causal=True, scale=module.scaling).transpose(1, 2)
        else:
            options = {}
        kernel = ALL_ATTENTION_FUNCTIONS[self._kernel]
        return kernel(module, q, k, v, None, scaling=module.scaling, **options)[0]


def _on_cpu(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """In 16 bits oneDNN builds kernels for each new length, which a short one does not repay."""
    dtype = torch.float32 if k.shape[2] <= WIDENED_LENGTH else v.dtype
    with torch.autocast("cpu", enabled=False):
        inputs = q.to(dtype), k.to(dtype), v.to(dtype)
        return F.scaled_dot_product_attention(*inputs, enable_gqa=True, **options).to(v.dtype)


def _varlen(packing: Packing, scale: float, window: int | None, *qkv: Tensor) -> Tensor:
    """The op behind `torch.nn.attention.varlen`, whose own signature differs between releases."""
    sizes = packing.bounds, packing.bounds, *[max(packing.lengths)] * 2
    reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    attend = torch.ops.aten._flash_attention_forward
    return attend(*qkv, *sizes, 0.0, True, False, scale=scale, **reach)[0]
