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
    Message,
    fields_of,
    filled_keys,
    list_of,
)
from toolkit_sft.data.layouts import ANSWERS, CONVERSATIONS, PROMPTS, Layouts, Row, holds_messages
from toolkit_sft.data.messages import MessageReader
from toolkit_sft.data.report import KEPT_PROMPT, REPEATED_PROMPT
from toolkit_sft.settings import Kind

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")  # In Anthropic's transcripts.
_GAP = re.compile(r"(\r?\n){1,2}|\s")  # Any more is the answer's indentation.
_OPEN_TURN = {"role": "Assistant", "content": ""}
_ASKING = (*PROMPTS, "input", "context", *CONVERSATIONS)
_CONTEXT = (*_ASKING, "history", "tools")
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
    rating = next((key for key in kinds.RATINGS if key in fields), None)
    is_rated = rating and layouts.kind == "rated"
    if (rejected := kinds.rejected_key(fields)) and (kinds.chosen_key(fields) or not is_rated):
        return _pair(layouts, fields, rejected)
    if is_rated:
        return _rated(layouts, fields)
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


def _rated(layouts: Layouts, fields: dict[str, Any]) -> Preference:
    keys = [key for key in kinds.RATINGS if key in fields]
    is_good, *others = (kinds.rating_of(key, fields.pop(key)) for key in keys)
    if others not in ([], [is_good]):
        raise BadRow(f'"{keys[0]}" and "{keys[1]}" contradict each other', "Remove one")
    unread = [key for key in [kinds.rejected_key(fields)] if key and fields.pop(key) is not None]
    if (turns := _transcript(fields.get("prompt"))) and turns[-1] == _OPEN_TURN:
        fields["prompt"] = turns[:-1]
    row = layouts.read(fields)
    if isinstance(said := row.example, Document):
        raise BadRow("raw text has no answer to rate", "Give a prompt and a completion")
    start = len(said.messages) - row.answer_length
    answers, unread = [_after_context(said, start)], unread + row.unread
    return Preference(f"{row.layout}, rated", answers, [is_good], unread, row.remarks)


def _pair(layouts: Layouts, fields: dict[str, Any], rejected: str) -> Preference:
    named = layouts.completion_field and Record.key(layouts.completion_field)
    chosen = named or kinds.chosen_key(fields)
    if named and named not in fields:
        raise BadRow(f'there is no "{layouts.completion_field}"', "Check --completion-field")
    if (
        not chosen
        and "chosen" in fields
        and not {*filled_keys(fields)} & {*ANSWERS, *CONVERSATIONS}
    ):
        raise BadRow('"chosen" is empty')
    if named == rejected:
        problem = f'"{rejected}" is both the chosen and the rejected answer'
        raise BadRow(problem, "--completion-field names the chosen one")
    unread = [key for key in kinds.RATINGS if fields.pop(key, None) is not None]
    remarks = set[str]()
    if chosen:
        answers = {key: fields.pop(key) for key in (chosen, rejected)}
        if all(isinstance(a, str) and not holds_messages(key, a) for key, a in answers.items()):
            _refuse_indices(fields, answers)
            layouts.check_printed(answers, *answers)
            prompt = fields.get(Record.key(layouts.prompt_field or "prompt"))
            answers, remarks = _without_repeated_prompt(prompt, answers)
            if not remarks:
                fields, answers = _with_prompt_apart(layouts, fields, answers)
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
    remarks |= rows[0].remarks | rows[1].remarks
    return Preference(
        f"{chosen or rows[0].layout}/{rejected}", both, [True, False], unread, remarks
    )


def _refuse_indices(fields: dict[str, Any], answers: dict[str, str]) -> None:
    lists = (k for k, v in fields.items() if isinstance(v, list) and v[1:] and k not in _CONTEXT)
    if all(text.isdecimal() for text in answers.values()) and (key := next(lists, None)):
        problem = f'the answers are numbers, which look like indices into "{key[:40]}"'
        raise BadRow(problem, "Put the answers themselves there, or remove that list")


