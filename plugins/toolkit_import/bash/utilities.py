"""What a few commands print, where that follows from their arguments and input alone."""

import posixpath
import re
from collections.abc import Callable

from toolkit_import.bash.arithmetic import Calculator, Incalculable
from toolkit_import.bash.patterns import with_ranges
from toolkit_import.bash.words import unescaped

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,8}")


def _echo(words: list[str], _: str | None) -> str | None:
    options = ""
    while words and re.fullmatch("-[neE]+", words[0]):
        options, words = options + words[0], words[1:]
    text = " ".join(words) + "\n" * ("n" not in options)
    return None if "e" in options and "\\" in text else text


def _printf(words: list[str], _: str | None) -> str | None:
    form = unescaped(words[0]) if words and not words[0].startswith("-") else None
    if form is None or "%" in re.sub(r"%(%|-?\d{0,2}[sd])", "", form):
        return None
    slots, values, text = re.findall(r"%(?:%|-?\d*([sd]))", form), words[1:], ""
    slots = [slot for slot in slots if slot]
    while True:
        some, values = values[: len(slots)], values[len(slots) :]
        pairs = [*zip(slots, some + [""] * len(slots), strict=False)]
        if any(slot == "d" and not _INTEGER.fullmatch(value) for slot, value in pairs):
            return None
        text += form % tuple(int(value) if slot == "d" else value for slot, value in pairs)
        if not (values and slots):
            return text


def _characters(text: str) -> str | None:
    plain = unescaped(with_ranges(text))
    if plain is None or "[" in plain or not plain.isascii():
        return None
    return re.sub("(.)-(.)", lambda m: "".join(map(chr, range(ord(m[1]), ord(m[2]) + 1))), plain)


def _tr(words: list[str], text: str | None) -> str | None:
    if len(words) != 2 or text is None:
        return None
    old, new = map(_characters, words)
    if words[0] == "-d" and new:
        return text.translate(dict.fromkeys(map(ord, new)))
    if not (old and new) or re.match("-.", words[0]):
        return None
    return text.translate(str.maketrans(old, new.ljust(len(old), new[-1])[: len(old)]))


def _expr(words: list[str], _: str | None) -> str | None:
    numbers, signs = words[::2], words[1::2]
    if not (all(map(_INTEGER.fullmatch, numbers)) and {*signs} <= {*"+-*/%"} and len(words) % 2):
        return None
    try:
        return f"{Calculator(' '.join(words), lambda *_: 0, lambda *_: None).result()}\n"
    except Incalculable:
        return None


def _seq(words: list[str], _: str | None) -> str | None:
    separator = "\n"
    if words and words[0].startswith("-s"):
        separator, *words = [words[0][2:], *words[1:]] if words[0][2:] else words[1:] or [""]
    if not (1 <= len(words) <= 3 and all(map(_INTEGER.fullmatch, words))):
        return None
    first, last = int(words[0]) if words[1:] else 1, int(words[-1])
    step = int(words[1]) if words[2:] else 1
    if not step or len(items := range(first, last + (1 if step > 0 else -1), step)) > 10_000:
        return None
    return separator.join(map(str, items)) + "\n" * bool(items)


def _basename(words: list[str], _: str | None) -> str | None:
    if len(words) not in (1, 2) or words[0].startswith("-"):
        return None
    name = posixpath.basename(words[0].rstrip("/")) or words[0][:1]
    return (name.removesuffix("".join(words[1:])) or name) + "\n"


def _dirname(words: list[str], _: str | None) -> str | None:
    words = words[words[:1] == ["--"] :]
    if len(words) != 1 or words[0].startswith("-"):
        return None
    parent = posixpath.dirname(words[0].rstrip("/")).rstrip("/")
    return (parent or ("/" if words[0].startswith("/") else ".")) + "\n"


# Each takes the arguments and the input, and returns None for a form that it does not know.
UTILITIES: dict[str, Callable[[list[str], str | None], str | None]] = {
    "echo": _echo,
    "printf": _printf,
    "tr": _tr,
    "expr": _expr,
    "seq": _seq,
    "basename": _basename,
    "dirname": _dirname,
}
