"""Reads a bash launcher."""

import re
from dataclasses import replace
from pathlib import Path
from posixpath import basename

from toolkit import UserError, blank
from toolkit_import import launch
from toolkit_import.bash.shell import Call, Shell, read_script
from toolkit_import.bash.state import MARK, is_known
from toolkit_import.placeholders import is_placeholder
from toolkit_import.recipes import Training, recipe_for
from toolkit_import.result import Imported
from toolkit_import.secrets import SECRET, is_secret, without_secrets

_CONFIG_TOOLS = re.compile(r"llamafactory-cli|lmf|axolotl|axolotl\.cli\.train")
_QUIET = ("tee", "cat", "date", "hostname", "ls", "which", "nvidia-smi", "npu-smi", "env", "grep")
_SHORTEST_SECRET = 6  # A shorter value also occurs in other words.


class NoTrainer(UserError):
    pass


def read(
    path: Path, extends: str | None = None, number: int | None = None, folder: Path | None = None
) -> Imported:
    """As if started in `folder`. `number` chooses among several training commands, from 1."""
    text, folder = read_script(path), folder or Path.cwd()
    _check_language(path, text)
    shell = Shell.follow(path, text, folder)
    if shell.exit_line and not _training_calls(shell):
        shell = Shell.follow(path, text, folder, needs_input=True)
    if not (calls := _training_calls(shell)):
        raise _no_trainer(path, shell)
    if not 1 <= (number or 1) <= len(calls):
        message = f"{path} has no training command {number}: it has {len(calls)}."
        raise UserError(message, "Give --command a lower number.", code="import")
    call, notes = calls[(number or 1) - 1], Imported("script")
    lines = {**call.flag_lines, "": call.line}
    shown = _Shown(shell, notes, lines)
    given, more = launch.without_wrappers(call.words)
    env = shown.variables(
        {**call.env, **{name: (value, call.line) for name, value in more.items()}}
    )
    words = shown.words(given)
    found = launch.split(shown.with_placeholders(words))
    _check_for_config(path, call.line, found, extends)
    argv = [*map(shown.text, launch.split(words).arguments)]
    found = replace(
        found,
        words=[*map(shown.text, found.words)],
        command=[*map(shown.text, found.command)],
        options={shown.text(flag): shown.text(value) for flag, value in found.options.items()},
    )
    moved = None
    if call.folder != str(folder):
        moved = shown.text(*shown.with_placeholders(shown.words([call.folder])))
    is_undecided = number is None and calls[1:] and any(each.doubt for each in calls)
    out = recipe_for(
        Training(path, found, env, moved, lines), "script" if is_undecided else extends
    )
    out.argv, out.env = argv, env
    if is_undecided:
        out.argv = [blank("one of the training commands")]
        out.set("command", out.argv, "import again with --command N")
    if number is None and calls[1:]:
        _report_choice(out, calls, bool(is_undecided))
    for problem in (*notes.problems, *shell.problems):
        out.report(problem.line, shown.scrubbed(problem.message), problem.kind)
    _account_for_the_rest(out, shell, shown, call, calls, text)
    return out


def _check_language(path: Path, text: str) -> None:
    found = re.match(r"#!\s*(?:\S*/env\s+(?:-\S+\s+)*)?(\S+)", text)
    language = basename(found[1]) if found else "python" if path.suffix == ".py" else "bash"
    if language not in ("bash", "sh", "dash"):
        fix = "Import the bash script that starts it, or run it with: toolkit recipe script -- FILE"
        raise UserError(f"{path}, line 1: this is a {language} script.", fix, code="import")
    # Bash takes these for letters. They come from a web page or a word processor.
    for number, line in enumerate(text.split("\n"), 1):
        outside = re.sub(r"""'[^']*'|"[^"]*"|(^|\s)#.*|^\s*echo .*""", "", line)
        if sign := re.search(
            r"[\xa0\u200b\u3000\ufeff]|=[\u2018\u201c]| [\u2013\u2014]\w|^```", outside
        ):
            what = "``` is Markdown" if "`" in sign[0] else f"U+{ord(max(sign[0])):04X} is no ASCII"
            message = f"{path}, line {number}: {what}, and bash would misread it."
            fix = "Use plain spaces, quotes and hyphens, and keep only the script in the file."
            raise UserError(message, fix, code="import")


