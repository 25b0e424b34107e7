"""Evaluates bash's builtins, and records each command that the script would start."""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from toolkit import UserError
from toolkit.data import read_text
from toolkit_import.bash.conditions import single_brackets
from toolkit_import.bash.control import Control
from toolkit_import.bash.nodes import Assignment, Command, Text
from toolkit_import.bash.parser import DECLARATIONS, parse
from toolkit_import.bash.state import MARK, State, Status, TooMuch, is_known
from toolkit_import.bash.utilities import UTILITIES
from toolkit_import.bash.words import BadSyntax
from toolkit_import.result import Problem

MAX_CHARS, _MOST_WORDS = 100_000, 10_000
_NAME = re.compile(r"(?a)[A-Za-z_]\w*")
# These set up Python or a vendor's libraries, and none of a launcher's own variables.
_ACTIVATION = re.compile(r"(^|/)(activate|conda\.sh)$|/(Ascend|cann)[^ ]*/set_env\.sh$")
_HARMLESS = (":", "true", "mkdir", "trap", "ulimit", "umask", "wait", "sleep", "alias", "touch")
# After a file that was not read, any other command may be one of its functions.
_PROGRAMS = re.compile(
    r".*/.*|python[\d.]*|torchrun|msrun|deepspeed|accelerate|srun|conda|module|pip3?|tee|cat|cp|mv"
    r"|rm|ln|ls|date|hostname|which|nvidia-smi|grep|sed|awk|head|tail|cut|wc|git|nproc|scontrol"
)


@dataclass(frozen=True)
class Call:
    """A command that the script starts. Its texts may have unknown parts."""

    line: int
    words: tuple[str, ...]
    env: dict[str, tuple[str, int]]  # Each exported value, with its line.
    folder: str
    doubt: int | None  # The line of the unknown condition that it depends on.
    input: bool  # Whether it reads a file or a here-document.
    flag_lines: dict[str, int]  # Where each flag was last written before this.


def read_script(path: Path) -> str:
    text = read_text(path, MAX_CHARS)
    if found := MARK.search(text):
        line = text.count("\n", 0, found.start()) + 1
        message = f"{path}, line {line}: U+{ord(found[0]):X} is a private-use character."
        raise UserError(message, "Remove it.", code="import")
    return text


