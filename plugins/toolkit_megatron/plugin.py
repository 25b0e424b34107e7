"""The hooks. Each imports its work when called, so that `toolkit list` stays instant."""

import os
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from toolkit import (
    Description,
    Export,
    Family,
    Finding,
    Generation,
    Launch,
    Machine,
    Recipe,
    Run,
    SavedModel,
    Task,
    Worker,
    hookimpl,
)
from toolkit_megatron.families.built_in import FAMILIES
from toolkit_megatron.settings import RECIPES, PretrainSettings, load_recipe

TOOLKIT_API_VERSION = 1


@hookimpl
def register_recipes() -> list[Recipe]:
    return [*map(load_recipe, RECIPES)]


@hookimpl
def register_families() -> list[Family]:
    return FAMILIES


@hookimpl
def register_export_formats() -> list[str]:
    return ["megatron"]


@hookimpl
def derive_settings(run: Run[PretrainSettings], machine: Machine) -> dict[str, tuple[Any, str]]:
    from toolkit_megatron.planning.derive import derive

    return derive(run, machine)


@hookimpl
def preflight(run: Run[PretrainSettings], machine: Machine) -> list[Finding]:
    from toolkit_megatron.planning.checks import check

    return check(run, machine)


@hookimpl
def describe(run: Run[PretrainSettings]) -> Description:
    from toolkit_megatron.planning.describe import describe_run

    return describe_run(run)


@hookimpl
def build_launcher(run: Run[PretrainSettings], machine: Machine) -> Launch | None:
    from toolkit_megatron.engines import driver_side

    engine = driver_side(run.settings)
    return engine.launch(run, machine) if engine else None


@hookimpl(wrapper=True, specname="build_launcher")
def build_launcher_environment(run: Run[PretrainSettings]) -> Generator[None, Launch, Launch]:
    launch = yield
    # The MindSpeed launcher's setting. One queue of kernels suits tensor parallelism, but would
    # keep FSDP2's collectives, or a compiled layer's, from overlapping with computation.
    name, settings = "CUDA_DEVICE_MAX_CONNECTIONS", run.settings
    if settings.device == "cuda" and settings.fsdp_size == 1 and not settings.torch_compile:
        return replace(launch, env={name: os.environ.get(name, "1"), **launch.env})
    return launch


@hookimpl
def prepare(run: Run[PretrainSettings], say: Callable[[str], None]) -> dict[str, Any]:
    from toolkit_megatron.data.corpus import prepare_corpus
    from toolkit_megatron.weights.hugging_face import locate_weights
    from toolkit_megatron.weights.pretrained import hub_commit, prepare_weights, stop_tokens

    settings, prepared = run.settings, prepare_corpus(run, say)
    if loads := settings.load and not run.resume:
        say(f"Reading the weights of {settings.load}")
        prepared["model_revision"] = hub_commit(settings.load)
        prepared["stop_tokens"] = stop_tokens(settings.load)
    elif run.resume:
        prepared |= {key: run.resume.prepared.get(key) for key in ("model_revision", "stop_tokens")}
    if settings.engine == "mindspeed":
        from toolkit_megatron.engines.mindspeed.launch import prepare_folders

        prepare_folders(run)
    elif loads:
        prepared["weights"] = locate_weights(prepare_weights(run, None), settings)
    return prepared


@hookimpl
def export_model(export: Export) -> bool | None:
    from toolkit_megatron.saved.export import export_weights

    return export_weights(export)


@hookimpl
def build_model(run: Run[PretrainSettings], worker: Worker) -> Any:
    if run.settings.engine == "mindspore":
        from toolkit_megatron.engines.mindspore import task

        return task.build_model(run, worker)
    from toolkit_megatron.engines.torch.task import build_on_meta

    return build_on_meta(run.settings)


@hookimpl
def build_task(run: Run[PretrainSettings], worker: Worker, model: Any) -> Task:
    if run.settings.engine == "mindspore":
        from toolkit_megatron.engines.mindspore import task

        return task.build_task(run, worker, model)
    from toolkit_megatron.engines.torch.task import PretrainTask

    return PretrainTask(run, worker, model)


@hookimpl
def prepare_evaluation(
    saved: SavedModel, run: Run[PretrainSettings], data: str | None, say: Callable[[str], None]
) -> Run[PretrainSettings]:
    from toolkit_megatron.saved.evaluation import prepare_evaluation

    return prepare_evaluation(saved, run, data, say)


@hookimpl
def generate_text(saved: SavedModel, generation: Generation) -> bool | None:
    from toolkit_megatron.saved.export import pretrained_source

    if not (source := pretrained_source(saved)):
        return None
    from toolkit_megatron.engines.torch.sampling import continue_text

    continue_text(source, generation, saved.run.settings.precision if saved.run else None)
    return True
