"""The `toolkit` command."""

import gc
import pkgutil
import signal
import sys
from collections import ChainMap
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from toolkit.cli.output import show_findings, terminal
from toolkit.cli.words import dropped_values
from toolkit.runs.run import library_versions
from toolkit.settings.limits import value_problem
from toolkit.support.findings import Finding, UserError, bad_path, summarize

# In the order of --help. Each is a function with Typer's annotations, or a group of them.
_COMMANDS = {
    "list": "toolkit.cli.installed:list_recipes",
    "plugins": "toolkit.cli.installed:list_plugins",
    "doctor": "toolkit.cli.installed:doctor",
    "recipe": "toolkit.cli.flags:app",
    "runs": "toolkit.cli.runs:runs",
    "status": "toolkit.cli.runs:status",
    "stop": "toolkit.cli.runs:stop",
    "resume": "toolkit.cli.runs:resume",
    "report": "toolkit.cli.report:report",
    "eval": "toolkit.cli.evaluate:evaluate",
    "generate": "toolkit.cli.generate:generate",
    "chat": "toolkit.cli.chat:chat",
    "export": "toolkit.cli.export:export",
    "data": "toolkit.cli.data:app",
    "new-plugin": "toolkit.cli.new_plugin:new_plugin",
}
_YIELDING = {"chat"}  # A plugin may have had a command of this name before core did.


class _Commands(TyperGroup):
    """Imports only the command that was asked for, so that each starts quickly."""

    @cached_property
    def _added(self) -> dict[str, Any]:
        from toolkit.plugins.registry import Registry

        return dict(ChainMap(*(dict(plugin.commands) for plugin in Registry.discover().usable)))

    def list_commands(self, ctx: Any) -> list[str]:
        return list({**_COMMANDS, **self._added})

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in _COMMANDS and not (cmd_name in _YIELDING and cmd_name in self._added):
            found = pkgutil.resolve_name(_COMMANDS[cmd_name])
        elif not (found := self._added.get(cmd_name)):
            # Typer takes its "did you mean" suggestions from `commands`.
            self.commands = dict.fromkeys(self.list_commands(ctx), self)
            return None
        try:
            return as_command(cmd_name, found)
        except Exception as error:  # Typer rejects an annotation. The other commands still work.
            message = f"A plugin's command {cmd_name} is broken: {summarize(error)}"
            show_findings(terminal(stderr=True), [Finding("warning", "plugin", message)])
            return None


class _Command(TyperCommand):
    """Applies a recipe's rules on repeated flags and on limits to any other command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [part for w in args for part in (w.split("=", 1) if w.startswith("--") else [w])]
        rest = super().parse_args(ctx, args)
        if ctx.resilient_parsing:
            return rest
        for option in self.params:
            if problem := value_problem(ctx.params.get(option.name)):
                raise UserError(f"{option.opts[0]} is not usable: {problem}.", "Correct the value.")
        single = {
            spelling: option.opts[0]
            for option in self.params
            for spelling in option.opts
            if spelling[0] == "-" and not (option.multiple or getattr(option, "is_flag", False))
        }
        given = ((single[flag], value) for flag, value in pairwise(words) if flag in single)
        if warnings := list(dropped_values(given, ())):
            show_findings(terminal(stderr=True), warnings)
        return rest


def as_command(name: str, function_or_group: Any) -> Any:
    holder = typer.Typer(add_completion=False, rich_markup_mode=None)
    if isinstance(function_or_group, typer.Typer):
        holder.add_typer(function_or_group, name=name)
    else:
        parsing = getattr(function_or_group, "context_settings", None)
        holder.command(name, cls=_Command, context_settings=parsing)(function_or_group)
    return typer.main.get_group(holder).commands[name]


app = typer.Typer(
    name="toolkit",
    cls=_Commands,
    help="Check the machine and the data, show the plan, train, and stop and resume safely.",
    no_args_is_help=True,
    rich_markup_mode=None,  # Help from plugins is text, and plain help starts faster.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
)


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
    gc.freeze()  # Exempt imported objects from garbage collection, which also speeds up exit.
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
