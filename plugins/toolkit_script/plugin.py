"""The hooks. Each imports its work when called, so that `toolkit list` stays instant."""

from importlib.resources import files

from toolkit import Launch, Recipe, Run, hookimpl
from toolkit_script.settings import ScriptSettings

TOOLKIT_API_VERSION = 1


@hookimpl
def register_recipes() -> list[Recipe]:
    return [Recipe.from_yaml(str(files("toolkit_recipes") / "script.yaml"), ScriptSettings)]


@hookimpl
def build_launcher(run: Run[ScriptSettings]) -> Launch:
    return Launch(run.extra_args or run.settings.command)
