"""Chooses the recipe that a training command extends, and gives it its values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from posixpath import basename

from toolkit import UserError, blank
from toolkit_import import finetune, megatron
from toolkit_import.flags import Flags
from toolkit_import.launch import Launch, key_of
from toolkit_import.result import Imported, has_blank

OURS = ("gemma2-9b", "pretrain", *finetune.RECIPES.values(), "bit-transformer")
# The launchers' options, as settings.
_LAYOUT = {
    **dict.fromkeys(("nproc_per_node", "local_worker_num", "num_gpus"), "nproc"),
    **dict.fromkeys(("nnodes", "num_nodes"), "nnodes"),
    **{name: name for name in ("node_rank", "master_addr", "master_port", "max_restarts")},
}
_OF_ONE_NODE = ("node_rank", "master_addr", "master_port")
_OF_TORCHRUN = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)
_IDLE = re.compile(
    "standalone|m|module|use_env|log_dir|join|cluster_time_out|bind_core|tee|t|redirects|r|rdzv_id"
    "|tail_worker_log|local_ranks_filter|monitor_interval|role|multi_gpu|main_process_port"
)
_BIT = {
    **dict.fromkeys(("num_layers", "d_model", "num_heads", "dim_feedforward", "seq_length"), int),
    **dict.fromkeys(("max_steps", "micro_batch_size", "gradient_accumulation_steps", "seed"), int),
    **dict.fromkeys(("learning_rate", "weight_decay", "dropout"), float),
    **dict.fromkeys(("data_path", "output_dir"), str),
}


@dataclass(frozen=True)
class Training:
    """A script's training command, with blanks for what is unknown and for secrets."""

    path: Path
    launch: Launch
    env: dict[str, str]
    folder: str | None  # Where it runs, if the script changes folder.
    lines: Mapping[str, int]  # Of each flag, and under "" of the command.

    def line(self, flag: str = "") -> int:
        return self.lines.get(flag, self.lines[""])


def recipe_for(training: Training, wanted: str | None) -> Imported:
    if wanted in OURS:
        return _ours(training, wanted)
    name, is_same_trainer = _counterpart(training)
    if wanted or not name:
        return _script(training)
    remark = f"To train with our own code instead, import again with --extends {name}."
    if is_same_trainer:
        try:
            ours = _ours(training, name)
            obstacles = [note.name for note in ours.unsupported]
        except UserError as error:
            obstacles = [str(error).rstrip(".")]
        if not obstacles:
            return ours
        remark = f"The command is kept, since {name} does not support: {'; '.join(obstacles)}. "
        remark += f"--extends {name} imports the rest."
    kept = _script(training)
    kept.remark(remark)
    return kept


def _dialect(launch: Launch) -> finetune.Dialect:
    if basename(launch.program) == "trl" or re.search(r"(^|/)trl[/.]scripts[/.]", launch.program):
        return finetune.TRL
    is_swift = basename(launch.program) == "swift" or "swift/cli/" in launch.program
    return finetune.SWIFT if is_swift else finetune.OWN


def _counterpart(training: Training) -> tuple[str | None, bool]:
    """Our recipe for this kind of job, and whether we know that trainer's every default."""
    launch = training.launch
    keys = {key_of(word.partition("=")[0]) for word in launch.arguments if word.startswith("--")}
    if basename(launch.program) == "pretrain_gpt.py":
        return "gemma2-9b" if {"post_norm", "gelu_tanh"} <= keys else "pretrain", True
    if "massive_scale" in launch.program:
        return "bit-transformer", False
    dialect = _dialect(launch)
    job = " ".join([basename(launch.program), *launch.arguments[:1]])
    if "rlhf_type" in keys:
        job = "".join(re.findall(r"--rlhf_type[ =](\w+)", " ".join(launch.arguments)))
    elif job == "swift rlhf":
        job = "dpo"
    if found := re.search(r"(?<![a-z])(sft|dpo|kto)(?![a-z])", job):
        is_ours = basename(launch.program) != "megatron"
        return finetune.RECIPES[found[1]] if is_ours else None, dialect is finetune.TRL
    return finetune.RECIPES["sft"] if dialect is finetune.OWN and "lora_r" in keys else None, False


def _script(training: Training) -> Imported:
    launch, out, here = training.launch, Imported("script"), f"line {training.line()}"
    if launch.launcher != "none":
        out.set("launcher", launch.launcher, here)
        _layout(training, out)
    if launch.launcher == "none" or out.unsupported:
        out = Imported("script")
        out.set("launcher", "none", "the command starts its own workers, if it has any")
    out.set("command", launch.words if out.values["launcher"] == "none" else launch.command, here)
    env = {**training.env}
    for name in _OF_TORCHRUN if out.values["launcher"] == "torchrun" else ():
        if env.pop(name, None) is not None:
            out.ignore(training.line(), f"${name}", "torchrun sets it for each worker.")
    if env:
        out.set("env", [f"{name}={value}" for name, value in env.items()], "as exported")
    if training.folder:
        out.set("working_dir", training.folder, "where the script goes with cd")
    return out