def _training_calls(shell: Shell) -> list[Call]:
    """The commands that are most like training, each once."""
    distinct = {
        (call.words, repr(sorted(_values(call))), call.folder): call for call in shell.calls
    }
    ranked = [
        (launch.likelihood(launch.without_wrappers(c.words)[0]), c) for c in distinct.values()
    ]
    best = max((rank for rank, _ in ranked), default=0)
    return [call for rank, call in ranked if rank == best > 0]


def _values(call: Call) -> list[tuple[str, str]]:
    return [(name, value) for name, (value, _) in call.env.items()]


def _no_trainer(path: Path, shell: Shell) -> NoTrainer:
    where, why = str(path), ""
    fix = "Import the script that runs torchrun, msrun, deepspeed, accelerate or a Python trainer."
    for call in shell.calls:
        names = [word for word in call.words[:2] if word.endswith((".sh", ".slurm", ".sbatch"))]
        if names and is_known(names[0]):
            where, why = f"{path}, line {call.line}", f" It runs {without_secrets(names[0])}."
            fix = "Import that file."
        elif not is_known(call.words[0]):
            where, why = f"{path}, line {call.line}", " This command's name is not known."
            fix = "Write the training command out in a copy, and import that."
    if shell.exit_line:
        where, why = f"{path}, line {shell.exit_line}", " It exits here."
    return NoTrainer(f"{where}: the script starts no trainer.{why}", fix, code="import")


def _check_for_config(path: Path, line: int, found: launch.Launch, extends: str | None) -> None:
    rest = [word for word in found.arguments if word != "train"]
    is_config = len(rest) == 1 and rest[0].endswith((".yaml", ".yml")) and is_known(rest[0])
    if is_config and _CONFIG_TOOLS.fullmatch(basename(found.program)) and extends != "script":
        message = f"{path}, line {line}: the job is described in {rest[0]}."
        fix = f"Run: toolkit import {rest[0]}\nTo keep the command instead, pass --extends script."
        raise UserError(message, fix, code="import")


def _report_choice(out: Imported, calls: list[Call], is_undecided: bool) -> None:
    listed = ", ".join(f"{n} on line {call.line}" for n, call in enumerate(calls[:8], 1))
    message = f"The script has {len(calls)} training commands: {listed}{', …' * (len(calls) > 8)}. "
    if is_undecided:
        line = next(call.doubt for call in calls if call.doubt)
        out.report(line, message + "Only a run could decide which it starts. Pass --command N.")
    else:
        message += "This is the first. --command N imports another."
        out.report(calls[1].line, message, "script")


def _account_for_the_rest(
    out: Imported, shell: Shell, shown: "_Shown", call: Call, calls: list[Call], text: str
) -> None:
    others: dict[str, None] = {}
    for other in shell.calls:
        name = shown.scrubbed(other.words[0])
        if name.startswith("-"):
            message = f"Bash takes {name.partition('=')[0]} for a command, so no trainer gets it. "
            message += (
                "The line above must end with a backslash, and have no comment or space after."
            )
            out.report(other.line, message, "script")
        elif name not in _QUIET and all(other.line != each.line for each in calls):
            program = [word for word in other.words[1:2] if word.endswith(".py")]
            others[f"{shown.scrubbed(' '.join([name, *program]))} (line {other.line})"] = None
    for name in dict.fromkeys(word.rpartition("=")[2] for word in call.words):
        if line := shell.written.get(name):
            message = (
                f"The script writes {shown.scrubbed(name)} for the trainer. Write it yourself."
            )
            out.report(line, message, "script")
    if call.input:
        out.report(call.line, "The command reads its standard input, which a run lacks.", "script")
    if call.doubt and not calls[1:]:
        out.remark(f"The script trains only if the condition on line {call.doubt} allows it.")
    if others:
        out.remark(f"The recipe does not run the script's other commands: {', '.join(others)}.")
    for line in dict.fromkeys(shell.activations):
        out.remark(f"Line {line} activates an environment. Do that before you run the recipe.")
    if shell.assumed:
        out.remark(f"Taken as unset, so that their defaults apply: {', '.join(shell.assumed)}.")
    if shell.from_here:
        out.remark(f"Taken from the shell that ran the import: {', '.join(shell.from_here)}.")
    for number, content in enumerate(text.split("\n"), 1):
        if found := re.match(r"#SBATCH\s+(-[\w-]+)", content):
            out.ignore(number, f"#SBATCH {found[1]}", "To submit the recipe, pass --slurm.")


