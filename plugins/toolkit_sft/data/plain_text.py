"""Plain text in place of what a chat template cannot express, so that nothing is dropped."""

import json
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise
from typing import Any

from toolkit_sft.data.conversation import Conversation, Message

SYSTEM, LATER_SYSTEM, TOOLS, REASONING = "system", "later-system", "tools", "reasoning"
WARNINGS = {
    SYSTEM: "has no system role, so the system prompt starts the first user message",
    LATER_SYSTEM: "cannot place every system or developer message, so each after the first is "
    "joined to the system prompt or to a user message",
    TOOLS: "cannot express tools, so they are written as text in <tools>, <tool_call> and "
    "<tool_response> tags",
    REASONING: "cannot express reasoning, so it starts the answer, in <think> tags",
}


def features(conversation: Conversation) -> set[str]:
    messages = conversation.messages
    used = {
        SYSTEM: messages[0].role == "system",
        LATER_SYSTEM: any(message.role == "system" for message in messages[1:]),
        TOOLS: conversation.tools or any(m.tool_calls or m.role == "tool" for m in messages),
        REASONING: any(message.reasoning for message in messages),
    }
    return {feature for feature, present in used.items() if present}


def adapt(conversation: Conversation, lacks: Collection[str]) -> Conversation:
    messages, tools = list(conversation.messages), conversation.tools
    if TOOLS in lacks:
        messages = _with_tools_as_text(messages)
        if tools:
            listing = _tagged("tools", "\n".join(map(_json, tools)))
            system = messages.pop(0).content if messages[0].role == "system" else ""
            messages.insert(0, Message("system", _joined(system, listing)))
        tools = ()
    if LATER_SYSTEM in lacks:
        messages = _with_one_system(messages)
    if REASONING in lacks:
        messages = [
            replace(m, content=_joined(_tagged("think", m.reasoning), m.content), reasoning="")
            for m in messages
        ]
    if SYSTEM in lacks and messages[0].role == "system":
        system = messages.pop(0).content
        asked = messages.pop(0).content if messages[0].role == "user" else ""
        messages.insert(0, Message("user", _joined(system, asked)))
    return replace(conversation, messages=tuple(messages), tools=tools)


def _with_one_system(messages: list[Message]) -> list[Message]:
    written = messages[:1]
    for previous, message in pairwise(messages):
        last = written[-1]
        joins_last = message.role == "system" and last.role in ("system", "user")
        if joins_last or (previous.role == "system" and message.role == last.role == "user"):
            written[-1] = replace(last, content=_joined(last.content, message.content))
        else:
            written.append(replace(message, role="user") if message.role == "system" else message)
    return written


def _with_tools_as_text(messages: list[Message]) -> list[Message]:
    written: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message.role == "tool":
            # Consecutive results make one turn, since many templates need roles to alternate.
            earlier = written.pop().content if previous and previous.role == "tool" else ""
            result = f"<tool_response>\n{message.content}\n</tool_response>"
            written.append(Message("user", _joined(earlier, result)))
        else:
            calls = [{"name": c.name, "arguments": c.arguments} for c in message.tool_calls]
            content = _joined(message.content, *(_tagged("tool_call", _json(c)) for c in calls))
            written.append(replace(message, content=content, tool_calls=()))
    return written


def _tagged(tag: str, text: str) -> str:
    return text and f"<{tag}>\n{text.strip()}\n</{tag}>"


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
