"""What every layout of a row is read into."""

from dataclasses import dataclass
from typing import Any

CORRECT = "Correct the row"


class BadRow(Exception):
    """`problem` and `fix` have no full stop: the row's place goes before, and more advice after."""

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