class _Shown:
    """Turns what the shell holds into what may be written down, and reports each blank."""

    def __init__(self, shell: Shell, notes: Imported, lines: dict[str, int]) -> None:
        self._shell, self._notes, self._lines = shell, notes, lines
        self._secrets = {*shell.secrets}
        for call in shell.calls:
            for flag, value in zip(call.words, call.words[1:], strict=False):
                if _takes_a_secret(flag, value) or (flag == "login" and value[:1] != "-"):
                    self._secrets.add(value)

    def scrubbed(self, text: str) -> str:
        return self._shell.unknowns.as_blanks(self._masked(text))

    def _masked(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET and is_known(secret):
                text = text.replace(secret, SECRET)
        return without_secrets(text)

    def text(self, text: str) -> str:
        for unknown in self._shell.unknowns.within(text):
            self._notes.report(unknown.line or self._lines[""], unknown.message, unknown.kind)
        return self._shell.unknowns.as_blanks(text)

    def words(self, words: list[str], line: int = 0) -> list[str]:
        """With an unknown part in place of each secret."""
        result = []
        for before, word in zip(["", *words], words, strict=False):
            flag, _, value = word.partition("=")
            if _takes_a_secret(before, word) and MARK.sub("", word):
                flag, word = before, SECRET
            elif _takes_a_secret(flag, value) and MARK.sub("", value):
                word = f"{flag}={SECRET}"
            at = line or self._lines.get(flag) or self._lines.get(before) or self._lines[""]
            message = "A secret in this value was not copied. Give it when you run the recipe."
            mark = self._shell.unknowns.mark("a secret", at, message, "secret")
            result.append(self._masked(word).replace(SECRET, mark))
        return result

    def with_placeholders(self, words: list[str], line: int = 0) -> list[str]:
        """A placeholder with spaces becomes one blank, even where bash has split it into words."""
        mark, joined = self._shell.unknowns.mark, "\0".join(words)
        for text, (name, at) in self._shell.placeholders.items():
            shown = self.scrubbed(text)
            blank_mark = mark(shown, at, f'{name} is "{shown}", a placeholder.', "placeholder")
            pattern = r"(?<![^\W_])" + r"[\s\0]+".join(map(re.escape, text.split()))
            joined = re.sub(pattern, blank_mark, joined)
        result = joined.split("\0")
        for index, word in enumerate(result):
            flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
            if is_placeholder(value):
                at = line or self._lines.get(flag or result[index - 1]) or self._lines[""]
                shown = self.scrubbed(value)
                message = f'"{shown}" is a placeholder.'
                result[index] = flag + equals + mark(shown, at, message, "placeholder")
        return result

    def variables(self, env: dict[str, tuple[str, int]]) -> dict[str, str]:
        """A secret one is left out, since workers inherit the environment."""
        kept = {}
        for name, (value, line) in env.items():
            if is_secret(name, value):
                message = f"{name} is a secret, so it was not copied. Export it in your shell."
                self._notes.report(line, message, "secret")
            else:
                kept[name] = self.text(*self.with_placeholders(self.words([value], line), line))
        return kept


def _takes_a_secret(flag: str, value: str) -> bool:
    is_flag = re.fullmatch(r"--?[\w.-]+", flag)
    return bool(is_flag) and not value.startswith("--") and is_secret(flag, value)
