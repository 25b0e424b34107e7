"""The hooks. Each imports its work when called, so that `toolkit list` stays instant."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit import (
    Description,
    Export,
    Finding,
    Generation,
    Launch,
    Machine,
    Objective,
    Recipe,
    Run,
    SavedModel,
    Task,
    UserError,
    Worker,
    hookimpl,
)
from toolkit_sft.data import check
from toolkit_sft.planning.environment import worker_environment
from toolkit_sft.settings import RECIPES, SftSettings, kind_of, load_recipe

TOOLKIT_API_VERSION = 1


@hookimpl
def register_recipes() -> list[Recipe]:
    return [*map(load_recipe, RECIPES)]


@hookimpl
def register_data_commands() -> dict[str, Callable[..., None]]:
    return {"check": check.check}


@hookimpl
def derive_settings(run: Run[SftSettings], machine: Machine) -> dict[str, tuple[Any, str]]:
    from toolkit_sft.planning.derive import derive

    return derive(run, machine)


@hookimpl
def preflight(run: Run[SftSettings], machine: Machine) -> list[Finding]:
    from toolkit_sft.planning.checks import check_run

    return check_run(run, machine)


@hookimpl
def describe(run: Run[SftSettings]) -> Description:
    from toolkit_sft.planning.describe import describe_run

    return describe_run(run)


@hookimpl(wrapper=True)
def build_launcher(run: Run[SftSettings]) -> Generator[None, Launch, Launch]:
    launch = yield
    return replace(launch, env={**worker_environment(run.settings), **launch.env})


@hookimpl
def prepare(run: Run[SftSettings], say: Callable[[str], None]) -> dict[str, Any]:
    from toolkit_sft.planning.prepare import prepare_run

    return prepare_run(run, say)


@hookimpl
def build_model(run: Run[SftSettings], worker: Worker) -> Any:
    from toolkit_sft.engine.model import model_of

    model = model_of(run, worker.device)
    if "evaluated_adapter" in run.prepared:
        from toolkit_sft.saved.loading import load_adapter

        load_adapter(model, Path(run.prepared["evaluated_adapter"]))
    return model


@hookimpl
def build_objective(run: Run[SftSettings]) -> Objective | None:
    from toolkit_sft.engine.objectives import objective_of

    return objective_of(run.settings)


@hookimpl
def build_task(
    run: Run[SftSettings], worker: Worker, model: Any, objective: Objective | None
) -> Task:
    from toolkit_sft.engine.preferences import PreferenceTask
    from toolkit_sft.engine.task import SftTask

    if kind_of(run.settings) == "examples":
        return SftTask(run, worker, model)
    if objective is None:
        message = f"No plugin's build_objective knows the --loss-type of {run.recipe}."
        raise UserError(message, "Its plugin must return a toolkit.Objective from that hook.")
    return PreferenceTask(run, worker, model, objective)


@hookimpl(wrapper=True, specname="build_task")
def check_linear_attention(model: Any) -> Generator[None, Task, Task]:
    from toolkit_sft.engine.task import tune_foreign_task

    task = yield
    tune_foreign_task(task, model)
    return task


@hookimpl
def prepare_evaluation(
    saved: SavedModel, run: Run[SftSettings], data: str | None, say: Callable[[str], None]
) -> Run[SftSettings]:
    from toolkit_sft.saved.evaluation import prepare_evaluation

    return prepare_evaluation(saved, run, data, say)


@hookimpl
def score_answers(
    saved: SavedModel, run: Run[SftSettings], count: int, say: Callable[[str], None]
) -> dict[str, float]:
    from toolkit_sft.saved.grading import score_answers

    return score_answers(saved, run, count, say)


@hookimpl
def generate_text(saved: SavedModel, generation: Generation) -> bool | None:
    from toolkit_sft.saved.kinds import is_fine_tune

    if not is_fine_tune(saved):
        return None
    from toolkit_sft.saved.generation import generate

    generate(saved, generation)
    return True


@hookimpl
def open_chat(
    saved: SavedModel, device: str
) -> Callable[[Sequence[Mapping[str, str]], Generation], None] | None:
    from toolkit_sft.saved.kinds import is_fine_tune

    if not is_fine_tune(saved):
        return None
    from toolkit_sft.saved.generation import Chat

    return Chat(saved, device).answer


@hookimpl
def adopt_model(
    saved: SavedModel | None, like: SavedModel | None, scratch: Path, say: Callable[[str], None]
) -> SavedModel | None:
    from toolkit_sft.saved.kinds import is_fine_tune

    if saved and saved.run and not isinstance(saved.run.settings, SftSettings):
        saved = replace(saved, run=None)  # Another recipe's final/ may be a Hugging Face folder.
    if saved and not is_fine_tune(saved):
        return None
    from toolkit_sft.saved.adoption import adopt

    return adopt(saved, like, scratch, say)


@hookimpl
def export_model(export: Export) -> bool | None:
    from toolkit_sft.saved.kinds import is_fine_tune

    if not (export.saved and is_fine_tune(export.saved)):
        return None
    if export.format in ("hf", "merged"):
        from toolkit_sft.saved.merge import export_merged as write
    elif export.format == "adapter":
        from toolkit_sft.saved.merge import export_adapter as write
    elif export.format == "ollama":
        from toolkit_sft.saved.modelfile import write_modelfile as write
    else:
        return None
    write(export)
    return True
