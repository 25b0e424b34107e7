"""A recipe: a name, a settings class, and the values that make it one particular job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from toolkit.settings.common import Settings
from toolkit.settings.yaml_files import Section, read_mapping
from toolkit.support.findings import Finding, UserError, did_you_mean

FILE_SUFFIXES = (".yaml", ".yml")
_FILE_KEYS = ("name", "summary", "values", "profiles", "extends")
COMMAND_FLAGS = {"profile", "config", "dry_run", "json", "help", "ctx"}


@dataclass(frozen=True)
class Recipe:
    """What `toolkit recipe NAME` runs.

    Attributes:
        name: Letters, digits, and `.`, `_` or `-`.
        summary: One line for `toolkit list`.
        settings: Its settings class. Default: that of the recipe that it extends.
        values: Values that replace the class's defaults.
        profiles: For each name that `--profile` takes, the values that it changes.
        extends: A recipe whose hooks, values and profiles it inherits.
        extra_settings: Fields to add to the inherited settings class, without importing that class.
    """

    name: str
    summary: str = ""
    settings: type[Settings] | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    profiles: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    extends: str | None = None
    extra_settings: type[Settings] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise ValueError(f"recipe name {self.name!r} may hold letters, digits and . _ - only")
        for settings in filter(None, (self.settings, self.extra_settings)):
            if not issubclass(settings, Settings):
                raise TypeError(
                    f"the settings of {self.name} must be a subclass of toolkit.Settings"
                )
            if taken := COMMAND_FLAGS & settings.model_fields.keys():
                raise ValueError(f"{self.name} has a setting named {min(taken)}, which is reserved")
        if not isinstance(self.profiles, Mapping) or not all(
            isinstance(values, Mapping) for values in (self.values, *self.profiles.values())
        ):
            raise TypeError(f"the values and each profile of {self.name} must be mappings")

    @classmethod
    def from_yaml(cls, path: str | Path, settings: type[Settings] | None = None) -> Self:
        """Read every field but `settings` from a YAML file. `name` defaults to the file's."""
        content = read_mapping(Path(path), may_repeat=True)  # A plugin's users cannot mend it.
        return cls(settings=settings, **_fields(content, _FILE_KEYS))


@dataclass(frozen=True)
class RecipeFile(Recipe):
    """A recipe in YAML, with no hooks. Its values count as user-given, and keep line numbers."""

    extends: str = field(kw_only=True)
    values: Section = field(kw_only=True)
    profile: str | None = None
    """A profile of the base, to apply below these values."""
    warnings: tuple[Finding, ...] = ()

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_mapping(path, depth=2)
        if content.get("extends") is None:
            fix = "Add `extends: NAME`, or give a file of settings alone to --config."
            message = f"{path} does not say which recipe it extends."
            raise UserError(message, fix, code="recipe")
        fields = _fields(content, (*_FILE_KEYS, "profile"))
        for key in ("name", "summary", "extends", "profile"):
            if not isinstance(fields.get(key, ""), str):
                message = f"{content.place(key)}: {key} must be text."
                raise UserError(message, "Give one value, in quotes.", code="recipe")
        profiles = _section(content, "profiles")
        fields["profiles"] = {name: _section(profiles, name) for name in profiles}
        try:
            fields["values"] = _section(content, "values")
            return cls(**fields, warnings=tuple(content.warnings))
        except ValueError as error:
            message = f"{content.place('name')}: {error}."
            raise UserError(message, "Change the name.", code="recipe") from None


def _fields(content: Section, keys: tuple[str, ...]) -> dict[str, Any]:
    for key in content:
        if key not in keys:
            known = f"The keys are {', '.join(keys)}. Settings are indented under values."
            message = f"{content.place(key)}: a recipe has no key {key!r}."
            raise UserError(message, did_you_mean(key, keys, known))
    name = re.sub(r"^\W|[^\w.-]", "_", content.path.stem)
    return {"name": name} | {key: value for key, value in content.items() if value is not None}


def _section(parent: Section, key: str) -> Section:
    section = parent.get(key)
    if not isinstance(section, Section | None):
        message = f"{parent.place(key)}: {key} must hold names with values."
        raise UserError(message, "Indent one `name: value` on each line below it.", code="recipe")
    return section or Section(parent.path)
