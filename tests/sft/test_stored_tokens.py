"""A run from a release whose encoder made other tokens, planned and prepared in this process."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from tests.core.data.test_published_tokenizer import TEXT, publish
from tests.sft import tiny
from tests.support import ROOT
from toolkit import Checkpoint, Run, SavedModel
from toolkit.runs.changes import changed_data
from toolkit.runs.run import read_run_file, restore_run, seal_checkpoint
from toolkit_sft.data.store import Split
from toolkit_sft.engine import probe
from toolkit_sft.planning import inspection
from toolkit_sft.planning.describe import describe_run
from toolkit_sft.planning.prepare import prepare_run
from toolkit_sft.saved.evaluation import prepare_evaluation
from toolkit_sft.settings import SftSettings

pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch):
    """The stored run, about to resume."""
    shutil.copytree(ROOT / "tests/stored/sft-v1", ".", dirs_exist_ok=True)
    monkeypatch.setattr(inspection, "run_probe", lambda _, *arguments: probe.study(*arguments))
    path = Path("run/run.json").absolute()
    stored = restore_run(path, read_run_file(path), SftSettings, 0)
    yield replace(stored, resume=Checkpoint.at(Path("run/checkpoints/step-000002")))
    inspection._study.cache_clear()
    inspection.context_length.cache_clear()


def launch(run, **changes):
    """The run once prepared, and the codes of the warnings and errors about its data."""
    inspection._study.cache_clear()
    run = replace(run, settings=run.settings.model_copy(update=changes), prepared={})
    run.folder.mkdir(exist_ok=True)
    findings = list(inspection.study_run(run).survey.findings(skip_invalid=False))
    run = replace(run, prepared=prepare_run(run, lambda _: None))
    findings += changed_data(run)
    return run, [(f.severity, f.code) for f in findings if f.severity != "info"]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def rate_a_row():
    """The earlier release made the same tokens of this file, and this one refuses it."""
    first, *rest = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    tiny.write_rows("rows.jsonl", [first | {"label": False}, *rest])


@pytest.mark.parametrize("correction", [rate_a_row, lambda: publish("model")], ids=["row", "ids"])
def test_it_resumes_again_and_again_on_its_own_tokens_and_says_so(run, correction):
    correction()
    stored = contents("run/prepared")
    for step, folder in ((3, "run"), (4, "elsewhere"), (5, "elsewhere")):
        run, findings = launch(run, output_dir=folder)
        assert findings == [("warning", "stored-tokens")]
        assert contents(f"{folder}/prepared") == stored
        Path(folder, f"checkpoints/step-{step:06}").mkdir(parents=True)
        seal_checkpoint(run, step, path := Path(folder, f"checkpoints/step-{step:06}"))
        run = replace(run, resume=Checkpoint.at(path))
    count = len(Split(Path("run/prepared"), "train"))
    assert describe_run(run).rows["Data"].startswith(f"{count} sequences to train on, as stored")


def test_once_its_tokens_are_this_release_s_a_changed_file_is_refused(run):
    assert launch(run)[1] == []
    tiny.write_rows("rows.jsonl", tiny.ROWS[:4])
    assert launch(run)[1] == [("error", "resume-differs")]


def test_it_takes_other_data_only_with_changes_allowed(run):
    tiny.write_rows("other.jsonl", tiny.ROWS[:4])
    assert launch(run, train_file="other.jsonl", output_dir="a")[1] == [("error", "resume-differs")]
    publish("model")
    assert launch(run, resume_with_changes=True)[1] == [("warning", "resume-differs")]


def test_damaged_stored_tokens_are_never_trained_on(run):
    tokens = Path("run/prepared/tokens.bin")
    whole = tokens.read_bytes()
    tokens.write_bytes(bytes(len(whole)))
    assert launch(run)[1] == []
    assert tokens.read_bytes() == whole


def answer_ids(folder, split):
    ids, supervised = Split(Path(folder, "prepared"), split)[0]
    return ids[supervised][:-1].tolist()


def test_new_data_is_evaluated_with_the_run_s_tokenizer_and_a_new_run_has_the_published_one(run):
    answer = f" {TEXT}"  # As it follows "Assistant:" in the run's template.
    own = transformers.AutoTokenizer.from_pretrained("run/prepared/tokenizer")(answer).input_ids
    assert own != publish("model").encode(answer).ids
    published = publish("model").encode(TEXT).ids
    tiny.write_rows("new.jsonl", [{"prompt": "Hi", "completion": TEXT}])
    said, scratch = [], run.settings.model_copy(update={"output_dir": "scratch"})
    saved = SavedModel(run.resume.path, run.resume.step, run)
    evaluated = prepare_evaluation(saved, replace(run, settings=scratch), "new.jsonl", said.append)
    evaluated.folder.mkdir()
    prepare_run(evaluated, said.append)
    assert answer_ids("scratch", "dev") == own
    assert "with the tokenizer that it stored" in said[0]

    launch(Run(run.recipe, run.settings), train_file="new.jsonl", output_dir="new")
    assert answer_ids("new", "train") == published
    shipped = transformers.AutoTokenizer.from_pretrained("new/prepared/tokenizer")
    assert shipped(TEXT).input_ids == published
