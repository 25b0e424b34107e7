"""Puts the weights and the tokens where the workers find them."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolkit import Run, RunFolder
from toolkit_sft.data.store import FILES, TOKENIZER
from toolkit_sft.planning.base_model import commit_of, digest, fetch_weights
from toolkit_sft.planning.inspection import pinned_model, study_run
from toolkit_sft.settings import SftSettings


def prepare_run(run: Run[SftSettings], say: Callable[[str], None]) -> dict[str, Any]:
    say(f"Reading the weights of {run.settings.model_name}")
    weights, study = fetch_weights(pinned_model(run)), study_run(run)
    # Other nodes' workers start only once node 0's have, so they find these in place.
    if run.settings.node_rank == 0:
        _copy_tokens(study.kept or Path(study.scratch.name), RunFolder(run.folder).prepared)
    return {
        "weights": str(weights),
        "tokenizer": str(RunFolder(Path()).prepared / TOKENIZER),
        "data_fingerprint": study.survey.fingerprint,
        "model_revision": commit_of(weights),
        "input_digests": {"model_name": digest(weights)},
    }


def _copy_tokens(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    if source.samefile(target):
        return
    for name in FILES:
        shutil.rmtree(target / name, ignore_errors=True)
        (target / name).unlink(missing_ok=True)  # The driver keeps a link to the old file.
        if (made := source / name).exists():
            (shutil.copytree if made.is_dir() else shutil.copyfile)(made, target / name)
