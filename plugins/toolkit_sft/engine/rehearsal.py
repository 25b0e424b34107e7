"""Stand-ins for the data, the weights and the checks that need them, for `--rehearse`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.initialization import no_init_weights

from toolkit import Run
from toolkit.training.torch.kernels import ChunkedLoss, DeltaNet
from toolkit_sft.engine.fast.decoder import FastDecoder
from toolkit_sft.engine.packing import Example
from toolkit_sft.engine.scoring import Scorer
from toolkit_sft.planning.base_model import location
from toolkit_sft.settings import SftSettings, kind_of

_CHUNK = 64  # The delta rule's chunk length.


def stand_in(run: Run[SftSettings], say: Callable[[str], None]) -> dict[str, Any]:
    settings = run.settings
    if settings.load_in_4bit:
        raise NotImplementedError("bitsandbytes needs the weights' values to pack them in NF4")
    rows = longest_examples(settings)
    say(f"for the data, the longest sequences that the limits allow: {len(rows[0][0]):,} tokens")
    say("weights that are not read, and trials of the head and the fast path that pass")

    def speed_up(scorer: Scorer, _tuner: object, net: DeltaNet | None) -> None:
        if net:
            say("linear attention's chunks side by side, where a run takes them in turn")
        scorer.fast = FastDecoder(scorer.model.get_decoder(), net and _SideBySide(**vars(net)))

    def share_prefixes(scorer: Scorer, _tuner: object) -> None:
        say("sequences that share their first halves")
        scorer.shares_prefixes = True

    given = {"rows": rows, "read": _unread, "calibrate": assume_a_usual_head}
    given |= {"speed_up": speed_up, "share_prefixes": share_prefixes}
    tokens = {"rows": [{"id": at} for at, _ in enumerate(settings.add_tokens)]}
    return {"weights": location(settings.model_name), "stand_ins": given, "vocabulary": tokens}


def longest_examples(settings: SftSettings) -> list[Example]:
    length = min(settings.max_length, settings.max_prompt_length + settings.max_completion_length)
    answer = min(settings.max_completion_length, length - 1)
    count, positions = 1 + (kind_of(settings) == "pairs"), np.arange(length)
    is_answer, is_own = positions >= length - answer, positions >= length // 2
    return [
        (np.where(is_answer, at, at // count * is_own), is_answer)
        for at in range(count * settings.global_batch_size)
    ]


def _unread(
    auto: Any, folder: str, *, config: Any, dtype: torch.dtype, **options: Any
) -> tuple[Any, dict[str, list[str]]]:
    passed_on = {name: options[name] for name in ("attn_implementation", "trust_remote_code")}
    with no_init_weights():
        base = auto.from_config(config, dtype=dtype, **passed_on)
    base.tie_weights()
    return base, {"missing_keys": []}


class _SideBySide(DeltaNet):
    """Batches the chunks, saving the same tensors. Tracing 64 per layer would take minutes."""

    def _run(self, qkv: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        (batch, length), (weight, g, beta, state) = qkv.shape[:2], rest
        padding = -length % _CHUNK
        tensors = (F.pad(x, (0, 0, 0, padding)) if padding else x for x in (qkv, g, beta))
        qkv, g, beta = (x.reshape(-1, _CHUNK, x.shape[-1]) for x in tensors)
        chunks = len(qkv) // batch
        states = None if state is None else state.repeat_interleave(chunks, dim=0)
        out, ends = super()._run(qkv, weight, g, beta, states)
        last = ends if state is None else ends[::chunks].clone()
        return out.reshape(batch, -1, *out.shape[2:])[:, :length], last


def assume_a_usual_head(scorer: Scorer, device: torch.device) -> None:
    config = scorer.model.config.get_text_config()
    scorer.loss = ChunkedLoss(getattr(config, "final_logit_softcapping", None) or 0.0)
