"""Scores the fine-tune's and the base model's greedy answers against held-out references."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import GenerationConfig

from toolkit import Generation, Run, RunFolder, SavedModel
from toolkit.training.torch import stream_tokens
from toolkit_sft.data.store import TOKENIZER, Split
from toolkit_sft.saved.generation import stop_tokens
from toolkit_sft.saved.kinds import base_folder, is_adapter, is_adopted
from toolkit_sft.saved.loading import load_base, load_tokenizer, load_trained
from toolkit_sft.saved.prompts import has_question
from toolkit_sft.settings import SftSettings

_SPARE_TOKENS = 32  # An answer may be twice as long as its reference, plus this many tokens.
_PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class _Question:
    prompt: list[int]
    reference: list[int]


def score_answers(
    saved: SavedModel, run: Run[SftSettings], count: int, say: Callable[[str], None]
) -> dict[str, float]:
    device, precision = run.settings.device, run.settings.precision
    prepared = RunFolder(run.folder).prepared
    model, tokenizer = load_trained(saved, device, precision), load_tokenizer(saved)
    if is_adopted(saved):  # Its own config may not stop at the token that ends a turn.
        model.generation_config = GenerationConfig.from_pretrained(prepared / TOKENIZER)
    config = model.generation_config
    questions = _questions(Split(prepared, "dev").as_examples(), stop_tokens(model), count)
    if not questions:
        return {}
    references = [tokenizer.decode(question.reference) for question in questions]
    whose = "given" if is_adopted(saved) else "trained"
    figures = grade(_answers(model, tokenizer, questions, whose, say), references)
    if is_adopted(saved):
        return {"answers": len(questions), **figures}
    if is_adapter(saved):
        model = model.unload()
    else:
        del model
        model = load_base(saved, base_folder(saved), device, precision)
        model.generation_config = config
    of_base = grade(_answers(model, tokenizer, questions, "base", say), references)
    return {"answers": len(questions), **figures, **{f"base_{n}": v for n, v in of_base.items()}}


def grade(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Fractions from 0 to 1. `json_valid` counts only answers whose reference is JSON."""
    pairs = [(_said(a), _said(r)) for a, r in zip(answers, references, strict=True)]
    figures = {"exact_match": sum(answer == reference for answer, reference in pairs) / len(pairs)}
    if valid := [_is_json(answer) for answer, reference in pairs if _is_json(reference)]:
        figures["json_valid"] = sum(valid) / len(valid)
    return figures


def _questions(dev: Split, stops: list[int], count: int) -> list[_Question]:
    """Up to `count` evenly spaced sequences' last answers. Raw text and cut answers are skipped."""
    chats = [index for index in range(len(dev)) if has_question(dev[index][1])]
    questions = []
    for at in np.linspace(0, len(chats), min(count, len(chats)), endpoint=False, dtype=int):
        tokens, supervised = dev[chats[at]]
        start = np.flatnonzero(~supervised)[-1] + 1
        if tokens[-1] in stops:
            questions.append(_Question(tokens[:start].tolist(), tokens[start:-1].tolist()))
    return questions


def _answers(
    model: Any, tokenizer: Any, questions: list[_Question], whose: str, say: Callable[[str], None]
) -> list[str]:
    """One at a time: left padding would leak through recurrent layers."""
    answers: list[str] = []
    shown = time.monotonic()
    for question in questions:
        if time.monotonic() > shown + _PROGRESS_SECONDS:
            say(f"The {whose} model has answered {len(answers):,} of {len(questions):,}")
            shown = time.monotonic()
        most = 2 * len(question.reference) + _SPARE_TOKENS
        pieces: list[str] = []
        greedy = Generation(None, pieces.append, lambda _: None, most, temperature=0)
        stream_tokens(model, tokenizer, question.prompt, greedy)
        answers.append("".join(pieces))
    return answers


def _said(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _is_json(text: str) -> bool:
    """An object or an array: `4` is an answer in prose. Python's NaN is not JSON."""
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)
    except (ValueError, RecursionError):
        return False