def _layout(training: Training, out: Imported) -> None:
    """The launcher's options. One that has no setting is unsupported."""
    total = None
    for flag, value in training.launch.options.items():
        key, line = key_of(flag), training.line(flag)
        origin, is_count = f"line {line}: {flag}", re.fullmatch("[0-9]{1,9}", value)
        if key in _LAYOUT and (key == "master_addr" or has_blank(value)):
            out.set(_LAYOUT[key], value, origin)
        elif key in _LAYOUT and is_count:
            out.set(_LAYOUT[key], int(value), origin)
        elif key in ("worker_num", "num_processes") and (is_count or has_blank(value)):
            total = int(value) if is_count else value, origin
        elif _IDLE.fullmatch(key):
            out.ignore(line, flag, "The toolkit starts the workers, logs them and waits for them.")
        else:
            out.reject(line, f"{flag} {value}".strip(), "the toolkit starts the workers itself.")
    if total is None:
        return
    (count, origin), each = total, out.values.get("nproc")
    if each is None and training.launch.launcher != "msrun":
        out.set("nproc", count, origin)
    elif not (isinstance(count, int) and isinstance(each, int)):
        out.set("nnodes", blank("the workers in all, divided by nproc"), origin)
    elif each and count % each == 0:
        out.set("nnodes", count // each, origin)
    else:
        out.reject(training.line(), f"--worker_num {count}", "every node has as many workers.")


def _ours(training: Training, name: str) -> Imported:
    launch, out = training.launch, Imported(name)
    _workers(training, out)
    dialect, arguments = _dialect(launch), launch.arguments
    if basename(launch.program) in ("trl", "swift"):
        arguments = arguments[1:]
    if dialect is not finetune.OWN and _counterpart(training)[0] != name:
        job = " ".join(launch.words[launch.start - 1 : len(launch.words) - len(arguments)])
        out.reject(training.line(), job, f"{name} trains with another objective.")
    is_megatron = name in ("gemma2-9b", "pretrain")
    tool = megatron.NAME if is_megatron else dialect.name
    flags = Flags.of(arguments, training.path, training.lines, out, tool)
    flags.folder = Path(training.folder or "")
    flags.ignore("num_processes", "It gives nproc.")
    if is_megatron:
        megatron.translate(flags)
    elif name == "bit-transformer":
        _bit(flags)
    else:
        finetune.translate(flags, dialect)
    if basename(launch.program) != "pretrain_gpt.py" and dialect is not finetune.TRL:
        out.remark(
            f"{launch.program} was not read. Check that its model, its handling of data and its "
            f"defaults are those of {name}."
        )
    if training.env:
        exports = " ".join(f"{variable}={value}" for variable, value in training.env.items())
        out.remark(f"{name} takes variables from your shell. The script exports: {exports}")
    if training.folder:
        message = f"Relative paths start from {training.folder}, so run the recipe there."
        out.report(training.line(), message, "script")
    return out


def _workers(training: Training, out: Imported) -> None:
    launch, env, line = training.launch, training.env, training.line()
    _layout(training, out)
    if out.values.get("nnodes", 1) == 1:
        for flag in (flag for flag in launch.options if key_of(flag) in _OF_ONE_NODE):
            out.values.pop(key_of(flag), None)
            out.ignore(training.line(flag), flag, "One node finds a free port by itself.")
    if _dialect(launch) is finetune.SWIFT and launch.launcher == "none":
        for variable in ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"):
            if value := env.get(variable):
                number = int(value) if re.fullmatch("[0-9]{1,9}", value) else value
                out.set(_LAYOUT[variable.lower()], number, f"${variable}")
    if "nproc" in out.values:
        return
    asked = re.search(r"--num_processes[ =]([0-9]{1,9})", " ".join(launch.arguments))
    first = basename(launch.words[0])
    if asked:
        out.set("nproc", int(asked[1]), f"line {line}: --num_processes")
    elif launch.launcher == "torchrun" or first == "swift" or first.startswith("python"):
        out.set("nproc", 1, f"line {line}: one process")
    else:
        message = f"{first} decides how many workers there are, which multiplies the batch."
        out.leave_blank("nproc", line, "workers on each node", f"{message} Fill in nproc.")


def _bit(flags: Flags) -> None:
    flags.rename({"lr": "learning_rate"})
    flags.carry("workers", "world_size", int)
    for key, kind in _BIT.items():
        flags.carry(key, key, kind)
    flags.finish({"port": "One node finds a free port by itself."}, {})
