"""What a settings class says about its flags and variables."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher, get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from toolkit.settings.common import RunOptions, Settings, unused_fields

_MOST_UNLISTED = 10
# Every recipe takes these, of transformers and sbatch, unless it has a field or an alias so named.
_BORROWED = {
    "--warmup-steps": "lr_warmup_iters",
    "--partition": "slurm_partition",
    "--time": "slurm_time",
    "--account": "slurm_account",
    "--nodes": "nnodes",
    "--slurm-nodes": "nnodes",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def offered(settings: type[Settings]) -> list[str]:
    """The fields that a user may set."""
    unused = unused_fields(settings)
    return [name for name in settings.model_fields if name not in unused]


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """The words of a command line that give these values, each as `--name=value` or a switch."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            items = value if isinstance(value, list | tuple) else [value]
            words += [f"{flag(name)}={item}" for item in items]
    return words


def fits_a_flag(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(isinstance(item, str | int | float) for item in items)


def key(spelling: str) -> str:
    """A flag, or a key as someone wrote it in a file, in the form of a field's name."""
    return spelling.strip().lstrip("-").replace("-", "_").lower()


def suggestion(spelling: str, known: Iterable[str], otherwise: str) -> str:
    """Suggests the flag or key that `spelling` mistypes or shortens.

    Names are compared word by word, since `max_samples` has most of the letters of `max_steps`.
    """
    typed, names = key(spelling)[:100], {key(name): name for name in known}
    typed = "learning_rate" if typed == "lr" else typed
    same = [n for n in names if n.replace("_", "") == typed.replace("_", "")]
    close = get_close_matches(typed, [n for n in names if _same_words(typed, n)], cutoff=0)
    longer = [n for n in names if n.startswith(f"{typed}_")]
    found = same or close or longer * (len(longer) == 1)
    return f"Did you mean {names[found[0]]}?" if found else otherwise


def _same_words(typed: str, name: str) -> bool:
    """Whether each word is the other name's, but for a slip or a shortening. Digits must agree."""
    ours, theirs = typed.split("_"), name.split("_")
    if len(ours) != len(theirs) or re.findall(r"\d+", typed) != re.findall(r"\d+", name):
        return False
    return all(
        sorted(a) == sorted(b)
        or SequenceMatcher(None, a, b).ratio() >= 0.75
        or (len(ours) > 1 and (a.startswith(b) or b.startswith(a)))
        for a, b in zip(ours, theirs, strict=True)
    )


def aliases(settings: type[Settings]) -> dict[str, str | tuple[str, Any]]:
    """The aliases of the class and of all its bases."""
    fields = offered(settings)
    merged: dict[str, str | tuple[str, Any]] = {
        spelling: name
        for spelling, name in _BORROWED.items()
        if key(spelling) not in fields and name in fields
    }
    for base in reversed(settings.__mro__):
        merged.update(vars(base).get("aliases", {}))
    return merged


def switches(settings: type[Settings]) -> dict[str, tuple[str, Any]]:
    """Flags that take no value and stand for one value of a field, such as `--bf16`."""
    return {s: target for s, target in aliases(settings).items() if isinstance(target, tuple)}


def other_flags(settings: type[Settings]) -> dict[str, str]:
    return {s: name for s, name in _renames(settings) if s.startswith("-")}


def by_key(settings: type[Settings]) -> dict[str, str]:
    """The field that each `key` stands for."""
    names = {key(spelling): name for spelling, name in other_flags(settings).items()}
    return names | {key(name): name for name in offered(settings)}


def variables(settings: type[Settings]) -> dict[str, str]:
    return {s: name for s, name in _renames(settings) if not s.startswith("-")}


def value_type(settings: type[Settings], name: str) -> Any:
    """A field's type without its `| None` and its constraints."""
    annotation = settings.model_fields[name].annotation
    if get_origin(annotation) in (Union, UnionType):
        annotation = next(member for member in get_args(annotation) if member is not NoneType)
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def choices(settings: type[Settings], name: str) -> tuple[Any, ...]:
    kind = value_type(settings, name)
    return get_args(kind) if get_origin(kind) is Literal else ()


def heading(settings: type[Settings], name: str) -> str:
    """The heading of the class that first has the field."""
    owner = next(c for c in reversed(settings.__mro__) if name in inspect.get_annotations(c))
    return vars(owner).get(
        "heading", "Add-ons" if name in settings._add_on_fields else "This recipe"
    )


def main_fields(settings: type[Settings]) -> list[str]:
    """For `--help`: the first few fields of classes with no `main_settings`, then those listed."""
    listing = [base for base in settings.__mro__ if "main_settings" in vars(base)]
    covered = {n for base in listing for c in base.__mro__ for n in inspect.get_annotations(c)}
    others = [n for n in settings.model_fields if n not in (*covered, *settings._add_on_fields)]
    listed = (name for base in listing for name in vars(base)["main_settings"])
    known = offered(settings)
    return [name for name in dict.fromkeys([*others[:_MOST_UNLISTED], *listed]) if name in known]


def by_heading(settings: type[Settings]) -> dict[str, list[str]]:
    """Field names grouped by heading, with core's last."""
    groups: dict[str, list[str]] = {}
    last = Settings.model_fields, RunOptions.model_fields
    for name in sorted(offered(settings), key=lambda name: [name in some for some in last]):
        groups.setdefault(heading(settings, name), []).append(name)
    return groups


def is_list(settings: type[Settings], name: str) -> bool:
    annotation = value_type(settings, name)
    return (get_origin(annotation) or annotation) in (list, tuple)


def _renames(settings: type[Settings]) -> Iterator[tuple[str, str]]:
    return ((s, name) for s, name in aliases(settings).items() if isinstance(name, str))
