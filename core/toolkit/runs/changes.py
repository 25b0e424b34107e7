"""Compares a resume's settings and data with its checkpoint's."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from toolkit.runs.checkpoints import read_manifest
from toolkit.runs.run import Run
from toolkit.settings.common import DECAY_SETTINGS, Settings, redefines
from toolkit.settings.roles import Role, with_role
from toolkit.settings.spellings import flag
from toolkit.support.findings import Finding

_CODE = "resume-differs"


def free_settings(settings: type[Settings]) -> frozenset[str]:
    """The fields that a resume may change: every `free_on_resume` in the class hierarchy."""
    listed = (vars(base).get("free_on_resume", ()) for base in settings.__mro__)
    return frozenset(name for names in listed for name in names)


def changed_settings(run: Run[Settings], then: Mapping[str, Any]) -> Iterator[Finding]:
    kind, now = type(run.settings), run.settings.model_dump(mode="json")
    free = free_settings(kind)
    # A checkpoint from before one of these settings existed was trained with its default.
    later = [n for n in ("lr_warmup_iters", *DECAY_SETTINGS) if not redefines(run.settings, n)]
    later += with_role(kind, Role.ADDED)
    then = {**{name: kind.model_fields[name].default for name in later}, **then}
    changed = [name for name in now if name not in free and now[name] != then.get(name, now[name])]
    # An explicit new length is allowed. A length that changed by omitting the flag is not.
    if "max_steps" in changed and run.given & {"max_steps", *with_role(kind, Role.EPOCHS)}:
        changed.remove("max_steps")
        follows_length = (
            run.settings.lr_decay_style != "constant" or run.settings.lr_warmup_fraction
        )
        if follows_length and not run.settings.lr_decay_iters:
            message = f"{_listed(['max_steps'], then, now)}, so the schedule differs."
            fix = "The learning rate goes on as if the run had always been this long."
            yield Finding("warning", _CODE, message, fix)
    # Changes are errors only for classes that declare `free_on_resume`, and otherwise warnings.
    judges = [base for base in kind.__mro__ if "free_on_resume" in vars(base)]
    judged = {n for judge in judges for c in judge.__mro__ for n in inspect.get_annotations(c)}
    message = f"Settings differ from the checkpoint's: {_listed(changed, then, now)}."
    if judged.intersection(changed):
        yield _objection(run, message, "Give the checkpoint's values")
    elif changed:
        yield Finding("warning", _CODE, message, "An exact resume needs the same ones.")


def changed_data(run: Run[Settings]) -> Iterator[Finding]:
    """Compare the data and the other inputs with the checkpoint's. Call it after `prepare`."""
    if run.resume is None:
        return
    manifest = read_manifest(run.resume.path)
    inputs = changed_inputs(manifest.get("prepared", {}), run.prepared)
    for name in sorted(inputs - {"data"}):
        named = f"{flag(name)} {as_typed(getattr(run.settings, name, None))}"
        message = f"The files of {named} differ from those that the checkpoint was trained with."
        yield _objection(run, message, "Restore them")
    is_same = manifest["data_fingerprint"] == run.prepared.get("data_fingerprint")
    if is_same and "data" not in inputs:
        return
    then, now = manifest["settings"], run.settings.model_dump(mode="json")
    own = [name for name in now if name not in Settings.model_fields]
    if changed := [name for name in own if now[name] != then.get(name, now[name])]:
        how = f"Of the recipe's settings, {_listed(changed, then, now)}."
    else:
        how = "The recipe's settings are the same, so what they name has changed."
    message = f"The data differs from what the checkpoint was trained on. {how}"
    yield _objection(run, message, "Restore the data and the tokenizer")


def changed_inputs(then: Mapping[str, Any], now: Mapping[str, Any]) -> set[str]:
    """The keys of `input_digests` that two results of `prepare` both have, and differ in."""
    before, after = then.get("input_digests", {}), now.get("input_digests", {})
    return {name for name in before.keys() & after.keys() if before[name] != after[name]}


def _objection(run: Run[Settings], message: str, fix: str) -> Finding:
    if run.options.resume_with_changes:
        return Finding("warning", _CODE, message)
    return Finding("error", _CODE, message, f"{fix}, or pass --resume-with-changes.")


def _listed(names: Iterable[str], then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    return "; ".join(f"{flag(n)} was {as_typed(then[n])} and is {as_typed(now[n])}" for n in names)


def as_typed(value: object) -> str:
    if value is None or value == []:
        return "unset"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
