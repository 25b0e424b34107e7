"""Reads one word by bash's rules: quotes, backslashes and each kind of `$`."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left

from toolkit_import.bash.nodes import (
    Arithmetic,
    Gap,
    Node,
    Parameter,
    Part,
    Substitution,
    Text,
    Word,
)

ENDS = " \t\n;&|()<>"
# `<in >out` is two redirections, so a placeholder has no space before its `>`.
PLACEHOLDER = re.compile(r"<[^\W\d](?:[\w ,./'-]{0,120}[\w.])?>")
_ESCAPES = dict(zip("abefnrtv\\'\"", "\a\b\x1b\f\n\r\t\v\\'\"", strict=True))
_PLAIN = re.compile(r"[\w.,=+*@%^-]+")


class BadSyntax(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def unescaped(text: str) -> str | None:
    """As in `$'…'`. None if it has an escape by number, or another rare one."""
    if not {*re.findall(r"\\(.)", text, re.S)} <= _ESCAPES.keys():
        return None
    return re.sub(r"\\(.)", lambda found: _ESCAPES[found[1]], text)


class WordReader(ABC):
    def __init__(self, text: str, line: int | None) -> None:
        """All of the text counts as `line`, if that is given: it came from `eval` or `source`."""
        self.text, self.at, self._line = text, 0, line
        self._newlines = [found.start() for found in re.finditer("\n", text)]

    @abstractmethod
    def statements(self, nested: bool = False) -> Node:
        """Up to the end of the text or, if `nested`, to the `)` that closes a substitution."""

    @property
    def line(self) -> int:
        return self._line or bisect_left(self._newlines, self.at) + 1

    def peek(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        return re.compile(pattern).match(self.text, self.at)

    def take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := self.peek(pattern):
            self.at = found.end()
        return found

    def expect(self, closer: str, line: int, opener: str) -> None:
        if not self.take(re.escape(closer)):
            raise BadSyntax(line, f"{opener} has no closing {closer}")

    def word(self, ends: str = ENDS, quoted: bool = False, pair: str = "") -> Word:
        """Up to a character of `ends` that is outside quotes, and outside any brackets `pair`."""
        parts: list[Part] = []
        depth = 0
        while self.at < len(self.text):
            char, line = self.text[self.at], self.line
            if ends == ENDS and (found := self.take(PLACEHOLDER)):
                parts.append(Gap(found[0][1:-1], line, is_placeholder=True))
            elif ends == ENDS and self.take(r"[<>]\("):
                self.statements(nested=True)
                parts.append(Gap("a process substitution", line))
            elif char in ends and not depth:
                break
            elif found := self.take(r"(?s)\\(.?)"):
                if found[1] not in ("\n", ""):
                    stays = quoted and found[1] not in '$`"\\' + "}" * ("}" in ends)
                    parts.append(Text(found[0] if stays else found[1], True, line))
            elif not quoted and self.take("'"):
                parts.append(Text(self._through("[^']*", "'", line), True, line))
            elif not quoted and self.take(r"\$'"):
                text = unescaped(self._through(r"(?s)(?:[^'\\]|\\.)*", "'", line))
                parts.append(Gap("$'…'", line) if text is None else Text(text, True, line))
            elif self.take('"' if quoted else r'\$?"'):
                parts += self.word('"', quoted=True) or [Text("", True, line)]
                self.expect('"', line, "a quote")
            elif self.take("`"):
                text = self._through(r"(?s)(?:[^`\\]|\\.)*", "`", line)
                text = re.sub(r'\\([$`\\"])' if quoted else r"\\([$`\\])", r"\1", text)
                body = type(self)(text, line).statements()
                parts.append(Substitution(body, quoted, line, _program(text)))
            elif char == "$" and (part := self._dollar(quoted)):
                parts.append(part)
            else:
                depth += (char == pair[:1]) - (char == pair[1:])
                text = (self.take(_PLAIN) or self.take("(?s).") or [""])[0]
                last = parts[-1] if parts else None
                if isinstance(last, Text) and (last.quoted, last.line) == (quoted, line):
                    parts[-1] = Text(last.text + text, quoted, line)
                else:
                    parts.append(Text(text, quoted, line))
        return tuple(parts)

    def expression(self, line: int) -> Word:
        """What follows `((`."""
        inner = self.word(")", quoted=True, pair="()")
        self.expect("))", line, "((")
        return inner

    def subscript(self) -> Word | None:
        line = self.line
        if not self.take(r"\["):
            return None
        index = self.word("]", pair="[]")
        self.expect("]", line, "[")
        return index

    def _through(self, pattern: str, closer: str, line: int) -> str:
        found = self.take(pattern)
        self.expect(closer, line, "a quote")
        return found[0] if found else ""

    def _dollar(self, quoted: bool) -> Part | None:
        line = self.line
        if self.take(r"\$\(\("):
            return Arithmetic(self.expression(line), quoted, line)
        if self.peek(r"\$\["):
            self.at += 1
            return Arithmetic(self.subscript() or (), quoted, line)
        if self.take(r"\$\("):
            program = _program(self.text[self.at : self.at + 200])
            return Substitution(self.statements(nested=True), quoted, line, program)
        if self.take(r"\$\{"):
            part = self._braced(quoted, line)
            self.expect("}", line, "${")
            return part
        found = self.take(r"(?a)\$([A-Za-z_]\w*|[\d@*#?$!-])")
        return Parameter(found[1], quoted, line) if found else None

    def _braced(self, quoted: bool, line: int) -> Part:
        head = self.take(r"(?a)([#!](?=[\w@*]))?([A-Za-z_]\w*|\d+|[@*#?$!-])")
        index = self.subscript()
        found = self.take(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|(?=\})")
        if not (head and found):
            self.word("}")
            return Gap("this form of ${…}", line)
        operator, second = found[0], None
        divider = "/" if operator.startswith("/") else ":" * (operator == ":")
        # Inside double quotes a default is quoted too, but a pattern is not.
        operand = self.word("}" + divider, quoted and operator.endswith((*"-=+?",)))
        if divider and self.take(divider):
            second = self.word("}")
        return Parameter(head[2], quoted, line, head[1] or "", index, operator, operand, second)


def _program(text: str) -> str:
    found = re.match(r"\s*([\w./-]+)(?![\w./=-])", text)
    return found[1] if found else ""
