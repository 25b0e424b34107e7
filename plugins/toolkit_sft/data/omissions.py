"""Finds the text that a chat template was given and did not write."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from toolkit_sft.data.conversation import BadRow, Conversation, Message

ANOTHER = "Pass another --chat-template"
_WORD = re.compile(r"\w+")
_PROSE_KEYS = ("name", "description", "enum")


def marked(messages: Sequence[Message], mark: str = "xPIECEx") -> tuple[Message, ...]:
    """The messages, with a distinct word that ends in `mark` in place of each piece of text.

    Real text, such as a tool's result "4", may also occur elsewhere and so hide its own loss.
    """
    return tuple(
        replace(
            message,
            content=message.content and f"x{at}c{mark}",
            reasoning=message.reasoning and f"x{at}r{mark}",
            tool_calls=tuple(
                replace(call, arguments={"key": f"x{at}a{number}{mark}"})
                for number, call in enumerate(message.tool_calls)
            ),
        )
        for at, message in enumerate(messages)
    )


def shape(conversation: Conversation) -> str:
    """Equal for conversations that `marked` makes alike."""
    messages = (
        f"{m.role[0]}{bool(m.content):d}{bool(m.reasoning):d}{m.trained:d}{len(m.tool_calls)}"
        for m in conversation.messages
    )
    return f"{''.join(messages)} {bool(conversation.tools)} {conversation.options}"


def check_answer(answer: Message, completion: str) -> None:
    written = "".join(completion.split())
    for part in (answer.reasoning, *re.split("</?think>", answer.content)):
        if "".join(part.split()) not in written:
            raise BadRow("the chat template drops a part of the answer", ANOTHER)
    if not all(_holds(completion, text) for text in _call_texts(answer)):
        if len(answer.tool_calls) == 1:
            raise BadRow("the chat template drops a part of a tool call", ANOTHER)
        fix = "Give each call a turn of its own, or pass another --chat-template"
        raise BadRow("the chat template drops one of a turn's tool calls", fix)


def lost_roles(context: Sequence[Message], prompt: str) -> Iterator[str]:
    """The roles of messages that lose text. Those up to the last trained turn were checked then."""
    for message in reversed(context):
        if message.role == "assistant" and message.trained:
            return
        texts = (message.content, message.reasoning, *_call_texts(message))
        if not all(_holds(prompt, text) for text in texts):
            yield message.role


def loses_definitions(conversation: Conversation, prompt: str) -> bool:
    """Only names, descriptions and choices count: templates translate the rest of a schema."""
    texts = (text for key, text in _strings([*conversation.tools]) if key in _PROSE_KEYS)
    return not all(_holds(prompt, text) for text in texts)


def _call_texts(message: Message) -> Iterator[str]:
    for call in message.tool_calls:
        yield from (call.name, *call.arguments, *(text for _, text in _strings(call.arguments)))


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string in a JSON value, with the nearest key above it."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, key)


def _holds(written: str, text: str) -> bool:
    """Word by word if need be, since a template may quote or escape the text."""
    if text.strip() in written:
        return True
    words = {*_WORD.findall(text)} - {*_WORD.findall(written)}
    return all(word in written or json.dumps(word)[1:-1] in written for word in words)
