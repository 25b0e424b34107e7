"""The model card of an export: the recipe, the results and the settings."""

import json
import re
import shlex
from pathlib import Path, PurePath
from typing import Any

from toolkit.runs.events import milestones
from toolkit.runs.run import Run
from toolkit.saved.model import SavedModel
from toolkit.support.redaction import redact

CARD = "README.md"
_FRONT_MATTER = "---\nlibrary_name: transformers\npipeline_tag: text-generation\n---\n"
# These describe one launch on one machine, and say nothing of the model.
_OF_THE_LAUNCH = re.compile(
    r"(resume_|master_|slurm).*|output_dir|node_rank|report_to|mirror_to"
    r"|keep_checkpoints|background_saves|max_restarts|hang_timeout"
)


def write_card(saved: SavedModel, folder: Path) -> None:
    """Append the training details to the plugin's own card, if it wrote one."""
    path = folder / CARD
    parts = [path.read_text(encoding="utf-8") if path.exists() else _FRONT_MATTER]
    if run := saved.run:
        profile = f", profile `{run.profile}`," if run.profile else ""
        steps = "" if saved.step is None else f" for {saved.step:,} steps"
        recipe = PurePath(run.recipe).name
        parts += [
            f"## Training\n\nTrained with training-toolkit's recipe `{recipe}`{profile}{steps}.\n",
            *_results(run, saved.step),
            f"## Settings\n\n```yaml\n{_settings(run)}\n```\n",
        ]
    path.write_text(redact("\n".join(parts)), encoding="utf-8", errors="replace")


def _results(run: Run[Any], step: int | None) -> list[str]:
    """The first evaluation, and the last up to `step`. A replayed step uses its later result."""
    evals = {
        event["step"]: event
        for event in milestones(run.folder)
        if event["event"] == "eval" and (step is None or event["step"] <= step)
    }
    if not evals:
        return []
    rows = [evals[at] for at in sorted({min(evals), max(evals)})]
    names = [name for name in rows[-1] if name not in ("event", "time")]
    heads = [_name_without_folders(name).replace("|", "\\|") for name in names]
    cells = [heads, ["---"] * len(names), *([_cell(row.get(n)) for n in names] for row in rows)]
    table = "".join(f"| {' | '.join(line)} |\n" for line in cells)
    return [f"## Results\n\nOn the run's held-out data.\n\n{table}"]


def _cell(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, float) else json.dumps(value)


def _settings(run: Run[Any]) -> str:
    return "\n".join(
        f"{name}: {json.dumps(_without_folders(value))}"
        for name, value in run.shareable_settings().items()
        if value is not None and not _OF_THE_LAUNCH.fullmatch(name)
    )


def _without_folders(value: Any) -> Any:
    """A card is made to be uploaded, so an absolute path keeps only its name."""
    if isinstance(value, dict):
        return {name: _without_folders(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        words = shlex.split(value)
    except ValueError:  # An apostrophe in one path.
        words = [value]
    # A blend quotes each path that needs it. One path alone is not quoted, even if it has spaces.
    if any(map(_is_absolute, words[1:] if _is_absolute(value) else words)):
        return " ".join(map(_last_part, words))
    return _last_part(value)


def _name_without_folders(metric: str) -> str:
    """`loss/NAME` is the loss on one source, which is named by its path."""
    kind, slash, source = metric.partition("/")
    return kind + slash + _last_part(source)


def _last_part(text: str) -> str:
    return PurePath(text).name if _is_absolute(text) else text


def _is_absolute(text: str) -> bool:
    return text.startswith(("/", "~"))
