import json
import resource
import shlex
from pathlib import Path

import pytest

from tests.support import codes, errors, events, plan, series, toolkit, wait_until
from toolkit.runs.events import append_event

pytestmark = pytest.mark.slow

COUNTER = ["recipe", "counter", "--output-dir", "run"]
LATEST = ["--resume-from-checkpoint", "latest"]


@pytest.fixture(autouse=True)
def _counter(plugin):
    plugin("counter")


def final_weight(folder="run"):
    return json.loads(Path(folder, "final/weight.json").read_text())[0]


def test_the_folder_and_its_events_follow_the_contract():
    toolkit(*COUNTER, "--save-steps", 4, "--eval-steps", 3, "--logging-steps", 2)
    assert [f"{event['event']} {event['step']}" for event in events("run")] == [
        *("start 0", "eval 0", "metrics 1", "metrics 2", "eval 3", "metrics 4", "checkpoint 4"),
        *("metrics 6", "checkpoint 6", "eval 6", "finish 6"),
    ]
    assert set(events("run", "metrics")[0]) == {
        *("event", "time", "step", "loss", "lr", "grad_norm", "tokens", "step_seconds"),
        *("tokens_per_second", "peak_memory_bytes", "weight"),
    }
    assert events("run", "checkpoint")[0]["path"] == "checkpoints/step-000004"
    assert events("run", "finish")[0]["status"] == "completed"
    stored = json.loads(Path("run/run.json").read_text())
    assert (stored["format_version"], stored["settings"]["save_steps"]) == (1, 4)
    assert Path("run/logs/rank-0.log").exists()
    assert final_weight() == sum(range(6 * 8))


def test_the_printed_resume_command_finishes_the_run_with_awkward_text_intact():
    note = 'it\'s [bold]$(text)[/bold] "é" ;'
    folder = "my run [1]"
    flags = ["--output-dir", folder, "--note", note, "--profile", "long", "--stop-at-step", 2]
    shown = toolkit("recipe", "counter", *flags).stdout
    assert events(folder, "finish")[0]["status"] == "stopped"
    assert not Path(folder, "final").exists()
    toolkit(*shlex.split(shown.rpartition("Resume")[2])[1:])
    assert json.loads(Path(folder, "final/weight.json").read_text()) == [sum(range(9 * 8)), note]


def test_a_moved_folder_resumes():
    toolkit(*COUNTER, "--stop-at-step", 3)
    Path("run").rename("moved")
    toolkit("recipe", "counter", "--resume-from-checkpoint", "moved/checkpoints/step-000003")
    assert final_weight("moved") == sum(range(6 * 8))


def test_a_fresh_start_is_refused_where_there_are_checkpoints():
    toolkit(*COUNTER, "--stop-at-step", 3)
    before = events("run")
    assert "--resume-from-checkpoint latest" in toolkit(*COUNTER, expect=2).output
    assert events("run") == before


def test_with_no_output_dir_each_start_gets_its_own_folder_and_latest_is_the_newest():
    toolkit("recipe", "counter", "--stop-at-step", 1)
    toolkit("recipe", "counter", "--stop-at-step", 2)
    toolkit("recipe", "counter", *LATEST)
    assert max(series("outputs/counter", "loss")) == 1
    assert [event["step"] for event in events("outputs/counter-2", "start")] == [0, 2]


def test_a_second_driver_is_refused(start):
    start(*COUNTER, "--step-seconds", 0.05, "--max-steps", 9999)
    wait_until(lambda: events("run", "metrics"))
    assert "is still using" in toolkit(*COUNTER, expect=2).output


@pytest.mark.parametrize("wanted", ["latest", "run/checkpoints/step-000999", "rnu"])
def test_a_mistyped_checkpoint_is_an_error_before_launch(wanted):
    toolkit(*COUNTER, "--resume-from-checkpoint", wanted, expect=2)
    assert not Path("run").exists()


def test_damaged_checkpoints_are_named_and_skipped_for_the_one_before():
    toolkit(*COUNTER, "--stop-at-step", 4, "--save-steps", 1)
    Path("run/checkpoints/step-000004/weight.json").write_text("2")
    Path("run/checkpoints/step-000003/weight.json").write_text("999")
    Path("run/checkpoints/step-000002/checkpoint.json").write_text('{"format_')
    by_name = plan(*COUNTER, "--resume-from-checkpoint", "run/checkpoints/step-000004")
    assert "weight.json is missing or has changed size" in errors(by_name)[0]["message"]

    said = toolkit(*COUNTER, *LATEST).output
    assert "step-000004 is damaged: weight.json is missing or has changed size" in said
    assert "step-000003 is damaged: weight.json does not match its checksum" in said
    assert "step-000002 is damaged: checkpoint.json cannot be read" in said
    assert [event["step"] for event in events("run", "start")] == [0, 1]
    assert final_weight() == sum(range(6 * 8))
    assert len(list(Path("run/superseded").glob("*/checkpoints/step-*"))) == 3


