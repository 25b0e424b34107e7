"""What reading a launcher or a config gives: the recipe, and an account of every flag or key."""

from dataclasses import dataclass, field
from typing import Any, Literal

from toolkit import blank
from toolkit_import.secrets import without_secrets

# "input" is an argument or a variable that a script expects. "script" is a doubt with no blank.
Kind = Literal["placeholder", "input", "unknown", "secret", "unsupported", "script"]
# The list in a recipe file that refuses a run until the user has deleted every item.
UNRESOLVED = "unresolved"


def has_blank(value: object) -> bool:
    return "<fill in: " in str(value)


def place(line: int) -> str:
    return f"line {line}: " if line else ""


def printable(text: str) -> str:
    """On one line, with nothing that would end a comment or steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@dataclass(frozen=True)
class Problem:
    """Something that the user must look at. `message` says what it is, and what to do."""

    line: int
    message: str
    kind: Kind = "unknown"


@dataclass(frozen=True)
class Note:
    """A flag or key that became no setting. `name` is as written, and may include its value."""

    line: int
    name: str
    reason: str


@dataclass
class Imported:
    """A reader fills this through the methods, which keep secrets out. Line 0 is the whole file.

    A file that cannot become a recipe at all raises `UserError` instead.
    """

    extends: str
    values: dict[str, Any] = field(default_factory=dict)
    argv: list[str] | None = None  # What a script gives its trainer.
    env: dict[str, str] = field(default_factory=dict)  # What a script exports.
    problems: list[Problem] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)  # The comment beside each value.
    no_effect: list[Note] = field(default_factory=list)
    unsupported: list[Note] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # For the top of the file, and the screen.

    @property
    def has_blanks(self) -> bool:
        return any(has_blank(value) for name, value in self.values.items() if name != UNRESOLVED)

    def set(self, setting: str, value: Any, origin: str) -> None:
        """`origin` reads like "line 12: --lr", or "Axolotl's default"."""
        self.values[setting] = without_secrets(value)
        self.origins[setting] = without_secrets(origin)

    def leave_blank(
        self, setting: str, line: int, what: str, message: str, kind: Kind = "unknown"
    ) -> None:
        """The value becomes `<fill in: what>`, which preflight refuses, and `message` a problem."""
        self.set(setting, blank(what), f"line {line}" if line else "not in the file")
        self.report(line, message, kind)

    def report(self, line: int, message: str, kind: Kind = "unknown") -> None:
        if (problem := Problem(line, without_secrets(message), kind)) not in self.problems:
            self.problems.append(problem)

    def remark(self, text: str) -> None:
        self.remarks.append(without_secrets(text))

    def ignore(self, line: int, name: str, reason: str) -> None:
        """For what has no effect on the result of training here."""
        self.no_effect.append(Note(line, without_secrets(name), reason))

    def reject(self, line: int, name: str, reason: str) -> None:
        """For what the recipe cannot do. It is a problem too, and a run is refused for it."""
        note = Note(line, without_secrets(name), without_secrets(reason))
        if note not in self.unsupported:
            self.unsupported.append(note)
        items = [
            f"{place(each.line)}{each.name}: {each.reason}"
            for each in sorted(self.unsupported, key=lambda each: each.line)
        ]
        self.values[UNRESOLVED] = [*map(printable, items)]
        self.origins[UNRESOLVED] = "Not supported. Delete an item to train without it."
        self.report(line, f"{name} is not supported: {reason}", "unsupported")

    def as_json(self) -> dict[str, Any]:
        problems = sorted(self.problems, key=lambda problem: problem.line)
        return {
            "extends": self.extends,
            "values": self.values,
            "argv": self.argv,
            "env": self.env,
            "problems": [{"line": each.line, "message": each.message} for each in problems],
        }
