"""Puts the weights and the tokens where the workers find them."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolkit import Run, RunFolder
from toolkit_sft.data.store import TOKENIZER
from toolkit_sft.planning.base_model import fetch_weights
from toolkit_sft.planning.inspection import study_run
from toolkit_sft.settings import SftSettings


def prepare_run(run: Run[SftSettings], say: Callable[[str], None]) -> dict[str, Any]:
    say(f"Reading the weights of {run.settings.model_name}")
    weights, study = fetch_weights(run.settings.model_name), study_run(run)
    # Other nodes' workers start only once node 0's have, so they find these in place.
    if run.settings.node_rank == 0:
        target = RunFolder(run.folder).prepared
        for made in Path(study.scratch.name).iterdir():
            shutil.rmtree(target / made.name, ignore_errors=True)
            (target / made.name).unlink(missing_ok=True)  # The driver keeps a link to the old file.
            target.mkdir(exist_ok=True)
            (shutil.copytree if made.is_dir() else shutil.copyfile)(made, target / made.name)
    return {
        "weights": str(weights),
        "tokenizer": str(RunFolder(Path()).prepared / TOKENIZER),
        "data_fingerprint": study.survey.fingerprint,
    }
