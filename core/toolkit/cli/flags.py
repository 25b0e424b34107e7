"""Turns each installed recipe into a command, with a flag for each of its settings."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from toolkit.cli.recipe import Invocation, run_recipe
from toolkit.findings import Finding, did_you_mean
from toolkit.preflight.foresight import Foresight
from toolkit.preflight.plan import Request
from toolkit.registry import InstalledRecipe, Registry
from toolkit.settings import spellings
from toolkit.settings.resolve import Value, under_field_names

_PLACEHOLDERS = {int: "N", float: "X"}
# These flags, and the printers', give way to a recipe's own setting of the same name.
_FORESIGHT = {
    "--hardware": "Plan for another machine, such as 4xL4, 8xH100 or 8x64GB; start nothing.",
    "--fit": "Lower the micro-batch, and recompute, until the run fits. The global batch stays.",
    "--rehearse": "Trace a full-size step on fake tensors and fake ranks; start nothing.",
    "--force": "Start although the plan says that memory or the disk is too small.",
}
_PRINTERS = {
    "--print-config": "Print a recipe file to start from, with the settings given here.",
    "--print-schema": "Print the JSON Schema of such files, for an editor.",
}


class RecipeGroup(TyperGroup):
    @cached_property
    def _registry(self) -> Registry:
        return Registry.discover()

    def list_commands(self, ctx: Any) -> list[str]:
        return [recipe.name for recipe in self._registry.recipes]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if ctx.resilient_parsing and cmd_name not in self.list_commands(ctx):
            return None  # The shell is completing a name.
        return _command(self._registry, self._registry.find_or_read(cmd_name))


app = typer.Typer(
    cls=RecipeGroup,
    help="Check, plan, launch and follow a recipe: an installed one, or a YAML file.",
    no_args_is_help=True,
    subcommand_metavar="NAME|FILE [OPTIONS]",
)


def _command(registry: Registry, recipe: InstalledRecipe) -> Any:
    class Command(_RecipeCommand):
        settings = recipe.settings

    def callback(ctx: typer.Context, **options: Any) -> None:
        typed: Invocation = ctx.meta["invocation"]
        flags = tuple(
            Value(name, options[name], "flag")
            for name in recipe.settings.model_fields
            if options[name] is not None
        )
        mistakes = (*ctx.meta["mistakes"], *_strays(ctx))
        request = Request(options["profile"], options["config"], flags, typed.extra_args, mistakes)
        if asked := [flag for flag in _PRINTERS if options.get(f"own_{spellings.key(flag)}")]:
            from toolkit.cli.recipe_files import config_text, schema_text

            print(
                config_text(recipe, request) if "--print-config" in asked else schema_text(recipe)
            )
            raise typer.Exit
        own = {flag[2:]: options.get(f"own_{flag[2:]}") for flag in _FORESIGHT}
        foresight = Foresight(**{name: value for name, value in own.items() if value is not None})
        dry_run = options["dry_run"] or foresight.only_plans
        typed = replace(typed, foresight=foresight)
        raise typer.Exit(run_recipe(registry, recipe, request, typed, dry_run, options["json"]))

    parameters = [
        inspect.Parameter("ctx", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
        *_own_options(recipe),
        *_setting_options(recipe),
    ]
    callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    # Unknown words are reported by us, together with every other problem.
    lenient = {"ignore_unknown_options": True, "allow_extra_args": True}
    app.command(recipe.name, cls=Command, help=recipe.summary, context_settings=lenient)(callback)
    return typer.main.get_command(app)


class _RecipeCommand(TyperCommand):
    settings: Any

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["mistakes"] = []
        words = list(self._normalize(args[:end], ctx.meta["mistakes"].append))
        ctx.meta["invocation"] = Invocation(tuple(words), tuple(args[end + 1 :]))
        if ctx.resilient_parsing:
            words = args
        return super().parse_args(ctx, words)

    def _normalize(self, words: list[str], report: Callable[[Finding], None]) -> Iterator[str]:
        """One word, `--name=value`, for each value, whichever way a launcher spelt it."""
        names = {spellings.flag(name): name for name in self.settings.model_fields}
        names |= spellings.other_flags(self.settings)
        switches = spellings.switches(self.settings)
        takes_value: set[str] = set()
        on_or_off: set[str] = set()
        for option in self.params:
            kind = on_or_off if getattr(option, "is_flag", False) else takes_value
            kind.update(option.opts, option.secondary_opts)
        while words:
            word = words.pop(0)
            flag, equals, attached = word.partition("=")
            if word in switches:
                yield f"{spellings.flag(switches[word][0])}={switches[word][1]}"
            elif equals and flag in on_or_off:
                message = f"{flag} takes no value, and was given {attached!r}."
                report(Finding("error", "setting", message, "Write it alone, or its --no- form."))
            elif flag not in takes_value:
                yield word
            else:
                values = [attached] if equals else []
                many = flag in names and spellings.is_list(self.settings, names[flag])
                # Megatron's lists run on to the next flag: --data-path 0.3 a 0.7 b
                while words and not _is_flag(words[0]) and (many or not values):
                    values.append(words.pop(0))
                if not values:
                    report(Finding("error", "setting", f"{flag} needs a value.", "Add one."))
                flag = spellings.flag(names[flag]) if flag in names else flag
                yield from (f"{flag}={value}" for value in values)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if record := option.get_help_record(ctx):
                heading = getattr(option, "rich_help_panel", None) or "Options"
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=36)


def _is_flag(word: str) -> bool:
    return word.startswith("--") or word == "-h"


def _strays(ctx: typer.Context) -> Iterator[Finding]:
    known = [s for option in ctx.command.params for s in (*option.opts, *option.secondary_opts)]
    after_unknown = False
    for word in ctx.args:
        if _is_flag(word):
            flag = word.partition("=")[0]
            fix = did_you_mean(flag.replace("_", "-"), known, "--help lists the flags.")
            yield Finding("error", "unknown-setting", f"There is no flag {flag}.", fix)
        elif not after_unknown:  # Else it is that flag's value.
            fix = "Put a flag before it, and quote a value that holds spaces."
            yield Finding("error", "unknown-setting", f"{word!r} belongs to no flag.", fix)
        after_unknown = after_unknown or _is_flag(word)


def _option(name: str, kind: Any, *flags: str, **details: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*flags, show_default=False, **details)]
    default = False if kind is bool else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _own_options(recipe: InstalledRecipe) -> Iterator[inspect.Parameter]:
    profiles = list(recipe.profiles)
    yield _option(
        "profile",
        str | None,
        "--profile",
        metavar="NAME",
        help=f"A named set of values: {', '.join(profiles) or 'this recipe has none'}.",
        autocompletion=lambda: profiles,
    )
    yield _option(
        "config", Path | None, "--config", metavar="FILE", help="A YAML file of settings."
    )
    yield _option("dry_run", bool, "--dry-run", help="Check and show the plan; start nothing.")
    yield _option("json", bool, "--json", help="Print the plan, and then each event, as JSON.")
    taken = {
        *map(spellings.flag, recipe.settings.model_fields),
        *spellings.aliases(recipe.settings),
    }
    for flag, about in (_FORESIGHT | _PRINTERS).items():
        if flag not in taken:
            kind = str | None if flag == "--hardware" else bool
            details = {} if kind is bool else {"metavar": "NxDEVICE"}
            yield _option(f"own_{spellings.key(flag)}", kind, flag, help=about, **details)


def _setting_options(recipe: InstalledRecipe) -> Iterator[inspect.Parameter]:
    """Values stay strings here. The settings class converts them, whatever their source."""
    settings = recipe.settings
    others, variables = spellings.other_flags(settings), spellings.variables(settings)
    values = {v.key: v.value for v in under_field_names(settings, recipe.layers(None), [])}
    for name, field in settings.model_fields.items():
        flag, kind = spellings.flag(name), spellings.value_type(settings, name)
        choices = spellings.choices(settings, name)
        default = values.get(name, None if field.is_required() else field.default)
        notes = [f"${variable}" for variable, target in variables.items() if target == name]
        if default not in (None, (), []) and not field.default_factory and choices != (True,):
            words = default if isinstance(default, list | tuple) else [default]
            notes.insert(0, f"default: {' '.join(map(str, words))}")
        details: dict[str, Any] = {
            "help": (field.description or "") + (f"  [{'; '.join(notes)}]" if notes else ""),
            "rich_help_panel": spellings.heading(settings, name),
        }
        also = [spelling for spelling, target in others.items() if target == name]
        if kind is bool:
            yield _option(name, bool | None, f"{flag}/--no-{flag[2:]}", *also, **details)
        elif choices == (True,) and choices[0] is True:
            yield _option(name, bool | None, flag, *also, **details)
        else:
            details["metavar"] = "|".join(map(str, choices)) or _PLACEHOLDERS.get(kind, "TEXT")
            if choices:
                details["autocompletion"] = _offer(choices)
            many = spellings.is_list(settings, name)
            yield _option(name, list[str] | None if many else str | None, flag, *also, **details)
        for switch, (target, value) in spellings.switches(settings).items():
            if target == name:
                details = {"rich_help_panel": details["rich_help_panel"]}
                same = f"The same as {flag} {value}."
                yield _option(f"switch_{spellings.key(switch)}", bool, switch, help=same, **details)


def _offer(choices: tuple[object, ...]) -> Callable[[], list[str]]:
    return lambda: [str(choice) for choice in choices]
