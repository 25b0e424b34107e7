"""A command in Megatron's style: the flags that stop and resume it, and its watcher."""

from collections.abc import Iterator
from pathlib import Path

from toolkit import Finding, MegatronWatcher, Run
from toolkit_script import command
from toolkit_script.settings import ScriptSettings

_TRACKER = "latest_checkpointed_iteration.txt"
_SIGNAL_HANDLER = "--exit-signal-handler"
# They suit a first start from pretrained weights, and would ruin a resume.
_FIRST_START = ("--finetune", "--no-load-optim", "--no-load-rng")
_UNSAVED = {"--no-save-optim": "--no-load-optim", "--no-save-rng": "--no-load-rng"}


def is_megatron(run: Run[ScriptSettings]) -> bool:
    flags = {word.partition("=")[0] for word in command.words(run)}
    return "--micro-batch-size" in flags and bool(flags & {"--train-iters", "--train-samples"})


def folder(run: Run[ScriptSettings], flag: str) -> Path | None:
    value = command.value_of(command.words(run), flag) if is_megatron(run) else None
    return command.directory(run) / value if value else None


def exit_flag(run: Run[ScriptSettings]) -> str | None:
    """The flag, if any, that has the trainer save and exit with 0 before its last step."""
    flags = ("--exit-interval", "--exit-duration-in-mins")
    return next((flag for flag in flags if command.value_of(command.words(run), flag)), None)


def adapted(run: Run[ScriptSettings], argv: list[str]) -> list[str]:
    """`argv`, changed to save on SIGTERM and to start from the run's checkpoint."""
    if not folder(run, "--save"):
        return argv
    argv = argv + [_SIGNAL_HANDLER] * (_SIGNAL_HANDLER not in argv)
    if run.resume is None:
        return argv
    kept = [word for word in argv if word not in _FIRST_START]
    kept += [skip for flag, skip in _UNSAVED.items() if flag in argv]
    # argparse takes the last value of a repeated flag.
    if command.value_of(argv, "--ckpt-step"):
        kept += ["--ckpt-step", str(run.resume.step)]
    return [*kept, "--load", str(run.resume.path)]


def check(run: Run[ScriptSettings]) -> Iterator[Finding]:
    if not is_megatron(run):
        return
    saves, load = folder(run, "--save"), folder(run, "--load")
    if saves is None:
        message = "The command has no --save, so the run has no checkpoints and cannot resume."
        yield Finding("warning", "command", message, "Add --save FOLDER and --save-interval N.")
        return
    if "--no-save-optim" in command.words(run):
        message = "With --no-save-optim, a resume starts with a new optimizer."
        yield Finding("warning", "command", message, "Drop it to resume exactly.")
    if run.resume or run.settings.node_rank or (load and load.resolve() == saves.resolve()):
        return
    if load and not (load / _TRACKER).is_file():
        message = f"--load {load} has no {_TRACKER}, so Megatron may start from random weights."
        yield Finding("warning", "command", message, "Check the path.")
    if any(file.stat().st_nlink > 1 for file in _files(saves, "iter_*/**/*")):
        message = f"--save {saves} holds another run's checkpoints, which Megatron would overwrite."
        fix = "Give another --save, or delete its iter_* folders. The other run keeps its own."
        yield Finding("error", "output-dir", message, fix)


def watcher(run: Run[ScriptSettings], log: Path) -> MegatronWatcher:
    """Any command's log is read, since a shell script or a config file may hide the flags."""
    saves = folder(run, "--save")
    # What an earlier run left in the folder is not this run's, until it is written again.
    earlier = {path: _changed(path) for path in saves.iterdir()} if saves and saves.is_dir() else {}

    def is_new(iteration: Path) -> bool:
        paths = iteration.with_name(_TRACKER), iteration
        return all(_changed(path) != earlier.get(path) for path in paths)

    flags = ("--global-batch-size", "--seq-length")
    batch, length = (command.value_of(command.words(run), flag) or "" for flag in flags)
    tokens = int(batch) * int(length) if batch.isdecimal() and length.isdecimal() else None
    return MegatronWatcher(run, log, saves, tokens=tokens, accept=is_new)


def _changed(path: Path) -> int:
    files = [path] if path.is_file() else _files(path, "**/*") if path.name[:5] == "iter_" else ()
    return max((file.stat().st_mtime_ns for file in files), default=0)


def _files(parent: Path, pattern: str) -> Iterator[Path]:
    return (path for path in parent.glob(pattern) if path.is_file())
