"""The prompt that training would have put before the next answer of a conversation."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from toolkit import RunFolder, SavedModel, UserError
from toolkit_sft.data.conversation import BadRow, Conversation, Message
from toolkit_sft.data.store import Split
from toolkit_sft.data.template import Template, Turn

_THOUGHT, _ANSWER = "xTHOUGHTx", "xANSWERx"
_GREETING = (Message("user", "Hello"),)
_MOST_SEARCHED = 2000


class Example(NamedTuple):
    """One of a run's sequences, split before its first supervised token."""

    prompt: list[int]
    rest: list[int]


def has_question(supervised: NDArray[np.bool_]) -> bool:
    """Raw text has none: only its first token is unsupervised."""
    return not supervised[1:].all()


def stored_splits(saved: SavedModel) -> list[Split]:
    prepared = RunFolder(saved.run.folder).prepared if saved.run else None
    if not (prepared and prepared.is_dir()):
        return []
    return [split for name in ("dev", "train") if len(split := Split(prepared, name).as_examples())]


def first_example(saved: SavedModel) -> Example | None:
    """The first held-out question, or else one that was trained on."""
    for split in stored_splits(saved):
        for index in range(0, len(split), len(split) // _MOST_SEARCHED + 1):
            tokens, supervised = split[index]
            if has_question(supervised):
                start = supervised.argmax()
                return Example(tokens[:start].tolist(), tokens[start:].tolist())
    return None


class Prompter:
    """A template may open a turn with thinking or without. The form closer to `example` is used.

    Attributes:
        end_of_turn: The token that ends an answer.
        lead: What the model writes before an answer that has no reasoning, such as a space.
        tags: The tags around its reasoning, if it writes them in this form.
    """

    def __init__(self, tokenizer: Any, example: Example | None) -> None:
        self._tokenizer, self._template = tokenizer, Template(tokenizer)
        forms = {"": self._turn(_GREETING, "")}
        try:
            forms[_THOUGHT] = thinking = self._turn(_GREETING, _THOUGHT)
            opening, _, rest = thinking.completion.partition(_THOUGHT)
        except UserError:
            opening = rest = ""
        seen = example or Example([], [])
        self._thought = max(
            forms, key=lambda key: _shared(self._ids(forms[key].prompt), seen.prompt)
        )
        self.end_of_turn = self._template.end_of_turn
        self.lead = forms[""].completion.partition(_ANSWER)[0]
        self._tags = opening.strip() or "<think>", rest.partition(_ANSWER)[0].strip()
        written = forms[self._thought].completion + tokenizer.decode(seen.rest)
        self.tags = self._tags if self._tags[1] and self._tags[1] in written else None

    def text(self, messages: Sequence[Message]) -> str:
        return self._turn(messages, self._thought).prompt

    def ids(self, messages: Sequence[Message]) -> list[int]:
        return self._ids(self.text(messages))

    def reply(self, generated: str) -> Message:
        """Generated text as a message. The template decides what becomes of its reasoning."""
        opening, closing = self._tags
        if not closing or closing not in generated:
            return Message("assistant", generated.removeprefix(self.lead))
        thought, _, answer = generated.partition(closing)
        return Message("assistant", answer.lstrip(), thought.strip().removeprefix(opening).strip())

    def _turn(self, messages: Sequence[Message], thought: str) -> Turn:
        answer = Message("assistant", _ANSWER, thought)
        try:
            return self._template.split(Conversation((*messages, answer)))
        except BadRow as error:
            raise UserError(f"The prompt cannot be used: {error.problem}.", error.fix) from None

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def _shared(first: list[int], second: list[int]) -> int:
    """How many tokens match at the start, and at the end."""
    return sum(sum(takewhile(bool, map(eq, first[::way], second[::way]))) for way in (1, -1))
