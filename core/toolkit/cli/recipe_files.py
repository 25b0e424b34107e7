"""`--print-config` and `--print-schema`: a starter recipe file, and its JSON Schema."""

import json
import math
import sys
from collections.abc import Iterator
from textwrap import indent, wrap
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from toolkit.api.resuming import PLACING
from toolkit.cli.output import show_findings, terminal
from toolkit.planning.plan import Request
from toolkit.plugins.installed import InstalledRecipe
from toolkit.settings import resolve, spellings
from toolkit.settings.common import Settings
from toolkit.settings.yaml_files import FORMAT_VERSION
from toolkit.support.findings import Finding, UserError, has_errors
from toolkit.support.redaction import MASK, redact_texts

_WIDTH = 96
_HEAD = """\
# A recipe file. Run it with `toolkit recipe ./FILE.yaml`.
# A setting that is commented out shows what it inherits. Remove its `# ` to change it.
#
# For completion in an editor: toolkit recipe {base} --print-schema > {schema}
# yaml-language-server: $schema={schema}

format_version: {version}
{origin}
# name: my-recipe  # Default: the file's name.
# summary: One line for --help.
"""
_NO_PROFILES = """\
# Sets of values for --profile, beside the inherited ones. A profile ranks above the values.
# profiles:
#   short:
#     max_steps: 10"""


def config_text(recipe: InstalledRecipe, request: Request) -> str:
    """Sets only the values that differ from the base recipe, since set values are not derived."""
    if request.extra_args:
        raise UserError("A recipe file cannot hold the arguments after `--`.", "Drop them.")
    settings, base = recipe.settings, recipe.base or recipe
    findings = [*request.mistakes, *recipe.warnings]
    given = request.given(settings, findings.append)
    # Skip rank and address variables: they describe one node of one job.
    given = [v for v in given if not (v.source[0] == "$" and v.key in PLACING)]
    layers = [*recipe.layers(request.profile), *given]
    named = list(resolve.under_field_names(settings, layers, findings))
    values = _defaults(settings) | {value.key: value.value for value in named}
    if values.keys() == settings.model_fields.keys():  # Else required values are still missing.
        resolved = resolve.resolve(settings, named)
        findings, values = findings + resolved.findings, dict(resolved.settings)
    if has_errors(findings):
        raise UserError.of(findings)
    for name, value in to_jsonable_python(values).items():
        if redact_texts(value) != value:
            message = f"{name} holds the value of a secret variable, which is printed as {MASK}."
            findings.append(Finding("warning", "secret", message, "Leave it in the environment."))
    show_findings(terminal(stderr=True), findings)

    # A file may build on one profile. Any other is written out.
    profile = recipe.profile_for_hooks(None) if recipe.base else None
    profile = profile or (request.profile if request.profile in base.profiles else None)
    inherited = [*resolve.under_field_names(settings, base.layers(profile), [])]
    chosen = {value.key for value in named if value not in inherited}
    origin = {"extends": base.name} | ({"profile": profile} if profile else {})
    schema = f"{base.lineage[0].name}.schema.json"
    head = _HEAD.format(
        base=base.name, origin=_block(origin), schema=schema, version=FORMAT_VERSION
    )
    body = indent("\n".join(_settings_lines(settings, values, chosen)), "  ")
    own = recipe.lineage[0].profiles if recipe.base else {}
    profiles = _block({"profiles": own}) if own else _NO_PROFILES
    return f"{head}\nvalues:\n{body}\n{profiles}"


def schema_text(recipe: InstalledRecipe) -> str:
    base = recipe.base or recipe
    values = base.settings.model_json_schema(by_alias=False)
    definitions = values.pop("$defs", {})
    for key in ("required", "title", "description"):  # What is required may be inherited.
        values.pop(key, None)
    values["properties"] = {n: values["properties"][n] for n in spellings.offered(base.settings)}
    inherited = {
        v.key: v.value for v in resolve.under_field_names(base.settings, base.layers(None), [])
    }
    for name, field in values["properties"].items():
        field.pop("title", None)
        if name in inherited:
            field["default"] = to_jsonable_python(inherited[name])
        for form in field.get("anyOf", [field]):
            if form.get("type") == "array":  # A list of one may be written as its item.
                form["type"] = sorted({"array", form.get("items", {}).get("type", "array")})
    section = {"$ref": "#/$defs/values"}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"A recipe file that extends {base.name}",
        "type": "object",
        "required": ["extends"],
        "additionalProperties": False,
        "properties": {
            "format_version": {"const": FORMAT_VERSION},
            "extends": {"enum": list(dict.fromkeys([base.name, base.qualified_name]))},
            "profile": {"enum": [*base.profiles, None], "description": "Applied below the values."},
            "name": {"type": "string", "description": "Default: the file's name."},
            "summary": {"type": "string", "description": "One line for --help."},
            "values": section,
            "profiles": {"type": ["object", "null"], "additionalProperties": section},
        },
        "$defs": {**definitions, "values": {**values, "type": ["object", "null"]}},
    }
    return json.dumps(schema, indent=2)


def _defaults(settings: type[Settings]) -> dict[str, Any]:
    fields = settings.model_fields.items()
    return {n: None if f.default_factory else f.default for n, f in fields if not f.is_required()}


def _settings_lines(
    settings: type[Settings], values: dict[str, Any], chosen: set[str]
) -> Iterator[str]:
    for heading, names in spellings.by_heading(settings).items():
        yield from (f"## --- {heading} ".ljust(_WIDTH, "-"), "")
        for name in names:
            about = settings.model_fields[name].description or ""
            if choices := spellings.choices(settings, name):
                about += f" One of: {', '.join(map(_as_yaml, choices))}."
            about += "" if name in values else " Required."
            yield from wrap(about.strip(), _WIDTH, initial_indent="## ", subsequent_indent="## ")
            yield from (f"{'' if name in chosen else '# '}{name}: {_as_yaml(values.get(name))}", "")


def _block(value: object) -> str:
    return _dump(redact_texts(to_jsonable_python(value)), sort_keys=False)


def _as_yaml(value: object) -> str:
    """On one line. In a flow sequence YAML quotes all that could be misread."""
    plain = redact_texts(to_jsonable_python(value))
    style = '"' if "\\n" in json.dumps(plain) else None  # Escapes newlines, to stay on one line.
    return _dump([plain], default_flow_style=True, default_style=style, width=math.inf)[1:-1]


def _dump(value: object, **options: Any) -> str:
    # In a locale that is not UTF-8, YAML escapes non-ASCII text.
    unicode = (sys.stdout.encoding or "").lower() == "utf-8"
    return yaml.safe_dump(value, allow_unicode=unicode, **options).strip()
