"""The `toolkit` command."""

import signal
import sys
from typing import Annotated

import typer

from toolkit.cli import data, export, installed
from toolkit.cli.flags import RecipeGroup
from toolkit.cli.output import show_findings, terminal
from toolkit.findings import UserError, bad_path
from toolkit.runs.run import library_versions

app = typer.Typer(
    name="toolkit",
    help="Check the machine and the data, show the plan, train, and stop and resume safely.",
    no_args_is_help=True,
    rich_markup_mode=None,  # Help from plugins is text, and plain help starts faster.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
)
app.command("list")(installed.list_recipes)
app.command("plugins")(installed.list_plugins)
app.command("doctor")(installed.doctor)
app.add_typer(
    typer.Typer(cls=RecipeGroup, no_args_is_help=True, subcommand_metavar="NAME [OPTIONS]"),
    name="recipe",
    help="Check, plan, launch and follow a recipe.",
)
app.command("export")(export.export)
app.add_typer(data.app, name="data")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"training-toolkit {library_versions()['training-toolkit']}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


class _Terminated(BaseException):
    """SIGTERM before launch. Like KeyboardInterrupt, no `except Exception` can swallow it."""


def _terminate(*_: object) -> None:
    raise _Terminated


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    # A shell starts background jobs with SIGINT ignored, and `kill -INT` must still stop them.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="toolkit")
    except UserError as error:
        show_findings(terminal(stderr=True), error.findings)
        sys.exit(2)
    except OSError as error:
        if not error.filename:
            raise
        show_findings(terminal(stderr=True), [bad_path(error)])
        sys.exit(2)
    except _Terminated:
        sys.exit(128 + signal.SIGTERM)
