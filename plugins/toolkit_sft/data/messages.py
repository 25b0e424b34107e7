"""Lists of messages, in OpenAI's spelling or ShareGPT's, with their parts, tools and reasoning.

Each key is removed from its object as it is used, and the keys that remain are reported.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from toolkit.data import Record
from toolkit_sft.data import kinds
from toolkit_sft.data.conversation import (
    BadRow,
    Message,
    ToolCall,
    fields_of,
    filled_keys,
    json_object,
    list_of,
    shown,
    text_of,
)
from toolkit_sft.data.report import LOSS_ON_PROMPT

MAX_MESSAGES = 1000
_CALL = "function_call"  # ShareGPT's role for an assistant's turn that is a call.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_TEXT = ("content", "value", "text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "audio", "video")
# Other trainers' keys for whether a message is in the loss, each with the value that says it is.
_MASKS = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "loss"), 1),
    **dict.fromkeys(("loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), 1),
    "masked": 0,
}
# These mask spans of a message. "mask" has opposite meanings in different trainers.
_OTHER_MASKS = ("train_detail", "training_detail", "mask")
_WHOLE = 'Give the whole message a "weight" of 0 or 1'


class MessageReader:
    """Reads one row's messages, and notes what it does not use."""

    def __init__(self, reads_others: bool = False) -> None:
        self._reads_others = reads_others
        self.unread: list[str] = []
        self.remarks: set[str] = set()
        self.answer_start = 0  # The first message after the prompt.

    def read(self, items: list[Any], prompt: range = range(0)) -> list[Message]:
        """Replies among the items at `prompt` are context only, unless they say otherwise."""
        if len(items) > MAX_MESSAGES:
            raise BadRow(f"there are over {MAX_MESSAGES:,} messages", "Split the conversation")
        messages: list[Message] = []
        waiting: list[ToolCall] = []
        for at, item in enumerate(items):
            what = f"message {at + 1}"
            if at == prompt.stop:
                self.answer_start = len(messages)
            for fields in _spoken(fields_of(item, what)):
                role = _role(fields, what)
                # A call with a role of its own belongs to the assistant's turn just before it.
                follows = messages and messages[-1].role == "assistant" and at != prompt.stop
                turn = messages.pop() if role == _CALL and follows else None
                trained = turn.trained if turn else at not in prompt
                message = self._message(fields, role, trained, what)
                message = _numbered(_joined(turn, message, what) if turn else message, messages)
                if message.role == "tool" and waiting:
                    message = replace(message, answers=_answered(fields, waiting))
                    waiting = [call for call in waiting if call is not message.answers]
                elif message.tool_calls:
                    waiting = list(message.tool_calls)
                if not self._reads_others:
                    kinds.check_media(fields, [message])
                    self.remarks |= kinds.check_rating(fields) if role == "assistant" else set()
                self._leave(fields, "a message")
                messages.append(message)
        return messages

    def _message(self, fields: dict[str, Any], role: str, trained: bool, what: str) -> Message:
        masks, body = _masks(fields, what), _take(fields, _TEXT, what)
        usual = trained and role in ("assistant", _CALL)
        calls = list_of(_take(fields, ("tool_calls", _CALL), what), f"tool_calls in {what}")
        if role == _CALL:
            role, body, calls = "assistant", None, [*calls, *list_of(body, f"the call in {what}")]
        thought = _take(fields, _REASONING, what)
        if thought is True:
            raise BadRow(f"the reasoning in {what} is a switch, and not text")
        reasoning = text_of(thought, f"the reasoning in {what}") if thought else ""
        if isinstance(body, list):
            parts = [self._part(item, what) for item in body]
            if any(own for _, _, own in parts):  # A part with no mask has the message's.
                masks = {mask for _, _, own in parts for mask in own or masks or {usual}}
            content, thought = (
                "".join(value for kind, value, _ in parts if kind in wanted)
                for wanted in (_TEXT_PARTS, _REASONING)
            )
            reasoning += "" if thought == reasoning else thought
            calls = [*calls, *(value for kind, value, _ in parts if _ROLES.get(kind) == _CALL)]
        else:
            content = "" if body is None else text_of(body, f"the content of {what}")
        if role != "assistant" and (calls or reasoning):
            raise BadRow(f'{what} is from "{role}", and has tool calls or reasoning')
        if role in ("user", "assistant") and not (content.strip() or calls):
            raise BadRow(f'{what}, from "{role}", is empty')
        if role != "assistant":
            self.remarks |= {LOSS_ON_PROMPT} if True in masks else set()
            return Message(role, content)
        if len(masks) > 1:
            raise BadRow(f"{what} is partly in the loss and partly not", _WHOLE)
        tool_calls = tuple(self._call(call, what) for call in calls)
        return Message(role, content, reasoning, tool_calls, trained=next(iter(masks), usual))

    def _part(self, item: Any, message: str) -> tuple[str, Any, set[bool]]:
        """Its type, its text or call, and its masks."""
        what = f"a part of {message}"
        part = {"text": item} if isinstance(item, str) else fields_of(item, what)
        kind, masks = Record.key(str(part.pop("type", "text"))), _masks(part, what)
        if any(medium in kind for medium in _MEDIA_PARTS):
            problem = f"the row needs media: it has a part of type {shown(kind)}"
            raise BadRow(problem, "Only text is trained on, so remove the row")
        if kind not in (*_TEXT_PARTS, *_REASONING) and _ROLES.get(kind) != _CALL:
            raise BadRow(f"{message} has a part of type {shown(kind)}", "Keep only text")
        keys = tuple(dict.fromkeys((*_TEXT, kind)))
        has_text = any(key in part for key in keys)
        value = _take(part, keys, what)
        if _ROLES.get(kind) == _CALL and not has_text:  # The part's own keys are the call's.
            return kind, part, masks
        self._leave(part, "a part")
        if _ROLES.get(kind) == _CALL:
            return kind, json_object(value, what), masks
        return kind, text_of("" if has_text and value is None else value, what), masks

    def _call(self, item: Any, message: str) -> ToolCall:
        what = f"a tool call in {message}"
        call = fields_of(item, what)
        call |= fields_of(call.pop("function", {}), what)
        name = text_of(call.pop("name", None), f"the name of {what}")
        arguments = _take(call, ("arguments", "parameters", "args", "input"), what)
        identifier = text_of(call.pop("id", ""), f"the id of {what}")
        self._leave({k: v for k, v in call.items() if k not in ("type", "index")}, "a tool call")
        return ToolCall(name, json_object(arguments, f'"arguments" in {message}'), identifier)

    def _leave(self, fields: dict[str, Any], where: str) -> None:
        self.unread += [f"{key[:40]} (in {where})" for key in filled_keys(fields)]


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Tool definitions in OpenAI's `{"type": "function", ...}` form, which templates expect."""
    tools = [json_object(tool, "a tool") for tool in list_of(value, '"tools"')]
    return tuple(t if "function" in t else {"type": "function", "function": t} for t in tools)


