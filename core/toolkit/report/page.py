"""Puts the charts, the tables and plotly.js into one HTML file."""

import os
import time
from collections.abc import Sequence
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from toolkit.report import tables
from toolkit.report.charts import Lines, charts, downsampled
from toolkit.report.history import History
from toolkit.support import files
from toolkit.support.findings import UserError
from toolkit.support.redaction import redact

_SIGNATURE = b'<meta name="generator" content="training-toolkit">'
# Colour-blind safe, on both light and dark backgrounds.
_COLOURS = ("#2f7ed8", "#e8710a", "#12a37f", "#c2549d", "#8a6fdf", "#b59b00", "#56b4e9", "#8c8c8c")
_GOLDEN_ANGLE = 137.5


def write_report(folders: Sequence[Path], target: Path) -> None:
    if not find_spec("plotly"):
        fix = "Install plotly, and then run `toolkit report RUN`."
        raise UserError("There is no report, since plotly is not installed.", fix)
    page = _render(folders)
    page = page.encode(errors="backslashreplace").decode()  # A path may hold undecodable bytes.
    # Inserted after rendering, since the template would copy these megabytes several times.
    plotly = resources.files("plotly").joinpath("package_data/plotly.min.js").read_bytes().decode()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(target, page.replace("<!-- plotly.js -->", f"<script>{plotly}</script>"))
    except OSError as error:
        fix = "Free some space, or give `toolkit report` another --output."
        raise UserError(f"Cannot write {target}: {error.strerror}.", fix) from None


def is_foreign(path: Path) -> bool:
    """Whether something is at `path` that is not a report, and so not ours to replace."""
    if not path.is_file():
        return path.exists()
    with path.open("rb") as stream:
        head = stream.read(512)
    return bool(head) and _SIGNATURE not in head


def _read(folder: Path) -> tuple[History, dict[str, str], Lines]:
    """A run's history, summary and lines. Only one run's full curves are in memory at a time."""
    history = History.read(folder)
    curves = history.pop_curves("metrics"), history.pop_curves("eval")
    return history, tables.summary(history, *curves), downsampled(*curves)


def _render(folders: Sequence[Path]) -> str:
    histories, summaries, lines = zip(*map(_read, folders), strict=True)
    names = _names(folders)
    runs = [
        {
            "name": name,
            "colour": _colour(number),
            "history": history,
            "summary": summaries[number],
            "notes": tables.notes(history),
            "launches": tables.launches(history),
        }
        for number, (name, history) in enumerate(zip(names, histories, strict=True))
    ]
    marks = [
        {
            "name": redact(name),
            "colour": _colour(number),
            "checkpoints": history.checkpoints,
            "restarts": history.restarts,
        }
        for number, (name, history) in enumerate(zip(names, histories, strict=True))
    ]
    own = resources.files(__package__)
    templates = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_secrets,
    )
    return templates.from_string(own.joinpath("page.html").read_text("utf-8")).render(
        runs=runs,
        plots={"runs": marks, "charts": charts(lines), "colours": _COLOURS},
        settings=tables.settings(histories),
        environment=tables.environment(histories),
        written=tables.moment(time.time()),
        style=own.joinpath("page.css").read_text("utf-8"),
        script=own.joinpath("page.js").read_text("utf-8"),
    )


def _without_secrets(value: Any) -> Any:
    """Mask secrets, since reports get shared. `Markup`, a subclass of str, is left alone."""
    return redact(value) if type(value) is str else value


def _names(folders: Sequence[Path]) -> list[str]:
    """Each folder's name, with as much of its path as tells the runs apart."""
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [str(folder.relative_to(shared)) for folder in folders]


def _colour(number: int) -> str:
    if number < len(_COLOURS):
        return _COLOURS[number]
    return f"hsl({round(number * _GOLDEN_ANGLE) % 360}, 60%, 50%)"
