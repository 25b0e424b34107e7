"""A shell's variables, of which parts may be unknown.

An unknown part is one private-use character, which indexes `Unknowns`. It therefore passes through
concatenation, word splitting and arrays like any other text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from toolkit import blank
from toolkit_import.bash.nodes import Node
from toolkit_import.result import Kind

Value = str | tuple[str, ...] | dict[str, str] | None  # None is unset.
Status = bool | None  # Success, failure, or not known.

_FIRST, _LAST = 0xF0000, 0xFFFFD
MARK = re.compile(f"[{chr(_FIRST)}-{chr(_LAST)}]")


class TooMuch(Exception):
    """The script takes more steps or memory than any launcher."""


def is_known(*texts: str) -> bool:
    return not any(map(MARK.search, texts))


@dataclass(frozen=True)
class Unknown:
    what: str  # For the blank.
    line: int
    message: str
    kind: Kind = "unknown"


class Unknowns:
    def __init__(self) -> None:
        self._all: list[Unknown] = []
        self._marks: dict[Unknown, str] = {}

    def mark(self, what: str, line: int, message: str, kind: Kind = "unknown") -> str:
        if (unknown := Unknown(what, line, message, kind)) not in self._marks:
            if _FIRST + len(self._all) > _LAST:
                raise TooMuch
            self._marks[unknown] = chr(_FIRST + len(self._all))
            self._all.append(unknown)
        return self._marks[unknown]

    def derived(self, text: str) -> str:
        """For what is computed from `text`, which has an unknown part."""
        cause = min(self.within(text), key=lambda unknown: unknown.kind != "unknown")
        what = "a value computed from " + cause.what.removeprefix("a value computed from ")
        return self.mark(what, cause.line, cause.message, cause.kind)

    def within(self, text: str) -> list[Unknown]:
        return [self._all[ord(mark) - _FIRST] for mark in MARK.findall(text)]

    def as_blanks(self, text: str) -> str:
        return MARK.sub(lambda found: blank(self.within(found[0])[0].what), text)


@dataclass
class State:
    """What holds on one path through the script. A variable that is absent is inherited."""

    folder: str
    arguments: tuple[str, ...] = ()
    variables: dict[str, Value] = field(default_factory=dict)
    exported: dict[str, int] = field(default_factory=dict)  # With the line.
    functions: dict[str, Node | None] = field(default_factory=dict)  # None: its body is unknown.
    unread: tuple[int, str] | None = None  # The line and the name of code that may set anything.
    output: str | None = None  # What it has printed, inside `$(…)` or a pipeline.
    status: Status = True
    alive: bool = True  # False once this path has left by `exit`, `return`, `break` or `continue`.

    def copy(self) -> "State":
        return replace(
            self,
            variables={**self.variables},
            exported={**self.exported},
            functions={**self.functions},
        )


def merged(states: Sequence[State], unknowns: Unknowns, line: int, cause: str) -> State:
    """What holds whichever of the paths was taken. `cause` names what chooses among them."""
    first, *others = [state for state in states if state.alive] or states[:1]
    result = first.copy()

    def doubt(what: str) -> str:
        message = f"{what[0].upper()}{what[1:]} depends on {cause}, which only a run could decide."
        return unknowns.mark(what, line, message)

    for other in others:
        for name in {**result.variables, **other.variables}:
            ours, theirs = (state.variables.get(name, 0) for state in (result, other))
            if (name in result.exported) != (name in other.exported):
                result.variables[name] = doubt(f"${name}")
            elif ours != theirs:
                result.variables[name] = _common(ours, theirs, doubt(f"${name}"))
        for name in {**result.functions, **other.functions}:
            if result.functions.get(name) is not other.functions.get(name):
                result.functions[name] = None
        result.exported |= other.exported
        result.unread = result.unread or other.unread
        if result.folder != other.folder:
            result.folder = doubt("the working folder")
        if result.arguments != other.arguments:
            result.arguments = (doubt("the list of arguments"),)
        if result.output != other.output:
            result.output = doubt("the output")
        if result.status != other.status:
            result.status = None
    return result


def _common(ours: object, theirs: object, mark: str) -> Value:
    """Keeps the words that both start with, since a branch mostly appends flags."""
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return (*_shared(ours, theirs), mark)
    if isinstance(ours, str) and isinstance(theirs, str):
        shared = "".join(_shared(*(re.findall(r"\s+|\S+", text) for text in (ours, theirs))))
        return shared.removesuffix(mark) + mark
    return mark


def _shared(ours: Iterable[str], theirs: Iterable[str]) -> Iterable[str]:
    for one, other in zip(ours, theirs, strict=False):
        if one != other:
            return
        yield one
