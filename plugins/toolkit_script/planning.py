"""The driver's side: derived settings, checks, the plan's rows, and the launcher."""

import json
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from toolkit import Description, Finding, Launch, Run, RunFolder, msrun
from toolkit_script import channel, command, megatron, msrun_entry
from toolkit_script.settings import ScriptSettings

_DEFAULT_PORT = 29500
_SECRET_FLAG = re.compile(r"--(?:\w+[_-])*(?:(?:hub|hf|auth)[_-]token|api[_-]key|password)")
_SHOWN_CHARACTERS = 300
# How torchrun, deepspeed and msrun are told the workers on a node.
_WORKER_FLAGS = ("--nproc_per_node", "--nproc-per-node", "--num_gpus", "--local_worker_num")


def derive(run: Run[ScriptSettings]) -> dict[str, tuple[Any, str]]:
    words, derived = command.words(run), dict[str, tuple[Any, str]]()
    if name := command.own_launcher(words):
        derived["launcher"] = "none", f"since {name} starts its own workers"
    if name or run.settings.launcher == "none":
        counts = [command.value_of(words, flag) for flag in _WORKER_FLAGS]
        for text in filter(None, (command.variables(run).get("NPROC_PER_NODE"), *counts)):
            if text.isdecimal() and len(text) < 9:
                derived["nproc"] = int(text), "as in the command"
    return derived


def check(run: Run[ScriptSettings]) -> list[Finding]:
    return Finding.gather(_command(run), _secrets(run), _resume(run), megatron.check(run))


def _command(run: Run[ScriptSettings]) -> Iterator[Finding]:
    settings, words = run.settings, command.words(run)
    if run.extra_args and settings.command:
        yield Finding("info", "command", "What follows `--` replaces the recipe's whole command.")
    if settings.launcher != "none" and (name := command.own_launcher(words)):
        message = f"{name} starts its own workers, and --launcher {settings.launcher} would start "
        message += "it once for each device."
        severity: Any = "error" if settings.world_size > 1 else "warning"
        yield Finding(severity, "command", message, "Pass --launcher none.")
    if settings.launcher == "msrun" and not shutil.which("msrun", path=command.search_path(run)):
        message = "--launcher msrun needs MindSpore's msrun, which is not on the PATH."
        fix = "Activate the environment that has it, or give its PATH with --env."
        yield Finding("error", "command", message, fix, scope="host")
    command.executable(run)


def _secrets(run: Run[ScriptSettings]) -> Iterator[Finding]:
    for item, shareable in zip(run.settings.env, run.shareable_settings()["env"], strict=True):
        if shareable == f"{(name := item.partition('=')[0])}=<redacted>":
            message = f"--env {name} is a secret, which the run folder would store."
            fix = f"Export {name} in the shell instead. The script inherits it."
            yield Finding("error", "secret", message, fix, scope="settings")
    words = command.words(run)
    for flag in {word.partition("=")[0] for word in words}:
        value = command.value_of(words, flag) if _SECRET_FLAG.fullmatch(flag) else None
        # A finding masks the values of the environment's secrets, which are stored only by name.
        if value and len(value) >= 8 and Finding("info", "secret", value).message == value:
            message = f"The command's {flag} may hold a secret, which the run folder would store."
            fix = "Export it as a variable named *_TOKEN too. Then only that name is stored."
            yield Finding("warning", "secret", message, fix)


def _resume(run: Run[ScriptSettings]) -> Iterator[Finding]:
    then, now = run.resume and run.resume.prepared.get("command"), command.words(run)
    if not then or then == now:
        return
    at = next(at for at in count() if then[at : at + 1] != now[at : at + 1])
    was, given = (shlex.join(words[max(0, at - 1) : at + 2]) for words in (then, now))
    message = f"The command differs from the checkpoint's: `{was}` is now `{given}`."
    if run.options.resume_with_changes:
        yield Finding("warning", "resume-differs", message)
    else:
        fix = "Give the checkpoint's command, or pass --resume-with-changes."
        yield Finding("error", "resume-differs", message, fix)


def describe(run: Run[ScriptSettings]) -> Description:
    words, logs = command.words(run), RunFolder(Path(run.settings.output_dir or "")).logs
    text = shlex.join(words)
    rows = {"Script": text if len(text) < _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]} ..."}
    if megatron.is_megatron(run):
        changed = megatron.adapted(run, words)
        dropped = [word for word in words if word not in changed]
        added = changed[len(words) - len(dropped) :]
        both = ("adds", added), ("drops", dropped)
        changes = [f"{verb} {shlex.join(flags)}" for verb, flags in both if flags]
        rows["Megatron"] = "; ".join(["followed through its log and its saves", *changes])
    rows["Logs"] = str(logs / "rank-N.log")
    if seconds := run.options.hang_timeout:
        rows["Hangs"] = f"it is ended after {seconds:g} seconds with no output and no step"
    return Description(rows)


def launch(run: Run[ScriptSettings]) -> Launch | None:
    """None leaves it to core's torchrun."""
    settings = run.settings
    if settings.launcher == "msrun":
        script = megatron.adapted(run, command.executable(run))
        entry = [msrun_entry.__file__, str(command.directory(run)), *settings.env, *script]
        env = {"PATH": command.search_path(run), msrun_entry.WORKER: json.dumps(run.worker_argv)}
        return msrun(run, entry, env=env)
    if settings.launcher == "torchrun":
        return None
    # One worker on each node runs the command, and takes the first of that node's ranks.
    first = settings.node_rank * settings.nproc
    env = {"RANK": str(first), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    env["WORLD_SIZE"] = str(settings.world_size)
    return Launch(run.worker_argv, env, rendezvous_port=port(settings))


def port(settings: ScriptSettings) -> int | None:
    return settings.master_port or _DEFAULT_PORT if settings.nnodes > 1 else None


def prepare(run: Run[ScriptSettings], say: Callable[[str], None]) -> dict[str, Any]:
    home = run.folder / channel.HOME
    for stale in home.glob(f"node-{run.settings.node_rank}-*"):
        shutil.rmtree(stale, ignore_errors=True)
    for stale in (home / channel.WATCHING, *home.glob(f"{channel.RAISED}*")):
        stale.unlink(missing_ok=True)
    note = home / channel.SAVING
    if run.settings.node_rank == 0 and note.exists():
        # The script's own search for its last checkpoint must not find this one.
        folder = Path(note.read_text())
        if folder.name and folder.is_dir() and not _is_finished(run, folder, note):
            names = (folder.with_name(f".{folder.name}.incomplete-{n}") for n in count(1))
            target = folder.rename(next(name for name in names if not name.exists()))
            say(f"{folder} was being written when the script ended. It is now {target.name}.")
        note.unlink()
    return {"command": command.words(run)}


def _is_finished(run: Run[ScriptSettings], folder: Path, note: Path) -> bool:
    """The kill may have come just after the save, or the user may have trained there since."""
    return channel.is_whole(folder, run.settings.world_size) and (
        (folder / channel.TRAINER_STATE).stat().st_mtime_ns > note.stat().st_mtime_ns
    )
