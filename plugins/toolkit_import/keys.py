"""A config's keys, read with their types, and the account of what became of each."""

import math
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

from toolkit import Section, UserError
from toolkit_import.placeholders import is_unfilled
from toolkit_import.result import Imported
from toolkit_import.secrets import is_secret, without_secrets

Reasons = Mapping[str, str]
"""From key patterns, separated by spaces, to what is said of those keys."""

_WANTED: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number, such as 0.1 or 2e-5",
    str: "one value, in quotes",
    list: "a list of names",
}
_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class OtherJob(Exception):
    """None of our recipes does what the config asks for."""

    def __init__(self, line: int, reason: str, command: tuple[str, ...] = ()) -> None:
        super().__init__(reason)
        self.line, self.reason, self.command = line, reason, command


class Keys:
    """Reading a key does not account for it. `set`, `ignore`, `reject` and the like do."""

    def __init__(self, section: Section, out: Imported, tool: str, prefix: str = "") -> None:
        self.section, self.out, self.tool, self._prefix = section, out, tool, prefix
        self.roots: set[Path] = set()  # The folders in which relative paths were found.
        self._done: set[str] = set()
        self._unfilled: set[str] = set()  # Placeholders for which `get` gave the default.

    def has(self, key: str) -> bool:
        return self.section.get(key) not in (None, "", [], {})

    def is_on(self, key: str) -> bool:
        """For a key of any type."""
        return self.has(key) and str(self.section[key]).lower() not in ("false", "no", "0", "0.0")

    def line(self, key: str) -> int:
        return self.section.lines.get(key, 0)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """YAML reads 2e-5 as text, and both tools convert it. A `list` may be written `a,b`."""
        if not self.has(key):
            return default
        try:
            return _converted(self.section[key], kind)
        except (ValueError, KeyError, OverflowError):
            if is_unfilled(self.section[key], key):
                self._unfilled.add(key)
                return default
            raise self.error(key, f"is {self._value(key)}", f"Give {_WANTED[kind]}.") from None

    def error(self, key: str, problem: str, fix: str) -> UserError:
        where = self.section.place(key) if key in self.section else self.section.path
        return UserError(f"{where}: {self._prefix}{key} {problem}.", fix, code="import")

    def inner(self, key: str) -> Self:
        """The keys indented under this one, which the caller accounts for."""
        value = self.section[key] if self.has(key) else Section(self.section.path)
        if not isinstance(value, Section):
            raise self.error(key, f"is {self._value(key)}", "Indent `name: value` lines under it.")
        if self.has(key):
            self._done.add(key)
        return self.beside(value, f"{self._prefix}{key}.")

    def entries(self, key: str) -> list[Self]:
        items = self.section[key] if self.has(key) else []
        if not isinstance(items, list) or not all(isinstance(item, Section) for item in items):
            raise self.error(key, "is not a list of entries", "Start each with `- path: NAME`.")
        if items:
            self._done.add(key)
        return [self.beside(item, f"{self._prefix}{key}.") for item in items]

    def beside(self, section: Section, prefix: str) -> Self:
        keys = type(self)(section, self.out, self.tool, prefix)
        keys.roots = self.roots
        return keys

    def origin(self, *keys: str) -> str:
        """Accounts for the keys, which the caller turns into a setting."""
        given = [key for key in keys if self.has(key)]
        self._done.update(given)
        return ", ".join(f"line {self.line(key)}: {self._prefix}{key}" for key in given)

    def set(self, setting: str, value: Any, *keys: str) -> None:
        """A value that follows from a placeholder is a blank."""
        self.out.set(setting, value, self.origin(*keys) or f"{self.tool}'s default")
        for key in keys:
            self.awaits(setting, key)

    def carry(self, setting: str, key: str, kind: type, default: Any = None) -> None:
        """With no value and no default, the recipe's own value stays."""
        if not self.awaits(setting, key) and (value := self.get(key, kind, default)) is not None:
            self.set(setting, value, key)

    def require(self, setting: str, key: str, kind: type) -> None:
        if self.has(key):
            self.carry(setting, key, kind)
        else:
            self.blank(setting, key, f"{key} has no value, and {self.tool} has no default for it.")

    def awaits(self, setting: str, key: str) -> bool:
        """Leaves the setting blank if the key holds a placeholder."""
        if not is_unfilled(value := self.section.get(key), key):
            return False
        self._unfilled.discard(key)
        self._done.add(key)
        message = f"{self._prefix}{key} is the placeholder {value}. Fill in {setting}."
        self.out.leave_blank(setting, self.line(key), key, message, "placeholder")
        return True

    def blank(self, setting: str, key: str, message: str) -> None:
        self._done.add(key)
        self.out.leave_blank(setting, self.line(key), key, f"{message} Fill in {setting}.")

    def explain(self, key: str, remark: str) -> None:
        """For a key that is honoured, but becomes no setting."""
        if self.origin(key):
            self.out.remarks.append(f"Line {self.line(key)}: {self._named(key)} {remark}")

    def doubt(self, key: str, message: str) -> None:
        """For what may differ here, depending on something that the file does not say."""
        self._done.add(key)
        self.out.report(self.line(key), message)

    def ignore(self, key: str, reason: str) -> None:
        if key in self.section and key not in self._done:
            self._done.add(key)
            self.out.ignore(self.line(key), self._prefix + key, reason)

    def reject(self, key: str, reason: str) -> None:
        self._done.add(key)
        self.out.reject(self.line(key), self._named(key), reason)

    def leave(self, key: str, job: str, command: tuple[str, ...] = ()) -> OtherJob:
        reason = f"{self._named(key)} asks for {job}, which none of our recipes does."
        return OtherJob(self.line(key), reason, command)

    def choose(self, key: str, ours: Collection[str | None], default: str | None, job: str) -> Any:
        """One of `ours`. Any other value asks for `job`, unless it misspells one of them."""
        if (value := self.get(key, str, default)) not in ours:
            self.check_spelling(key, ours)
            raise self.leave(key, job)
        return value

    def check_spelling(self, key: str, known: Collection[str | None]) -> None:
        """The other tool would refuse `SFT` too, so handing it the file would not help."""
        value = self.get(key, str, "")
        if (meant := normalize("NFKC", value).lower().strip(".,; ")) != value and meant in known:
            raise self.error(key, f"is {value}, which {self.tool} does not know", f"Write {meant}.")

    def finish(self, no_effect: Reasons, unsupported: Reasons) -> None:
        """Accounts for every key that is left. An unsupported one does no harm while it is off."""
        for key in sorted(self._unfilled):
            self.reject(key, "it is a placeholder. Fill it in there, and import again.")
        known = " ".join([*no_effect, *unsupported]).split()
        for key in [key for key in self.section if key not in self._done]:
            if not self.has(key):
                self.ignore(key, "It is empty.")
            elif key not in known and is_secret(key, self.section[key]):
                message = f"{self._prefix}{key} is a secret, and is not copied. "
                self.out.report(self.line(key), message + "Set it in the environment.", "secret")
            elif reason := _reason(key, unsupported):
                self.reject(key, reason) if self.is_on(key) else self.ignore(key, "It is off.")
            elif reason := _reason(key, no_effect):
                self.ignore(key, reason)
            else:
                self._unknown(key, known)

    def locate(self, name: str) -> Path | None:
        """Both tools start paths from where they are run: here, or a folder above the file."""
        for root in (Path.cwd(), *self.section.path.absolute().parents):
            try:
                if (root / (path := Path(name).expanduser())).exists():
                    self.roots.add(root)
                    return path if root == Path.cwd() else root / path
            except (OSError, RuntimeError, ValueError):  # No file could have that name.
                break
        return None

    def _unknown(self, key: str, known: Iterable[str]) -> None:
        close = get_close_matches(key, [name for name in known if "*" not in name], 1, 0.85)
        hint = f"Did you mean {close[0]}?" if close else "Check whether the run depends on it."
        self.out.reject(self.line(key), self._prefix + key, f"the key is unknown. {hint}")

    def _named(self, key: str) -> str:
        is_shown = self.has(key) and not isinstance(self.section[key], dict | list)
        return self._prefix + key + (f": {self._value(key)}" if is_shown else "")

    def _value(self, key: str) -> str:
        if isinstance(value := self.section[key], dict | list):
            return "a mapping" if isinstance(value, dict) else "a list"
        text = str(value).lower() if isinstance(value, bool) else without_secrets(str(value))
        return " ".join(text.split())[:60]


def _reason(key: str, reasons: Reasons) -> str | None:
    for patterns, reason in reasons.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return reason
    return None


def _converted(value: Any, kind: type) -> Any:
    if kind is list:
        if not isinstance(value, list):
            value = [*map(str.strip, _converted(value, str).split(","))]
        # A token's spaces are a part of it.
        texts = (item if isinstance(item, str) else _converted(item, str) for item in value)
        return [*filter(None, texts)]
    if isinstance(value, dict | list | bytes | set):
        raise ValueError
    text = str(value).strip()
    if kind is bool:
        return _SWITCHES[text.lower()]
    if kind is str:
        return text
    if not math.isfinite(number := float(text)) or (kind is int and not number.is_integer()):
        raise ValueError
    return int(value if isinstance(value, int) else number) if kind is int else number
