"""`toolkit runs`, `status`, `stop` and `resume`."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from tests.core.launch.support import AWKWARD
from tests.support import events, processes_of, toolkit, wait_until
from toolkit import Run, Settings, UserError
from toolkit.planning.checks import check_folder
from toolkit.runs.index import find_run
from toolkit.runs.status import read_status


@pytest.fixture(autouse=True)
def _counter(plugin, tmp_path, monkeypatch):
    plugin("counter")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.slow
def test_a_run_is_seen_stopped_and_resumed_from_another_directory(start, tmp_path, monkeypatch):
    Path("data").write_text("words")
    flags = ["--profile", "long", "--data", "data", "--note", AWKWARD, "--seed", 5]
    flags += ["--step-seconds", 0.02, "--max-steps", 99999, "--max-restarts", 1]
    driver = start("recipe", "counter", "--output-dir", "mine", *flags)
    folder = tmp_path / "mine"
    wait_until(lambda: events(folder, "metrics"))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    (listed,) = json.loads(toolkit("runs", "--json").stdout)
    assert (listed["folder"], listed["state"], listed["pid"]) == (
        str(folder),
        "running",
        driver.pid,
    )
    assert "is running" in toolkit("resume", "mine", expect=2).output
    assert "stopped (toolkit stop)" in toolkit("stop", "mine").output
    assert (driver.wait(), processes_of(folder)) == (130, [])
    step = events(folder, "checkpoint")[-1]["step"]

    driver = start("resume", "mine")
    wait_until(lambda: len(events(folder, "start")) == 2)
    for process in (driver, *processes_of(folder)):
        process.send_signal(signal.SIGSTOP)  # So that neither sees the other's end.
    for process in (driver, *processes_of(folder)):
        process.kill()
    wait_until(lambda: not read_status(folder).live)
    assert "dead" in toolkit("status", "mine").output

    toolkit("resume", "mine", "--max-steps", step + 1, env={"COUNTER_NOTE": "this shell's"})
    final = json.loads((folder / "final/weight.json").read_text())
    assert final == [sum(range((step + 1) * 8)), AWKWARD]
    assert "completed" in toolkit("runs").output
    assert json.loads(toolkit("eval", "mine", "--json").stdout)["step"] == step + 1


@pytest.mark.slow
def test_stop_reaches_a_run_that_is_still_preparing(start, plugin):
    plugin("slow", "import time\n@hookimpl\ndef prepare(): open('busy', 'w'); time.sleep(600)")
    driver = start("recipe", "counter", "--output-dir", "run")
    wait_until(Path("busy").exists)
    assert read_status(Path("run")).state == "starting"
    toolkit("stop", "run")
    assert driver.wait() == 130


@pytest.mark.parametrize(("silence", "state"), [(0, "running"), (600, "dead")])
def test_a_run_on_another_host_is_judged_by_its_pulse(silence, state):
    pulse = Path("run/.control/node-0/driver.json")
    pulse.parent.mkdir(parents=True)
    pulse.write_text(json.dumps({"host": "another", "pid": 1, "since": 0}))
    os.utime(pulse, (time.time() - silence,) * 2)
    Path("run/events.jsonl").write_text('{"event": "start", "step": 0, "time": 1}\n{"event": "met')
    assert read_status(Path("run")).state == state


@pytest.mark.parametrize("beats", [True, False])
def test_a_folder_is_in_use_from_another_host_only_while_its_pulse_goes_on(beats, monkeypatch):
    pulse = Path("run/.control/node-0/driver.json")
    pulse.parent.mkdir(parents=True)
    pulse.write_text(json.dumps({"host": "another", "pid": 1, "since": 0}))
    monkeypatch.setattr(time, "sleep", lambda _: beats and os.utime(pulse, (time.time() + 1,) * 2))
    found = check_folder(Run("any", Settings(output_dir="run")))
    assert [finding.code for finding in found] == ["folder-in-use"] * beats


def test_lines_and_files_that_make_no_sense_are_passed_over():
    Path("run").mkdir()
    Path("run/run.json").write_text(
        '{"format_version": 1, "recipe": 1, "plugin": 1, "settings": 1}'
    )
    lines = ['{"event": "metrics", "step": 4, "loss": 2}', '{"event": "metrics", "step": "x"}']
    Path("run/events.jsonl").write_text("\n".join([*lines, '{"event": "finish"}', ""]))
    status = read_status(Path("run"))
    assert (status.state, status.step, status.loss, status.recipe) == ("dead", 4, 2, None)


def test_a_name_that_is_mistyped_or_shared_is_refused():
    for folder in ("outputs/a/gemma", "outputs/b/gemma"):
        Path(folder, ".control").mkdir(parents=True)
    with pytest.raises(UserError, match="2 runs are named gemma"):
        find_run("gemma")
    with pytest.raises(UserError) as refusal:
        find_run("gema")
    assert refusal.value.findings[0].fix == "Did you mean gemma?"
