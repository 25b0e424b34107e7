"""Resumes a run on the tokens that an earlier release stored, where this one would make others."""

import filecmp
from collections import Counter
from functools import cache
from pathlib import Path

from toolkit import Finding, Run, RunFolder, Settings
from toolkit.data import file_identity
from toolkit_sft.data import store
from toolkit_sft.data.report import FileReport, Share, Survey
from toolkit_sft.settings import Data, SftSettings, load_recipe

_DATA_SETTINGS = {*Data.model_fields} - {*Settings.model_fields}


def tokens_to_keep(
    run: Run[SftSettings], fresh: Survey, fresh_folder: Path
) -> tuple[Path, Survey] | None:
    """The checkpoint's `prepared/` and its survey, or None if the fresh tokens are to be used."""
    if run.resume is None or run.options.resume_with_changes:
        return None
    folder = RunFolder(run.resume.path.parent.parent).prepared
    if not store.is_from_earlier_encoder(folder):
        return None
    then, now = run.resume.settings, run.settings.model_dump(mode="json")
    if any(then.get(name, now[name]) != now[name] for name in _DATA_SETTINGS):
        return None  # The user asks for other data, which core compares with the checkpoint's.
    try:
        versions = tuple(file_identity(path) for path in sorted(folder.glob("*.*")))
        stored = _survey(folder, run.settings.train_file, versions)
        is_same = stored.fingerprint == fresh.fingerprint and _same_tokenizer(folder, fresh_folder)
    except (OSError, ValueError, EOFError):
        return None
    # A recipe that extends this one may add to the fingerprint, or hash it. Core has the last word.
    trained_on = str(run.resume.data_fingerprint)
    is_hidden = run.recipe != load_recipe().name and str(fresh.fingerprint) not in trained_on
    is_intact = str(stored.fingerprint) in trained_on or is_hidden
    return (folder, stored) if is_intact and not is_same else None


def _same_tokenizer(*folders: Path) -> bool:
    ours, theirs = (folder / store.TOKENIZER / "tokenizer.json" for folder in folders)
    return not ours.exists() or (theirs.exists() and filecmp.cmp(ours, theirs, shallow=False))


@cache
def _survey(folder: Path, name: str, _versions: object) -> Survey:
    train, dev = store.Split(folder, "train"), store.Split(folder, "dev")
    lengths, supervised = Counter[int](), 0
    for split in (train, dev):
        for index in range(len(split)):
            ids, learnt = split[index]
            lengths[len(ids)] += 1
            supervised += int(learnt.sum())
    message = (
        f"An earlier release started this run, and {name} would now be tokenized in another way. "
        f"The run goes on with the tokens and the tokenizer that it stored in {folder}."
    )
    fix = "Edits to the data have no effect on it. --resume-with-changes tokenizes the data again."
    report = FileReport(
        name=name,
        layouts=Counter(stored=lengths.total()),
        notes=[Finding("warning", "stored-tokens", message, fix)],
        lengths=lengths,
        supervised_tokens=supervised,
    )
    fingerprint = store.fingerprint(folder)
    shares = [Share(rows=len(train), sequences=len(train))]
    return Survey(train=report, shares=shares, dev_rows=len(dev), fingerprint=fingerprint)