def _without_repeated_prompt(
    prompt: Any, answers: dict[str, str]
) -> tuple[dict[str, str], set[str]]:
    """The answers and a remark. A prompt that both start with is removed only as whole words."""
    is_text = isinstance(prompt, str) and prompt.strip() and not _transcript(prompt)
    if not is_text or not all(text.startswith(prompt) for text in answers.values()):
        return answers, set()
    rests = {key: text.removeprefix(prompt) for key, text in answers.items()}
    if not prompt[-1].isspace():
        gaps = {key: _GAP.match(rest) for key, rest in rests.items()}
        rests = {key: rests[key][gap.end() :] if gap else "" for key, gap in gaps.items()}
    if all(map(str.strip, rests.values())):
        return rests, {REPEATED_PROMPT}
    return answers, {KEPT_PROMPT}


def _with_prompt_apart(
    layouts: Layouts, fields: dict[str, Any], answers: dict[str, str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields and the answers, where two strings may have the prompt written into them."""
    prompt = fields.get("prompt", "")
    if not isinstance(prompt, str):
        return fields, answers
    whole = {key: _transcript(text) or _transcript(prompt + text) for key, text in answers.items()}
    if all(turns and turns[-1]["role"] == "Assistant" for turns in whole.values()):
        return {key: value for key, value in fields.items() if key != "prompt"}, whole
    # Beside other text, a common start is more likely to be chance.
    if not (layouts.prompt_field or any(isinstance(v, str | list) for v in fields.values())):
        first, second = map(str.rstrip, answers.values())
        same = len([*takewhile(bool, map(str.__eq__, first, second))])
        prompt = first[: max(map(first[:same].rfind, " \n")) + 1]
        rests = {key: text[len(prompt) :].lstrip() for key, text in answers.items()}
        if prompt.strip():
            return {**fields, "prompt": prompt.rstrip()}, rests
    return fields, answers


def _transcript(text: Any) -> list[dict[str, str]]:
    """Its turns, if it starts with one of Human's."""
    before, *parts = _SPEAKER.split(text) if isinstance(text, str) else [""]
    if before or parts[:1] != ["Human"]:
        return []
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": role, "content": said.strip()} for role, said in turns]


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
    said, unread = {message.content.strip() for message in messages}, []
    for name, value in ((k, v) for k, v in fields.items() if k in asking - {*ANSWERS}):
        if holds_messages(name, value):
            items = [*_not_repeated(name, list_of(value, f'"{name}"'), messages), *items]
        elif str(value).strip() not in (*said, ""):
            unread.append(name)
    unread += (name for name in filled_keys(fields) if name in ANSWERS)
    row = Layouts().read({**rest, "messages": items})
    return replace(row, unread=row.unread + unread)


def _not_repeated(key: str, prompt: list[Any], answer: list[Message]) -> list[Any]:
    """The messages of a prompt that go before this answer: all of them, or none."""
    asked, said = (
        [(m.role, m.content.strip(), m.tool_calls) for m in messages]
        for messages in (MessageReader(reads_others=True).read(prompt), answer)
    )
    if not asked:
        return []
    starts_anew = said[0][0] == "system"
    if starts_anew and asked[0][0] != "system":
        del said[0]
    is_open = asked[-1][0] != "assistant"
    if key in CONVERSATIONS and not is_open:  # Its last reply may be one of the answers.
        del asked[-1]
    elif asked == said and not is_open:
        raise BadRow(f'"{key}" holds an answer too', "Remove its last message")
    repeats_from = [asked[at:] == said[: len(asked) - at] for at in range(len(asked))]
    if any(repeats_from[:1]):
        return []
    starts_alike = (is_open or key in CONVERSATIONS) and asked[:1] == said[:1]
    if any(repeats_from) or starts_alike or starts_anew:
        problem = f'an answer repeats only some of the messages in "{key}"'
        raise BadRow(problem, "Repeat all of them, or none")
    return prompt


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
