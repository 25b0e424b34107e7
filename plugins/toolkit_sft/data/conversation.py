"""What every row is parsed into, and the values in a row as people write them."""

import json
import math
import reprlib
from dataclasses import dataclass, field
from typing import Any

from toolkit.data import Record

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
    trained: bool = True  # False for an assistant's turn that is context only.


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    options: dict[str, Any] = field(default_factory=dict)  # Variables for the chat template.


@dataclass(frozen=True)
class Document:
    """Raw text, or a part of a long file of it."""

    text: str
    before: str = ""  # The end of the previous part.
    is_last: bool = True


_MAX_BRACKETS_DEEP = 64


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """A dict with normalized keys and without nulls: Parquet gives every row every column."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} is {shown(value)}, not an object")
    fields: dict[str, Any] = {}
    for name, content in value.items():
        missing = content is None or content != content  # pandas writes a gap as NaN.
        if not missing and fields.setdefault(Record.key(name), content) != content:
            raise BadRow(f'{what} has "{Record.key(name)}" twice, in two spellings', "Remove one")
    return fields


def filled_keys(fields: dict[str, Any]) -> list[str]:
    return [key for key, content in fields.items() if content not in ("", [], {})]


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadRow(f"{what} holds half of a surrogate pair") from None
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    if type(value).__name__ == "Decimal":  # From Parquet.
        return str(value)
    raise BadRow(f"{what} is {shown(value)}, not text", "Write it as a string")


def structure_of(value: Any, what: str) -> Any:
    """Parses `value` if it is JSON text, as in a table's cell, and limits its nesting depth."""
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False) if value.strip() else None
        except (ValueError, RecursionError):
            raise BadRow(f"{what} is text that is not valid JSON: {shown(value)}") from None
    level = [value]
    for _ in range(_MAX_BRACKETS_DEEP):
        groups = (
            item.values() if isinstance(item, dict) else item for item in level if _nests(item)
        )
        if not (level := [item for group in groups for item in group]):
            return value
    raise BadRow(f"{what} is nested more than {_MAX_BRACKETS_DEEP} deep")


def list_of(value: Any, what: str) -> list[Any]:
    value = structure_of(value, what)
    if value is None or isinstance(value, list):
        return value or []
    if isinstance(value, dict):
        return [value]
    raise BadRow(f"{what} is {shown(value)}, not a list")


def json_object(value: Any, what: str) -> dict[str, Any]:
    """A JSON-serializable dict, for templates. Unlike `fields_of`, it leaves the keys alone."""
    value = structure_of(value, what)
    if not isinstance(value, dict | None):
        raise BadRow(f"{what} is {shown(value)}, not an object")
    try:
        return json.loads(json.dumps(value or {}, ensure_ascii=False).encode())
    except (TypeError, ValueError) as error:
        raise BadRow(f"{what} cannot be written as JSON ({error})") from None


def shown(value: Any) -> str:
    return "null" if value is None else reprlib.repr(value)


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)
