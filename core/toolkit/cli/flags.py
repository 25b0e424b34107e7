"""Turns each installed recipe into a command, with a flag for each of its settings."""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from toolkit.cli.words import Words, is_flag
from toolkit.plugins.installed import InstalledRecipe
from toolkit.plugins.registry import Registry
from toolkit.settings import spellings
from toolkit.settings.common import Settings
from toolkit.settings.resolve import Value, under_field_names
from toolkit.settings.roles import Role, is_blend, with_role
from toolkit.support.findings import Finding

_VARIABLES = re.compile(r"; \$\w+|  \[\$[^]]*\]")
_PLACEHOLDERS = {int: "N", float: "X"}
# A recipe's own setting of the same name overrides any flag in these two tables.
_PLANNING = {
    "--hardware": "Plan for another machine, such as 4xL4, 8xH100 or 8x64GB; start nothing.",
    "--fit": "Lower the micro-batch, and recompute, until the run fits. The global batch stays.",
    "--rehearse": "Trace a full-size step on fake tensors and fake ranks; start nothing.",
    "--force": "Start although the plan says that memory or the disk is too small.",
}
_PRINTERS = {
    "--print-config": "Print a recipe file to start from, with the settings given here.",
    "--print-schema": "Print the JSON Schema of such files, for an editor.",
    "--help-all": "Show every flag.",
}
_NEED_A_MODEL = ("--fit", "--rehearse", "--force")
_MAIN_OPTIONS = ("--profile", "--config", "--dry-run", "--hardware", "--help-all")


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
        installed = recipe

    def callback(ctx: typer.Context, **options: Any) -> None:
        own: dict[str, Any] = {
            f: options.get(f"own_{spellings.key(f)}") for f in _PLANNING | _PRINTERS
        }
        if own["--help-all"]:
            ctx.meta["all"] = True
            return print(ctx.get_help())
        from toolkit.planning.plan import Request

        fields, words = spellings.offered(recipe.settings), ctx.meta["words"]
        request = Request(
            options["profile"],
            options["config"],
            tuple(Value(n, options[n], "flag") for n in fields if options[n] is not None),
            ctx.meta["extra_args"],
            (*words.mistakes, *_strays(ctx, recipe.settings)),
            tuple(words.normal),
            **{flag[2:]: own[flag] for flag in _PLANNING if own[flag] is not None},
        )
        if own["--print-config"] or own["--print-schema"]:
            from toolkit.cli.recipe_files import config_text, schema_text

            return print(
                config_text(recipe, request) if own["--print-config"] else schema_text(recipe)
            )
        from toolkit.cli.recipe import run_recipe

        dry_run = options["dry_run"] or request.only_plans
        raise typer.Exit(run_recipe(registry, recipe, request, dry_run, options["json"]))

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
    installed: InstalledRecipe

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end, recipe = args.index("--") if "--" in args else len(args), self.installed
        words = Words(args[:end], self.params, recipe.settings, _defaults(recipe))
        ctx.meta.update(words=words, extra_args=tuple(args[end + 1 :]))
        return super().parse_args(ctx, args if ctx.resilient_parsing else [*words.normal])

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        options = {option.opts[0]: option for option in self.get_params(ctx)}
        if ctx.meta.get("all"):
            for option in options.values():
                heading = getattr(option, "rich_help_panel", None) or "Options"
                sections.setdefault(heading, []).append(option.get_help_record(ctx) or ("", ""))
        else:
            settings = self.installed.settings
            for name in spellings.main_fields(settings):
                heading = "Training" if name in Settings.model_fields else "Data and model"
                heading = heading if settings.uses_loop else "Settings"
                sections.setdefault(heading, []).append(_brief(options[spellings.flag(name)]))
            sections["Options"] = [_brief(options[f]) for f in _MAIN_OPTIONS if f in options]
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=36 if ctx.meta.get("all") else 26)


def _brief(option: Any) -> tuple[str, str]:
    """A help row without the option's aliases and environment variables."""
    return f"{option.opts[0]} {option.metavar or ''}".strip(), _VARIABLES.sub("", option.help)


def _defaults(recipe: InstalledRecipe) -> dict[str, Any]:
    fields = recipe.settings.model_fields.items()
    values = under_field_names(recipe.settings, recipe.layers(None), [])
    return {n: f.default for n, f in fields if not f.is_required()} | {
        v.key: v.value for v in values
    }


def _strays(ctx: typer.Context, settings: type[Settings]) -> Iterator[Finding]:
    elsewhere = "" if settings.uses_loop else " The trainer and its own flags go after `--`."
    known = [s for option in ctx.command.params for s in (*option.opts, *option.secondary_opts)]
    after_unknown = False
    for word in ctx.args:
        if is_flag(word):
            flag = word.partition("=")[0]
            fix = spellings.suggestion(flag, known, "--help-all lists the flags.") + elsewhere
            yield Finding("error", "unknown-setting", f"There is no flag {flag}.", fix)
        elif not after_unknown:  # Else it is that flag's value.
            fix = "Put a flag before it, and quote a value that holds spaces." + elsewhere
            yield Finding("error", "unknown-setting", f"{word!r} belongs to no flag.", fix)
        after_unknown = after_unknown or is_flag(word)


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
    yield _option("config", str | None, "--config", metavar="FILE", help="A YAML file of settings.")
    yield _option("dry_run", bool, "--dry-run", help="Check and show the plan; start nothing.")
    yield _option("json", bool, "--json", help="Print the plan, and then each event, as JSON.")
    taken = {
        *map(spellings.flag, recipe.settings.model_fields),
        *spellings.aliases(recipe.settings),
    }
    for flag, about in (_PLANNING | _PRINTERS).items():
        if flag not in taken and (recipe.settings.uses_loop or flag not in _NEED_A_MODEL):
            kind = str | None if flag == "--hardware" else bool
            details = {} if kind is bool else {"metavar": "NxDEVICE"}
            yield _option(f"own_{spellings.key(flag)}", kind, flag, help=about, **details)


def _setting_options(recipe: InstalledRecipe) -> Iterator[inspect.Parameter]:
    """Values stay strings here. The settings class converts them, whatever their source."""
    settings = recipe.settings
    others, variables = spellings.other_flags(settings), spellings.variables(settings)
    values = _defaults(recipe)
    has_epochs = any(map(values.get, with_role(settings, Role.EPOCHS)))
    for name in spellings.offered(settings):
        field = settings.model_fields[name]
        flag, kind = spellings.flag(name), spellings.value_type(settings, name)
        choices = spellings.choices(settings, name)
        # The run's length follows from its epochs.
        default = None if name == "max_steps" and has_epochs else values.get(name)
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
            many = spellings.is_list(settings, name) or is_blend(settings, name)
            yield _option(name, list[str] | None if many else str | None, flag, *also, **details)
        for switch, (target, value) in spellings.switches(settings).items():
            if target == name:
                details = {"rich_help_panel": details["rich_help_panel"]}
                same = f"The same as {flag} {value}."
                yield _option(f"switch_{spellings.key(switch)}", bool, switch, help=same, **details)


def _offer(choices: tuple[object, ...]) -> Callable[[], list[str]]:
    return lambda: [str(choice) for choice in choices]
