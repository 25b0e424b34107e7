"""`toolkit eval`: a saved fine-tune of any layout, as one worker's run."""

import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from toolkit import Run, RunFolder, SavedModel, UserError
from toolkit_sft.data.store import TOKENIZER, Split, is_from_earlier_encoder
from toolkit_sft.planning.inspection import study_run
from toolkit_sft.saved.kinds import LAST_CHECKPOINT, base_folder, is_adapter, on_one_worker
from toolkit_sft.saved.loading import as_final
from toolkit_sft.settings import SftSettings, kind_of


def prepare_evaluation(
    saved: SavedModel, run: Run[SftSettings], data: str | None, say: Callable[[str], None]
) -> Run[SftSettings]:
    assert saved.run
    settings, stored = run.settings, RunFolder(saved.run.folder).prepared
    base, prepared = base_folder(saved), dict(run.prepared)
    checkpoints = RunFolder(saved.run.folder).checkpoints()
    prepared[LAST_CHECKPOINT] = str(checkpoints[-1].path) if checkpoints else None
    # bitsandbytes under FSDP saves optimizer state per rank, which no other layout can load.
    by_rank = settings.fsdp and not settings.optim.startswith("adamw_torch")
    if by_rank or not run.resume:
        final = as_final(saved, RunFolder(run.folder).final)
        if is_adapter(saved):
            prepared["evaluated_adapter"] = str(final)
        else:
            base = final
        run = replace(run, resume=None)
    changes: dict[str, Any] = {"model_name": str(base)}
    # The run's own tokenizer holds its template too. The base's may have changed since.
    homes = (stored / TOKENIZER, saved.path)
    if own := next((home for home in homes if (home / "tokenizer_config.json").is_file()), None):
        prepared["evaluated_tokenizer"], changes["chat_template"] = str(own), None
    if is_from_earlier_encoder(stored):
        what = "the tokenizer" if data else "the tokens and the tokenizer"
        say(f"An earlier release started this run. It is evaluated with {what} that it stored.")
    if data:
        prepared["evaluated_mix"] = stored.is_dir() and len(Split(stored, "train").names) > 1
        changes |= {"train_file": data, "dev_file": data, "max_dev_rows": None}
        run = replace(run, given=run.given | {"dev_file"})
    run = replace(run, settings=on_one_worker(settings, **changes), prepared=prepared)
    if data or not stored.is_dir():
        _check_data(run, say)
        prepared.pop("data_fingerprint", None)
    else:
        shutil.copytree(stored, RunFolder(run.folder).prepared)
    return replace(run, prepared={**prepared, "weights": str(base)})


def _check_data(run: Run[SftSettings], say: Callable[[str], None]) -> None:
    """Runs preflight's data checks, which also tokenizes the rows for `prepare`."""
    study = study_run(run)
    survey = study.survey
    if run.settings.train_file == run.settings.dev_file:
        survey = survey.model_copy(update={"dev": None, "overlap": 0})
    findings = [*study.findings, *survey.findings(run.settings.skip_invalid)]
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise UserError.of(replace(each, fix=_for_eval(each.fix, run.settings)) for each in errors)
    for finding in findings:
        if finding.severity == "warning":
            say(finding.message)


def _for_eval(fix: str, settings: SftSettings) -> str:
    """`toolkit eval` has none of the flags that the recipe's advice names."""
    if "the recipe " in fix and (kind := kind_of(settings)) != "examples":
        wanted = "pairs of a chosen and a rejected answer" if kind == "pairs" else "rated answers"
        return f"This run is evaluated on {wanted}."
    if re.search("the recipe lora-(dpo|kto)", fix):
        return (
            "Preferences are measured against a reference, so give a preference tune's run folder."
        )
    return fix.replace(", or pass --skip-invalid", "")
