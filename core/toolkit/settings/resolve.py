"""Resolves layers of values, lowest precedence first, into settings and each value's source."""

import reprlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from toolkit.settings import spellings
from toolkit.settings.blanks import blanks_in
from toolkit.settings.common import Settings
from toolkit.settings.limits import setting_problem
from toolkit.settings.roles import data_fields, is_blend
from toolkit.settings.yaml_files import Section, read_mapping
from toolkit.support.decoding import Notify
from toolkit.support.findings import Finding, UserError
from toolkit.support.redaction import redact_values


@dataclass(frozen=True)
class Value:
    key: str  # As written: a field's name, or any spelling of its flag.
    value: Any
    source: str
    given: bool = True  # By the user, not by the recipe or its profile.
    mapping: object = field(default=None, compare=False)  # The same for keys of one YAML mapping.


@dataclass(frozen=True)
class Resolved:
    """Where there are `findings`, `settings` is made of the values that were valid."""

    settings: Settings
    sources: dict[str, str]
    given: frozenset[str]
    findings: list[Finding]


def from_recipe(values: Mapping[str, Any], source: str) -> list[Value]:
    if isinstance(values, Section):  # Of a recipe file, which is the user's own.
        return _from_section(values)
    return [Value(name, value, source, given=False) for name, value in values.items()]


def _from_section(section: Section) -> list[Value]:
    own = object()
    return [
        Value(name, value, section.place(name), mapping=None if name in section.merged else own)
        for name, value in section.items()
    ]


def from_config(path: Path, notify: Notify = lambda _: None) -> list[Value]:
    content = read_mapping(path)
    if {"extends", "values"} <= content.keys():
        fix = f"Give it in place of the recipe's name: toolkit recipe {shlex.quote(str(path))}"
        raise UserError(f"--config {path} is a recipe, not a list of settings.", fix, code="config")
    for warning in content.warnings:
        notify(warning)
    return _from_section(content)


def from_environment(settings: type[Settings], environ: Mapping[str, str]) -> list[Value]:
    return [
        Value(name, environ[variable], f"${variable}")
        for variable, name in spellings.variables(settings).items()
        if environ.get(variable)  # Empty means unset, as in the shell's ${NAME:-default}.
    ]


def resolve(
    settings: type[Settings], values: list[Value], stored: Mapping[str, Any] | None = None
) -> Resolved:
    """Later values win. Raises `UserError` only if no valid settings can be made at all.

    The limits do not apply to a value that the run has `stored` already.
    """
    findings: list[Finding] = []
    stacks: dict[str, list[Value]] = {}
    for value in under_field_names(settings, values, findings):
        stacks.setdefault(value.key, []).append(value)
    while True:
        top = {name: stack[-1] for name, stack in stacks.items() if stack}
        if unfilled := [name for name, value in top.items() if blanks_in(value.value)]:
            findings += [_unfilled(stacks[name].pop()) for name in unfilled]
            continue
        try:
            valid = settings.model_validate({name: value.value for name, value in top.items()})
        except ValidationError as error:
            # A list has an error for each bad item, and the finding is about the whole setting.
            distinct = {(each["loc"][:1], each["msg"]): each for each in error.errors()}
            findings += [_explain(details, top) for details in distinct.values()]
            bad = {str(details["loc"][0]) if details["loc"] else "" for details in error.errors()}
            if not bad <= top.keys():
                raise UserError.of(findings) from None
        else:
            # Not a validator: a stored run must open, and a recipe knows its own values.
            then = stored or {}
            outside = (
                name
                for name, value in top.items()
                if value.source != "recipe"
                and (value.given or not value.source.startswith("profile "))
                and not (name in then and then[name] == getattr(valid, name))
            )
            problems = {name: why for name in outside if (why := setting_problem(valid, name))}
            findings += [_invalid(top[name], problem) for name, problem in problems.items()]
            if not (bad := {*problems}):
                break
        # Fall back to the value below, so that the other checks can still run.
        for name in bad:
            stacks[name].pop()
    sources = {name: value.source for name, value in top.items()}
    given = frozenset(name for name, value in top.items() if value.given)
    return Resolved(valid, sources, given, [*findings, *_replaced_by_profile(valid, stacks)])