class Shell(Control):
    def __init__(self, script: str, folder: Path) -> None:
        super().__init__(script, folder)
        self.calls: list[Call] = []
        self.problems: list[Problem] = []
        self.written: dict[str, int] = {}  # The files that it would write, with their lines.
        self.exit_line: int | None = None  # Of an `exit` that is certain.
        self._readonly: set[str] = set()
        self._evaluating = False

    @classmethod
    def follow(cls, path: Path, text: str, folder: Path, needs_input: bool = False) -> "Shell":
        """As if started in `folder`, with no arguments or else with unknown ones."""
        shell = cls(str(path), folder)
        if needs_input:
            shell.needs_input = True
            message = "The script needs arguments."
            shell.state.arguments = (shell.unknowns.mark("its arguments", 0, message, "input"),)
        try:
            shell.run(parse(text))
        except BadSyntax as error:
            message = f"{path}, line {error.line}: this is not valid bash: {error}."
            fix = "Correct it. `bash -n FILE` checks a script without running it."
            raise UserError(message, fix, code="import") from None
        except (TooMuch, RecursionError):
            message = f"{path}, line {shell.line or 1}: too much repetition or nesting to follow."
            fix = "Import a copy that has only the training command and its variables."
            raise UserError(message, fix, code="import") from None
        return shell

    def assign(self, assignment: Assignment) -> None:
        if assignment.name in self._readonly:
            what = "an assignment to a readonly variable"
            self.set(assignment.name, self.unsupported(what, assignment.line), assignment.line)
        else:
            super().assign(assignment)

    def command(self, command: Command) -> Status:
        line, state = command.line, self.state
        items: list[str | Assignment] = []
        substitutions = self.substitution_count
        for word in command.words:
            items += [word] if isinstance(word, Assignment) else self.fields(word)
        if not items:
            for assignment in command.assignments:
                self.assign(assignment)
            return substitutions == self.substitution_count or state.status
        words = [item for item in items if isinstance(item, str)]
        if words[0] in DECLARATIONS:
            return self._declare(words[0], items[1:], line)
        before, outer = state.copy() if command.assignments else state, self.input
        for assignment in command.assignments:
            self.assign(assignment)
            state.exported[assignment.name] = assignment.line
        output, reads = state.output, False
        for sign, target in command.redirects:
            if "<" in sign:
                self.input, reads = self.text(target) + "\n" if sign == "<<<" else None, True
            elif sign in (">", ">>") and words[0] in ("cat", "echo", "printf"):
                self.written.setdefault(self.text(target), line)
        status = self._start(words, line, reads)
        if any(re.fullmatch(r"[1&]?>[>&|]?", sign) for sign, _ in command.redirects):
            self.state.output = output
        self.input = outer
        for assignment in command.assignments:
            self.restore(assignment.name, before)
        return status

    def _start(self, words: list[str], line: int, reads: bool) -> Status:
        name, *arguments = words
        if name in self.state.functions:
            if body := self.state.functions[name]:
                return self.call(body, arguments, line)
            self._forget(line, f"The function {name}")
            return None
        if name in ("builtin", "command", "exec", "time") and not re.match("-", "".join(arguments)):
            status = self._start(arguments, line, reads) if arguments else True
            if name == "exec" and arguments:
                self.jump("exit")
            return status
        if name in _HARMLESS or name == "false":
            return name != "false"
        if re.fullmatch(r"(conda|(micro)?mamba) activate|module load", " ".join(words[:2])):
            self.activate(line)
            return True
        if name in ("[", "test"):
            return single_brackets(self, arguments[: -1 if name == "[" else None], line)
        if name in ("exit", "return", "break", "continue"):
            return self._leave(name, "".join(arguments), line)
        if builtin := _BUILTINS.get(name):
            return builtin(self, arguments, line)
        if name == "printf" and arguments[:1] == ["-v"] and arguments[1:]:
            text = UTILITIES[name](arguments[2:], None) if is_known(*arguments) else None
            self._set_named(arguments[1], text or self.unsupported("this printf", line), line)
            return True
        if name in (*UTILITIES, "pwd", "realpath", "readlink"):
            self._print(name, arguments, line)
            return True if name in ("echo", "printf", "pwd") else None
        if self.state.output is not None:
            self.state.output += self._unknown_output(name, line)
        if not self.substitutions:
            self._record(words, line, reads)
        is_code = self._evaluating and not is_known(name)
        if is_code or (self.state.unread and not _PROGRAMS.fullmatch(name)):
            self._forget(line, "`eval`" if is_code else "This command")
        return None

    def _record(self, words: list[str], line: int, reads: bool) -> None:
        if len(words) > _MOST_WORDS:
            raise TooMuch
        state = self.state
        values = {
            name: self.opaque.get(name) or state.variables.get(name) for name in state.exported
        }
        env = {
            n: (value, state.exported[n]) for n, value in values.items() if isinstance(value, str)
        }
        doubt = self.doubts[-1] if self.doubts else None
        if words[0] in ("bash", "sh") and len(words) == 3 and words[1] == "-c":

            def child() -> None:
                variables = {name: value for name, (value, _) in env.items()}
                self.state = State(state.folder, (), {**variables}, {**state.exported})
                self.state.unread, self.state.output = state.unread, state.output
                self._interpret(words[2], line, "bash -c")

            self.apart(child)
        else:
            self.spend(50 * len(env) + 5 * len(self.flag_lines))
            lines = {**self.flag_lines}
            self.calls.append(Call(line, tuple(words), env, state.folder, doubt, reads, lines))

    def _unknown_output(self, name: str, line: int) -> str:
        around = self.substitutions[-1] if self.substitutions else None
        what = f"$({around.program} …)" if around and around.program else "$(…)"
        message = f"{what} is a command's output, and the import runs nothing."
        return self.unknowns.mark(f"the output of {what}", around.line if around else line, message)

    def _print(self, name: str, arguments: list[str], line: int) -> None:
        if self.state.output is None:
            return
        used = "".join(arguments) + (self.input or "") * (name == "tr")
        if name != "echo" and not is_known(used):
            text: str | None = self.unknowns.derived(used)
        elif name in UTILITIES:
            text = UTILITIES[name](arguments, self.input)
        elif name == "pwd":
            text = None if arguments else f"{self.get('PWD', line)}\n"
        else:  # Only the script itself is sure to be on this machine.
            is_own = arguments == ["-f"] * (name == "readlink") + [self.script]
            path = Path(self.state.folder, self.script)
            text = f"{path.resolve()}\n" if is_own and os.path.isfile(path) else None  # noqa: PTH113
        self.spend(len(text or ""))
        self.state.output += self._unknown_output(name, line) if text is None else text

    def _forget(self, line: int, code: str) -> None:
        """`code` was not read, and may have set any variable."""
        self.state.unread = line, code
        for name in self.state.variables.keys() - {"IFS", "BASH_SOURCE"}:
            self.state.variables[name] = self.changed_by_unread(name)
        message = f"{code} was not read, and may export variables or change folder."
        self.problems.append(Problem(line, message + " Check what it does."))

    def _set_named(self, name: str, value: str | None, line: int) -> None:
        if _NAME.fullmatch(name):
            self.set(name, value, line)
        elif found := re.match(rf"{_NAME.pattern}(?=\[)", name):
            self.set(found[0], self.unsupported("this change to an array", line), line)
        elif not is_known(name):
            self._forget(line, "A variable's name")

    def _declare(self, keyword: str, items: list[str | Assignment], line: int) -> Status:
        options = "".join(i for i in items if isinstance(i, str) and i.startswith(("-", "+")))
        if {*options} & {*"fFp"}:
            return None
        if "n" in options and keyword != "export":
            self._forget(line, "A reference to a variable")
        is_local = self.locals and keyword not in ("export", "readonly") and "g" not in options
        # Bash expands every value before it assigns any.
        for name, item in [self._expanded(item, line) for item in items]:
            if not _NAME.fullmatch(name):
                self._set_named(name, None, line)
                continue
            if is_local and name not in self.locals[-1]:
                self.locals[-1][name] = self.state.copy(), len(self.doubts)
                self.state.variables[name] = None
            if "A" in options and not isinstance(self.state.variables.get(name), dict):
                self.state.variables[name] = {}
            if item:
                self.assign(item)
            if "+x" in options or (keyword == "export" and "n" in options):
                self.state.exported.pop(name, None)
            elif keyword == "export" or "x" in options:
                self.state.exported[name] = line
            elif {*options} & {*"ilun"}:
                self.opaque[name] = self.unsupported(f"{keyword} {options}", line)
            if (keyword == "readonly" or "r" in options) and not is_local:
                self._readonly.add(name)
        return True

    def _expanded(self, item: str | Assignment, line: int) -> tuple[str, Assignment | None]:
        if isinstance(item, str):
            name, equals, text = item.partition("=")
            item = Assignment(name.removesuffix("+"), None, name.endswith("+"), (), line)
            if not equals:
                return name, None
        elif isinstance(item.value, list):
            return item.name, item
        else:
            text = self.text(item.value)
        value = (Text(text, True, 0),)
        return item.name, Assignment(item.name, item.index, item.appends, value, item.line)

    def _leave(self, name: str, argument: str, line: int) -> Status:
        number = int(argument) if re.fullmatch("[0-9]{1,9}", argument) else None
        if name in ("break", "continue"):
            self.jump(name, number or 1)
            return True
        if argument:
            self.state.status = None if number is None else number % 256 == 0
        if name == "exit" and not any("exit" in target for target in self.targets):
            self.exit_line = self.exit_line if self.doubts else line
        self.jump(name)
        return self.state.status

    def _interpret(self, text: str, line: int, code: str) -> None:
        self.spend(len(text), cost=30)
        try:
            body = parse(text, line)
        except BadSyntax:
            self._forget(line, code)
        else:
            self.run(body)

    def _eval(self, arguments: list[str], line: int) -> Status:
        text = " ".join(arguments)
        unknown = [each.what for each in self.unknowns.within(text)]
        if len(text) == len(unknown) == 1 and re.search(r"conda|mamba", unknown[0]):
            self.activate(line)
            return True
        if is_known(text):
            message = "`eval` builds a command from text. Check what the import read in it."
            self.problems.append(Problem(line, message, "script"))
        outer, self._evaluating = self._evaluating, True
        self._interpret(text, line, "`eval`")
        self._evaluating = outer
        return self.state.status

    def _source(self, arguments: list[str], line: int) -> Status:
        name = "".join(arguments[:1])
        if _ACTIVATION.search(name):
            self.activate(line)
            return True
        path, code = Path(self.state.folder, name), f"`source {self.unknowns.as_blanks(name)}`"
        try:  # Not a pipe or a device, whose reading could wait for ever.
            text = read_script(path) if len(arguments) == 1 and path.is_file() else None
        except (UserError, OSError):
            text = None
        if text is None:
            self._forget(line, code)
            return None
        outer = self.state.variables.get("BASH_SOURCE")
        self.state.variables["BASH_SOURCE"] = name
        with self.target(line, "return"):
            self._interpret(text, line, code)
        self.state.variables["BASH_SOURCE"] = outer
        return self.state.status

    def _cd(self, arguments: list[str], line: int) -> Status:
        arguments = arguments[arguments[:1] == ["--"] :]
        self.state.variables["OLDPWD"] = self.state.folder
        if len(arguments) != 1 or arguments[0].startswith("-"):
            self.state.folder = self.unsupported("this change of folder", line)
        elif MARK.match(arguments[0]):
            self.state.folder = arguments[0]
        else:
            folder = posixpath.join(self.state.folder, arguments[0])
            self.state.folder = posixpath.normpath(folder) if is_known(folder) else folder
        return True

    def _set(self, arguments: list[str], line: int) -> Status:
        while arguments and re.match(r"[-+]\w", arguments[0]):
            option, *arguments = arguments
            long = arguments.pop(0) if "o" in option and arguments else ""
            if "a" in option or long == "allexport":
                self.exports_all = option[0] == "-"
        if arguments:
            self.state.arguments = tuple(arguments[arguments[0] == "--" :])
            self.has_arguments = True
        return True

    def _shift(self, arguments: list[str], line: int) -> Status:
        count, given = self.calculate("".join(arguments) or "1", line), self.state.arguments
        if not (given or self.has_arguments):
            message = "The script's arguments are shifted."
            self.state.arguments = (self.unknowns.mark("its arguments", line, message, "input"),)
        elif not is_known(count) or not is_known(*given[: int(count)]):
            self.state.arguments = (self.unknowns.derived(count + "".join(given)),)
        elif 0 <= int(count) <= len(given):
            self.state.arguments = given[int(count) :]
            return True
        return None

    def _unset(self, arguments: list[str], line: int) -> Status:
        for name in arguments:
            if "-f" in arguments:
                self.state.functions.pop(name, None)
            else:
                self._set_named(name, None, line)
                self.state.exported.pop(name, None)
        return True

    def _let(self, arguments: list[str], line: int) -> Status:
        result = self.calculate(",".join(arguments), line)
        return result != "0" if is_known(result) else None

    def _read(self, arguments: list[str], line: int) -> Status:
        for name in (*filter(_NAME.fullmatch, arguments), "REPLY", "MAPFILE", "OPTARG", "OPTIND"):
            message = f"${name} is read when the script runs."
            self.set(name, self.unknowns.mark(f"${name}", line, message), line)
        return None

    def _getopts(self, arguments: list[str], line: int) -> Status:
        if self.state.arguments or arguments[2:]:
            return self._read(arguments[1:2], line)
        self.set("OPTIND", "1", line)
        return False

    def _shopt(self, arguments: list[str], line: int) -> Status:
        if {"nocasematch", "expand_aliases", "lastpipe"} & {*arguments}:
            message = "The import does not follow this option of bash. Check the values after it."
            self.problems.append(Problem(line, message))
        return None


_BUILTINS = {
    "eval": Shell._eval,
    "source": Shell._source,
    ".": Shell._source,
    "cd": Shell._cd,
    "pushd": Shell._cd,
    "popd": Shell._cd,
    "set": Shell._set,
    "shift": Shell._shift,
    "unset": Shell._unset,
    "let": Shell._let,
    "read": Shell._read,
    "mapfile": Shell._read,
    "readarray": Shell._read,
    "getopts": Shell._getopts,
    "shopt": Shell._shopt,
}
