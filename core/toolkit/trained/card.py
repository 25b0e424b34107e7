"""The model card of an export: the recipe, the results and the settings."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

from toolkit.redaction import MASK, redact, redact_env
from toolkit.runs.events import EventReader
from toolkit.runs.run import Run
from toolkit.trained.model import SavedModel

CARD = "README.md"
_FRONT_MATTER = "---\nlibrary_name: transformers\npipeline_tag: text-generation\n---\n"
# These describe one launch on one machine, and say nothing of the model.
_OF_THE_LAUNCH = re.compile(
    r"(resume_|master_|slurm).*|output_dir|node_rank|report_to"
    r"|keep_checkpoints|background_saves|max_restarts|hang_timeout"
)


def write_card(saved: SavedModel, folder: Path) -> None:
    """After what the plugin has written in the card, if anything."""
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
    """The first evaluation, and the last one up to `step`. Of a replayed step, the later."""
    evals = {
        event["step"]: event
        for event, _ in EventReader(run.folder).read()
        if event["event"] == "eval" and (step is None or event["step"] <= step)
    }
    if not evals:
        return []
    rows = [evals[at] for at in sorted({min(evals), max(evals)})]
    names = [name for name in rows[-1] if name not in ("event", "time")]
    cells = [names, ["---"] * len(names), *([_cell(row.get(n)) for n in names] for row in rows)]
    table = "".join(f"| {' | '.join(line)} |\n" for line in cells)
    return [f"## Results\n\nOn the run's held-out data. The loss is in nats per token.\n\n{table}"]


def _cell(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, float) else json.dumps(value)


def _settings(run: Run[Any]) -> str:
    values = run.settings.model_dump(mode="json", exclude_none=True)
    shown = _public({n: value for n, value in values.items() if not _OF_THE_LAUNCH.fullmatch(n)})
    return "\n".join(f"{name}: {json.dumps(value)}" for name, value in shown.items())


def _public(value: Any) -> Any:
    """A card is made to be uploaded, so a path keeps only its name, and a URL no credentials."""
    if isinstance(value, dict):
        masked = redact_env({name: text for name, text in value.items() if isinstance(text, str)})
        return {name: _public(item) for name, item in {**value, **masked}.items()}
    if isinstance(value, list):
        return [_public(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith(("/", "~")):
        return PurePath(value).name
    if "://" in value:
        return re.sub(r"(?<=://)[^/]*(?=@)|(?<=\?).*", MASK, value)
    return redact(value)
