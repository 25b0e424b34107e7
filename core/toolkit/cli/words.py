"""Normalizes a recipe's command line, in any launcher's spelling, to one word per value."""

import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from toolkit.settings import spellings
from toolkit.settings.common import Settings
from toolkit.settings.roles import data_fields, is_blend
from toolkit.support.findings import Finding

# What transformers' argument parser takes.
_TRUTH = dict.fromkeys(("true", "yes", "t", "y", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "f", "n", "0"), False)


def is_flag(word: str) -> bool:
    return word.startswith("--") or word == "-h"


def dropped_values(given: Iterable[tuple[str, str]], several: Container[str]) -> Iterator[Finding]:
    """A repeated flag takes its last value. Warns for files, and for the flags in `several`."""
    values: dict[str, list[str]] = {}
    for flag, value in given:
        values.setdefault(flag, []).append(value)
    for flag, (*earlier, last) in values.items():
        dropped = [value for value in dict.fromkeys(earlier) if value != last]
        if dropped and (flag in several or any(map(os.path.isfile, dropped))):
            message = f"{flag} takes one value, so {last} is used, and not {', '.join(dropped)}."
            fix = "Give the flag once. To use several files, join them into one."
            yield Finding("warning", "repeated-flag", message, fix, scope="settings")


class Words:
    """Parses `words` by the command's `options` into `normal`: `--name=value` or switches."""

    def __init__(
        self,
        words: list[str],
        options: Sequence[Any],
        settings: type[Settings],
        defaults: Mapping[str, Any],
    ) -> None:
        self.mistakes: list[Finding] = []
        self._options = {s: o for o in options for s in (*o.opts, *o.secondary_opts)}
        self._names = {spellings.flag(name): name for name in settings.model_fields}
        self._names |= spellings.other_flags(settings)
        self._settings, self._switches = settings, spellings.switches(settings)
        self._declined: list[str] = []
        self._single: list[tuple[str, str]] = []
        self.normal = list(self._read(words))
        several = {"--config", "--profile", *map(spellings.flag, data_fields(settings))}
        self.mistakes += dropped_values(self._single, several)
        given = {word.partition("=")[0] for word in self.normal}
        for switch in self._declined:  # `--bf16 False` must not train in the recipe's bf16.
            name, value = self._switches[switch]
            if defaults.get(name) in (value, "auto") and spellings.flag(name) not in given:
                fix = f"Pass {spellings.flag(name)} with the value that you want."
                self._report(f"{switch} is false, but nothing says what to use instead.", fix)

    def _read(self, words: list[str]) -> Iterator[str]:
        while words:
            word = words.pop(0)
            flag, equals, attached = word.partition("=")
            flag = flag if flag in self._options else flag.replace("_", "-")
            if flag not in self._options:
                yield word
            elif not getattr(self._options[flag], "is_flag", False):
                yield from self._values(flag, [attached] if equals else [], words)
            elif equals or (words and words[0].lower() in _TRUTH):
                yield from self._switch(flag, attached if equals else words.pop(0))
            else:
                yield from self._switch(flag, "true")

    def _values(self, flag: str, values: list[str], words: list[str]) -> Iterator[str]:
        name = self._names.get(flag)
        many = name and (spellings.is_list(self._settings, name) or is_blend(self._settings, name))
        # As in Megatron, a list runs on to the next flag.
        while words and not is_flag(words[0]) and (many or not values):
            values.append(words.pop(0))
        if not values:
            self._report(f"{flag} needs a value.", "Add one.")
        flag = spellings.flag(name) if name else flag
        self._single += [] if many else [(flag, value) for value in values]
        yield from (f"{flag}={value}" for value in values)

    def _switch(self, flag: str, text: str) -> Iterator[str]:
        on, option = _TRUTH.get(text.lower()), self._options[flag]
        if on is None:
            self._report(f"{flag} is a switch, and was given {text!r}.", "Give true or false.")
        elif flag in self._switches and on:
            yield f"{spellings.flag(self._switches[flag][0])}={self._switches[flag][1]}"
        elif flag in self._switches:
            self._declined.append(flag)
        elif on:
            yield flag
        elif option.secondary_opts:
            yield (option.secondary_opts if flag in option.opts else option.opts)[0]
        elif flag in self._names:
            self._report(f"{flag} can only be true.", "Remove it.")

    def _report(self, message: str, fix: str) -> None:
        self.mistakes.append(Finding("error", "setting", message, fix))
