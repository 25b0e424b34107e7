"""The driver's side of the mindspeed engine: derived settings, checks and the msrun command."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from toolkit import Finding, Launch, Machine, Run
from toolkit_megatron.engines.mindspeed import checkout, command, saves
from toolkit_megatron.engines.mindspeed.guard import Guard
from toolkit_megatron.engines.mindspeed.watcher import Watcher
from toolkit_megatron.engines.mindspeed.workers import MARK, Workers, log_folder
from toolkit_megatron.engines.msrun import check_installed, free_port, msrun
from toolkit_megatron.settings import MULTI_NODE_PORT, PretrainSettings
from toolkit_megatron.weights.pretrained import prepare_weights


def derive(run: Run[PretrainSettings]) -> dict[str, tuple[Any, str]]:
    derived: dict[str, tuple[Any, str]] = {
        "attn_logit_softcapping": (0.0, "since MindSpeed's flash attention has no cap")
    }
    if run.settings.master_port is None and free_port(MULTI_NODE_PORT) == MULTI_NODE_PORT:
        derived["master_port"] = (MULTI_NODE_PORT, "as in the launcher")
    return derived


def check(run: Run[PretrainSettings], machine: Machine) -> list[Finding]:
    settings = run.settings
    return [*checkout.check(settings), *check_installed(settings), *_limits(run), *_folder(run)]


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
    started = msrun(
        settings,
        log_folder(run, settings.node_rank),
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


def _limits(run: Run[PretrainSettings]) -> Iterator[Finding]:
    s, stages = run.settings, run.settings.pipeline_model_parallel_size
    refusals = [
        (s.device != "npu", f"runs only on NPUs, not on --device {s.device}", "--engine mindspore"),
        (s.precision != "bf16", "needs bf16 for its flash attention", "--precision bf16"),
        (
            s.lr_decay_style not in ("cosine", "linear", "constant"),
            f"cannot run an add-on's schedule, {s.lr_decay_style}",
            "--lr-decay-style cosine",
        ),
        (
            (s.lr_warmup_iters or 0) >= s.max_steps,
            "needs a warm-up that ends before the run does",
            "a lower --warmup-steps",
        ),
        (s.attn_logit_softcapping, "cannot cap attention scores", "--attn-logit-softcapping 0"),
        (
            s.num_layers % stages,
            f"cannot share {s.num_layers} layers among {stages} stages",
            "a --pipeline-model-parallel-size that divides them",
        ),
        (
            not s.tokenizer_name_or_path and not s.train_tokenizer,
            "needs a tokenizer, even for data that is tokenized",
            "--tokenizer-name-or-path",
        ),
    ]
    for refused, problem, flag in refusals:
        if refused:
            yield Finding("error", "mindspeed", f"MindSpeed {problem}.", f"Pass {flag}.")
    if run.resume and run.resume.settings.get("engine") == "mindspeed":
        names = ("tensor_model_parallel_size", "pipeline_model_parallel_size")
        if (then := tuple(run.resume.settings[name] for name in names)) != command.layout(s):
            message = f"MindSpeed resumes only as it saved: tensor {then[0]} × pipeline {then[1]}."
            yield Finding("error", "resume", message, "To take only the weights, use --load.")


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