def _spoken(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """An item is one message, or an exchange in ms-swift's form."""
    if {"human", "assistant"} <= fields.keys() and not {"role", "from"} & fields.keys():
        yield {"role": "user", "content": fields.pop("human")}
        fields |= {"role": "assistant", "content": fields.pop("assistant")}
    yield fields


def _role(fields: dict[str, Any], what: str) -> str:
    written = _take(fields, ("role", "from"), what)
    if isinstance(written, str) and (role := _ROLES.get(Record.key(written))):
        return role
    problem = "has no role" if written is None else f"has the role {shown(written)}"
    raise BadRow(f"{what} {problem}", "Use system, user, assistant or tool")


def _masks(fields: dict[str, Any], what: str) -> set[bool]:
    """What each of its mask keys says: True puts it in the loss."""
    if other := next((key for key in filled_keys(fields) if key in _OTHER_MASKS), None):
        raise BadRow(f'{what} has "{other}", a mask that cannot be applied', _WHOLE)
    found = {key: fields.pop(key) for key in _MASKS if key in fields}
    for key, value in found.items():
        if value not in (0, 1):
            raise BadRow(f"{what} has the {key} {shown(value)}", "Use 0 or 1")
    return {value == _MASKS[key] for key, value in found.items()}


def _joined(turn: Message, calling: Message, what: str) -> Message:
    if turn.trained != calling.trained:
        raise BadRow(f"{what} is in one turn with the message before it, and has another weight")
    reasoning, calls = turn.reasoning + calling.reasoning, turn.tool_calls + calling.tool_calls
    return replace(turn, reasoning=reasoning, tool_calls=calls)


def _numbered(message: Message, before: list[Message]) -> Message:
    """Gives an id to each call that has none. Mistral's templates insist on nine characters."""
    if not message.tool_calls:
        return message
    calls = (
        replace(call, id=call.id or f"call{len(before) + 1:03}{at:02}")
        for at, call in enumerate(message.tool_calls)
    )
    return replace(message, tool_calls=tuple(calls))


def _answered(fields: dict[str, Any], waiting: list[ToolCall]) -> ToolCall:
    """The call that a result names by its id or its tool, or else the first that has no result."""
    for key, attribute in (("tool_call_id", "id"), ("name", "name")):
        if named := [call for call in waiting if getattr(call, attribute) == fields.get(key)]:
            waiting = named
            del fields[key]
    return waiting[0]


def _take(fields: dict[str, Any], keys: tuple[str, ...], what: str) -> Any:
    """Removes the keys, which are spellings of one field, and returns that field's value."""
    found = {key: value for key in keys if (value := fields.pop(key, "")) != ""}
    first = next(iter(found), "")
    if other := next((key for key in found if found[key] != found[first]), None):
        raise BadRow(f'{what} has both "{first}" and "{other}"', "Remove one")
    return found.get(first)
