"""Reads a YAML mapping safely, keeping each key's line for error messages."""

import re
from pathlib import Path
from typing import Any

import yaml

from toolkit.decoding import read_blocks
from toolkit.findings import UserError

FORMAT_VERSION = 1
_MAX_CHARS = 1 << 20
_SHAPE = "Write one `name: value` on each line."


def read_mapping(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The file's top-level mapping, less its `format_version`, and the line of each key."""
    text = ""
    for block in read_blocks(path, notify=lambda finding: None):
        text += block
        if len(text) > _MAX_CHARS:
            raise UserError(f"{path} is too large to be a settings file.", _SHAPE, code="config")
    try:
        content, lines = _parse(path, text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UserError(f"{where}: not valid YAML ({problem}).", _SHAPE, code="config") from None
    version = content.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}.",
            "Upgrade training-toolkit.",
            code="format-version",
        )
    return content, lines


def _parse(path: Path, text: str) -> tuple[dict[str, Any], dict[str, int]]:
    content: dict[str, Any] = {}
    lines: dict[str, int] = {}
    loader = yaml.SafeLoader(text)
    root = loader.get_single_node()
    if root is None:
        return content, lines
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} does not hold names with values.", _SHAPE, code="config")
    for key_node, value_node in root.value:
        name, line = str(key_node.value), key_node.start_mark.line + 1
        if name in content:
            raise UserError(
                f"{path}, line {line}: {name} is already set on line {lines[name]}.",
                "Keep one of the two.",
                code="config",
            )
        content[name], lines[name] = loader.construct_object(value_node, deep=True), line
        if value_node.tag.endswith(":int") and re.match(r"0\d|.*:", value_node.value):
            content[name] = value_node.value  # YAML reads 010 as octal, and 1:30 in base 60.
    return content, lines
