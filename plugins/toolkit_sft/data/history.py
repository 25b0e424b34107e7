"""Truncates the messages before an answer until the prompt fits. Template text is never cut."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from toolkit_sft.data.conversation import BadRow, Message

CHARS_PER_TOKEN = 128  # Text beyond this many characters per budgeted token is cut untokenized.
_SHORTEST = 2


class History:
    """Long messages are first truncated to a common length. Below a quarter of the budget, the
    oldest exchanges are dropped instead, for good, so each turn of a long chat costs the same.
    """

    def __init__(self, messages: Sequence[Message], tokenizer: Any, budget: int, part: str) -> None:
        self._tokenizer, self._part, self._budget = tokenizer, part, budget
        self._whole = messages
        chars = CHARS_PER_TOKEN * budget
        self._messages = [
            replace(m, content=self._cut(m.content, range(len(m.content)), chars)) for m in messages
        ]
        self._head = next(at for at, message in enumerate(messages) if message.role != "system")
        self._start = self._head
        self._token_starts: dict[int, Sequence[int]] = {}
        self._at, self._limit = 0, budget

    def begin(self, at: int) -> None:
        """Start on the prompt for the answer at index `at`."""
        self._at, self._limit = at, self._budget

    @property
    def is_shortened(self) -> bool:
        return self.messages() != list(self._whole[: self._at])

    def messages(self) -> list[Message]:
        return [self._shortened(index) for index in self._kept()]

    def shorten(self, length: int, budget: int) -> None:
        """The prompt had `length` tokens. Cut or drop enough that it should fit `budget`."""
        kept = self._kept()
        # A message that had not been tokenized yet went into that prompt uncut.
        limits = [self._limit if index in self._token_starts else length for index in kept]
        lengths = [len(self._starts(index)) for index in kept]
        room = sum(map(min, lengths, limits)) - (length - budget)
        fitting = bisect_right(
            range(self._limit), room, key=lambda n: sum(min(n, m) for m in lengths)
        )
        limit = fitting - 1
        later = next(filter(self._may_start, range(self._start + 1, self._at)), None)
        if limit < budget // 4 and later:
            self._start, self._limit = later, self._budget
        elif limit >= _SHORTEST:
            self._limit = limit
        else:
            raise BadRow(
                f"the template, tools and earlier reasoning, which are never cut, leave no room in "
                f"a prompt of {budget:,} tokens",
                "Raise --max-prompt-length and --max-length",
            )

    def _kept(self) -> list[int]:
        # In the middle of a chain of tool calls, the request that began it stays.
        asked = (i for i in range(self._start, -1, -1) if self._messages[i].role == "user")
        request = [i for i in [next(asked, self._start)] if i < self._start]
        return [*range(self._head), *request, *range(self._start, self._at)]

    def _may_start(self, index: int) -> bool:
        before, role = self._messages[index - 1].role, self._messages[index].role
        return role == "user" or (role == "assistant" and before == "tool")

    def _shortened(self, index: int) -> Message:
        message = self._messages[index]
        if index not in self._token_starts:
            return message
        return replace(
            message, content=self._cut(message.content, self._starts(index), self._limit)
        )

    def _starts(self, index: int) -> Sequence[int]:
        """Where each token of a message's content starts."""
        if index not in self._token_starts:
            text, fast = self._messages[index].content, self._tokenizer.is_fast
            found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=fast)
            count = len(found["input_ids"])
            spread = (len(text) * token // count for token in range(count))
            self._token_starts[index] = (
                [start for start, _ in found["offset_mapping"]] if fast else list(spread)
            )
        return self._token_starts[index]

    def _cut(self, text: str, starts: Sequence[int], keep: int) -> str:
        if len(starts) <= keep:
            return text
        head = {"head": 0, "middle": keep // 2, "tail": keep}[self._part]
        return text[: starts[head] if head else 0] + (
            text[starts[head - keep] :] if keep > head else ""
        )
