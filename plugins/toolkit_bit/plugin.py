"""The hooks. Each imports its work when called, so that `toolkit list` stays instant."""

import os
from collections.abc import Callable, Generator
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from toolkit import (
    Description,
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
from toolkit_bit.settings import BitSettings

TOOLKIT_API_VERSION = 1

# What the original launch script exports. The user's own values win.
_CUDA_ENVIRONMENT = {
    "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512",
    "NCCL_DEBUG": "INFO",
    "NCCL_TREE_THRESHOLD": "0",
}


@hookimpl
def register_recipes() -> list[Recipe]:
    return [Recipe.from_yaml(str(files("toolkit_recipes") / "bit-transformer.yaml"), BitSettings)]


@hookimpl
def derive_settings(run: Run[BitSettings], machine: Machine) -> dict[str, tuple[Any, str]]:
    from toolkit_bit.planning.derive import derive

    return derive(run, machine)


@hookimpl
def preflight(run: Run[BitSettings]) -> list[Finding]:
    from toolkit_bit.planning.checks import check

    return check(run)


@hookimpl
def describe(run: Run[BitSettings]) -> Description:
    from toolkit_bit.planning.describe import describe_run

    return describe_run(run)


@hookimpl(wrapper=True)
def build_launcher(run: Run[BitSettings]) -> Generator[None, Launch, Launch]:
    launch = yield
    if run.settings.device != "cuda":
        return launch
    env = {name: os.environ.get(name, value) for name, value in _CUDA_ENVIRONMENT.items()}
    if "PYTORCH_ALLOC_CONF" in os.environ and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        del env["PYTORCH_CUDA_ALLOC_CONF"]  # The older name would override the user's newer one.
    return replace(launch, env={**env, **launch.env})


@hookimpl
def prepare(run: Run[BitSettings], say: Callable[[str], None]) -> dict[str, Any]:
    from toolkit_bit.data.corpus import prepare_corpus

    return prepare_corpus(run, say)


@hookimpl
def build_model(run: Run[BitSettings]) -> Any:
    from toolkit_bit.engine.model import BitTransformer

    if "evaluated_weights" in run.prepared:
        from toolkit_bit.engine.generate import load_model

        return load_model(Path(run.prepared["evaluated_weights"]))[0]
    return BitTransformer(run.settings)


@hookimpl
def build_task(run: Run[BitSettings], worker: Worker, model: Any) -> Task:
    from toolkit_bit.engine.task import BitTask

    return BitTask(run, worker, model)


@hookimpl
def prepare_evaluation(
    saved: SavedModel, run: Run[BitSettings], data: str | None, say: Callable[[str], None]
) -> Run[BitSettings]:
    from toolkit_bit.saved.evaluation import prepare_evaluation

    return prepare_evaluation(saved, run, data, say)


@hookimpl
def generate_text(saved: SavedModel, generation: Generation) -> bool | None:
    from toolkit_bit.saved.config import CONFIG_FILE, MODEL_TYPE

    config = saved.path / CONFIG_FILE
    if not (saved.run or (config.is_file() and MODEL_TYPE.encode() in config.read_bytes())):
        return None
    from toolkit_bit.engine.generate import continue_text

    continue_text(saved, generation)
    return True
