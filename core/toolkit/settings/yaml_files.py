"""Reads a YAML mapping safely, keeping each key's line for error messages."""

import re
from pathlib import Path
from typing import Any

import yaml

from toolkit.support.decoding import read_blocks
from toolkit.support.findings import UserError

FORMAT_VERSION = 1
_MAX_CHARS = 1 << 20
_MERGE = "tag:yaml.org,2002:merge"
_SHAPE = "Write one `name: value` on each line."
_PASTED = {
    "```": "Remove the lines with ```, which belong to Markdown.",
    "\xa0": "Replace the file's no-break spaces (U+00A0) with plain ones.",
}


class Section(dict[str, Any]):
    """A YAML mapping that knows its file and each key's line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[str, int] = {}

    def place(self, key: str) -> str:
        return f"{self.path}, line {self.lines[key]}"


def read_mapping(path: Path, depth: int = 0) -> Section:
    """The file's mapping, without `format_version`. Mappings up to `depth` deep are `Section`s."""
    text = ""
    for block in read_blocks(path, notify=lambda finding: None):
        text += block
        if len(text) > _MAX_CHARS:
            raise UserError(f"{path} is too large to be a settings file.", _SHAPE, code="config")
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node() or yaml.MappingNode("", [])
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} does not hold names with values.", _SHAPE, code="config")
        content = _section(path, loader, root, depth)
    except (yaml.YAMLError, RecursionError, ValueError, KeyError, AttributeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        fix = next((advice for sign, advice in _PASTED.items() if sign in text), _SHAPE)
        raise UserError(f"{where}: not valid YAML ({problem}).", fix, code="config") from None
    version = content.pop("format_version", FORMAT_VERSION)
    if version not in [form(n) for n in range(1, FORMAT_VERSION + 1) for form in (int, str)]:
        raise UserError(
            f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}.",
            "Upgrade training-toolkit.",
            code="format-version",
        )
    return content


def _section(path: Path, loader: yaml.SafeLoader, node: yaml.MappingNode, depth: int) -> Section:
    written: dict[str, int] = {}
    for key, _ in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in written and key.tag != _MERGE:
            message = f"{path}, line {line}: {name} is already set on line {written[name]}."
            raise UserError(message, "Keep one of the two.", code="config")
        written[name] = line
    # Expand `<<: *other`, where own keys win. Deduplicate, since an alias may revisit this node.
    loader.flatten_mapping(node)
    node.value = list({str(key.value): (key, value) for key, value in node.value}.values())

    section = Section(path)
    for key, value in node.value:
        name = str(key.value)
        section.lines[name] = key.start_mark.line + 1
        if depth and isinstance(value, yaml.MappingNode):
            section[name] = _section(path, loader, value, depth - 1)
        elif value.tag.endswith(":int") and re.match(r"0\d|.*:", value.value):
            section[name] = value.value  # YAML reads 010 as octal, and 1:30 in base 60.
        else:
            section[name] = loader.construct_object(value, deep=True)
    return section
