"""What stands in, under `--rehearse`, for all that needs the data or the weights."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from toolkit import Run
from toolkit.training.torch.kernels import ChunkedLoss, DeltaNet
from toolkit_sft.base_model import location
from toolkit_sft.engine import task
from toolkit_sft.engine.fast import trial
from toolkit_sft.engine.fast.decoder import FastDecoder
from toolkit_sft.engine.packing import Example
from toolkit_sft.engine.scoring import Scorer
from toolkit_sft.settings import SftSettings

_CHUNK = 64  # The delta rule's.


def stand_in(run: Run[SftSettings], say: Callable[[str], None]) -> dict[str, Any]:
    settings = run.settings
    if settings.load_in_4bit:
        raise NotImplementedError("bitsandbytes needs the weights' values to pack them in NF4")
    length = stand_in_for_data(settings)
    say(f"for the data, the longest sequences that the limits allow: {length:,} tokens")

    for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        patch.object(auto, "from_pretrained", partial(_unread, auto)).start()
    patch.object(Scorer, "calibrate", assume_a_usual_head).start()
    patch.object(trial, "speed_up", _assume_the_trial_passes).start()
    say("weights that are not read, and trials of the head and the fast path that pass")

    def all_chunks_at_once(net: DeltaNet, *tensors: Tensor) -> Tensor:
        say("linear attention's chunks side by side, where a run takes them in turn")
        return _side_by_side(partial(mix, net), *tensors)

    mix = DeltaNet.__call__
    patch.object(DeltaNet, "__call__", all_chunks_at_once).start()
    return {"weights": location(settings.model_name)}


def stand_in_for_data(settings: SftSettings) -> int:
    """Every example is as long as the limits allow. Returns that length."""
    length = min(settings.max_length, settings.max_prompt_length + settings.max_completion_length)
    answer = min(settings.max_completion_length, length - 1)
    example = np.zeros(length, np.int64), np.arange(length) >= length - answer
    rows: list[Example] = [example] * settings.global_batch_size
    patch.object(task, "Split", lambda *_: rows).start()
    return length


def _unread(
    auto: Any, folder: str, *, config: Any, dtype: torch.dtype, **options: Any
) -> tuple[Any, dict[str, list[str]]]:
    passed_on = {name: options[name] for name in ("attn_implementation", "trust_remote_code")}
    with no_init_weights():
        base = auto.from_config(config, dtype=dtype, **passed_on)
    base.tie_weights()
    return base, {"missing_keys": []}


def _side_by_side(
    mix: Callable[..., Tensor], qkv: Tensor, weight: Tensor, *gates: Tensor
) -> Tensor:
    """It keeps the same tensors. Tracing each of 64 chunks in each layer would take minutes."""
    batch, length = qkv.shape[:2]
    tensors = (
        F.pad(x, (0, 0, 0, -length % _CHUNK)) if length % _CHUNK else x for x in (qkv, *gates)
    )
    qkv, g, beta = (x.reshape(-1, _CHUNK, x.shape[-1]) for x in tensors)
    out = mix(qkv, weight, g, beta)
    return out.reshape(batch, -1, *out.shape[2:])[:, :length]


def assume_a_usual_head(scorer: Scorer, device: torch.device) -> None:
    config = scorer.model.config.get_text_config()
    scorer.loss = ChunkedLoss(getattr(config, "final_logit_softcapping", None) or 0.0)


def _assume_the_trial_passes(scorer: Scorer, _tuner: object, delta_net: DeltaNet | None) -> None:
    scorer.fast = FastDecoder(scorer.model.get_decoder(), delta_net)