def _replaced_by_profile(settings: Settings, stacks: dict[str, list[Value]]) -> Iterator[Finding]:
    """An installed profile ranks above a recipe file, and may bring its own data and model."""
    lost: dict[str, tuple[Value, Value]] = {}
    for name, stack in stacks.items():
        if stack and stack[-1].source.startswith("profile ") and not stack[-1].given:
            mine = next((value for value in reversed(stack) if value.given), None)
            if mine and str(mine.value) != str(stack[-1].value):
                lost[name] = mine, stack[-1]
    if not lost:
        return
    profile = next(theirs.source for _, theirs in lost.values()).removeprefix("profile ")
    lines = [
        f"{name} is {_shown(theirs.value)}, not {_shown(mine.value)} ({mine.source})"
        for name, (mine, theirs) in lost.items()
    ]
    data = {name: lost[name][0].value for name in lost if name in data_fields(type(settings))}
    flags = shlex.join(spellings.as_flags({name: v for name, v in data.items() if v}))
    fix = f"To try your data at this size, add {flags}" if flags else "A flag keeps a value."
    fix += f"\nTo keep all of them, write `profile: {profile}` in the file, and drop --profile."
    message = "\n".join([f"--profile {profile} replaces values of the recipe file:", *lines])
    yield Finding("warning", "profile", message, fix, scope="settings")


def under_field_names(
    settings: type[Settings], values: list[Value], findings: list[Finding]
) -> Iterator[Value]:
    """Each value under its field's name. One that belongs to no field adds to `findings`."""
    names = spellings.by_key(settings)
    switches = {spellings.key(s): target for s, target in spellings.switches(settings).items()}
    written: dict[tuple[object, str], tuple[Value, Any]] = {}
    for value in values:
        key, content = spellings.key(value.key), value.value
        if key in switches and content is True:
            key, content = switches[key]
        if key == "unresolved" and key not in names:
            findings += [_unresolved(value)] if content else []
            continue
        if key not in names:
            message = f"{value.source}: there is no setting named {value.key}."
            if key in switches:
                message = f"{value.source}: {value.key} can only be true."
                fix = f"Set {switches[key][0]} instead."
            else:
                fix = spellings.suggestion(
                    key, names, "The recipe's --help-all lists its settings."
                )
            findings.append(Finding("error", "unknown-setting", message, fix))
            continue
        name = names[key]
        if spellings.is_list(settings, name) and not isinstance(content, list | tuple | None):
            content = [content]
        if is_blend(settings, name) and isinstance(content, list | tuple):
            content = _joined(content)
        kind = spellings.value_type(settings, name)
        if isinstance(content, bool) and kind in (int, float):
            content = str(content)  # pydantic would read YAML's `yes` as 1.
        if get_origin(kind) is Literal:  # A flag gives "2" for the choice 2.
            content = next((c for c in get_args(kind) if str(c) == content), content)
        first, earlier = written.setdefault((value.mapping, name), (value, content))
        if value.mapping and first is not value and earlier != content:
            message = (
                f"{value.source}: {value.key} is already set, as {first.key} ({first.source})."
            )
            findings.append(Finding("error", "setting", message, "Keep one of the two."))
        yield Value(name, content, value.source, value.given)


def _joined(items: Sequence[object]) -> object:
    """Anything but words and numbers is left as it is, for validation to refuse."""
    if not all(type(item) in (str, int, float) for item in items):
        return items
    return shlex.join(map(str, items)) if len(items) != 1 else items[0]


def missing(name: str) -> Finding:
    flag = spellings.flag(name)
    return Finding("error", "setting", f"{flag} has no value.", f"Pass {flag}.")


def _explain(details: ErrorDetails, values: Mapping[str, Value]) -> Finding:
    problem = details["msg"].removeprefix("Value error, ").rstrip(".")
    problem = problem.replace("Input should be", "it must be")
    if not details["loc"]:
        return Finding("error", "setting", f"{problem}.", "Change one of these settings.")
    name = str(details["loc"][0])
    return _invalid(values[name], problem) if name in values else missing(name)


def _unresolved(value: Value) -> Finding:
    """A file lists what its user must decide before a run. `toolkit import` writes such a list."""
    items = value.value if isinstance(value.value, list | tuple) else [value.value]
    message = "\n".join([f"{value.source}: these are unresolved:", *map(str, items)])
    fix = "Delete each from `unresolved` in the file, once you have dealt with it or accept it."
    return Finding("error", "unresolved", message, fix, scope="settings")


def _unfilled(value: Value) -> Finding:
    blanks = ", ".join(dict.fromkeys(blanks_in(value.value)))
    message = f"{value.source}: {value.key} is not filled in: {blanks}."
    fix = f"Write the value in place of the blank, or pass {spellings.flag(value.key)}."
    return Finding("error", "blank", message, fix, scope="settings")


def _invalid(value: Value, problem: str) -> Finding:
    origin = "" if value.source == "flag" else f" (from {value.source.removeprefix('from ')})"
    message = f"{spellings.flag(value.key)} is {_shown(value.value)}{origin}, but {problem}."
    return Finding(
        "error", "setting", message, "Correct the value; --help-all describes the setting."
    )


def _shown(value: object) -> str:
    """Masked before it is shortened, or the ends of a secret would remain."""
    short = reprlib.Repr()
    short.maxstring, short.maxlevel = 100, 2
    return short.repr(redact_values(value))
