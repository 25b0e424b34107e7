"""The hooks. Each imports its work when called, so that `toolkit list` stays instant."""

from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

from toolkit import Description, Finding, Launch, Outcome, Recipe, Run, Worker, hookimpl
from toolkit_script.settings import ScriptSettings

TOOLKIT_API_VERSION = 1


@hookimpl
def register_recipes() -> list[Recipe]:
    return [Recipe.from_yaml(str(files("toolkit_recipes") / "script.yaml"), ScriptSettings)]


@hookimpl
def derive_settings(run: Run[ScriptSettings]) -> dict[str, tuple[Any, str]]:
    from toolkit_script import planning

    return planning.derive(run)


@hookimpl
def preflight(run: Run[ScriptSettings]) -> list[Finding]:
    from toolkit_script import planning

    return planning.check(run)


@hookimpl
def describe(run: Run[ScriptSettings]) -> Description:
    from toolkit_script import planning

    return planning.describe(run)


@hookimpl
def build_launcher(run: Run[ScriptSettings]) -> Launch | None:
    from toolkit_script import planning

    return planning.launch(run)


@hookimpl
def prepare(run: Run[ScriptSettings], say: Callable[[str], None]) -> dict[str, Any]:
    from toolkit_script import planning

    return planning.prepare(run, say)


@hookimpl
def run_trainer(
    run: Run[ScriptSettings],
    worker: Worker,
    emit: Callable[[Mapping[str, Any]], None],
    progress: Callable[[], None],
    stop_request: Callable[[], str | None],
) -> Outcome:
    from toolkit_script.worker import Script

    return Script(run, worker, emit, progress).follow(stop_request)
