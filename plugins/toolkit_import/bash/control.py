"""Follows branches, loops and functions. Where a condition is unknown, it follows both ways."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from toolkit_import.bash.conditions import double_brackets, negated
from toolkit_import.bash.expansion import Expander
from toolkit_import.bash.nodes import (
    Calculation,
    Case,
    Command,
    For,
    Function,
    Group,
    If,
    Node,
    Substitution,
    Test,
    While,
)
from toolkit_import.bash.state import State, Status, Value, is_known, merged

Jumps = dict[str, list[State]]  # The paths that have left a loop or a function, by the command.
_MOST_ROUNDS = 300  # A `while` loop that goes on for longer is taken as one of unknown length.


class Control(Expander):
    def __init__(self, script: str, folder: Path) -> None:
        super().__init__(script, folder)
        self.line = 0
        self.doubts: list[int] = []  # The lines of the unknown conditions around this statement.
        self.substitutions: list[Substitution] = []  # Those around this statement.
        self.substitution_count = 0
        self.input: str | None = None
        self.targets: list[Jumps] = []
        self.locals: list[dict[str, tuple[State, int]]] = []  # As each was, and under what doubt.

    @abstractmethod
    def command(self, command: Command) -> Status: ...

    def run(self, node: Node) -> None:
        if not self.state.alive:
            return
        self.line = node.line or self.line
        self.spend(150)
        match node:
            case Command():
                status = self.command(node)
                self.state.status = status
            case Test():
                status = double_brackets(self, node.words, node.line)
                self.state.status = status
            case Calculation():
                result = self.calculate(self.text(node.expression), node.line)
                self.state.status = result != "0" if is_known(result) else None
            case Group():
                self._group(node)
            case If():
                self.run(node.condition)
                ways = partial(self.run, node.then), partial(self.run, node.otherwise)
                self._choose(self.state.status, node.line, *ways)
            case Case():
                self._case(node, self.text(node.subject), 0)
            case For():
                self._for(node)
            case While():
                self._while(node)
            case Function():
                self.state.functions[node.name], self.state.status = node.body, True

    def output_of(self, substitution: Substitution) -> str:
        self.substitutions.append(substitution)
        output = self.apart(partial(self.run, substitution.body), captured=True)
        self.substitutions.pop()
        self.substitution_count += 1
        return output.rstrip("\n")

    def apart(self, action: Callable[[], object], captured: bool = False) -> str:
        """In a subshell, whose variables are lost. Returns what it prints, if `captured`."""
        outer, line = self.state, self.line
        kept = self.targets, self.locals, self.has_arguments, self.exports_all, {**self.opaque}
        self.state, self.targets, self.locals = self._copy(), [], [{} for _ in self.locals]
        if captured:
            self.state.output = ""
        with self.target(line, "exit"):
            action()
        inner, self.state = self.state, outer
        self.targets, self.locals, self.has_arguments, self.exports_all, self.opaque = kept
        outer.status = inner.status
        outer.output = outer.output if captured else inner.output
        return inner.output or ""

    @contextmanager
    def target(self, line: int, jump: str) -> Iterator[None]:
        """The paths that leave the block by `jump` go on after it."""
        self.targets.append({jump: []})
        yield
        if left := self.targets.pop()[jump]:
            self.state = merged([self.state, *left], self.unknowns, line, f"a conditional {jump}")

    def jump(self, name: str, levels: int = 1) -> None:
        targets = [target[name] for target in self.targets if name in target]
        if targets:
            targets[-min(levels, len(targets))].append(self._copy())
        self.state.alive = not targets and name != "exit"

    def call(self, body: Node, arguments: list[str], line: int) -> Status:
        kept, doubts = (self.state.arguments, self.has_arguments), len(self.doubts)
        self.state.arguments, self.has_arguments = tuple(arguments), True
        self.locals.append({})
        with self.target(line, "return"):
            self.run(body)
        self.state.arguments, self.has_arguments = kept
        for name, (before, depth) in self.locals.pop().items():
            self.restore(name, before)
            if depth > doubts:
                self.state.variables[name] = self.unsupported("a conditional `local`", line)
        return self.state.status

    def restore(self, name: str, before: State) -> None:
        self.state.variables.pop(name, None)
        self.state.exported.pop(name, None)
        if name in before.variables:
            self.state.variables[name] = before.variables[name]
        if name in before.exported:
            self.state.exported[name] = before.exported[name]

    def _copy(self) -> State:
        self.spend(5 * len(self.state.variables))
        return self.state.copy()

    def _choose(
        self, status: Status, line: int, yes: Callable[[], object], no: Callable[[], object]
    ) -> None:
        if status is not None or not self.state.alive:
            self.state.status = True
            (yes if status else no)()
            return
        before, ends = self.state, []
        self.doubts.append(line)
        for way in (yes, no):
            self.state = before
            self.state = self._copy()
            self.state.status = True
            way()
            ends.append(self.state)
        self.doubts.pop()
        self.state = merged(ends, self.unknowns, line, "this condition")

    def _group(self, node: Group) -> None:
        if node.kind == "pipeline":
            outer = self.input
            for member in node.members[:-1]:
                self.input = self.apart(partial(self.run, member), captured=True)
            self.apart(partial(self.run, node.members[-1]))
            self.input = outer
        elif node.kind == "subshell":
            self.apart(partial(self.run, node.members[0]))
        elif node.kind in ("&&", "||"):
            self.run(node.members[0])
            status = self.state.status if node.kind == "&&" else negated(self.state.status)
            self._choose(
                status,
                node.line,
                partial(self.run, node.members[1]),
                lambda: setattr(self.state, "status", node.kind == "||"),
            )
        else:
            for member in node.members:
                self.run(member)
            if node.kind == "!":
                self.state.status = negated(self.state.status)

    def _case(self, node: Case, subject: str, at: int) -> None:
        if at == len(node.items):
            return
        found = [
            pattern == "*"
            or (
                fnmatchcase(subject, pattern) if pattern is not None and is_known(subject) else None
            )
            for pattern in map(self.pattern, node.items[at][0])
        ]

        def enter() -> None:
            for index, (_, body, end) in enumerate(node.items[at:], at):
                self.run(body)
                if end == ";;&":
                    self._case(node, subject, index + 1)
                if end != ";&":
                    break

        matches = True if True in found else None if None in found else False
        self._choose(matches, node.line, enter, partial(self._case, node, subject, at + 1))

    def _round(self, body: Node, line: int) -> None:
        with self.target(line, "continue"):
            self.run(body)

    def _for(self, node: For) -> None:
        def once(item: str) -> None:
            if self.state.alive:
                self.set(node.name, item, node.line)
                self._round(node.body, node.line)

        items = [item for word in node.words for item in self.fields(word)]
        with self.target(node.line, "break"):
            if is_known(*items):
                for item in items:
                    once(item)
            else:
                self._repeat(node.line, partial(once, self.unknowns.derived("".join(items))))

    def _while(self, node: While) -> None:
        def body() -> None:
            self._round(node.body, node.line)
            if node.step:
                self.run(node.step)

        def once() -> None:
            body()
            self.run(node.condition)

        with self.target(node.line, "break"):
            self.run(node.condition)
            for _ in range(_MOST_ROUNDS):
                if not (self.state.alive and self.state.status):
                    break
                once()
            if self.state.alive and self.state.status is not False:
                self._repeat(node.line, once)
            self.state.status = None

    def _repeat(self, line: int, once: Callable[[], None]) -> None:
        """Any number of rounds. What one changes is unknown in the next, until no more changes."""
        changed: dict[str, Value] = {}
        self.doubts.append(line)
        while True:
            before = self._copy()
            once()
            after = self.state = merged([before, self.state], self.unknowns, line, "this loop")
            for name, value in after.variables.items():
                if name not in changed and before.variables.get(name, 0) != value:
                    message = f"${name} depends on this loop, which only a run could decide."
                    changed[name] = self.unknowns.mark(f"${name}", line, message)
            after.variables |= changed
            fields = ("variables", "arguments", "folder", "unread")
            if all(getattr(before, name) == getattr(after, name) for name in fields):
                break
        self.doubts.pop()
