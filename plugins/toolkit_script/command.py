"""The user's command: which program it starts, with what variables, and where."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from toolkit import Run, UserError
from toolkit.data import user_path
from toolkit_script.settings import ScriptSettings

# Programs that start a process for each device themselves.
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "msrun", "mpirun"),
    *("deepspeed", "accelerate", "accelerate.commands.launch", "colossalai"),
    *("trl", "swift", "llamafactory-cli", "lmf", "axolotl", "tune", "xtuner"),
}


def words(run: Run[ScriptSettings]) -> list[str]:
    return list(run.extra_args or run.settings.command)


def directory(run: Run[ScriptSettings]) -> Path:
    return user_path(run.settings.working_dir or ".").absolute()


def variables(run: Run[ScriptSettings]) -> dict[str, str]:
    return dict(item.split("=", 1) for item in run.settings.env)


def search_path(run: Run[ScriptSettings]) -> str:
    """The toolkit's own environment comes last, for a user who has not activated it."""
    path = variables(run).get("PATH", os.environ.get("PATH"))
    return os.pathsep.join(filter(None, (path, str(Path(sys.executable).parent))))


def own_launcher(command: Sequence[str]) -> str | None:
    """The name of the launcher that the command starts with, if it does."""
    is_python = bool(command) and Path(command[0]).name.startswith("python")
    rest = [word for word in command[is_python:] if word not in ("-m", "-u")]
    name = Path(rest[0]).name if rest else None
    return name if name in _LAUNCHERS else None


def executable(run: Run[ScriptSettings]) -> list[str]:
    """The command, beginning with a program's path. Raises `UserError` if there is none to run."""
    if not (command := words(run)):
        fix = "Put it after `--`, as in: toolkit recipe script --nproc 2 -- train.py --lr 1e-4"
        raise UserError("There is no command to run.", fix, code="command")
    first, where = command[0], directory(run)
    if not os.path.isdir(where):  # noqa: PTH112 (Path raises for a name that is too long)
        message = f"--working-dir {run.settings.working_dir} is not a folder."
        raise UserError(message, "Check the path.", code="command")
    if first == "-m" and command[1:]:
        return [sys.executable, *command]
    if first.startswith("-"):
        message = f"The command begins with {first}, which is not a script or a program."
        raise UserError(message, "The toolkit's flags go before `--`.", code="command")
    file = where / user_path(first)
    if file.is_file() and file.suffix in (".py", ".sh"):
        return [sys.executable if file.suffix == ".py" else "bash", str(file), *command[1:]]
    if program := shutil.which(str(file) if os.sep in first else first, path=search_path(run)):
        return [os.path.abspath(program), *command[1:]]  # noqa: PTH100
    if file.is_file():
        fix = f"Name what runs it, such as `python {first}`, or make it executable: ./{first}"
        raise UserError(f"The command's {first} is not a program.", fix, code="command")
    message = f"The command's {first!r} is not in {where}, and is not a program on the PATH."
    fix = "Check its name and --working-dir. Give each argument as a word of its own."
    raise UserError(message, fix, code="command")


def value_of(command: Sequence[str], flag: str) -> str | None:
    """The last value of `--flag VALUE` or `--flag=VALUE`."""
    found = None
    for word, following in zip(command, [*command[1:], None], strict=False):
        if word == flag or word.startswith(f"{flag}="):
            found = following if word == flag else word.partition("=")[2]
    return found
