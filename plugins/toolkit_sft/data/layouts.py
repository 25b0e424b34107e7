"""Detects which of a row's fields hold the conversation. Each row may have its own layout."""

import re
from dataclasses import dataclass, replace
from typing import Any

from toolkit.data import Record
from toolkit_sft.data import kinds
from toolkit_sft.data.conversation import (
    BadRow,
    Conversation,
    Document,
    Message,
    fields_of,
    filled_keys,
    json_object,
    list_of,
    text_of,
)
from toolkit_sft.data.messages import MessageReader, read_tools
from toolkit_sft.data.report import PRINTED_MESSAGES
from toolkit_sft.settings import Kind

TEXT = "text"
CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem")
ANSWERS = ("completion", "output", "answer", "response", "solution")
_SYSTEM = ("system", "system_prompt")
_ROLES = (*CONVERSATIONS, *PROMPTS, *ANSWERS, "input", "context")
_LABELS = ("label", "labels", "label_text", "target", "summary", "translation")
_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"\s*:.*\]\s*$', re.I | re.S)
_MESSAGES_AS_PYTHON = re.compile(
    r"\[\{('(role|from)': '\w+', '(content|value)': |'content': .*?, 'role': '\w+'\})", re.S
)
_NAME_THEM = "Name the right ones with --prompt-field and --completion-field"


@dataclass(frozen=True)
class Row:
    layout: str
    example: Conversation | Document
    unread: list[str]
    remarks: set[str]
    answer_length: int = 1
    """How many of the last messages the answer's field gave."""


