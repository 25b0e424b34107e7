"""The driver's side of the mindspeed engine: derived settings, checks and the msrun command."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from toolkit import Finding, Launch, Machine, Run
from toolkit_megatron.engines.mindspeed import checkout, command, limits, model, saves
from toolkit_megatron.engines.mindspeed.guard import Guard
from toolkit_megatron.engines.mindspeed.watcher import Watcher
from toolkit_megatron.engines.mindspeed.workers import MARK, Workers, log_folder
from toolkit_megatron.engines.msrun import check_installed, free_port, in_engine_python
from toolkit_megatron.settings import MULTI_NODE_PORT, PretrainSettings
from toolkit_megatron.weights.pretrained import prepare_weights


def derive(run: Run[PretrainSettings]) -> dict[str, tuple[Any, str]]:
    derived: dict[str, tuple[Any, str]] = {
        "attn_logit_softcapping": (0.0, "since MindSpeed's flash attention has no cap")
    }
    if run.settings.spec == model.GEMMA2_SPEC != (spec := model.spec(run.settings)):
        derived["spec"] = (spec, "for the model's norms")
    if run.settings.master_port is None and free_port(MULTI_NODE_PORT) == MULTI_NODE_PORT:
        derived["master_port"] = (MULTI_NODE_PORT, "as in the launcher")
    return derived


def check(run: Run[PretrainSettings], machine: Machine) -> list[Finding]:
    settings = run.settings
    found = checkout.check(settings), check_installed(settings), limits.check(run), _folder(run)
    return [finding for findings in found for finding in findings]


def prepare_folders(run: Run[PretrainSettings]) -> None:
    if run.settings.load and not run.resume:
        prepare_weights(run, command.layout(run.settings))
    if (logs := log_folder(run, run.settings.node_rank)).exists():  # msrun would overwrite them.
        older = (logs.with_name(f"{logs.name}.{number}") for number in count(1))
        logs.rename(next(path for path in older if not path.exists()))
    if run.settings.node_rank == 0:
        saves.start_afresh(run)


def launch(run: Run[PretrainSettings], machine: Machine) -> Launch:
    settings = run.settings
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", MARK: Workers(run).mark}
    started = in_engine_python(
        run,
        checkout.SCRIPT,
        *command.arguments(run),
        env=env,
        options=[f"--bind_core={settings.bind_core}"],
    )
    started = replace(started, cwd=checkout.folder(settings))
    if not run.prepared:  # Only planning: start no watcher or guard.
        return started
    watcher = Watcher(run, Guard(run))
    return replace(started, watch=watcher.poll, stop=watcher.stop)


def _folder(run: Run[PretrainSettings]) -> Iterator[Finding]:
    if run.settings.output_dir is None or run.settings.node_rank:
        return
    if Workers(run).running():
        message = f"MindSpeed's workers are still using {run.folder}."
        yield Finding("error", "folder-in-use", message, "Wait for them to save and end.")
    elif precious := saves.must_be_kept(run):
        message = f"{saves.save_folder(run)} loses its saves at each launch, and {precious}."
        yield Finding(
            "error", "save-folder", message, "Move it elsewhere. --load can read it there."
        )
