"""One package for each engine. Its `launch` module, if it has one, runs in the driver."""

from importlib import import_module
from types import ModuleType

from toolkit_megatron.settings import PretrainSettings


def driver_side(settings: PretrainSettings) -> ModuleType | None:
    """The engine's `derive`, `check` and `launch`. torch needs none: core's torchrun starts it."""
    if settings.engine == "torch":
        return None
    return import_module(f"{__name__}.{settings.engine}.launch")
