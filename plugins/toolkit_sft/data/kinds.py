"""Recognizes rows that are not examples to imitate: preferences, rated answers and media."""

import re
from typing import Any

from toolkit_sft.data.conversation import BadRow, Message, filled_keys, shown
from toolkit_sft.data.report import ZERO_LABEL

_OF_AN_ANSWER = r"(_(response|messages|answer|completion|output))?"
_REJECTED = re.compile(rf"rejected{_OF_AN_ANSWER}|response_k|non_preferred_output")
_CHOSEN = re.compile(rf"chosen{_OF_AN_ANSWER}|response_j|preferred_output")
RATINGS = ("label", "kto_tag")
_ZEROS = ("0", "0.0", "-1", "-1.0")
_MEDIA_KEY = re.compile(r"(image|img|video|audio)s?(_(url|path|file)s?)?")
_SUFFIX = r"\.(jpe?g|png|gif|webp|bmp|tiff?|mp[34]|avi|mov|mkv|webm|wav|flac|ogg|m4a)\b"
# A file, a URL or base64. The name of a container's image is none of these.
_MEDIA_VALUE = re.compile(rf"{_SUFFIX}|^(https?|data):|^[\w+/]{{200}}", re.I)
_THOUGHT = re.compile(r"\A\s*<think>(?!\s*</think>)")
_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)")
_INLINE = re.compile(rf"<(img|video|audio)>[^<>\s]{{1,2000}}{_SUFFIX}</\1>", re.I)


def is_preference(fields: dict[str, Any]) -> bool:
    """Not if `messages` repeats the chosen answer: such a row is published for both uses."""
    is_both = "chosen" in fields and fields["chosen"] == fields.get("messages")
    return rejected_key(fields) is not None and not is_both


def rejected_key(fields: dict[str, Any]) -> str | None:
    answers = (key for key in filled_keys(fields) if not isinstance(fields[key], bool))
    return next(filter(_REJECTED.fullmatch, answers), None)


def chosen_key(fields: dict[str, Any]) -> str | None:
    return next(filter(_CHOSEN.fullmatch, filled_keys(fields)), None)


def check_rating(unused: dict[str, Any]) -> set[str]:
    """Refuses an answer that is marked as bad. A 0 may be a class instead, so it is a remark."""
    if str(unused.get("weight")).strip() in ("0", "0.0"):
        raise BadRow('a "weight" of 0 leaves the row out of training', "Remove the row")
    ratings = {key: str(unused[key]).strip().lower() for key in RATINGS if key in unused}
    for key, rating in ratings.items():
        if rating == "false":
            problem = f'this is rated data, and "{key}" marks the answer as bad'
            raise BadRow(
                problem,
                "Fine-tuning imitates every answer, so use the recipe lora-kto, or remove the row",
            )
        if rating == "true":
            del unused[key]
    return {ZERO_LABEL for rating in ratings.values() if rating in _ZEROS}


def rating_of(key: str, value: Any) -> bool:
    if (rating := str(value).strip().lower()) not in ("true", "1", "1.0", "false", *_ZEROS):
        raise BadRow(
            f'"{key}" is {shown(value)}', "Use true for a good answer and false for a bad one"
        )
    return rating in ("true", "1", "1.0")


def check_media(unused: dict[str, Any], messages: list[Message]) -> None:
    fix = "Only text is trained on, so remove the row"
    asked = [message.content for message in messages if message.role == "user"]
    for key in filter(_MEDIA_KEY.fullmatch, filled_keys(unused)):
        items = unused[key] if isinstance(unused[key], list) else [unused[key]]
        if (is_placed := any(map(_PLACEHOLDER.search, asked))) or any(map(_is_medium, items)):
            otherwise = "" if is_placed else ", or that field if the text does not need it"
            raise BadRow(f'the row needs media: it has "{key}"', fix + otherwise)
    if tag := next(filter(None, map(_INLINE.search, asked)), None):
        raise BadRow(f"the row needs media: it names a file in <{tag[1]}>", fix)


def _is_medium(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MEDIA_VALUE.search(value))
    return isinstance(value, bytes | dict | list)


def check_thinking(options: dict[str, Any], messages: list[Message]) -> None:
    answers = (m for m in messages if m.role == "assistant" and m.trained)
    thinks = (m.reasoning.strip() or _THOUGHT.search(m.content) for m in answers)
    if options.get("enable_thinking") is False and any(thinks):
        raise BadRow("the row turns thinking off, and has reasoning", "Remove one of the two")
