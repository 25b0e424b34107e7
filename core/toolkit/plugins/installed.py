"""What is installed: a plugin, and a recipe with all that it inherits."""

import copyreg
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from pydantic import create_model

from toolkit.plugins.recipe import Recipe, RecipeFile
from toolkit.plugins.values import Family
from toolkit.settings import spellings
from toolkit.settings.common import Settings
from toolkit.settings.resolve import Value, from_recipe
from toolkit.support.findings import Finding, UserError, did_you_mean


@dataclass(frozen=True)
class Plugin:
    name: str
    distribution: str
    version: str
    module: object = None
    hooks: tuple[str, ...] = ()
    recipes: tuple[Recipe, ...] = ()
    settings: type[Settings] | None = None
    schedules: Mapping[str, Callable[[float], float]] = field(default_factory=dict)
    families: tuple[Family, ...] = ()
    trackers: tuple[str, ...] = ()
    export_formats: tuple[str, ...] = ()
    commands: Mapping[str, Callable[..., None]] = field(default_factory=dict)
    data_commands: Mapping[str, Callable[..., None]] = field(default_factory=dict)
    broken: str | None = None
    disabled: bool = False

    @property
    def usable(self) -> bool:
        return not self.disabled and self.broken is None

    @property
    def setting_names(self) -> list[str]:
        """The fields that its `register_settings` declares."""
        return _declared(self.settings, Settings) if self.settings else []

    @property
    def spellings(self) -> list[str]:
        """The keys of those fields and of their aliases."""
        aliases = self.settings.aliases if self.settings else {}
        return [*map(spellings.key, (*self.setting_names, *aliases))]


@dataclass(frozen=True)
class InstalledRecipe:
    name: str  # As typed: `plugin:recipe` where two recipes share a name, or a file's path.
    plugins: tuple[Plugin, ...]  # Its owner, then the owners of what it extends.
    lineage: tuple[Recipe, ...]  # Itself, then what it extends.
    base: "InstalledRecipe | None" = None  # What a file extends, if it was given by its path.
    installed_add_ons: tuple[Plugin, ...] = ()

    @property
    def qualified_name(self) -> str:
        return f"{self.plugins[0].name}:{(self.base or self).lineage[0].name}"

    @property
    def summary(self) -> str:
        own = self.lineage[0]
        return own.summary or (f"Extends {own.extends}." if own.extends else "")

    @cached_property
    def settings(self) -> type[Settings]:
        """The recipe's settings class, extended with the add-ons' fields and schedules."""
        settings = self._own_settings
        for extra in filter(None, (plugin.settings for plugin in self.add_ons)):
            settings = _combined(settings, extra)
        added = [name for plugin in self.add_ons for name in plugin.setting_names]
        schedules = dict(ChainMap(*(dict(plugin.schedules) for plugin in self.add_ons)))
        style, fields = settings.model_fields["lr_decay_style"], dict[str, Any]()
        if schedules and (known := spellings.choices(settings, "lr_decay_style")):
            schedules = {name: decay for name, decay in schedules.items() if name not in known}
            fields["lr_decay_style"] = (Literal[(*known, *schedules)], style)
        if added or fields:
            own = self._own_settings
            settings = create_model(own.__name__, __base__=settings, **fields)
            settings._add_on_fields, settings._schedules = tuple(added), schedules
            if not fields:  # No module holds this class, so a pickle names the recipe's own.
                copyreg.pickle(settings, lambda it: (object.__new__, (own,), it.__getstate__()))
        return settings

    @property
    def add_ons(self) -> list[Plugin]:
        return [plugin for plugin in self.installed_add_ons if not self.clashes(plugin)]

    def clashes(self, add_on: Plugin) -> list[str]:
        """The add-on's settings whose names this recipe has taken."""
        if not add_on.settings:
            return []
        own = *self._own_settings.model_fields, *spellings.aliases(self._own_settings)
        return [name for name in add_on.spellings if name in map(spellings.key, own)]

    @cached_property
    def _own_settings(self) -> type[Settings]:
        settings = Settings
        for recipe in reversed(self.lineage):
            settings = recipe.settings or settings
            if recipe.extra_settings:
                settings = _combined(settings, recipe.extra_settings)
        return settings

    @property
    def warnings(self) -> list[Finding]:
        """What reading its recipe files found, such as a guessed encoding."""
        return [w for file in self.lineage if isinstance(file, RecipeFile) for w in file.warnings]

    @property
    def values(self) -> dict[str, Any]:
        return {value.key: value.value for value in self.layers(None)}

    @property
    def profiles(self) -> dict[str, dict[str, Any]]:
        merged: dict[str, dict[str, Any]] = {}
        for recipe in reversed(self.lineage):
            for name, changes in recipe.profiles.items():
                merged.setdefault(name, {}).update(changes)
        return merged

    def layers(self, profile: str | None) -> list[Value]:
        """The recipe's values and then the profile's, lowest precedence first."""
        layers: list[Value] = []
        pending: dict[str, list[Value]] = {}
        for recipe in reversed(self.lineage):
            if isinstance(recipe, RecipeFile) and recipe.profile is not None:
                layers += _take(pending, recipe.profile, f"{recipe.values.path}: {recipe.extends}")
            layers += from_recipe(recipe.values, "recipe")
            for name, changes in recipe.profiles.items():
                pending.setdefault(name, []).extend(from_recipe(changes, f"profile {name}"))
        return layers if profile is None else layers + _take(pending, profile, self.name)

    def profile_for_hooks(self, profile: str | None) -> str | None:
        """The profile that hooks see. A recipe file's own profile maps to its base profile."""
        files = [recipe for recipe in self.lineage if isinstance(recipe, RecipeFile)]
        if any(profile in recipe.profiles for recipe in self.lineage if recipe not in files):
            return profile
        return next((file.profile for file in files if file.profile), None)


def _combined(base: type[Settings], extra: type[Settings]) -> type[Settings]:
    """Merge two classes. Fields that `extra` declares override `base`; inherited ones do not."""
    if issubclass(extra, base):
        return extra
    declared = {name: extra.model_fields[name] for name in _declared(extra, base)}
    fields: dict[str, Any] = {name: (info.annotation, info) for name, info in declared.items()}
    bases = (base,) if issubclass(base, extra) else (base, extra)
    configs = (*base.model_config.items(), *extra.model_config.items())
    config = {key: value for key, value in configs if value != Settings.model_config.get(key)}
    return create_model(extra.__name__, __base__=bases, __cls_kwargs__=config, **fields)


def _declared(extra: type[Settings], base: type[Settings]) -> list[str]:
    own = [inspect.get_annotations(c) for c in extra.__mro__ if not issubclass(base, c)]
    return [name for name in extra.model_fields if any(name in declared for declared in own)]


def _take(pending: dict[str, list[Value]], profile: str, owner: str) -> list[Value]:
    """Take a profile's values only once, so that reapplying it cannot override a recipe file."""
    if profile not in pending:
        known = f"Its profiles: {', '.join(pending) or 'none'}."
        message = f"{owner} has no profile named {profile}."
        raise UserError(message, did_you_mean(profile, pending, known), code="profile")
    values, pending[profile] = pending[profile], []
    return values
