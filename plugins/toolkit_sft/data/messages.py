"""Lists of messages, in OpenAI's spelling or ShareGPT's, with their parts, tools and reasoning."""

from dataclasses import replace
from typing import Any

from toolkit.data import Record
from toolkit_sft.data.conversation import (
    BadRow,
    Message,
    ToolCall,
    fields_of,
    json_object,
    list_of,
    shown,
    text_of,
)

MAX_MESSAGES = 1000
_CALL = "function_call"  # ShareGPT's role for an assistant's turn that is a call.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(items: list[Any]) -> list[Message]:
    if len(items) > MAX_MESSAGES:
        raise BadRow(f"there are over {MAX_MESSAGES:,} messages", "Split the conversation")
    messages: list[Message] = []
    waiting: list[ToolCall] = []
    for number, item in enumerate(items, 1):
        fields = fields_of(item, f"message {number}")
        message = _message(fields, number)
        if message.role == "tool" and waiting:
            named = [call for call in waiting if call.id == fields.get("tool_call_id")]
            message = replace(message, answers=(named or waiting)[0])
            waiting = [call for call in waiting if call is not message.answers]
        elif message.tool_calls:
            waiting = list(message.tool_calls)
        messages.append(message)
    return messages


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Tool definitions in OpenAI's `{"type": "function", ...}` form, which templates expect."""
    tools = [json_object(tool, "a tool") for tool in list_of(value, '"tools"')]
    return tuple(t if "function" in t else {"type": "function", "function": t} for t in tools)


def _message(fields: dict[str, Any], number: int) -> Message:
    what = f"message {number}"
    written = _one_of(fields, ("role", "from"), what)
    role = _ROLES.get(Record.key(written)) if isinstance(written, str) else None
    if role is None:
        problem = "has no role" if written is None else f"has the role {shown(written)}"
        raise BadRow(f"{what} {problem}", "Use system, user, assistant or tool")
    body = _one_of(fields, ("content", "value", "text"), what)
    calls = list_of(_one_of(fields, ("tool_calls", _CALL), what), f"tool_calls in {what}")
    if role == _CALL:
        role, body, calls = "assistant", None, list_of(body, f"the call in {what}")
    content, thoughts = _content(body, what)
    reasoning = text_of(_one_of(fields, _REASONING, what) or thoughts, f"the reasoning in {what}")
    if role != "assistant" and (calls or reasoning):
        raise BadRow(f'{what} is from "{role}", and has tool calls or reasoning')
    if role in ("user", "assistant") and not (content.strip() or calls):
        raise BadRow(f'{what}, from "{role}", is empty')
    weight = next((fields[key] for key in ("weight", "train", "loss") if key in fields), 1)
    if weight not in (0, 1):
        raise BadRow(f"{what} has the weight {shown(weight)}", "Use 0 or 1")
    # Mistral's templates insist on an id of nine characters.
    tool_calls = tuple(_call(c, what, f"call{number:03}{i:02}") for i, c in enumerate(calls))
    return Message(role, content, reasoning, tool_calls, trained=bool(weight))


def _one_of(fields: dict[str, Any], keys: tuple[str, ...], what: str) -> Any:
    present = [key for key in keys if fields.get(key, "") != ""]
    if any(fields[key] != fields[present[0]] for key in present):
        raise BadRow(f'{what} has both "{present[0]}" and "{present[1]}"', "Remove one")
    return fields[present[0]] if present else None


def _content(body: Any, what: str) -> tuple[str, str]:
    """The text, and any reasoning among its parts."""
    if not isinstance(body, list):
        return "" if body is None else text_of(body, f"the content of {what}"), ""
    texts, thoughts = list[str](), list[str]()
    for item in body:
        part = {"text": item} if isinstance(item, str) else fields_of(item, f"a part of {what}")
        kind = Record.key(str(part.get("type", "text")))
        if kind not in (*_TEXT_PARTS, *_REASONING):
            raise BadRow(f"{what} has a part of type {shown(kind)}", "Keep only text")
        text = text_of(part.get("text", part.get(kind)), f"a part of {what}")
        (thoughts if kind in _REASONING else texts).append(text)
    return "".join(texts), "".join(thoughts)


def _call(item: Any, what: str, default_id: str) -> ToolCall:
    outer = fields_of(item, f"a tool call in {what}")
    call = fields_of(outer.get("function", item), f"a tool call in {what}")
    name = text_of(call.get("name"), f"the name of a tool call in {what}")
    arguments = _one_of(
        call, ("arguments", "parameters", "args", "input"), f"a tool call in {what}"
    )
    return ToolCall(
        name,
        json_object(arguments, f'"arguments" in {what}'),
        text_of(outer.get("id", default_id), f"the id of a tool call in {what}"),
    )
