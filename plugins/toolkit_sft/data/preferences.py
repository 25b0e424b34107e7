"""Reads a row of preference data: a chosen and a rejected answer, or one that is rated.

Each answer is put into a row of its own, which is then read as any example is.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from toolkit.data import Record
from toolkit_sft.data import kinds
from toolkit_sft.data.conversation import (
    BadRow,
    Conversation,
    Document,
    fields_of,
    filled_keys,
    list_of,
)
from toolkit_sft.data.layouts import ANSWERS, CONVERSATIONS, PROMPTS, Layouts, Row, holds_messages
from toolkit_sft.data.messages import MessageReader
from toolkit_sft.settings import Kind

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")  # In Anthropic's transcripts.
_ASKING = (*PROMPTS, "input", "context", *CONVERSATIONS)
_AS_EXAMPLES = "To fine-tune on examples, use the recipe qwen-lora-sft"


@dataclass(frozen=True)
class Preference:
    layout: str
    answers: list[Conversation]
    """Each after the same context, which is not trained on."""
    ratings: list[bool]
    unread: list[str]
    remarks: set[str]


def read(layouts: Layouts, value: Any) -> Preference:
    """A pair also serves as two rated answers."""
    if isinstance(value, Document):
        raise BadRow("raw text holds no preferences", _AS_EXAMPLES)
    fields = fields_of(value, "the row")
    if isinstance(request := fields.get("input"), dict):  # OpenAI's layout.
        del fields["input"]
        fields |= fields_of(request, '"input"')
    if rejected := kinds.rejected_key(fields):
        return _pair(layouts, fields, rejected)
    rating = next((key for key in kinds.RATINGS if key in fields), None)
    if rating and layouts.kind == "rated":
        return _rated(layouts, fields, rating)
    has = f"the row has: {', '.join(key[:40] for key in filled_keys(fields)[:10]) or 'nothing'}"
    if layouts.kind == "rated":
        raise BadRow(f"there is no rating ({has})", 'Add a "label" of true or false')
    fix = "For rated answers, use the recipe lora-kto" if rating else 'Add a "rejected"'
    raise BadRow(f"there is no rejected answer ({has})", fix)


def kind_of_rows(values: Sequence[Any]) -> Kind:
    """What most of them are. Labels of 0 and 1 may be classes, so only true and false rate."""
    rows = [
        {Record.key(k): v for k, v in row.items() if v is not None}
        for row in values
        if isinstance(row, dict)
    ]
    ratings = [str(row[key]).lower() for row in rows for key in kinds.RATINGS if key in row]
    if 2 * sum(map(kinds.is_preference, rows)) > len(values):
        return "pairs"
    is_rated = 2 * (ratings.count("true") + ratings.count("false")) > len(values)
    return "rated" if is_rated and "false" in ratings else "examples"


def _rated(layouts: Layouts, fields: dict[str, Any], key: str) -> Preference:
    is_good = kinds.rating_of(key, fields.pop(key))
    row = layouts.read(fields)
    if isinstance(said := row.example, Document):
        raise BadRow("raw text has no answer to rate", "Give a prompt and a completion")
    start = len(said.messages) - 1  # Of a whole conversation, the last reply is what is rated.
    if row.layout not in ("messages", "sharegpt"):
        start = max((at + 1 for at, m in enumerate(said.messages) if m.role == "user"), default=0)
    answer = _after_context(said, start)
    return Preference(f"{row.layout}, rated", [answer], [is_good], row.unread, row.remarks)


def _pair(layouts: Layouts, fields: dict[str, Any], rejected: str) -> Preference:
    named = layouts.completion_field and Record.key(layouts.completion_field)
    chosen = named or kinds.chosen_key(fields)
    if named and named not in fields:
        raise BadRow(f'there is no "{layouts.completion_field}"', "Check --completion-field")
    unread = [key for key in kinds.RATINGS if fields.pop(key, None) is not None]
    if chosen:
        answers = _with_explicit_prompt(layouts, fields, chosen, rejected)
        rows = [_with_answer(layouts, fields, *answer) for answer in answers.items()]
    else:  # In ms-swift's layout, an ordinary example has a rejected answer beside it.
        other = fields.pop(rejected)
        rows = [
            layouts.read(fields),
            _with_answer(layouts, _without_answer(fields), rejected, other),
        ]
    one, two = (row.example for row in rows)
    if isinstance(one, Document) or isinstance(two, Document):
        raise BadRow("there is no chosen answer", 'Add a "chosen"')
    pairs = zip(one.messages[:-1], two.messages[:-1], strict=False)
    start = len(
        [*takewhile(lambda pair: pair[0] == replace(pair[1], trained=pair[0].trained), pairs)]
    )
    if any(said.messages[start].role != "assistant" for said in (one, two)):
        problem = f"the chosen and the rejected conversation differ in message {start + 1}"
        raise BadRow(f"{problem}, which is not the assistant's", "Give both the same prompt")
    both = [_after_context(said, start) for said in (one, two)]
    unread = [*dict.fromkeys([*unread, *rows[0].unread, *rows[1].unread])]
    remarks = rows[0].remarks | rows[1].remarks
    return Preference(
        f"{chosen or rows[0].layout}/{rejected}", both, [True, False], unread, remarks
    )


def _with_explicit_prompt(layouts: Layouts, fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Takes the answers out of `fields`, and finds a prompt that is written into both strings."""
    answers = {key: fields.pop(key) for key in keys}
    texts = [
        text
        for key, text in answers.items()
        if isinstance(text, str) and not holds_messages(key, text)
    ]
    if len(texts) < 2:
        return answers
    prompt = fields.get("prompt", "")
    if isinstance(prompt, str) and all(_SPEAKER.match(prompt + text) for text in texts):
        fields.pop("prompt", None)
        return {k: _transcript(t if _SPEAKER.match(t) else prompt + t) for k, t in answers.items()}
    # Beside other text, a common start is more likely to be chance.
    if not (layouts.prompt_field or any(isinstance(v, str | list) for v in fields.values())):
        same = len([*takewhile(bool, map(str.__eq__, *texts))])
        cut = max(map(texts[0][:same].rfind, " \n")) + 1
        if texts[0][:cut].strip():
            fields["prompt"] = texts[0][:cut].rstrip()
            return {key: text[cut:] for key, text in answers.items()}
    return answers


