"""Finds plugins by entry point. A broken one is recorded with its reason and breaks no other."""

import os
import sys
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from itertools import chain
from pathlib import Path
from typing import Any

from toolkit.hookspecs import API_VERSION
from toolkit.plugins.hooks import Hooks
from toolkit.plugins.installed import InstalledRecipe, Plugin
from toolkit.plugins.recipe import COMMAND_FLAGS, FILE_SUFFIXES, Recipe, RecipeFile
from toolkit.plugins.values import Family
from toolkit.settings.common import Settings
from toolkit.settings.spellings import by_key, flag
from toolkit.support.files import local_path
from toolkit.support.findings import Finding, UserError, did_you_mean, summarize
from toolkit.support.redaction import redact

GROUP = "toolkit.plugins"
DISABLE_VARIABLE = "TOOLKIT_DISABLE_PLUGINS"
CORE = "core"
# A recipe's own setting may replace one of these flags. An add-on's would do so for every recipe.
_PLANNING_FLAGS = (
    "hardware",
    "fit",
    "rehearse",
    "force",
    "print_config",
    "print_schema",
    "help_all",
)


class Registry:
    def __init__(self, plugins: Iterable[Plugin]) -> None:
        self.plugins = list(plugins)
        # A plugin whose recipe extends a missing one is broken, which may break another in turn.
        while failure := self._fold_recipes():
            plugin, reason = failure
            self.plugins[self.plugins.index(plugin)] = replace(plugin, broken=reason)

    @classmethod
    def discover(cls) -> "Registry":
        disabled = {name.strip() for name in os.environ.get(DISABLE_VARIABLE, "").split(",")}
        plugins: list[Plugin] = []
        for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
            dist = point.dist
            plugin = Plugin(point.name, dist.name if dist else "", dist.version if dist else "")
            if plugin.name in {CORE, *(other.name for other in plugins)}:
                plugin = replace(plugin, name=f"{plugin.name}@{plugin.distribution}")
            off = plugin.name in disabled
            plugin = replace(plugin, disabled=True) if off else load_plugin(plugin, point)
            plugins.append(replace(plugin, broken=plugin.broken or _add_on_fault(plugin, plugins)))
        return cls(plugins)

    def find(self, name: str) -> InstalledRecipe:
        matches = [r for r in self.recipes if name in _spellings(r.qualified_name)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise UserError(
                f"{len(matches)} plugins have a recipe named {name}.",
                f"Say which: {' or '.join(match.qualified_name for match in matches)}.",
                code="recipe",
            )
        names = [recipe.name for recipe in self.recipes]
        fix = did_you_mean(name, names, "`toolkit list` shows the installed ones.")
        if unusable := [plugin.name for plugin in self.plugins if not plugin.usable]:
            fix += f" Broken or disabled plugins: {', '.join(unusable)}; see `toolkit plugins`."
        raise UserError(f"No recipe is named {name}.", fix, code="recipe")

    def find_stored(self, stored: Mapping[str, Any]) -> InstalledRecipe:
        """The recipe of a `run.json`."""
        return self.find(f"{stored['plugin']}:{stored['recipe'].rpartition(':')[2]}")

    def find_or_read(self, word: str) -> InstalledRecipe:
        """An installed recipe by its name, or a recipe file by its path."""
        is_path = os.sep in word or word.lower().endswith(FILE_SUFFIXES)
        if not is_path or any(word == recipe.name for recipe in self.recipes):
            return self.find(word)
        file = RecipeFile.read(local_path(word))
        try:
            base = self.find(file.extends)
        except UserError as error:
            raise UserError.of(
                replace(finding, message=f"{word} extends {file.extends}. {finding.message}")
                for finding in error.findings
            ) from None
        recipe = replace(base, name=word, lineage=(file, *base.lineage), base=base)
        recipe.layers(None)  # Refuses a profile that the base does not have.
        return recipe

    @property
    def usable(self) -> list[Plugin]:
        return [plugin for plugin in self.plugins if plugin.usable]

    def warnings(self, recipe: InstalledRecipe | None = None) -> list[Finding]:
        problems = {p.name: f"is broken: {p.broken}" for p in self.plugins if p.broken}
        for plugin in self.usable:
            if recipe and (taken := recipe.clashes(plugin)):
                problems[plugin.name] = f"is left out: {recipe.name} has its own {flag(taken[0])}."
        fix = f"Repair or uninstall it, or list it in {DISABLE_VARIABLE}."
        return [
            Finding("warning", "plugin", f"Plugin {n} {why}", fix) for n, why in problems.items()
        ]

    def hooks_for(self, recipe: InstalledRecipe, core: object | None = None) -> Hooks:
        """One run's hooks. Other recipes' plugins are left out, so no hook checks `run.recipe`."""
        modules = {plugin.name: plugin.module for plugin in (*recipe.add_ons, *recipe.plugins)}
        return Hooks(modules if core is None else {**modules, CORE: core})

    def _fold_recipes(self) -> tuple[Plugin, str] | None:
        owned = {
            f"{plugin.name}:{recipe.name}": (plugin, recipe)
            for plugin in self.usable
            for recipe in plugin.recipes
        }
        add_ons = tuple(plugin for plugin in self.usable if not plugin.recipes)
        self.recipes: list[InstalledRecipe] = []
        for qualified, (_, recipe) in owned.items():
            line = [qualified]
            while base := owned[line[-1]][1].extends:
                bases = [name for name in owned if base in _spellings(name) and name != line[-1]]
                if len(bases) != 1 or bases[0] in line:
                    why = "is ambiguous" if bases[1:] else "extends it" if bases else "is missing"
                    return owned[line[-1]][0], f"{line[-1]} extends {base}, which {why}"
                line.append(bases[0])
            shared = sum(other.name == recipe.name for _, other in owned.values()) > 1
            plugins, lineage = zip(*(owned[name] for name in line), strict=True)
            name = qualified if shared else recipe.name
            installed = InstalledRecipe(name, plugins, lineage, installed_add_ons=add_ons)
            try:
                installed.layers(None)
            except UserError as error:
                return plugins[0], str(error)
            self.recipes.append(installed)
        return None


@cache
def installed_families() -> Mapping[str, Family]:
    """What `register_families` returned, by model type. An add-on's replaces a recipe plugin's."""
    plugins = sorted(Registry.discover().usable, key=lambda plugin: not plugin.recipes)
    return {family.model_type: family for plugin in plugins for family in plugin.families}


def _spellings(qualified_name: str) -> tuple[str, str]:
    return qualified_name, qualified_name.rpartition(":")[2]


def load_plugin(plugin: Plugin, point: EntryPoint) -> Plugin:
    try:
        # What a plugin prints must not land in the middle of our JSON.
        with redirect_stdout(sys.stderr):
            module = point.load()
            version = getattr(module, "TOOLKIT_API_VERSION", API_VERSION)
            if version not in range(1, API_VERSION + 1):
                reason = f"it needs plugin API {version!r}, and this release has {API_VERSION}"
                return replace(plugin, broken=reason)
            hooks = Hooks({plugin.name: module})
            recipes = tuple(chain(*hooks.call.register_recipes()))
            plugin = replace(
                plugin,
                settings=next(iter(hooks.call.register_settings()), None),
                schedules=dict(ChainMap(*hooks.call.register_schedules())),
                families=tuple(chain(*hooks.call.register_families())),
                trackers=tuple(chain(*hooks.call.register_trackers())),
                export_formats=tuple(chain(*hooks.call.register_export_formats())),
                commands=dict(ChainMap(*hooks.call.register_commands())),
                data_commands=dict(ChainMap(*hooks.call.register_data_commands())),
            )
        if not (names := hooks.implemented_by(module)):
            recipes = _recipe_files(module)
    except UserError as error:
        return replace(plugin, broken=redact(f"{error} {error.findings[0].fix}".strip()))
    except (Exception, SystemExit) as error:
        return replace(plugin, broken=redact(summarize(error)))
    if not all(isinstance(recipe, Recipe) for recipe in recipes):
        return replace(plugin, broken="register_recipes must return a list of toolkit.Recipe")
    if not all(isinstance(family, Family) for family in plugin.families):
        return replace(plugin, broken="register_families must return a list of toolkit.Family")
    if len({recipe.name for recipe in recipes}) < len(recipes):
        return replace(plugin, broken="two of its recipes have the same name")
    if not names and not recipes:
        return replace(plugin, broken="it has no function marked with @toolkit.hookimpl")
    return replace(plugin, module=module, hooks=names, recipes=recipes)


def _add_on_fault(plugin: Plugin, earlier: list[Plugin]) -> str | None:
    if plugin.recipes and (plugin.settings or plugin.schedules):
        return "register_settings and register_schedules are for add-ons, which have no recipes"
    if plugin.settings is None:
        return None
    if not (isinstance(plugin.settings, type) and issubclass(plugin.settings, Settings)):
        return "register_settings must return a subclass of toolkit.Settings"
    owners = dict.fromkeys((*by_key(Settings), *COMMAND_FLAGS, *_PLANNING_FLAGS), CORE)
    owners |= {name: other.name for other in earlier if other.usable for name in other.spellings}
    if taken := [name for name in plugin.spellings if name in owners]:
        return f"its setting {taken[0]} already belongs to {owners[taken[0]]}"
    if needy := [n for n in plugin.setting_names if plugin.settings.model_fields[n].is_required()]:
        return f"its setting {needy[0]} needs a default"
    return None


def _recipe_files(package: object) -> tuple[Recipe, ...]:
    """A package with no hooks is a folder of recipe files."""
    found = (path for folder in getattr(package, "__path__", ()) for path in Path(folder).iterdir())
    return tuple(RecipeFile.read(path) for path in sorted(found) if path.suffix in FILE_SUFFIXES)
