"""What shared prefixes would save on this data, found by arranging a few of the run's steps."""

import json
from functools import lru_cache
from pathlib import Path

from toolkit_sft.data.grouping import Grouping
from toolkit_sft.data.order import Order
from toolkit_sft.data.prefixes import tokens_in
from toolkit_sft.data.report import Survey
from toolkit_sft.data.store import Split
from toolkit_sft.planning.inspection import ModelFacts
from toolkit_sft.settings import SftSettings

_MOST_STEPS, _MOST_SAMPLES = 32, 512
_DECIDING = (
    *("device", "seed", "shuffle_unit", "packing", "nproc", "nnodes"),
    *("global_batch_size", "micro_batch_size"),
)


def why_impossible(settings: SftSettings, facts: ModelFacts) -> str | None:
    if settings.fsdp:
        return "under --fsdp, all workers must make the same passes"
    if facts.plain_because or not settings.fast_path:
        return "they need the fast path"
    return facts.unshared_because


def share_saved(settings: SftSettings, survey: Survey) -> float | None:
    """Of the tokens, or None if the data is not tokenized."""
    if not (survey.parts and survey.fingerprint and survey.train_sequences):
        return None
    return _share_saved(settings.model_dump_json(include={*_DECIDING}), tuple(survey.parts))


@lru_cache(maxsize=16)
def _share_saved(values: str, parts: tuple[Path, ...]) -> float:
    settings = SftSettings.model_construct(**json.loads(values))
    train = Split(parts[0], "train", parts[1:])
    order = Order(train, settings)
    grouping = Grouping.of(train, settings, settings.micro_batch_size, is_fast=True, shares=True)
    tokens = saved = 0
    for step in range(min(_MOST_STEPS, -(-_MOST_SAMPLES // settings.global_batch_size))):
        for micro_batches in grouping.deal(order.batch(step + 1), settings.world_size):
            own = sum(train.length(sample) for batch in micro_batches for sample in batch)
            passes = grouping.shared(micro_batches)
            tokens, saved = tokens + own, saved + (own - tokens_in(passes) if passes else 0)
    return saved / tokens
