"""`[ … ]` and `[[ … ]]`, whose result may be unknown."""

import operator
import re
from fnmatch import fnmatchcase

from toolkit_import.bash.expansion import Expander
from toolkit_import.bash.nodes import Text, Word, literal
from toolkit_import.bash.patterns import with_ranges
from toolkit_import.bash.state import MARK, Status, is_known

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {*_NUMERIC, "=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef"}


class _Malformed(Exception):
    pass


def negated(status: Status) -> Status:
    return None if status is None else not status


def single_brackets(shell: Expander, arguments: list[str], line: int) -> Status:
    words: list[Word] = [(Text(text, False, line),) for text in arguments]
    return _Condition(shell, words, line, double=False).result() if words else False


def double_brackets(shell: Expander, words: list[Word], line: int) -> Status:
    return _Condition(shell, words, line, double=True).result()


class _Condition:
    def __init__(self, shell: Expander, words: list[Word], line: int, double: bool) -> None:
        self._shell, self._words, self._line, self._double = shell, words[::-1], line, double

    def result(self) -> Status:
        try:
            status = self._either()
        except _Malformed:
            return None
        return None if self._words else status

    def _take(self, sign: str) -> bool:
        return bool(self._words and literal(self._words[-1]) == sign and self._words.pop())

    def _either(self) -> Status:
        found = [self._both()]
        while self._take("||" if self._double else "-o"):
            found.append(self._both())
        return True if True in found else None if None in found else False

    def _both(self) -> Status:
        found = [self._one()]
        while self._take("&&" if self._double else "-a"):
            found.append(self._one())
        return False if False in found else None if None in found else True

    def _text(self, word: Word) -> str:
        return self._shell.text(word) if self._double else literal(word) or ""

    def _one(self) -> Status:
        words = self._words
        if not words:
            raise _Malformed
        if len(words) > 2 and literal(words[-2]) in _BINARY:
            return self._compare(self._text(words.pop()), literal(words.pop()) or "", words.pop())
        if len(words) > 1 and self._take("!"):
            return negated(self._one())
        if len(words) > 1 and self._take("("):
            status = self._either()
            if not self._take(")"):
                raise _Malformed
            return status
        is_unary = len(words) > 1 and re.fullmatch("-[a-zA-Z]", literal(words[-1]) or "")
        sign = literal(words.pop()) if is_unary else "-n"
        text = self._text(words.pop())
        if sign == "-v" and self._shell.state.variables.get(text, 0) is None:
            return False
        filled = True if MARK.sub("", text) else None if text else False
        return filled if sign == "-n" else negated(filled) if sign == "-z" else None

    def _compare(self, left: str, sign: str, word: Word) -> Status:
        if sign in _NUMERIC:
            sides = [left, self._text(word)]
            if self._double:
                sides = [self._shell.calculate(side, self._line) for side in sides]
            if all(re.fullmatch(r"\s*[-+]?[0-9]{1,19}\s*", side) for side in sides):
                return _NUMERIC[sign](*map(int, sides))
            return None
        if not is_known(left) or sign not in ("=", "==", "!=", "=~"):
            return None
        if sign == "=~":
            return self._search(left, word)
        if not self._double:
            right = self._text(word)
            return (left == right) == (sign != "!=") if is_known(right) else None
        pattern = self._shell.pattern(word)
        return None if pattern is None else fnmatchcase(left, pattern) == (sign != "!=")

    def _search(self, text: str, word: Word) -> Status:
        shell = self._shell
        pieces = [*shell.pieces(word)]
        shell.set("BASH_REMATCH", shell.unsupported("$BASH_REMATCH", self._line), self._line)
        bare = "".join(with_ranges(piece) for piece, kind in pieces if kind != "quoted")
        # Python's expressions differ in these forms, or could search for ever.
        differs = re.search(r"\)[*+{]|\(\?|\\\w|\[\[|\[:|[*+?]{2}|--|&&|\|\||~~", bare)
        if differs or len(re.findall(r"[*+?{|]", bare)) > 4 or len(text) > 120:
            return None
        regex = "".join(re.escape(p) if kind == "quoted" else with_ranges(p) for p, kind in pieces)
        try:
            return bool(re.search(regex, text)) if is_known(regex) else None
        except (re.error, OverflowError):
            return None