@dataclass(frozen=True)
class Layouts:
    prompt_field: str | None = None
    completion_field: str | None = None
    reads_others: bool = False  # A recipe that extends this one may use ratings and media.
    text_field: str | None = None
    kind: Kind = "examples"
    input_separator: str = "\n\n"

    @property
    def columns(self) -> set[str]:
        """The column names by which a table's header row is recognized."""
        named = filter(None, (self.prompt_field, self.completion_field, self.text_field))
        answers = () if self.kind == "examples" else ("chosen", "rejected")
        return {*_ROLES, *_SYSTEM, "text", *answers, *map(Record.key, named)}

    def suited_to(self, first: Any) -> "Layouts":
        """For one source among several: only the named fields that its first row has."""
        keys = {*map(Record.key, first)} if isinstance(first, dict) else set()
        pair = {*map(Record.key, filter(None, (self.prompt_field, self.completion_field)))}
        if pair and pair <= keys:
            return replace(self, text_field=None)
        has_text = self.text_field and Record.key(self.text_field) in keys
        text = self.text_field if has_text else None
        return replace(self, prompt_field=None, completion_field=None, text_field=text)

    def read(self, value: Any) -> Row:
        if isinstance(value, Document):
            return Row(TEXT, value, [], set())
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {"messages": value}
        fields = fields_of(value, "the row")
        keys = [Record.key(name) for name in value]  # Including keys whose value is null.
        if key := self._text_key(fields, keys):
            return _document(fields, key)
        self._check_preference(fields)
        prompt, answer = self._choose(fields, keys)
        remarks = self.check_printed(fields, prompt, answer)
        if answer is None:
            items, context = list_of(fields.pop(prompt, None), f'"{prompt}"'), range(0)
            is_sharegpt = any(
                isinstance(item, dict) and "from" in map(Record.key, item) for item in items[:1]
            )
            layout = "sharegpt" if is_sharegpt else "messages"
        else:
            items, context = self._pair(fields, prompt, answer)
            layout = "alpaca" if (prompt, answer) == ("instruction", "output") else ""
            layout = layout or f"{prompt}/{answer}"
        reader = MessageReader(self.reads_others)
        messages = reader.read(items, context)
        answer_length = 1 if answer is None else len(messages) - reader.answer_start
        for key in _SYSTEM:
            if (system := text_of(fields.pop(key, ""), f'"{key}"')).strip():
                if not messages or messages[0].role != "system":
                    messages.insert(0, Message("system", system))
                elif messages[0].content != system:
                    raise BadRow("there are two system prompts", "Remove one")
        tools = read_tools(fields.pop("tools", None) or fields.pop("functions", None))
        options = json_object(fields.pop("chat_template_kwargs", None), '"chat_template_kwargs"')
        options = {name: option for name, option in options.items() if option is not None}
        kinds.check_thinking(options, messages)
        remarks |= reader.remarks
        if not self.reads_others:
            kinds.check_media(fields, messages)
            remarks |= kinds.check_rating(fields)
        _check_order(messages)
        unread = [*(key[:40] for key in filled_keys(fields)), *dict.fromkeys(reader.unread)]
        said = Conversation(tuple(messages), tools, options)
        return Row(layout, said, unread, remarks, answer_length)

    def check_printed(self, fields: dict[str, Any], *keys: str | None) -> set[str]:
        """pandas writes a list into a cell as Python prints it. An example may be about one."""
        for key in filter(None, keys):
            text = value.rstrip() if isinstance(value := fields.get(key), str) else ""
            if _MESSAGES_AS_PYTHON.match(text) and text.endswith("]"):
                if self.kind == "examples":
                    return {PRINTED_MESSAGES}
                problem = f'"{key}" holds messages as Python prints them, which is not JSON'
                fix = "Save the table as JSONL or Parquet, or put json.dumps in its cells"
                raise BadRow(problem, fix)
        return set()

    def _text_key(self, fields: dict[str, Any], keys: list[str]) -> str | None:
        """ "text" is raw text only if nothing suggests that it is half of an example."""
        if self.text_field:
            if (key := Record.key(self.text_field)) not in keys:
                problem = f'there is no "{self.text_field}" (the row has: {_listed(keys)})'
                raise BadRow(problem, "Name the right one with --text-field")
            return key
        if self.prompt_field or self.completion_field or "text" not in keys:
            return None
        is_half = {*filled_keys(fields)} & {*_ROLES, *_LABELS} or kinds.is_preference(fields)
        return None if is_half else "text"

    def _check_preference(self, fields: dict[str, Any]) -> None:
        """Preference data is read only if the user has named the answers to learn."""
        named = self.prompt_field and Record.key(self.prompt_field)
        if self.completion_field or not kinds.is_preference(fields):
            return
        if named and _is_whole(named, fields):
            return
        key = kinds.chosen_key(fields) or next(
            (key for key in (*ANSWERS, *CONVERSATIONS) if key in fields), "chosen"
        )
        is_whole = _is_whole(key, fields) and len(list_of(fields[key], f'"{key}"')) > 1
        flag = "--prompt-field" if is_whole else "--completion-field"
        raise BadRow(
            "this is preference data, with a chosen and a rejected answer",
            f"Use the recipe lora-dpo. To train on the chosen answers alone, pass {flag} {key}",
        )

    def _choose(self, fields: dict[str, Any], keys: list[str]) -> tuple[str, str | None]:
        """The keys of the prompt and the answer, or of a whole conversation and None."""
        prompt, answer = _named(self.prompt_field, keys), _named(self.completion_field, keys)
        if prompt and not answer and _is_whole(prompt, fields):
            return prompt, None
        whole = None if prompt else _the_one(CONVERSATIONS, fields, keys, "conversation")
        answer = answer or _the_one(ANSWERS, fields, keys, "answer")
        prompt = prompt or _the_one(PROMPTS, fields, keys, "prompt")
        prompt = prompt or next(
            (k for k in ("input", "context") if k in keys and k != answer), None
        )
        if whole and _is_filled(fields, whole):
            if not _is_filled(fields, answer):
                return whole, None
            if _is_filled(fields, prompt):
                problem = f'"{whole}" and "{prompt}" with "{answer}" could each be the example'
                raise BadRow(problem, f"Pass --prompt-field {whole}, or --prompt-field {prompt}")
            # A conversation that ends with its reply, beside a label such as the final answer.
            return (whole, None) if _is_whole(whole, fields) else (whole, answer)
        if prompt and answer:
            return prompt, answer
        if whole:
            return whole, None
        raise _no_layout(fields, keys)

    def _pair(self, fields: dict[str, Any], prompt: str, answer: str) -> tuple[list[Any], range]:
        """The messages, and which of them are the prompt's. Alpaca's history is trained on."""
        if prompt == answer:
            raise BadRow(f'"{prompt}" is both the prompt and the answer', _NAME_THEM)
        asked, answered = fields.pop(prompt, None), fields.pop(answer, None)
        if isinstance(answered, dict) and {"role", "from"} & {*map(Record.key, answered)}:
            answered = [answered]
        if holds_messages(prompt, asked):
            asked = list_of(asked, f'"{prompt}"')
            if holds_messages(answer, answered):
                answered = list_of(answered, f'"{answer}"')
        items: list[Any] = []
        for exchange in list_of(fields.pop("history", None), '"history"'):
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise BadRow('"history" is not a list of [prompt, answer] pairs')
            items += [
                _said("user", exchange[0], "history"),
                _said("assistant", exchange[1], "history"),
            ]
        start = len(items)
        if _is_messages(asked):
            items += asked
        else:
            if not self.prompt_field:
                asked = _with_extras(fields, prompt, asked, self.input_separator)
            items.append(_said("user", asked, prompt))
        if not _is_messages(answered):
            answered = [_said("assistant", answered, answer)]
        elif answered[: len(items)] == items:  # The answer repeats its prompt.
            answered = answered[len(items) :]
        return items + answered, range(start, len(items))


