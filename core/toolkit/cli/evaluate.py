"""`toolkit eval`."""

import json
import math
import re
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import typer

from toolkit.cli.output import short_path, show_rows, terminal
from toolkit.machine.detection import detect_machine
from toolkit.saved.opening import choose_device, open_saved
from toolkit.support.files import local_path, user_path
from toolkit.support.findings import UserError
from toolkit.support.probe import run_aloud

_BASE = "base_"  # Prefix of the base model's metrics.


def evaluate(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, its final/, or a checkpoint.")],
    data: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Evaluate on all of this, not on the held-out data."),
    ] = None,
    answers: Annotated[
        int, typer.Option(min=0, help="The most answers that a fine-tune generates, to be scored.")
    ] = 50,
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="Where to run.")] = "auto",
    precision: Annotated[
        Literal["bf16", "fp16", "fp32"] | None, typer.Option(help="Default: the run's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a run's newest model, or any checkpoint, on held-out data."""
    opened, machine, say = open_saved(run), detect_machine(), terminal(stderr=True).print
    saved = opened.saved
    if saved.run is None:
        raise UserError(f"{run} belongs to no run.", "Give a run, its final/, or a checkpoint.")
    settings = saved.run.settings
    where = choose_device(saved, device, machine, say)
    if not precision and settings.precision != "fp32" and where == "cpu" != settings.device:
        precision, own = "fp32", settings.precision
        say(
            f"The run computed in {own}. On the CPU this uses fp32, unless given --precision {own}."
        )
    how = {"device": where, "precision": precision or settings.precision}
    with TemporaryDirectory(prefix="toolkit-") as scratch:
        worker = "toolkit.saved.evaluator:evaluate"
        # Pass the resolved path, not RUN: a live run may save a newer checkpoint meanwhile.
        figures = run_aloud(worker, str(saved.path), _from_anywhere(data), answers, how, scratch)
    if as_json:
        about = {"recipe": saved.run.recipe, "path": str(saved.path), "step": saved.step}
        known = {name: None if _is_not_finite(value) else value for name, value in figures.items()}
        print(json.dumps({**about, "data": data, **how, **known}))
        return
    step = "" if saved.step is None else f", step {saved.step:,}"
    size = f"samples: {figures.pop('samples'):,}, targets: {figures.pop('targets'):,}"
    rows = [
        ("Model", f"{short_path(saved.path)}{step}, on {where} in {how['precision']}"),
        ("Data", f"{data or 'held out by the run'} ({size})"),
    ]
    show_rows(terminal(), rows + _figure_rows(figures))


def _from_anywhere(data: str | None) -> str | None:
    """Make a path absolute, since plugins run in the run's working directory. Hub names pass."""
    if data == "":
        raise UserError("--data is empty.", "Name a file, or drop the flag.")
    if data is None or (re.match(r"\w+:", data) and not user_path(data).exists()):
        return data
    return str(local_path(data).absolute())


def _figure_rows(figures: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for name, value in figures.items():
        if _BASE + name in figures:
            rows.append((name, f"{_shown(value)}  (base model: {_shown(figures[_BASE + name])})"))
        elif not (name.startswith(_BASE) and name.removeprefix(_BASE) in figures):
            rows.append((name, _shown(value)))
    return rows


def _shown(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
