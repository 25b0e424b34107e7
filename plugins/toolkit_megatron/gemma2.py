"""The entry point `gemma2`, under which stored runs name their recipe: `gemma2:gemma2-9b`."""

from toolkit import Recipe, hookimpl
from toolkit_megatron.settings import load_recipe

TOOLKIT_API_VERSION = 1


@hookimpl
def register_recipes() -> list[Recipe]:
    return [load_recipe("gemma2-9b")]
