"""Reads a YAML mapping safely, keeping each key's line for error messages."""

import re
import reprlib
from pathlib import Path
from typing import Any

import yaml

from toolkit.support.decoding import read_blocks
from toolkit.support.findings import Finding, UserError

FORMAT_VERSION = 1
# The first three count an alias as all that it stands for.
MAX_CHARS, MAX_VALUES, MAX_DEPTH = 1 << 20, 50_000, 32
MAX_NUMBER_CHARS = 1000
_MERGE = "tag:yaml.org,2002:merge"
_SHAPE = "Write one `name: value` on each line."
_PASTED = {
    "```": "Remove the lines with ```, which belong to Markdown.",
    "\xa0": "Replace the file's no-break spaces (U+00A0) with plain ones.",
}


class Section(dict[str, Any]):
    """A YAML mapping that knows its file, as `path`, and each key's line, in `lines`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[str, int] = {}
        self.merged: set[str] = set()  # The keys that came from `<<`.
        self.warnings: list[Finding] = []  # About the whole file, so only its top mapping has any.

    def place(self, key: str) -> str:
        """The file and the key's line, for an error message."""
        return f"{self.path}, line {self.lines[key]}"


def read_mapping(path: Path, depth: int = 0, may_repeat: bool = False) -> Section:
    """A YAML file's mapping, without `format_version`. Bad YAML raises `UserError` with its line.

    Mappings up to `depth` deep, in lists too, are `Section`s. With `may_repeat`, a key may be
    written twice, and the last value is kept.
    """
    text, warnings = "", list[Finding]()
    for block in read_blocks(path, warnings.append):
        text += block
        if len(text) > MAX_CHARS:
            message = f"{path} has over {MAX_CHARS:,} characters, too many for a settings file."
            raise UserError(message, _SHAPE, code="config")
    try:
        loader = _Loader(path, text, may_repeat)
        root = loader.get_single_node() or yaml.MappingNode("", [])
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} does not hold names with values.", _SHAPE, code="config")
        content = loader.section(root, depth)
    # On a malformed value with a tag, such as `!!int ""`, PyYAML raises Python's own errors.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError) as e:
        mark = getattr(e, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(e, "problem", None) or str(e).partition("\n")[0]
        fix = next((advice for sign, advice in _PASTED.items() if sign in text), _SHAPE)
        raise UserError(f"{where}: not valid YAML ({problem[:200]}).", fix, code="config") from None
    version = content.pop("format_version", FORMAT_VERSION)
    if version not in [form(n) for n in range(1, FORMAT_VERSION + 1) for form in (int, str)]:
        shown = reprlib.repr(version)
        raise UserError(
            f"{path} has format version {shown}; this release reads up to {FORMAT_VERSION}.",
            "Upgrade training-toolkit.",
            code="format-version",
        )
    content.warnings = warnings
    return content


class _Loader(yaml.SafeLoader):
    """Checks the limits and the keys of each node as it is parsed, before any value is built."""

    def __init__(self, path: Path, text: str, may_repeat: bool) -> None:
        super().__init__(text)
        self._path, self._may_repeat = path, may_repeat
        self._values = self._chars = self._depth = 0
        self._sizes: dict[yaml.Node, tuple[int, int, int]] = {}  # Values, characters and levels.
        self._own_keys: dict[yaml.Node, dict[str, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event, values, chars = self.peek_event(), self._values, self._chars
        line = event.start_mark.line + 1
        self._check_limits(line, levels=1)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node
        if isinstance(event, yaml.AliasEvent):
            if node not in self._sizes:
                raise self._refusal(line, f"*{event.anchor} is inside the value that it names")
            self._values += self._sizes[node][0]
            self._chars += self._sizes[node][1]
        else:
            levels = 1 + max((self._sizes[c][2] for c in self._children(node, line)), default=0)
            self._values += 1
            self._chars += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            self._sizes[node] = self._values - values, self._chars - chars, levels
        self._check_limits(line, self._sizes[node][2])
        return node

    def section(self, node: yaml.MappingNode, depth: int) -> Section:
        # Expand `<<: *other`. Own keys come last, and so win.
        self.flatten_mapping(node)
        section = Section(self._path)
        for key, value in node.value:
            name = key.value
            section.pop(name, None)
            section.lines[name] = key.start_mark.line + 1
            if depth and isinstance(value, yaml.MappingNode):
                section[name] = self.section(value, depth - 1)
            elif depth and isinstance(value, yaml.SequenceNode):
                section[name] = [
                    self.section(item, depth - 1)
                    if isinstance(item, yaml.MappingNode)
                    else self.construct_object(item, deep=True)
                    for item in value.value
                ]
            elif value.tag.endswith(":int") and re.match(r"0\d|.*:", value.value):
                section[name] = value.value  # YAML reads 010 as octal, and 1:30 in base 60.
            else:
                section[name] = self.construct_object(value, deep=True)
        section.merged = section.keys() - self._own_keys.get(node, {})
        return section

    def _children(self, node: yaml.Node, line: int) -> list[yaml.Node]:
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith((":int", ":float")) and len(node.value) > MAX_NUMBER_CHARS:
                raise self._refusal(line, f"a number has over {MAX_NUMBER_CHARS:,} characters")
            return []
        if isinstance(node, yaml.SequenceNode):
            return node.value
        written = self._own_keys[node] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise self._refusal(line, "a key is a list or a mapping, and not a name")
            if key.value in written and key.tag != _MERGE and not self._may_repeat:
                problem = f"{key.value} is already set on line {written[key.value]}"
                raise self._refusal(line, problem, "Keep one of the two.")
            written[key.value] = line
        return [child for pair in node.value for child in pair]

    def _check_limits(self, line: int, levels: int) -> None:
        if self._depth + levels > MAX_DEPTH:
            raise self._refusal(line, f"it is nested more than {MAX_DEPTH} deep")
        if self._values > MAX_VALUES or self._chars > MAX_CHARS:
            limit = f"{MAX_VALUES:,} values or {MAX_CHARS:,} characters"
            problem = f"with any aliases written out, the file has over {limit}"
            raise self._refusal(line, problem, "Shorten it, or use fewer aliases.")

    def _refusal(self, line: int, problem: str, fix: str = _SHAPE) -> UserError:
        return UserError(f"{self._path}, line {line}: {problem}.", fix, code="config")