def _transcript(text: str) -> list[dict[str, str]]:
    parts = _SPEAKER.split(text)[1:]
    return [
        {"role": r, "content": said.strip()}
        for r, said in zip(parts[::2], parts[1::2], strict=True)
    ]


def _with_answer(layouts: Layouts, fields: dict[str, Any], key: str, answer: Any) -> Row:
    if not holds_messages(key, answer):
        return _completed(layouts, fields, key, answer)
    items = list_of(answer, f'"{key}"')
    messages = MessageReader(reads_others=True).read(items)  # Only to see who speaks.
    if messages[0].role == "assistant":
        return _completed(layouts, fields, key, items)
    # A whole conversation. UltraFeedback repeats its prompt beside it.
    asking = {*_ASKING, Record.key(layouts.prompt_field or "prompt")}
    rest = {name: value for name, value in fields.items() if name not in asking | {*ANSWERS}}
    row = Layouts().read({**rest, "messages": items})
    said = {message.content.strip() for message in messages}
    for name in (name for name in filled_keys(fields) if name not in rest):
        if not holds_messages(name, fields[name]) and str(fields[name]).strip() not in said:
            row.unread.append(name)
    return row


def _completed(layouts: Layouts, fields: dict[str, Any], key: str, answer: Any) -> Row:
    prompt = _without_answer(fields) if any(name in fields for name in CONVERSATIONS) else fields
    return replace(layouts, completion_field=key).read({**prompt, key: answer})


def _without_answer(fields: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in fields.items() if key not in ANSWERS}
    for key in rest.keys() & {*CONVERSATIONS}:
        items = list_of(rest[key], f'"{key}"')
        if items and MessageReader(reads_others=True).read(items)[-1].role == "assistant":
            rest[key] = items[:-1]
    return rest


def _after_context(said: Conversation, start: int) -> Conversation:
    context, answer = said.messages[:start], said.messages[start:]
    if not any(message.role == "assistant" and message.trained for message in answer):
        raise BadRow("an answer has a weight of 0, so there is nothing to score")
    context = tuple(replace(m, trained=False) if m.role == "assistant" else m for m in context)
    return replace(said, messages=context + answer)
