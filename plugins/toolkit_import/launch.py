"""Finds the training command among a script's commands, and splits it into launcher and trainer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from posixpath import basename

from toolkit_import.bash.state import is_known

_PYTHON = re.compile(r"python[\d.]*")
_LAUNCHERS = ("torchrun", "msrun", "deepspeed", "accelerate", "mpirun", "colossalai")
# Programs with a subcommand, and those subcommands that train.
_TOOLS = {
    "swift": "sft|pt|rlhf",
    "megatron": "sft|pt|rlhf",
    "trl": "sft|dpo|kto|grpo|rloo|reward",
    "llamafactory-cli": "train",
    "lmf": "train",
    "axolotl": "train",
    "xtuner": "train",
    "tune": "run",
}
_WRAPPERS = ("srun", "uv", "conda", "poetry", "numactl", "taskset", "timeout", "nice", "stdbuf")
_CONTAINERS = ("docker", "singularity", "apptainer", "gantry")
_TRAINS = re.compile(r"(?<![a-z])((pre|post)?train|(fine)?tun[ei]|sft|dpo|kto|grpo|ppo|rlhf)")
_RATE = re.compile(r"--(\w+\.)?(lr|learning[-_]rate|train[-_]iters|num[-_]train[-_]epochs)(=|$)")
_SWITCHES = ("standalone", "module", "m", "use_env", "no_python", "run_path")


@dataclass
class Launch:
    """`words` is `[launcher and its options] program arguments`."""

    words: list[str]
    start: int  # Where the program's arguments begin.
    launcher: str = "none"  # "torchrun" or "msrun", if that is all there is before the program.
    command: list[str] = field(default_factory=list)  # What that launcher runs.
    options: dict[str, str] = field(default_factory=dict)  # The launcher's, by flag.

    @property
    def program(self) -> str:
        return self.words[self.start - 1]

    @property
    def arguments(self) -> list[str]:
        return self.words[self.start :]


def key_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def without_wrappers(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Drops `nohup` and `env`, and returns the variables that `env` sets."""
    rest, env = [*words], {}
    while rest[1:] and basename(rest[0]) in ("nohup", "env", "setsid") and rest[1][:1] != "-":
        del rest[0]
        while rest[1:] and (found := re.fullmatch(r"(?as)([A-Za-z_]\w*)=(.*)", rest[0])):
            env[found[1]] = found[2]
            del rest[0]
    return rest, env


def likelihood(words: Sequence[str]) -> int:
    """3 if the command trains, 2 if it starts workers, 1 for any other Python program, else 0."""
    names = [basename(word) for word in words]
    start = _program_end(words)
    has_rate = any(map(_RATE.match, words))
    if names[0].startswith("-") or names[0] in ("cat", "logger"):
        return 0
    if start is None:
        return 3 if has_rate else 2 if names[0] in _LAUNCHERS else 0
    if (program := names[start - 1]) in _TOOLS:
        return 3 * bool(re.fullmatch(_TOOLS[program], "".join(words[start : start + 1])))
    if has_rate or _TRAINS.search(program.lower()):
        return 3
    return 2 if re.search("|".join((*_LAUNCHERS, "distributed")), " ".join(names[:start])) else 1


def _program_end(words: Sequence[str]) -> int | None:
    first = basename(words[0])
    starts = (*_LAUNCHERS, *_WRAPPERS, *_CONTAINERS, *_TOOLS, "env")
    if is_known(first) and not (first in starts or _PYTHON.fullmatch(first) or first[-3:] == ".py"):
        return None
    for at, word in enumerate(words):
        before = words[at - 1] if at else ""
        if word == "-c" and _PYTHON.fullmatch(basename(before)):
            return None
        if word.endswith(".py") and not word.startswith("-"):
            return at + 1
        if basename(word) in _TOOLS and (at == 0 or not before.startswith("-")):
            return at + 1
        is_module = before in ("-m", "--module") and not word.startswith("-")
        if is_module and not word.startswith(("torch.distributed.", "accelerate.")):
            return None if word in ("pip", "venv", "pytest") else at + 1
    return None


def split(words: list[str]) -> Launch:
    start = _program_end(words)
    at = 1
    name = basename(words[0])
    if _PYTHON.fullmatch(name):
        at += words[1:2] == ["-u"]
        module = " ".join(words[at : at + 2])
        name, at = module.removeprefix("-m torch.distributed."), at + 2
    if name in ("torchrun", "msrun") or (at > 1 and name in ("run", "launch")):
        options: dict[str, str] = {}
        while at < len(words) and words[at].startswith("-"):
            flag, equals, value = words[at].partition("=")
            takes_next = not equals and key_of(flag) not in _SWITCHES
            options[flag] = "".join(words[at + 1 : at + 2]) if takes_next else value
            at += 1 + takes_next
        keys = {*map(key_of, options)}
        is_module = bool(keys & {"m", "module"})
        if at < len(words) and (words[at].endswith(".py") or is_module or start is None):
            # Without --use_env, torch.distributed.launch gives the trainer a flag of its own.
            if name == "launch" and "use_env" not in keys:
                return Launch(words, at + 1, options=options)
            launcher = "msrun" if name == "msrun" else "torchrun"
            return Launch(words, at + 1, launcher, ["-m"] * is_module + words[at:], options)
    start = start or 1
    return Launch(words, start, options=_loose_options(words[: start - 1]))


def _loose_options(words: list[str]) -> dict[str, str]:
    options = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--") and word != "--module":
            flag, equals, value = word.partition("=")
            options[flag] = value if equals else "" if following.startswith("-") else following
    return options
