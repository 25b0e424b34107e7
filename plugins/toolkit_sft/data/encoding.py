"""Tokenizes raw text and conversations. An answer follows exactly the prompt of inference."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from toolkit_sft.data import plain_text
from toolkit_sft.data.conversation import BadRow, Conversation, Document
from toolkit_sft.data.history import CHARS_PER_TOKEN, History
from toolkit_sft.data.report import CUT_COMPLETION, CUT_PROMPT, OMITTED, SPECIAL_TEXT, TEMPLATED
from toolkit_sft.data.template import Template
from toolkit_sft.settings import Data

_CONTEXT_CHARS = 200


@dataclass
class Sequence:
    ids: list[int] = field(default_factory=list)
    supervised: list[bool] = field(default_factory=list)


@dataclass
class Encoded:
    sequences: list[Sequence]
    remarks: set[str]
    stop_ids: list[int] = field(default_factory=list)  # The token that ends each whole answer.


class Encoder:
    def __init__(self, tokenizer: Any, settings: Data) -> None:
        self.tokenizer, self._settings = tokenizer, settings
        self.template = Template(tokenizer)
        marks = {*self.template.special_tokens, self.template.end_of_turn}
        self._special_text = re.compile("|".join(map(re.escape, marks)))
        bos = tokenizer.bos_token_id
        self._bos = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []

    def encode_text(self, document: Document) -> Encoded:
        """Windows of `max_length`, which between them supervise each token once, and then EOS.

        A window's first token is context: BOS if the tokenizer adds one, else the token before.
        """
        text, before, eos = document.text, document.before, self.tokenizer.eos_token_id
        ids = self._continuation(before, text) if before else self._ids(text)
        if document.is_last and eos is not None and ids[-1:] != [eos]:
            ids.append(eos)
        if before or ids[:1] != self._bos:
            ids = (self._bos or self._ids(before)[-1:]) + ids
        size = self._settings.max_length - 1
        windows = (
            (self._bos or [ids[start - 1]]) + ids[start : start + size]
            for start in range(1, len(ids), size)
        )
        sequences = [Sequence(each, [False] + [True] * (len(each) - 1)) for each in windows]
        return Encoded(sequences, {TEMPLATED} if self._special_text.search(text) else set())

    def encode_answers(self, answers: list[Conversation]) -> Encoded:
        """A sequence for each. If their prompt has to be shortened, all get the same one."""
        each = [*map(self.encode, answers)]
        if any(CUT_PROMPT in encoded.remarks for encoded in each):
            shortest = min(encoded.sequences[0].supervised.index(True) for encoded in each)
            each = [self.encode(answer, shortest) for answer in answers]
        if any(encoded.sequences[1:] for encoded in each):
            problem = "an answer has several turns, which the template or the limits would part"
            raise BadRow(problem, "End the conversation at the first reply that is judged")
        return Encoded(
            [encoded.sequences[0] for encoded in each],
            {remark for encoded in each for remark in encoded.remarks},
            [stop for encoded in each for stop in encoded.stop_ids],
        )

    def encode(self, conversation: Conversation, longest_prompt: int | None = None) -> Encoded:
        """Turns share one sequence while each turn's prompt extends the tokens so far.

        That ends where a prompt is shortened, or where the template rewrites earlier turns, as
        Qwen's does by removing their <think> blocks.
        """
        settings, messages = self._settings, conversation.messages
        encoded = Encoded([], plain_text.features(conversation) & self.template.lacks)
        if any(self._special_text.search(m.content + m.reasoning) for m in messages):
            encoded.remarks.add(SPECIAL_TEXT)
        budget = longest_prompt or min(settings.max_prompt_length, settings.max_length - 1)
        history = History(messages, self.tokenizer, budget, settings.truncate)
        for at, message in enumerate(messages):
            if message.role != "assistant" or not message.trained:
                continue
            history.begin(at)
            prompt, completion, omits = self._turn(conversation, at, history, budget)
            # However long the prompt, the answer may take half of max_length, up to its own limit.
            room = max(settings.max_length - len(prompt), settings.max_length // 2)
            room = min(room, settings.max_completion_length)
            if len(prompt) + len(completion[:room]) > settings.max_length:
                rest = settings.max_length - len(completion[:room])
                prompt, completion, omits = self._turn(conversation, at, history, rest)
                room = min(room, settings.max_length - len(prompt))
            if len(completion) > room:  # Truncation drops the end-of-turn token too.
                encoded.remarks.add(CUT_COMPLETION)
            else:
                encoded.stop_ids.append(completion[-1])
            if history.is_shortened:
                encoded.remarks.add(CUT_PROMPT)
            if omits:
                encoded.remarks.add(OMITTED)
            _append(encoded.sequences, prompt, completion[:room])
        return encoded

    def _turn(
        self, conversation: Conversation, at: int, history: History, budget: int
    ) -> tuple[list[int], list[int], bool]:
        while True:
            messages = (*history.messages(), conversation.messages[at])
            prompt, completion, omits = self.template.split(
                replace(conversation, messages=messages)
            )
            if len(ids := self._ids(prompt)) <= budget:
                most = CHARS_PER_TOKEN * self._settings.max_length
                return ids, self._continuation(prompt[-_CONTEXT_CHARS:], completion[:most]), omits
            history.shorten(len(ids), budget)

    def _continuation(self, prompt: str, completion: str) -> list[int]:
        """Tokenizes `completion` as it follows `prompt`, without changing the prompt's tokens."""
        # Where tokens would merge across the prompt's end, the completion is tokenized behind
        # something else: on its own, SentencePiece would put a space before it.
        for context in (prompt, "\n", self.template.end_of_turn):
            before, both = self._ids(context), self._ids(context + completion)
            if both[: len(before)] == before:
                return both[len(before) :]
        return self._ids(completion)

    def _ids(self, text: str) -> list[int]:
        """The template has written BOS if the model wants it."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _append(sequences: list[Sequence], prompt: list[int], completion: list[int]) -> None:
    if not sequences or prompt[: len(sequences[-1].ids)] != sequences[-1].ids:
        sequences.append(Sequence())
    last = sequences[-1]
    last.supervised += [False] * (len(prompt) - len(last.ids)) + [True] * len(completion)
    last.ids = prompt + completion
