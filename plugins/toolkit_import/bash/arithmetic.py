"""Bash's integer arithmetic."""

import operator
import re
from collections.abc import Callable

_TOKEN = re.compile(r"(?a)[\w#]+|\*\*|\+\+|--|&&|\|\||<<=?|>>=?|[-+*/%&|^<>=!]=|\S")
_NAME = re.compile(r"(?a)[A-Za-z_]\w*")
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=")
_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %", "**"]
_BINDING = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}


class Incalculable(Exception):
    """Its argument is the text at fault, if that has an unknown part."""


def quotient(a: int, b: int) -> int:
    if b == 0:
        raise Incalculable("")
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: int, b: int) -> int:
    if b < 0:
        raise Incalculable("")
    return pow(a, b, 2**64)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "||": lambda a, b: bool(a or b),
    "&&": lambda a, b: bool(a and b),
    "|": operator.or_,
    "^": operator.xor,
    "&": operator.and_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "<<": lambda a, b: a << (b % 64),
    ">>": lambda a, b: a >> (b % 64),
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": quotient,
    "%": lambda a, b: a - b * quotient(a, b),
    "**": _power,
}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


def assigned_names(text: str) -> list[str]:
    """The variables that an expression may change."""
    changes = re.search(r"\+\+|--|(?<![=!<>])=(?!=)|<<=|>>=", text)
    targets = r"(?a)\b([A-Za-z_]\w*)\s*(?:\[.*?\])?(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))"
    found = re.findall(targets, text) + re.findall(r"(?a)(?:\+\+|--)\s*([A-Za-z_]\w*)", text)
    return found if changes else []


class Calculator:
    """Evaluates as it parses. `live` is false in an operand that bash skips."""

    def __init__(
        self, text: str, read: Callable[[str, int], int], write: Callable[[str, str], None]
    ) -> None:
        self._tokens = ["", "", *reversed(_TOKEN.findall(text))]
        self._read, self._write = read, write

    def result(self) -> int:
        value = self._list(True) if self._tokens[-1] else 0
        self._expect("")
        return value

    def _take(self, *wanted: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in wanted else None

    def _expect(self, token: str) -> None:
        if self._take(token) is None:
            raise Incalculable("")

    def _list(self, live: bool) -> int:
        value = self._assignment(live)
        while self._take(","):
            value = self._assignment(live)
        return value

    def _assignment(self, live: bool) -> int:
        if _NAME.fullmatch(self._tokens[-1]) and self._tokens[-2] in _ASSIGNMENTS:
            name, sign = self._tokens.pop(), self._tokens.pop()[:-1]
            before = self._read(name, 0) if sign and live else 0
            value = self._assignment(live)
            if live:
                value = _wrapped(_BINARY[sign](before, value)) if sign else value
                self._write(name, str(value))
            return value
        value = self._binary(0, live)
        if not self._take("?"):
            return value
        yes = self._list(live and bool(value))
        self._expect(":")
        no = self._assignment(live and not value)
        return yes if value else no

    def _binary(self, level: int, live: bool) -> int:
        value = self._unary(live)
        while True:
            if self._tokens[-1] in ("++", "--"):  # As in 1--2.
                self._tokens += self._tokens.pop()
            if _BINDING.get(self._tokens[-1], -1) < level:
                return value
            sign = self._tokens.pop()
            skips = (sign == "&&" and not value) or (sign == "||" and bool(value))
            right = self._binary(_BINDING[sign] + (sign != "**"), live and not skips)
            value = _wrapped(_BINARY[sign](value, right)) if live else 0

    def _unary(self, live: bool) -> int:
        if not self._tokens[-1]:
            raise Incalculable("")
        token = self._tokens.pop()
        if token in ("++", "--"):
            if not _NAME.fullmatch(self._tokens[-1]):
                return self._unary(live)
            name = self._tokens.pop()
            return self._stepped(name, token) + int(token[0] + "1") if live else 0
        if token in _UNARY:
            return _wrapped(_UNARY[token](self._unary(live)))
        if token == "(":
            value = self._list(live)
            self._expect(")")
            return value
        if not _NAME.fullmatch(token):
            return _number(token)
        index = 0
        if self._take("["):
            index = self._list(live)
            self._expect("]")
        elif step := self._take("++", "--"):
            return self._stepped(token, step) if live else 0
        return self._read(token, index) if live else 0

    def _stepped(self, name: str, step: str) -> int:
        value = self._read(name, 0)
        self._write(name, str(value + int(step[0] + "1")))
        return value


def _number(token: str) -> int:
    base, _, digits = token.rpartition("#")
    usual = 16 if token[:2].lower() == "0x" else 8 if token[0] == "0" else 10
    try:
        if "_" in token or not token.isascii():
            raise ValueError
        return _wrapped(int(digits, int(base) if base else usual))
    except ValueError:
        raise Incalculable("") from None


def _wrapped(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
