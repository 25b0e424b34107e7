"""Puts the weights and the tokens where the workers find them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolkit import Run, RunFolder
from toolkit_sft.data.store import TOKENIZER, assemble
from toolkit_sft.planning.base_model import commit_of, digest, fetch_weights
from toolkit_sft.planning.fast_path import FIRST_MASKS, keeps_first_masks
from toolkit_sft.planning.init_adapter import adapter_of, check_base
from toolkit_sft.planning.inspection import Study, Vocabulary, pinned_model, study_run
from toolkit_sft.settings import SftSettings


def prepare_run(run: Run[SftSettings], say: Callable[[str], None]) -> dict[str, Any]:
    say(f"Reading the weights of {run.settings.model_name}")
    weights, study = fetch_weights(pinned_model(run)), study_run(run)
    if warning := check_base(run, base_digest := digest(weights)):
        say(warning)
    adapter = adapter_of(run)
    # Other nodes' workers start only once node 0's have, so they find these in place.
    if run.settings.node_rank == 0:
        _place_tokens(study, RunFolder(run.folder).prepared)
    return {
        "weights": str(weights),
        "tokenizer": str(RunFolder(Path()).prepared / TOKENIZER),
        "data_fingerprint": study.survey.fingerprint,
        "model_revision": commit_of(weights),
        "input_digests": {"model_name": base_digest},
        "vocabulary": _vocabulary(run, study),
        FIRST_MASKS: keeps_first_masks(run),
        "init_adapter": adapter and str(adapter.path),
    }


def _vocabulary(run: Run[SftSettings], study: Study) -> Any:
    """A resume and an evaluation keep the run's own, which may have rows of `--init-adapter`."""
    stored = Vocabulary.stored_by(run)
    chosen = stored if stored.rows or not study.tokenizing else study.tokenizing.vocabulary
    return chosen.model_dump(mode="json")


def _place_tokens(study: Study, target: Path) -> None:
    target.mkdir(exist_ok=True)
    if not study.kept:
        assemble(study.survey.parts, Path(study.scratch.name, TOKENIZER), target)
    elif not study.kept.samefile(target):
        assemble([study.kept, study.kept], study.kept / TOKENIZER, target)
