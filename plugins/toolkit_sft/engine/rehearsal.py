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
from toolkit.training.torch import ChunkedLoss
from toolkit_sft.base_model import location
from toolkit_sft.engine import task
from toolkit_sft.engine.fast import delta, trial
from toolkit_sft.engine.fast.decoder import FastDecoder
from toolkit_sft.engine.packing import Example
from toolkit_sft.engine.scoring import Scorer
from toolkit_sft.settings import SftSettings


def stand_in(run: Run[SftSettings], say: Callable[[str], None]) -> dict[str, Any]:
    settings = run.settings
    if settings.load_in_4bit:
        raise NotImplementedError("bitsandbytes needs the weights' values to pack them in NF4")
    length = min(settings.max_length, settings.max_prompt_length + settings.max_completion_length)
    answer = min(settings.max_completion_length, length - 1)
    example = np.zeros(length, np.int64), np.arange(length) >= length - answer
    rows: list[Example] = [example] * settings.global_batch_size
    patch.object(task, "Split", lambda *_: rows).start()
    say(f"for the data, the longest sequences that the limits allow: {length:,} tokens")

    for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        patch.object(auto, "from_pretrained", partial(_unread, auto)).start()
    patch.object(Scorer, "calibrate", _assume_a_usual_head).start()
    patch.object(trial, "speed_up", _assume_the_trial_passes).start()
    say("weights that are not read, and trials of the head and the fast path that pass")

    def all_chunks_at_once(*tensors: Tensor) -> Tensor:
        say("linear attention's chunks side by side, where a run takes them in turn")
        return _side_by_side(rule, *tensors)

    rule = delta.delta_rule
    patch.object(delta, "delta_rule", all_chunks_at_once).start()
    if settings.torch_compile:
        say("uncompiled kernels for compiled ones")
    return {"weights": location(settings.model_name)}


def _unread(
    auto: Any, folder: str, *, config: Any, dtype: torch.dtype, **options: Any
) -> tuple[Any, dict[str, list[str]]]:
    passed_on = {name: options[name] for name in ("attn_implementation", "trust_remote_code")}
    with no_init_weights():
        base = auto.from_config(config, dtype=dtype, **passed_on)
    base.tie_weights()
    return base, {"missing_keys": []}


def _side_by_side(rule: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """It keeps the same tensors. Tracing each of 64 chunks in each layer would take minutes."""
    batch, length = tensors[0].shape[:2]
    if rest := -length % delta._CHUNK:
        tensors = tuple(F.pad(x, (0, 0) * (x.ndim - 2) + (0, rest)) for x in tensors)
    out = rule(*(x.reshape(-1, delta._CHUNK, *x.shape[2:]) for x in tensors))
    return out.reshape(batch, -1, *out.shape[2:])[:, :length]


def _assume_a_usual_head(scorer: Scorer, device: torch.device) -> None:
    config = scorer.model.config.get_text_config()
    scorer.loss = ChunkedLoss(getattr(config, "final_logit_softcapping", None) or 0.0)


def _assume_the_trial_passes(scorer: Scorer, *_: object) -> list[Any]:
    scorer.fast = FastDecoder(scorer.model.get_decoder())
    return []
