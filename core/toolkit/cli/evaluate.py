"""`toolkit eval`."""

import json
import math
import re
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import typer

from toolkit.cli.generate import Device, Model, Others
from toolkit.cli.output import short_path, show_rows, terminal
from toolkit.machine.detection import Machine, detect_machine
from toolkit.planning.defaults import fastest_precision
from toolkit.saved.comparison import BASE, OF_BASE, open_other
from toolkit.saved.hub import located
from toolkit.saved.model import SavedModel
from toolkit.saved.opening import choose_device, open_saved
from toolkit.support.files import local_path, user_path
from toolkit.support.findings import UserError
from toolkit.support.probe import run_aloud

_AS_A_RUN = "`toolkit eval RUN --compare MODEL` measures it on the same tokens as a run."


def evaluate(
    run: Model,
    data: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Evaluate on all of this, not on the held-out data."),
    ] = None,
    answers: Annotated[
        int, typer.Option(min=0, help="The most answers that a fine-tune generates, to be scored.")
    ] = 50,
    device: Device = "auto",
    precision: Annotated[
        Literal["bf16", "fp16", "fp32"] | None, typer.Option(help="Default: the run's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    compare: Others = None,
) -> None:
    """Measure a run's newest model on held-out data, alone or beside other models."""
    machine, say = detect_machine(), terminal(stderr=True).print
    opened, place = open_saved(located(run, say)), _from_anywhere(data)
    saved = opened.saved
    if not (saved.run or data or compare):
        message = f"{run} belongs to no run, so it has no held-out data."
        raise UserError(message, f"Give some with --data FILE.\n{_AS_A_RUN}")
    others = {name: open_other(name, say) for name in compare or ()}
    where = choose_device(saved, device, machine, say)
    how = {"device": where, "precision": precision or _precision(saved, where, machine, say)}
    # Pass resolved paths, not names: a live run may save a newer checkpoint meanwhile.
    paths = [(name, other and str(other.saved.path)) for name, other in others.items()]
    with TemporaryDirectory(prefix="toolkit-") as scratch:
        worker = "toolkit.saved.evaluator:evaluate"
        figures = run_aloud(worker, str(saved.path), place, answers, how, scratch, paths)
    compared = dict(zip(others, figures.pop("compared"), strict=True)) if others else {}
    if not saved.run:
        say(f"This loss is over the model's own tokens and template. {_AS_A_RUN}")
    for name, theirs in compared.items():
        if why := theirs["not_comparable"]:
            say(f"The loss of {name} is not comparable with the run's: {why}.")
    if as_json:
        about = {"recipe": saved.run and saved.run.recipe, "path": str(saved.path)}
        listed = [{"model": name, **_as_json(theirs)} for name, theirs in compared.items()]
        result = {**about, "step": saved.step, "data": data, **how, **_as_json(figures)}
        print(json.dumps({**result, "compared": listed} if listed else result))
        return
    step = "" if saved.step is None else f", step {saved.step:,}"
    size = f"samples: {figures.pop('samples'):,}, targets: {figures.pop('targets'):,}"
    model = short_path(saved.path) if saved.run else run
    rows = [
        ("Model", f"{model}{step}, on {where} in {how['precision']}"),
        ("Data", f"{data or 'held out by the run'} ({size})"),
    ]
    show_rows(terminal(), rows + _figure_rows(figures, compared))


def _precision(saved: SavedModel, device: str, machine: Machine, say: Callable[[str], None]) -> str:
    if not saved.run:
        return "fp32" if device == "cpu" else fastest_precision(device, machine, 1)
    own = saved.run.settings.precision
    if own == "fp32" or device != "cpu" or saved.run.settings.device == "cpu":
        return own
    say(f"The run computed in {own}. On the CPU this uses fp32, unless given --precision {own}.")
    return "fp32"


def _from_anywhere(data: str | None) -> str | None:
    """Make a path absolute, since plugins run in the run's working directory. Hub names pass."""
    if data == "":
        raise UserError("--data is empty.", "Name a file, or drop the flag.")
    if data is None or (re.match(r"\w+:", data) and not user_path(data).exists()):
        return data
    return str(local_path(data).absolute())


def _figure_rows(
    figures: dict[str, Any], compared: dict[str, dict[str, Any]]
) -> list[tuple[str, str]]:
    rows = []
    for name, value in figures.items():
        if name.startswith(OF_BASE) and name.removeprefix(OF_BASE) in figures:
            continue
        beside = []
        if OF_BASE + name in figures and BASE not in compared:
            beside.append(f"base model: {_shown(figures[OF_BASE + name])}")
        for model, theirs in compared.items():
            if name in theirs and (name != "answers" or theirs[name] != value):
                is_loss = name.partition("/")[0] == "loss"
                caveat = ", not comparable" if is_loss and theirs["not_comparable"] else ""
                beside.append(f"{model}: {_shown(theirs[name])}{caveat}")
        rows.append((name, "  ".join([_shown(value), *(f"({text})" for text in beside)])))
    return rows


def _as_json(figures: dict[str, Any]) -> dict[str, Any]:
    return {name: None if _is_not_finite(value) else value for name, value in figures.items()}


def _shown(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
