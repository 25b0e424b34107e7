"""A recipe: a name, a settings class, and the values that make it one particular job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from toolkit.findings import UserError, did_you_mean
from toolkit.settings.common import Settings
from toolkit.settings.yaml_files import read_mapping

_FILE_KEYS = ("name", "summary", "values", "profiles", "extends")
_COMMAND_FLAGS = {"profile", "config", "dry_run", "json", "help", "ctx"}


@dataclass(frozen=True)
class Recipe:
    """What `toolkit recipe NAME` runs.

    `profiles` maps a name for `--profile` to the values that it changes. A recipe that `extends`
    another inherits its hooks, values and profiles, and its settings class unless it names one.
    """

    name: str
    summary: str = ""
    settings: type[Settings] | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    profiles: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    extends: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise ValueError(f"recipe name {self.name!r} may hold letters, digits and . _ - only")
        if self.settings is not None and not issubclass(self.settings, Settings):
            raise TypeError(f"the settings of {self.name} must be a subclass of toolkit.Settings")
        if self.settings and (taken := _COMMAND_FLAGS & self.settings.model_fields.keys()):
            raise ValueError(f"{self.name} has a setting named {min(taken)}, which is reserved")
        if not isinstance(self.profiles, Mapping) or not all(
            isinstance(values, Mapping) for values in (self.values, *self.profiles.values())
        ):
            raise TypeError(f"the values and each profile of {self.name} must be mappings")

    @classmethod
    def from_yaml(cls, path: str | Path, settings: type[Settings] | None = None) -> Self:
        """Read every field but `settings` from a YAML file."""
        content, lines = read_mapping(Path(path))
        for key in content:
            if key not in _FILE_KEYS:
                raise UserError(
                    f"{path}, line {lines[key]}: a recipe has no key {key!r}.",
                    did_you_mean(key, _FILE_KEYS, f"The keys are {', '.join(_FILE_KEYS)}."),
                )
        return cls(settings=settings, **content)
