"""A parsed script: the parts of a word, and the statements."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool
    line: int


@dataclass(frozen=True)
class Parameter:
    """`$name`, or `${prefix name [index] operator operand / second}`."""

    name: str
    quoted: bool
    line: int
    prefix: str = ""
    index: Word | None = None
    operator: str = ""
    operand: Word = ()
    second: Word | None = None


@dataclass(frozen=True)
class Substitution:
    body: Node
    quoted: bool
    line: int
    program: str  # For messages, which never quote the arguments: they may hold a secret.


@dataclass(frozen=True)
class Arithmetic:
    expression: Word
    quoted: bool
    line: int


@dataclass(frozen=True)
class Gap:
    """`<a placeholder>` without quotes, or a form that we do not evaluate."""

    what: str
    line: int
    is_placeholder: bool = False


Part = Text | Parameter | Substitution | Arithmetic | Gap
Word = tuple[Part, ...]


@dataclass(frozen=True)
class Assignment:
    name: str
    index: Word | None
    appends: bool
    value: Word | list[tuple[Word | None, Word]]  # An array's items may have keys.
    line: int


@dataclass
class Command:
    line: int
    assignments: list[Assignment] = field(default_factory=list)
    words: list[Word | Assignment] = field(default_factory=list)  # As in `export A=1`.
    redirects: list[tuple[str, Word]] = field(default_factory=list)


@dataclass(frozen=True)
class Test:
    """`[[ … ]]`."""

    line: int
    words: list[Word]


@dataclass(frozen=True)
class Calculation:
    """`(( … ))`."""

    line: int
    expression: Word


@dataclass(frozen=True)
class Group:
    line: int
    kind: str  # "sequence", "subshell", "pipeline", "!", "&&" or "||".
    members: list[Node]


@dataclass(frozen=True)
class If:
    line: int
    condition: Node
    then: Node
    otherwise: Node


@dataclass(frozen=True)
class While:
    line: int
    condition: Node
    body: Node
    step: Node | None = None


@dataclass(frozen=True)
class For:
    line: int
    name: str
    words: list[Word]
    body: Node


@dataclass(frozen=True)
class Case:
    line: int
    subject: Word
    items: list[tuple[list[Word], Node, str]]  # Patterns, body, and `;;`, `;&` or `;;&`.


@dataclass(frozen=True)
class Function:
    line: int
    name: str
    body: Node


Node = Command | Test | Calculation | Group | If | While | For | Case | Function


def literal(word: Word | None) -> str | None:
    """The word's text, if it is a single piece with no quotes or expansions."""
    if word and len(word) == 1 and isinstance(word[0], Text) and not word[0].quoted:
        return word[0].text
    return None