def _document(fields: dict[str, Any], key: str) -> Row:
    text = text_of(fields.pop(key, ""), f'"{key}"')
    remarks = kinds.check_rating(fields)
    return Row(TEXT, Document(text), [name[:40] for name in filled_keys(fields)], remarks)


def _with_extras(fields: dict[str, Any], prompt: str, asked: Any, separator: str) -> Any:
    """A context goes before a question, and Alpaca's input after its instruction."""
    before, after = (text_of(fields.pop(key, ""), f'"{key}"') for key in ("context", "input"))
    text = "" if asked is None and after else text_of(asked, f'"{prompt}"')
    text = "\n\n".join(filter(str.strip, (before, text)))
    return separator.join(filter(str.strip, (text, after)))


def _named(name: str | None, keys: list[str]) -> str | None:
    if name is not None and Record.key(name) not in keys:
        raise BadRow(f'there is no "{name}" (the row has: {_listed(keys)})', _NAME_THEM)
    return name and Record.key(name)


def _the_one(
    known: tuple[str, ...], fields: dict[str, Any], keys: list[str], what: str
) -> str | None:
    filled = [key for key in known if _is_filled(fields, key)]
    if others := [key for key in filled if fields[key] != fields[filled[0]]]:
        raise BadRow(f'"{filled[0]}" and "{others[0]}" could each be the {what}', _NAME_THEM)
    return next(iter(filled or [key for key in known if key in keys]), None)


def _is_filled(fields: dict[str, Any], key: str | None) -> bool:
    return fields.get(key or "", "") not in ("", [])


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def holds_messages(key: str, value: Any) -> bool:
    """As a list, or as the JSON text that a table's cell has in its place."""
    as_text = isinstance(value, str) and _MESSAGES_AS_TEXT.match(value)
    return key in CONVERSATIONS or _is_messages(value) or bool(as_text)


def _is_whole(key: str, fields: dict[str, Any]) -> bool:
    """Whether the field holds messages that end with the assistant's."""
    value = list_of(fields.get(key), f'"{key}"') if holds_messages(key, fields.get(key)) else []
    reader = MessageReader(reads_others=True)  # Only the roles matter here.
    return _is_messages(value) and reader.read(value)[-1].role == "assistant"


def _said(role: str, value: Any, key: str) -> dict[str, str]:
    if not (text := text_of(value, f'"{key}"')).strip():
        raise BadRow(f'"{key}" is empty')
    return {"role": role, "content": text}


def _no_layout(fields: dict[str, Any], keys: list[str]) -> BadRow:
    problem = f"no prompt with an answer is found (the row has: {_listed(keys)})"
    if wrapped := next((key for key, value in fields.items() if _is_messages(value)), None):
        return BadRow(
            problem,
            f'If "{wrapped}" holds the rows, put each on its own line; '
            f"if it holds messages, name it with --prompt-field",
        )
    if "text" in fields:
        return BadRow(problem, f"{_NAME_THEM}. To train on the text alone, pass --text-field text")
    return BadRow(problem, _NAME_THEM)


def _check_order(messages: list[Message]) -> None:
    if not messages:
        raise BadRow("there are no messages")
    if messages[-1].role != "assistant":
        problem = f'the last message is from "{messages[-1].role}", so there is nothing to learn'
        raise BadRow(problem, "Add the assistant's reply")
    if messages[0].role == "assistant":
        raise BadRow('the first message is from "assistant", so it has no prompt', "Add one")
    if not any(message.role == "assistant" and message.trained for message in messages):
        raise BadRow("every reply has a weight of 0, so there is nothing to learn")


def _listed(keys: list[str]) -> str:
    return ", ".join(key[:40] for key in keys[:10]) or "nothing"
