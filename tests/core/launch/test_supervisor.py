"""Stopping, failing and observing, on real processes of a recipe that needs no framework."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from tests.support import codes, events, plan, processes_of, series, toolkit, wait_until

pytestmark = pytest.mark.slow

COUNTER = ["recipe", "counter", "--output-dir", "run"]
ENDLESS = [*COUNTER, "--step-seconds", 0.02, "--max-steps", 99999]
LATEST = ["--resume-from-checkpoint", "latest"]
RECORDER = """
    def note(*words):
        with open("seen.txt", "a") as log:
            print(*words, file=log)
    @hookimpl
    def on_checkpoint(checkpoint):
        note("checkpoint", checkpoint.step, checkpoint.path.is_dir())
    @hookimpl
    def on_finish(outcome):
        note("finish", outcome.step, outcome.status)
"""


@pytest.fixture(autouse=True)
def _counter(plugin):
    plugin("counter")


def saved():
    return sorted(path.name for path in Path("run/checkpoints").glob("step-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_last_step_and_sets_the_exit_code(start, number):
    driver = start(*ENDLESS)
    wait_until(lambda: events("run", "metrics"))
    os.killpg(driver.pid, number)
    assert driver.wait() == 128 + number
    last = max(series("run", "loss"))
    assert saved() == [f"step-{last:06}"]
    finish = events("run")[-1]
    assert (finish["status"], finish["reason"], finish["step"]) == ("stopped", number.name, last)
    assert processes_of("run") == []


def test_a_signal_to_a_worker_saves_too(start):
    driver = start(*ENDLESS)
    wait_until(lambda: events("run", "metrics"))
    processes_of("run")[0].terminate()
    assert driver.wait() == 143
    assert len(saved()) == 1


def test_a_second_signal_kills_and_the_half_written_checkpoint_is_invisible(start):
    toolkit(*COUNTER, "--stop-at-step", 2)
    driver = start(*ENDLESS, *LATEST, "--save-seconds", 600)
    wait_until(lambda: max(series("run", "loss")) > 2)
    driver.send_signal(signal.SIGINT)
    wait_until(lambda: list(Path("run/checkpoints").glob(".*/weight.json")))
    time.sleep(0.3)
    driver.send_signal(signal.SIGINT)
    assert driver.wait() == 130
    assert processes_of("run") == []
    assert (saved(), events("run")[-1]["status"]) == (["step-000002"], "failed")

    toolkit(*COUNTER, *LATEST)
    assert json.loads(Path("run/final/weight.json").read_text())[0] == sum(range(6 * 8))
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == saved()


def test_workers_save_when_the_driver_dies_and_observers_catch_up_on_resume(start, plugin):
    plugin("recorder", RECORDER)
    driver = start(*ENDLESS)
    wait_until(lambda: events("run", "metrics"))
    driver.kill()
    wait_until(lambda: not processes_of("run"))
    finish = events("run")[-1]
    assert (finish["status"], finish["reason"]) == ("stopped", "driver died")
    step = finish["step"]
    toolkit(*COUNTER, *LATEST, "--max-steps", step + 1)
    assert Path("seen.txt").read_text().splitlines() == [
        f"checkpoint {step} True",
        f"finish {step} stopped",
        f"checkpoint {step + 1} True",
        f"finish {step + 1} completed",
    ]


def test_a_signal_while_data_is_prepared_starts_nothing(start, plugin):
    plugin("slow", "import time\n@hookimpl\ndef prepare(): open('busy', 'w'); time.sleep(600)")
    driver = start(*COUNTER)
    wait_until(Path("busy").exists)
    driver.terminate()
    assert driver.wait() == 143
    assert events("run") == []


def test_a_workers_error_is_shown_and_no_secret_is_kept(plugin):
    secret = "hf_not_a_real_one"
    plugin(
        "leaky", "import os\n@hookimpl\ndef build_model(): raise OSError(os.environ['HF_TOKEN'])"
    )
    done = toolkit(*COUNTER, expect=1, env={"HF_TOKEN": secret})
    assert "Rank 0: OSError: <redacted>" in done.output
    assert "Traceback" in Path("run/logs/rank-0.log").read_text()
    assert not [f for f in Path("run").rglob("*") if f.is_file() and secret in f.read_text()]


def test_a_secret_in_a_flag_is_stored_by_its_variables_name_and_the_run_resumes():
    def kept():
        return [f for f in Path("run").rglob("*") if f.is_file() and "hf_made" in f.read_text()]

    secret = 'hf_made"up\\1'
    words = *COUNTER, "--note", f"key={secret}", "--stop-at-step", 3
    toolkit(*words, expect=None, env={"MY_TOKEN": secret})
    assert saved() == ["step-000003"]
    assert not kept()
    refused = toolkit("resume", "run", expect=2)
    assert "--note held the value of $MY_TOKEN" in refused.output
    toolkit("resume", "run", env={"MY_TOKEN": "hf_made_anew"})
    assert kept() == [Path("run/final/weight.json")]  # The counter exports its note.
    assert json.loads(kept()[0].read_text())[1] == "key=hf_made_anew"


def test_a_password_that_is_in_no_variable_earns_a_warning():
    words = *COUNTER, "--note", "https://al:a-password@host"
    assert "secret" in codes(plan(*words), "warning")
    assert "secret" not in codes(plan(*words, env={"MY_PASSWORD": "a-password"}), "warning")


def test_a_non_finite_loss_reaches_neither_the_weights_nor_a_checkpoint():
    done = toolkit(*COUNTER, "--nan-at", 3, "--save-steps", 1, expect=1)
    assert "Step 3 has loss nan" in done.output
    assert saved() == ["step-000001", "step-000002"]
    assert events("run")[-1]["status"] == "failed"


def test_observers_that_raise_or_dawdle_stop_neither_training_nor_each_other(plugin):
    plugin("angry", "@hookimpl\ndef on_checkpoint(): raise ValueError('bucket is full')")
    dawdler = """
        import time
        @hookimpl
        def on_metrics(run, metrics):
            while '"finish"' not in (run.folder / "events.jsonl").read_text():
                time.sleep(0.05)
            with open("losses.txt", "a") as log:
                print(metrics["event"], metrics.step, metrics.loss, file=log)
        @hookimpl
        def on_eval(run, metrics):
            on_metrics(run, metrics)
    """
    plugin("dawdler", dawdler)
    plugin("recorder", RECORDER)
    done = toolkit(*COUNTER, "--max-steps", 2, "--save-steps", 1)
    assert done.output.count("Plugin angry failed in on_checkpoint") == 1
    assert Path("seen.txt").read_text().count("checkpoint") == 2
    losses = Path("losses.txt").read_text().splitlines()
    assert losses == ["eval 0 5.0", "metrics 1 3.5", "metrics 2 11.5", "eval 2 5.0"]


def test_a_launcher_that_exits_0_with_no_finish_has_failed_and_its_orphans_are_killed(plugin):
    source = """
        import sys
        ORPHAN = "import sys, subprocess as s; print('queued');" \\
            "s.Popen([sys.executable, '-c', 'import time; time.sleep(600)', sys.argv[1]]," \\
            "start_new_session=True)"
        @hookimpl
        def build_launcher(run):
            return Launch([sys.executable, "-c", ORPHAN, run.folder / "run.json"])
    """
    plugin("hasty", source)
    said = toolkit(*COUNTER, expect=1).output
    assert "exited with status 0, and no worker reported a finish" in said
    assert "queued" in said
    assert processes_of("run") == []


def test_a_missing_launcher_is_refused(plugin):
    plugin("absent", "@hookimpl\ndef build_launcher(): return Launch(['no-such-launcher'])")
    assert "Cannot start no-such-launcher" in toolkit(*COUNTER, expect=2).output


def test_a_foreign_trainer_is_watched_and_stopped_its_own_way(start, plugin):
    source = """
        import os, pathlib, signal, sys
        TRAINER = (
            "import signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]);"
            "open('began', 'w').write(sys.argv[1]); signal.sigwait([signal.SIGUSR1]);"
            "open('ended', 'w')"
        )
        NEWS = {
            "began": {"event": "metrics", "step": 1, "loss": 2.5},
            "site": {"event": "checkpoint"},
            "ended": {"event": "finish", "step": 1, "status": "stopped", "reason": "asked"},
        }
        def watch():
            return [NEWS.pop(name) for name in list(NEWS) if pathlib.Path(name).exists()]
        @hookimpl
        def build_launcher(run):
            argv = [sys.executable, "-c", TRAINER, run.extra_args[0] + run.prepared.get("at", "")]
            return Launch(argv, watch=watch, stop=lambda pid: os.kill(pid, signal.SIGUSR1))
        @hookimpl
        def prepare():
            return {"at": " at launch"}
    """
    plugin("foreign", source)
    driver = start(*COUNTER, "--", "--its own")
    wait_until(lambda: events("run"))
    driver.send_signal(signal.SIGINT)
    assert driver.wait() == 130
    assert [event["event"] for event in events("run")] == ["metrics", "finish"]
    assert Path("began").read_text() == "--its own at launch"
    assert "the event 'checkpoint' needs the field 'step'" in driver.stdout.read()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_ctrl_c_that_also_ends_the_pipes_reader_still_waits_for_the_save(start, flags):
    driver = start(*ENDLESS, *flags, "--save-seconds", 0.5)
    wait_until(lambda: events("run", "metrics"))
    driver.stdout.close()
    driver.send_signal(signal.SIGINT)
    assert driver.wait() == 130
    assert len(saved()) == 1


def test_a_dead_workers_forked_child_does_not_keep_the_run_alive(plugin):
    source = """
        import os, time
        @hookimpl
        def build_model():
            time.sleep(600) if os.fork() == 0 else os._exit(7)
    """
    plugin("loader", source)
    assert "Rank 0 died" in toolkit(*COUNTER, expect=1).output
    assert processes_of("run") == []


def test_a_task_can_warn_and_go_on_or_save_and_stop():
    done = toolkit(*COUNTER, "--warn-at", 2, "--object-at", 4, expect=1)
    assert "warning  Step 2 looks odd." in done.output
    assert done.output.count("error    Step 4 looks odd.") == 1
    assert series("run", "reason", "finish") == {4: "odd"}
    assert saved() == ["step-000004"]
    toolkit(*COUNTER, *LATEST)
    assert events("run", "finish")[-1]["status"] == "completed"