def test_a_checkpoint_of_a_later_format_is_refused():
    toolkit(*COUNTER, "--stop-at-step", 3)
    Path("run/checkpoints/step-000003/checkpoint.json").write_text('{"format_version": 2}')
    assert codes(plan(*COUNTER, *LATEST)) == {"format-version"}


def test_a_resume_that_changes_the_maths_or_the_data_goes_on_only_when_told_to():
    Path("data").write_text("as it was")
    run = [*COUNTER, "--data", "data"]
    toolkit(*run, "--stop-at-step", 3)
    assert plan(*run, *LATEST, "--save-steps", 1, "--micro-batch-size", 2)["findings"] == []
    (finding,) = errors(plan(*run, *LATEST, "--seed", 4))
    assert "--seed was 0 and is 4" in finding["message"]

    Path("data").write_text("as it is")
    before = events("run")
    assert "The data differs" in toolkit(*run, *LATEST, expect=2).output
    assert (events("run"), Path("run/prepared/data").read_text()) == (before, "as it was")

    said = toolkit(*run, *LATEST, "--seed", 4, "--resume-with-changes").output
    assert "warning  The data differs" in said
    assert "warning  Settings differ" in said


def test_a_torn_last_event_does_not_spoil_the_next():
    toolkit(*COUNTER, "--stop-at-step", 3)
    with Path("run/events.jsonl").open("a") as stream:
        stream.write('{"event": "metr')
    toolkit(*COUNTER, *LATEST)
    assert [event["step"] for event in events("run", "start")] == [0, 3]


def test_an_event_that_only_partly_fits_is_taken_back(tmp_path):
    append_event(tmp_path, "start", step=0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = (tmp_path / "events.jsonl").stat().st_size + 20
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            append_event(tmp_path, "metrics", step=1, loss=2.0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    append_event(tmp_path, "finish", status="failed")
    assert [event["event"] for event in events(tmp_path)] == ["start", "finish"]


def test_starting_over_sets_aside_the_events_of_an_attempt_with_no_checkpoint():
    toolkit(*COUNTER, "--raise-at", 5, expect=1)
    toolkit(*COUNTER, "--max-steps", 2)
    assert list(series("run", "loss")) == [1, 2]
    assert len(list(Path("run/superseded").glob("*/events.jsonl"))) == 1


def test_after_going_back_latest_follows_the_new_course_and_the_old_is_kept():
    toolkit(*COUNTER, "--save-steps", 2)
    earlier = ["--resume-from-checkpoint", "run/checkpoints/step-000002"]
    toolkit(*COUNTER, *earlier, "--stop-at-step", 3)
    (attic,) = Path("run/superseded").iterdir()
    assert {path.name for path in attic.glob("*/step-*")} == {"step-000004", "step-000006"}
    assert final_weight(attic) == sum(range(6 * 8))
    toolkit(*COUNTER, *LATEST)
    assert [event["step"] for event in events("run", "start")] == [0, 2, 3]


def test_the_resume_command_keeps_variables_and_passes_a_configs_stop():
    Path("my.yaml").write_text("stop_at_step: 2\n")
    shown = toolkit(*COUNTER, "--config", "my.yaml", env={"COUNTER_NOTE": "a b"}).stdout
    toolkit(*shlex.split(shown.rpartition("Resume")[2])[1:])
    assert json.loads(Path("run/final/weight.json").read_text()) == [sum(range(6 * 8)), "a b"]


def test_runs_that_plan_at_the_same_moment_get_their_own_folders(start, plugin):
    source = """
        import os, pathlib, time
        @hookimpl
        def preflight():
            pathlib.Path(f"planning-{os.getpid()}").touch()
            while len(list(pathlib.Path().glob("planning-*"))) < 2:
                time.sleep(0.01)
    """
    plugin("together", source)
    assert [run.wait() for run in [start("recipe", "counter") for _ in range(2)]] == [0, 0]
    assert {path.name for path in Path("outputs").iterdir()} == {"counter", "counter-2"}
