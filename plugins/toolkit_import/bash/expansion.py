"""Turns words into values: variables, defaults, arithmetic, splitting, and assignment."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from toolkit_import.bash.arithmetic import Calculator, Incalculable, assigned_names
from toolkit_import.bash.nodes import (
    Arithmetic,
    Assignment,
    Gap,
    Parameter,
    Substitution,
    Text,
    Word,
    literal,
)
from toolkit_import.bash.patterns import as_pattern, brace_expanded, edited
from toolkit_import.bash.state import MARK, State, TooMuch, Unknowns, Value, is_known
from toolkit_import.placeholders import is_placeholder
from toolkit_import.secrets import is_secret

# Text, and whether it is "quoted", "bare", to be "split", or the "gap" between an array's items.
Piece = tuple[str, str]
_SET_BY_BASH = (
    *("$", "!", "?", "-", "_", "RANDOM", "SRANDOM", "SECONDS", "EPOCHSECONDS", "LINENO", "PPID"),
    *("BASHPID", "HOSTNAME", "UID", "EUID", "OSTYPE", "BASH_VERSION", "PIPESTATUS", "FUNCNAME"),
)
# With $PWD, all that is read from our own environment.
_PLACES, _SEARCH_PATHS = ("HOME", "CONDA_PREFIX"), ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_WILDCARD = re.compile(r"[*?]|/[^/[]*\[[^/[\]]+\]")
_LONGEST_VALUE = 300_000
_MOST_WORK = 10_000_000  # In characters. A step counts as 150.


class Expander(ABC):
    def __init__(self, script: str, folder: Path) -> None:
        self.script = script
        self.state = State(str(folder), variables={"IFS": " \t\n", "BASH_SOURCE": script})
        self.unknowns = Unknowns()
        self.has_arguments = False  # Whether `state.arguments` is a function's, or from `set`.
        self.exports_all = False
        self.needs_input = False  # If so, an empty default as in ${X:-} only guards a test.
        self.opaque: dict[str, str] = {}  # Variables with an attribute that we do not follow.
        self.assumed: dict[str, None] = {}  # Inherited variables whose default was taken.
        self.from_here: dict[str, None] = {}  # What was taken from this machine.
        self.activations: list[int] = []
        self.secrets: set[str] = set()
        self.placeholders: dict[str, tuple[str, int]] = {}  # The variable and line, by text.
        self.flag_lines: dict[str, int] = {}
        self._work = 0

    @abstractmethod
    def output_of(self, substitution: Substitution) -> str: ...

    def spend(self, size: int, cost: int = 1) -> None:
        self._work += size * cost
        if self._work > _MOST_WORK or size > _LONGEST_VALUE:
            raise TooMuch

    def unsupported(self, what: str, line: int) -> str:
        return self.unknowns.mark(what, line, f"The import does not evaluate {what}.")

    def changed_by_unread(self, name: str) -> str:
        assert self.state.unread
        line, code = self.state.unread
        return self.unknowns.mark(f"${name}", line, f"{code} may set ${name}, and was not read.")

    def activate(self, line: int) -> None:
        """A Python environment, or a vendor's libraries, changes only the search paths."""
        self.activations.append(line)
        for name in ("CONDA_PREFIX", *_SEARCH_PATHS):
            message = f"${name} depends on the environment that is activated here."
            self.state.variables.setdefault(name, self.unknowns.mark(f"${name}", line, message))

    def text(self, word: Word) -> str:
        """With no splitting, as on the right of `=`."""
        return "".join(text for text, _ in self.pieces(self._with_home(word, in_value=True)))

    def pattern(self, word: Word) -> str | None:
        pattern = as_pattern([(text, kind == "quoted") for text, kind in self.pieces(word)])
        return pattern if pattern is not None and is_known(pattern) else None

    def fields(self, word: Word) -> list[str]:
        """The arguments that one word of a command becomes."""
        line = word[0].line if word else 0
        words = (self._with_home(each) for each in brace_expanded(word))
        return [field for each in words for field in self._split([*self.pieces(each)], line)]

    def pieces(self, word: Word, bare: str = "bare") -> Iterator[Piece]:
        for part in word:
            if isinstance(part, Gap):
                message = f"<{part.what}> is a placeholder."
                if part.is_placeholder:
                    yield self.unknowns.mark(part.what, part.line, message, "placeholder"), "quoted"
                else:
                    yield self.unsupported(part.what, part.line), "quoted"
                continue
            kind = "quoted" if part.quoted else "split"
            if isinstance(part, Text):
                for flag in re.findall(r"(?<![\w-])--[\w.-]+", part.text):
                    self.flag_lines[flag] = part.line or self.flag_lines.get(flag, 0)
                found = [(part.text, kind if part.quoted else bare)]
            elif isinstance(part, Arithmetic):
                found = [(self.calculate(self.text(part.expression), part.line), kind)]
            elif isinstance(part, Substitution):
                found = [(self.output_of(part), kind)]
            else:
                found = self._parameter(part, kind)
            self.spend(sum(len(text) + 20 for text, _ in found))
            yield from found

    def calculate(self, expression: str, line: int) -> str:
        def result(text: str) -> int:
            self.spend(150 + 20 * len(text))
            if not is_known(text):
                raise Incalculable(text)
            return Calculator(text, read, lambda name, value: self.set(name, value, line)).result()

        def read(name: str, index: int) -> int:
            return result(self._element(self.get(name, line), str(index), line) or "")

        try:
            return str(result(expression))
        except Incalculable as error:
            if error.args[0]:
                mark = self.unknowns.derived(error.args[0])
            else:
                message = (
                    "Bash cannot calculate this: it takes only integers, and no division by 0."
                )
                mark = self.unknowns.mark("the result of $((…))", line, message)
            for name in assigned_names(expression):
                self.set(name, mark, line)
            return mark

    def get(self, name: str, line: int, has_default: bool = False) -> Value:
        """What the script is given from outside is unknown, unless it has a default for it."""
        state, mark = self.state, self.unknowns.mark
        if name in self.opaque or name in state.variables:
            return self.opaque.get(name) or state.variables[name]
        if name in ("@", "*"):
            return state.arguments
        if name == "#":
            return self._count(state.arguments)
        if name == "0":
            return self.script
        if name.isdigit():
            if self.has_arguments:
                return self._element(state.arguments, str(int(name[:9]) - 1), line)
            if not has_default:
                return mark(f"argument {name}", line, f"${name} is the script's argument.", "input")
        elif name == "?" and state.status:
            return "0"
        elif name in _SET_BY_BASH:
            return mark(f"${name}", line, f"${name} is only known when the script runs.")
        elif state.unread and name not in ("PWD", "HOME"):
            return self.changed_by_unread(name)
        elif name in ("PWD", *_SEARCH_PATHS) or (name in _PLACES and name in os.environ):
            self.from_here[f"${name}"] = None
            return state.folder if name == "PWD" else os.environ.get(name)
        elif not has_default:
            return mark(
                f"${name}", line, f"The script reads ${name}, and does not set it.", "input"
            )
        self.assumed[f"${name}"] = None
        return None

    def set(self, name: str, value: Value, line: int) -> None:
        self.spend(len(value or ""), cost=5)
        if isinstance(value, str) and is_placeholder(value):
            self.placeholders.setdefault(value, (name, line))
        elif isinstance(value, str) and is_secret(name, known := MARK.sub("", value)):
            self.secrets.add(known)
            message = f"${name} is a secret, so it was not copied."
            value = self.unknowns.mark(f"${name}, a secret", line, message, "secret")
        self.state.variables[name] = value
        if self.exports_all or name in self.state.exported:
            self.state.exported[name] = line

    def assign(self, assignment: Assignment) -> None:
        name, line, new = assignment.name, assignment.line, assignment.value
        if isinstance(new, list):
            self.set(name, self._array(assignment, new), line)
            return
        text, old = self.text(new), self.state.variables.get(name)
        if assignment.index is None and not isinstance(old, tuple | dict):
            before = self.get(name, line, has_default=True) if assignment.appends else None
            self.set(name, f"{before or ''}{text}", line)
            return
        key = "0" if assignment.index is None else self.text(assignment.index)
        old = self.get(name, line, has_default=True)
        if assignment.appends:
            text = (self._element(old, key, line) or "") + text
        self.set(name, self._with_item(old, key, text, line), line)

    def _array(self, assignment: Assignment, items: list[tuple[Word | None, Word]]) -> Value:
        name, line = assignment.name, assignment.line
        value: Value = {} if isinstance(self.state.variables.get(name), dict) else ()
        if assignment.appends:
            value = self.get(name, line, has_default=True)
        for key, word in items:
            if key is not None:
                value = self._with_item(value, self.text(key), self.text(word), line)
            else:
                value = (*self._items(value, line), *self.fields(word))
                self.spend(len(value))
        return value

    def _with_item(self, array: Value, key: str, text: str, line: int) -> Value:
        if isinstance(array, dict):
            return {**array, key: text} if is_known(key) else self.unknowns.derived(key)
        items, index = self._items(array, line), self.calculate(key, line)
        if not is_known(index, *items):
            return self.unknowns.derived(index + "".join(items))
        if not 0 <= int(index) <= len(items):
            return self.unsupported("an array with gaps", line)
        return (*items[: int(index)], text, *items[int(index) + 1 :])

    def _items(self, value: Value, line: int) -> tuple[str, ...]:
        if isinstance(value, dict):
            return (self.unsupported("the order of an associative array", line),)
        return value if isinstance(value, tuple) else () if value is None else (value,)

    def _element(self, value: Value, key: str, line: int) -> str | None:
        if isinstance(value, dict):
            return value.get(key) if is_known(key) else self.unknowns.derived(key)
        items = self._items(value, line)
        index = key if re.fullmatch("0|-?[1-9][0-9]{0,9}", key) else self.calculate(key, line)
        if not is_known(index):
            return index
        at = int(index)
        if not is_known(*(before := items[:at] if at >= 0 else items)):  # It may be many items.
            return self.unknowns.derived("".join(before))
        return items[at] if -len(items) <= at < len(items) else None

    def _count(self, items: tuple[str, ...]) -> str:
        return str(len(items)) if is_known(*items) else self.unknowns.derived("".join(items))

    def _parameter(self, part: Parameter, kind: str) -> list[Piece]:
        name, line, operator = part.name, part.line, part.operator
        chooses = operator.endswith((*"-=+",))
        every = name if name in ("@", "*") else literal(part.index)
        is_list = every in ("@", "*")
        if part.prefix == "!" and not is_list:
            name = self._element(self.get(name, line), "0", line) or ""
            if part.index is not None or not re.fullmatch(r"(?a)\w+", name):
                return [(self.unsupported("this ${!…}", line), kind)]
        has_default = chooses and bool(part.operand or not self.needs_input)
        value = self.get(name, line, has_default or (is_list and not self.needs_input))
        if is_list:
            items = self._items(value, line)
        else:
            key = "0" if part.index is None else self.text(part.index)
            items = self._items(self._element(value, key, line), line)
        whole = " ".join(items)
        if chooses:
            if not is_known(whole) and not MARK.sub("", whole):
                return [(self.unknowns.derived(whole) if operator[-1] == "+" else whole, kind)]
            is_set = bool(whole if operator[0] == ":" else items)
            if is_set == (operator[-1] == "+"):
                if operator[-1] != "=":
                    operand = part.operand if part.quoted else self._with_home(part.operand)
                    return [*self.pieces(operand, "split")] or [("", kind)]
                self.assign(Assignment(name, part.index, False, part.operand, line))
                return self._parameter(Parameter(name, part.quoted, line, index=part.index), kind)
            items = items if is_set else ()
        elif (
            part.prefix == "#"
            or (part.prefix and is_list)
            or operator.strip(":?")
            or operator == ":"
        ):
            items = self._transformed(part, items, is_list)
            is_list = is_list and part.prefix != "#"
        if not is_list:
            return [("".join(items), kind)]
        separators = self._separators()
        if every == "*" and part.quoted:
            return [(separators[:1].join(items), kind)]
        return [piece for item in items for piece in ((" ", "gap"), (item, kind))][1:]

    def _transformed(self, part: Parameter, items: tuple[str, ...], many: bool) -> tuple[str, ...]:
        operator, line = part.operator, part.line
        if not is_known(*items):
            return (self.unknowns.derived("".join(items)),)
        if part.prefix == "#":
            return (str(len(items if many else "".join(items))),)
        if part.prefix and many:
            return tuple(map(str, range(len(items))))
        if operator == ":":
            ends = [self.calculate(self.text(w), line) for w in (part.operand, part.second or ())]
            if not is_known(*ends):
                return (self.unknowns.derived("".join(ends)),)
            whole = (self.script,) * (part.name in ("@", "*")) + items if many else "".join(items)
            start, length = map(int, ends)
            rest = whole[start:] if start >= -len(whole) else whole[:0]
            rest = rest if part.second is None else rest[:length]
            return rest if isinstance(rest, tuple) else (rest,)
        if operator[0] in "^," and not part.operand:
            change = str.upper if operator[0] == "^" else str.lower
            return tuple(change(t) if operator[1:] else change(t[:1]) + t[1:] for t in items)
        pattern, new = self.pattern(part.operand), self.text(part.second or ())
        # From bash 5.2, `&` in the replacement is the match.
        if pattern is not None and operator[0] in "#%/" and "&" not in new:
            self.spend(sum(map(len, items)), cost=100)
            results = [edited(item, operator, pattern, new) for item in items]
            if None not in results:
                return tuple(result or "" for result in results)
        return (self.unsupported(f"this ${{{part.name}{operator}…}}", line),)

    def _separators(self) -> str:
        separators = self.state.variables.get("IFS")
        return separators if isinstance(separators, str) else " \t\n"

    def _split(self, pieces: list[Piece], line: int) -> Iterator[str]:
        separators = self._separators()
        spaces = re.escape("".join(c for c in separators if c in " \t\n")) or "\0"
        others = re.escape("".join(c for c in separators if c not in " \t\n")) or "\0"
        divider = re.compile(f"([{spaces}]*+[{others}][{spaces}]*|[{spaces}]+)")
        field, bare, started = "", "", False
        for text, kind in [*pieces, (" ", "gap")]:
            if kind == "split" and text and not is_known(separators):
                text = self.unknowns.derived(separators)
            runs = (
                divider.split(text) if kind == "split" else ["", " "] if kind == "gap" else [text]
            )
            for at, run in enumerate(runs):
                if at % 2 == 0:
                    field, bare = field + run, bare + run * (kind != "quoted")
                    started = started or bool(run) or kind == "quoted"
                    continue
                if _WILDCARD.search(bare) and not re.match(r"--|\w+://", field):
                    message = "A wildcard stands for files that only a run could list."
                    field += self.unknowns.mark("the files that this matches", line, message)
                if started or run.strip(" \t\n"):
                    yield field
                field, bare, started = "", "", False

    def _with_home(self, word: Word, in_value: bool = False) -> Word:
        """`~`, at the start or, in what looks like an assignment, after `=` or `:`."""
        parts = [*word]
        first = word[0] if word else None
        named = isinstance(first, Text) and not first.quoted and re.match(r"\w+=", first.text)
        for at, part in reversed([*enumerate(word)]):
            if isinstance(part, Text) and not part.quoted and "~" in part.text:
                starts = ["^"] * (at == 0) + ["(?<=:)"] * bool(in_value or named)
                starts += [f"(?<=^{named[0]})"] if named and at == 0 and not in_value else []
                end = "[/:]" + "|$" * (at == len(word) - 1)
                head, *rest = re.split(f"(?:{'|'.join(starts) or '(?!)'})~(?={end})", part.text)
                home = Parameter("HOME", True, part.line)
                tail = (p for text in rest for p in (home, Text(text, False, part.line)))
                parts[at : at + 1] = [Text(head, False, part.line), *tail]
        return tuple(parts)
