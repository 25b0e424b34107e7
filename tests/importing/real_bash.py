"""Runs a script under real bash, with a stand-in that records every command that it starts."""

import os
import shutil
import subprocess

# The PATH is empty, so bash hands each command to this function. It passes on only those that
# print a function of their arguments.
_STAND_IN = r"""
command_not_found_handle() {
    case $1 in tr|expr|seq|basename|dirname) "$UTILITIES/$1" "${@:2}"; return;; esac
    builtin printf '%s\0' "$@" $'\1' >> "$RECORD.$BASHPID"
    builtin printf '%s\0' "$BASHPID" >> "$RECORD"
}
"""


def started(script, folder, prelude="", env=None):
    """The words of each command, in order."""
    setup, record = folder / ".setup", folder / ".record"
    setup.write_text(_STAND_IN + prelude)
    record.write_text("")
    variables = {
        "PATH": str(folder / "nothing"),
        "HOME": os.environ.get("HOME", ""),
        "BASH_ENV": str(setup),
        "RECORD": str(record),
        "UTILITIES": os.path.dirname(shutil.which("tr")),  # noqa: PTH120
        **(env or {}),
    }
    argv = [shutil.which("bash"), "--norc", str(script)]
    subprocess.run(
        argv, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=20
    )
    commands = []
    for process in record.read_text().split("\0")[:-1]:
        commands.append((own := folder / f".record.{process}").read_text().split("\0")[:-2])
        own.unlink()
    return commands


def trainer_arguments(commands):
    """What follows the Python file, in the one command that names one."""
    (words,) = (words for words in commands if any(word.endswith(".py") for word in words))
    return words[next(at for at, word in enumerate(words) if word.endswith(".py")) + 1 :]
