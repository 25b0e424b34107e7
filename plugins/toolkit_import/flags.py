"""A command's flags, read like a config's keys, of which some values may be blanks."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit import Section
from toolkit_import.keys import Keys, Reasons
from toolkit_import.launch import key_of
from toolkit_import.result import Imported, has_blank
from toolkit_import.secrets import is_secret

_LISTS = ("data_path", "dataset", "val_dataset", "train_file", "dev_file")
_MORE_FLAGS = re.compile(r"<fill in: [^>]*(ARGS|OPTS|OPTIONS|FLAGS|arguments)>")
_HAS_VALUE = re.compile(r"_(dir|name|project|entity|id|interval|workers|steps|strategy|proc)$")


class Flags(Keys):
    """A switch is "true", and a flag with several values is a list."""

    def __init__(self, section: Section, out: Imported, tool: str, prefix: str = "") -> None:
        super().__init__(section, out, tool, prefix)
        self.spellings: dict[str, str] = {}
        self.strays: list[str] = []
        self.folder = Path()  # Where the command runs.

    @classmethod
    def of(
        cls, words: list[str], path: Path, lines: Mapping[str, int], out: Imported, tool: str
    ) -> "Flags":
        """`lines` has the line of each flag, and under "" that of the command."""
        flags = cls(Section(path), out, tool)
        found: dict[str, list[str]] = {}
        values, key = flags.strays, ""
        for word in words:
            flag, equals, value = word.partition("=")
            if not re.fullmatch(r"--[\w.-]+", flag):
                if re.match(r"-[A-Za-z][\w-]*(=|$)", word):  # No value of the flag before it.
                    values = flags.strays
                is_extra = values and key not in _LISTS and re.fullmatch("<fill in: [^>]*>", word)
                (flags.strays if is_extra or _MORE_FLAGS.search(word) else values).append(word)
                continue
            key = key_of(flag)
            if key in found:
                out.ignore(lines.get(flag, lines[""]), f"An earlier {flag}", "The last one counts.")
            values = found[key] = [value] if equals else []
            flags.spellings[key], flags.section.lines[key] = flag, lines.get(flag, lines[""])
        for key, given in found.items():
            flags.section[key] = given if given[1:] else given[0] if given else "true"
        if flags.strays:
            out.reject(lines[""], " ".join(flags.strays), "the recipe takes only flags.")
        return flags

    def rename(self, names: Mapping[str, str]) -> None:
        """From a trainer's spellings to the usual ones."""
        for old, new in names.items():
            if old in self.section and new not in self.section:
                self.section[new], self.section.lines[new] = self.section[old], self.line(old)
                self.spellings[new] = self.spellings[old]
                del self.section[old]

    def words(self, key: str) -> list[str]:
        value = self.section.get(key, [])
        return value if isinstance(value, list) else [value]

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        return default if has_blank(self.section.get(key)) else super().get(key, kind, default)

    def origin(self, *keys: str) -> str:
        super().origin(*keys)
        return ", ".join(f"line {self.line(k)}: {self.spellings[k]}" for k in keys if self.has(k))

    def set(self, setting: str, value: Any, *keys: str) -> None:
        """A value that follows from a blank is that blank."""
        blanks = [word for key in keys for word in self.words(key) if has_blank(word)]
        value = " ".join(blanks) if blanks and not has_blank(value) else value
        self.out.set(setting, value, self.origin(*keys) or f"{self.tool}'s default")

    def awaits(self, setting: str, key: str) -> bool:
        if is_blank := has_blank(self.section.get(key)):
            self.set(setting, " ".join(self.words(key)), key)
        return is_blank

    def locate(self, name: str) -> Path | None:
        return self.folder / name if name.endswith(".json") else None  # DeepSpeed's file is read.

    def ignore(self, key: str, reason: str) -> None:
        if key in self.section and key not in self._done:
            self._done.add(key)
            self.out.ignore(self.line(key), self.spellings[key], reason)

    def finish(self, no_effect: Reasons, unsupported: Reasons) -> None:
        for key, value in self.section.items():
            if is_secret(key, value):
                self.ignore(key, "The recipe takes secrets from the environment.")
        super().finish(no_effect, unsupported)
        # What is unknown may be any flag, unless it stands where one value is due.
        kept = str(self.out.values)
        idle = {note.name for note in self.out.no_effect}
        for key, flag in self.spellings.items():
            is_value = _HAS_VALUE.search(key) or is_secret(key)
            words = self.words(key)[bool(flag in idle and is_value) :]
            for word in words:
                if has_blank(word) and repr(word)[1:-1] not in kept:
                    reason = "it may be any flags. Turn them into settings."
                    self.out.reject(self.line(key), f"the unknown {word}", reason)

    def _unknown(self, key: str, known: object) -> None:
        self.reject(key, f"{self.out.extends} has no such setting.")

    def _named(self, key: str) -> str:
        shown = "" if self.section.get(key) == "true" else " ".join(self.words(key))
        return f"{self.spellings.get(key, f'--{key}')} {shown}".strip()
