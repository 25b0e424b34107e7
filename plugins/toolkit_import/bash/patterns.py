"""Bash's patterns: wildcards, the `${name#…}` family, and braces."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import pairwise

from toolkit_import.bash.nodes import Part, Text, Word
from toolkit_import.bash.state import TooMuch

_CLASSES = {
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:alpha:]": "a-zA-Z",
    "[:alnum:]": "a-zA-Z0-9",
    "[:space:]": " \t\n\r\f\v",
}
_MOST_ITEMS = 10_000
_LONGEST_SEARCH = 400  # Replacing by a wildcard tries every substring.


def with_ranges(text: str) -> str:
    """`[:digit:]` and its kin as ranges of characters."""
    return re.sub(r"\[:\w+:\]", lambda found: _CLASSES.get(found[0], found[0]), text)


def as_pattern(pieces: list[tuple[str, bool]]) -> str | None:
    """For `fnmatch`, from texts that are quoted or not. None for a form that it lacks."""
    pattern = ""
    for text, quoted in pieces:
        if not quoted and re.search(r"[@?*+!]\(|\\|\[:", text := with_ranges(text)):
            return None
        pattern += re.sub(r"[*?[]", r"[\g<0>]", text) if quoted else text.replace("[^", "[!")
    return pattern


def edited(text: str, operator: str, pattern: str, new: str) -> str | None:
    """`${text#pattern}`, `${text/pattern/new}` and the like. None if the search is too long."""
    if operator in ("/", "//") and not re.search(r"[*?[]", pattern):
        if len(new) * text.count(pattern) > 100 * _MOST_ITEMS:
            raise TooMuch
        return text.replace(pattern, new, 1 if operator == "/" else -1) if pattern else text
    if len(text) > (_LONGEST_SEARCH if operator in ("/", "//") else 5 * _LONGEST_SEARCH):
        return None
    cuts = range(len(text) + 1)
    if operator in ("#", "##", "/#"):
        ends = [end for end in cuts if fnmatchcase(text[:end], pattern)]
        return new + text[ends[0 if operator == "#" else -1] :] if ends else text
    if operator in ("%", "%%", "/%"):
        starts = [start for start in cuts if fnmatchcase(text[start:], pattern)]
        return text[: starts[-1 if operator == "%" else 0]] + new if starts else text
    if not text:
        return new * fnmatchcase("", pattern)
    done, at = "", 0
    while at < len(text):
        end = next((end for end in cuts[:at:-1] if fnmatchcase(text[at:end], pattern)), None)
        if end and operator == "/":
            return done + new + text[end:]
        done, at = (done + new, end) if end else (done + text[at], at + 1)
    return done


def brace_expanded(word: Word) -> list[Word]:
    """`a{1,2}` and `{1..4}`."""
    if not any(isinstance(p, Text) and not p.quoted and "{" in p.text for p in word):
        return [word]
    atoms: list[Part] = []
    for part in word:
        if isinstance(part, Text) and not part.quoted:
            atoms += [
                Text(text, False, part.line) for text in re.findall("[{,}]|[^{,}]+", part.text)
            ]
        else:
            atoms.append(part)
    if len(atoms) > _LONGEST_SEARCH:
        raise TooMuch
    words = []
    for each in _alternatives(tuple(atoms)):
        words.append(each)
        if len(words) > _MOST_ITEMS:
            raise TooMuch
    return words


def _alternatives(atoms: Word) -> Iterator[Word]:
    signs = [atom.text if isinstance(atom, Text) and not atom.quoted else "" for atom in atoms]
    for start in (at for at, sign in enumerate(signs) if sign == "{"):
        depth, cuts = 0, [start]
        for at in range(start, len(signs)):
            depth += (signs[at] == "{") - (signs[at] == "}")
            if depth == 0 or (depth == 1 and signs[at] == ","):
                cuts.append(at)
            if depth == 0:
                break
        choices = [atoms[a + 1 : b] for a, b in pairwise(cuts)]
        if len(choices) == 1:
            items = _range(signs[start + 1]) if len(choices[0]) == 1 else []
            choices = [(Text(item, False, atoms[start].line),) for item in items]
        if choices and depth == 0:
            for choice in choices:
                yield from _alternatives((*atoms[:start], *choice, *atoms[cuts[-1] + 1 :]))
            return
    yield atoms


def _range(text: str) -> list[str]:
    number = r"-?[0-9]{1,18}"
    found = re.fullmatch(rf"({number}|[a-zA-Z])\.\.({number}|[a-zA-Z])(?:\.\.({number}))?", text)
    if not found or found[1].isalpha() != found[2].isalpha():
        return []
    ends = found[1], found[2]
    first, last = (ord(end) if end.isalpha() else int(end) for end in ends)
    sign = 1 if first <= last else -1
    items = range(first, last + sign, sign * (abs(int(found[3] or 1)) or 1))
    if len(items) > _MOST_ITEMS:
        raise TooMuch
    width = max(map(len, ends)) if any(re.match(r"-?0\d", end) for end in ends) else 0
    return [chr(item) if ends[0].isalpha() else str(item).zfill(width) for item in items]
