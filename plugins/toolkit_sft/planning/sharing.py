"""What shared prefixes would save and hold on this data, found by arranging a few steps."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from toolkit_sft.data.grouping import Grouping
from toolkit_sft.data.order import Order
from toolkit_sft.data.prefixes import CPU_COSTS, GPU_COSTS, UNFUSED_COSTS, Costs, Pass, tokens_in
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


class Sharing(NamedTuple):
    saved: float
    """The share of the tokens."""
    scored: int
    """The most supervised tokens in a pass."""
    nodes: int
    """The most in memory at once. Each has a recurrent state of its own."""
    keys: int
    """The most tokens whose keys and values are copied for branches, counting their gradients."""


def sharing_of(settings: SftSettings, survey: Survey, facts: ModelFacts | None) -> Sharing | None:
    """None if the data is not tokenized."""
    if not (survey.parts and survey.fingerprint and survey.train_sequences):
        return None
    is_capped = facts and facts.caps_scores and facts.attention != "sdpa"
    on_gpu = UNFUSED_COSTS if is_capped or settings.precision == "fp32" else GPU_COSTS
    costs = CPU_COSTS if settings.device == "cpu" else on_gpu
    return _sharing_of(settings.model_dump_json(include={*_DECIDING}), tuple(survey.parts), costs)


def share_saved(settings: SftSettings, survey: Survey, facts: ModelFacts | None) -> float | None:
    found = sharing_of(settings, survey, facts)
    return found.saved if found else None


@lru_cache(maxsize=16)
def _sharing_of(values: str, parts: tuple[Path, ...], costs: Costs) -> Sharing:
    settings = SftSettings.model_construct(**json.loads(values))
    train = Split(parts[0], "train", parts[1:])
    order = Order(train, settings)
    grouping = Grouping.of(train, settings, settings.micro_batch_size, True, costs)
    tokens, saved, held = 0, 0, [(0, 0, 0)]
    for step in range(min(_MOST_STEPS, -(-_MOST_SAMPLES // settings.global_batch_size))):
        for micro_batches in grouping.deal(order.batch(step + 1), settings.world_size):
            own = sum(train.length(sample) for batch in micro_batches for sample in batch)
            tokens += own
            if passes := grouping.shared(micro_batches):
                saved += own - tokens_in(passes)
                held += _held(train, passes)
    return Sharing(saved / tokens, *map(max, zip(*held, strict=True)))


def _held(
    split: Split, passes: Sequence[Pass], tokens: int = 0, nodes: int = 0, keys: int = 0
) -> Iterator[tuple[int, int, int]]:
    """`Sharing`'s counts for each pass, given those of the trunks that are in memory."""
    for each in passes:
        scored = 0
        for node, _ in each.links:
            sample, answer = node.sequences[0]
            scored += int(split.answers(sample)[answer][1][node.start + 1 : node.end + 1].sum())
        count, seen = nodes + len(each.links), tokens + each.tokens
        yield scored, count, keys + tokens
        yield from _held(split, each.branches, seen, count, keys + tokens + seen)
