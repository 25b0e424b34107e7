"""The hooks."""

from collections.abc import Callable

from toolkit import hookimpl

TOOLKIT_API_VERSION = 1


@hookimpl
def register_commands() -> dict[str, Callable[..., None]]:
    from toolkit_import.command import import_file

    return {"import": import_file}
