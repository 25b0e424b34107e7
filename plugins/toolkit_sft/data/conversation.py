"""The conversation types that every row layout is parsed into, and the error for a bad row."""

from dataclasses import dataclass
from typing import Any

CORRECT = "Correct the row"


class BadRow(Exception):
    """An invalid row. `problem` and `fix` go inside longer sentences, so have no full stop."""

    def __init__(self, problem: str, fix: str = CORRECT) -> None:
        super().__init__(problem)
        self.problem, self.fix = problem, fix


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    answers: ToolCall | None = None  # The call that a tool's message is the result of.
    trained: bool = True  # False where the row gives an assistant's turn a weight of 0.


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
