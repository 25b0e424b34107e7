"""The hooks."""

from collections.abc import Callable

from toolkit import hookimpl


@hookimpl
def register_commands() -> dict[str, Callable[..., None]]:
    return {}
