"""Nothing that the toolkit did not make is deleted or overwritten."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import events, toolkit
from toolkit import Run, Settings, UserError
from toolkit.planning.checks import check_folder
from toolkit.runs.checkpoints import list_checkpoints
from toolkit.runs.retention import Retention
from toolkit.saved import exporting
from toolkit.saved.opening import open_saved

COUNTER = ["recipe", "counter", "--output-dir", "run"]


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def steps():
    return [checkpoint.step for checkpoint in list_checkpoints(Path("run"))]


@pytest.mark.parametrize(
    "name",
    ["run.json", "events.jsonl", "prepared/tokenizer/a", "checkpoints/step-000001/a", "final/a"],
)
def test_a_folder_is_refused_if_another_program_uses_one_of_a_runs_names(name):
    run = Run("any", Settings(output_dir="."))
    for harmless in ("notes.txt", "logs/mine.log", "checkpoints/best.pt"):
        put(harmless)
    assert list(check_folder(run)) == []
    put(name, '{"format_version": 1}')
    (finding,) = check_folder(run)
    assert finding.severity == "error"
    assert str(Path(name.partition("/")[0]).absolute()) in finding.message


@pytest.mark.slow
def test_what_the_user_adds_to_a_run_outlives_pruning_and_a_longer_run(plugin):
    plugin("counter")
    Path("run").mkdir()
    Path("scratch").mkdir()
    Path("run/checkpoints").symlink_to(Path("scratch").absolute())
    toolkit(*COUNTER, "--save-steps", 2, "--keep-checkpoints", 1, "--eval-steps", 0)
    places = ["final", "checkpoints/step-000006", "checkpoints/step-000008"]
    for place in places:
        put(f"run/{place}/notes.txt", place)
    toolkit("resume", "run", "--max-steps", 10)
    assert steps() == [10]
    for place in places:
        (kept,) = Path("run/superseded").glob(f"*/{place}/notes.txt")
        assert kept.read_text() == place
    assert len([*Path("run/superseded").rglob("weight.json")]) == 1  # The old final/'s.

    weights = Path("run/final/weight.json").read_text()
    shutil.rmtree("run/final")
    toolkit("resume", "run")
    assert Path("run/final/weight.json").read_text() == weights
    assert "The run is complete" in toolkit("resume", "run").stdout


@pytest.mark.slow
def test_a_checkpoint_that_an_observer_failed_on_is_kept_and_delivered_again(plugin):
    source = """
        import os
        @hookimpl
        def on_checkpoint(checkpoint):
            if os.path.exists("outage"):
                raise OSError("the bucket is down")
            print("uploaded", checkpoint.step)
    """
    plugin("counter")
    plugin("uploader", source)
    put("outage")
    said = toolkit(*COUNTER, "--save-steps", 1, "--keep-checkpoints", 1, "--stop-at-step", 4).output
    assert "is not pruned" in said
    assert steps() == [1, 2, 3, 4]
    Path("outage").unlink()
    said = toolkit("resume", "run").stdout
    uploaded = [int(line.split()[1]) for line in said.splitlines() if line.startswith("uploaded")]
    assert sorted(uploaded) == [1, 2, 3, 4, 5, 6]
    assert steps() == [6]
    assert f"{events('run', 'eval')[0]['loss']:.4f} -> " in said  # The first launch's.


@pytest.mark.slow
def test_a_checkpoint_is_not_pruned_while_a_command_reads_it(plugin, tmp_path, monkeypatch):
    plugin("counter")
    monkeypatch.syspath_prepend(tmp_path / "site")
    toolkit(*COUNTER, "--stop-at-step", 2, "--eval-steps", 0)
    Path("outputs").mkdir()
    Path("run").rename(folder := tmp_path / "outputs" / "by-name")
    opened = open_saved("by-name")
    assert opened.saved.path == folder / "checkpoints" / "step-000002"
    put("new/weight.json")
    opened.saved.run.add_checkpoint(3, Path("new"))
    Retention(folder, 1).prune(3)
    assert opened.saved.path.exists()
    del opened
    Retention(folder, 1).prune(3)
    assert [checkpoint.step for checkpoint in list_checkpoints(folder)] == [3]


def test_what_appears_at_an_exports_output_meanwhile_is_kept(monkeypatch):
    put("model/config.json", json.dumps({}))
    monkeypatch.setattr(exporting, "_write_folder", lambda *_, **__: put("out/notes.txt"))
    with pytest.raises(UserError, match="is not an empty folder"):
        exporting.export_saved("model", "hf", "out", (1, 1), None, print)
    assert sorted(map(str, Path().rglob("*.*"))) == ["model/config.json", "out/notes.txt"]
