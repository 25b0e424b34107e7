"""Real launches, mirrored to a folder that can be made slow or unreachable."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.mirror.test_copies import contents, steps
from tests.support import errors, events, plan, toolkit, wait_until

pytestmark = pytest.mark.slow

COUNTER = ["recipe", "counter", "--output-dir", "run", "--save-steps", "2"]
SHAKY = """
    import time
    from pathlib import Path
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    class Shaky(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("shaky://"))

        def _open(self, path, *args, **kwargs):
            while "checkpoints" in path and Path("slow").exists():
                time.sleep(0.02)
            if Path("down").exists() and Path("down").read_text() in path:
                raise ConnectionError("no route")
            return super()._open(path, *args, **kwargs)

    fsspec.register_implementation("shaky", Shaky, clobber=True)

    @hookimpl
    def on_finish():
        Path("seen").touch()
"""


@pytest.fixture
def url(plugin, tmp_path):
    plugin("counter")
    plugin("shaky", SHAKY)
    return f"shaky://{tmp_path}/store"


def test_a_slow_store_holds_up_only_pruning(url, start):
    Path("slow").touch()
    driver = start(*COUNTER, "--mirror-to", url, "--keep-checkpoints", 1)
    wait_until(Path("seen").exists)  # Another observer has had every event.
    assert steps("run") == [2, 4, 6]
    Path("slow").unlink()
    assert "warning" not in driver.communicate()[0]
    assert (driver.returncode, steps("run"), steps("store")) == (0, [6], [6])
    assert contents("store/final") == contents("run/final") != {}


@pytest.mark.thorough
def test_a_dead_store_is_reported_and_the_copy_can_be_finished(url, start):
    Path("down").write_text("checkpoints")
    driver = start(*COUNTER, "--mirror-to", url, "--keep-checkpoints", 1)
    next(line for line in driver.stdout if "Waiting for plugins" in line)
    driver.send_signal(signal.SIGINT)
    said = driver.stdout.read()
    assert driver.wait() == 0
    assert f"{url} is incomplete. It may lack the checkpoints of steps 2, 4, 6;" in said
    assert f"toolkit mirror {Path('run').absolute()}" in said
    assert steps("run") == [2, 4, 6]
    Path("down").unlink()
    assert "is up to date" in toolkit("mirror", "run").output
    assert steps("store") == [6]
    assert contents("store/final") == contents("run/final") != {}


@pytest.mark.thorough
def test_a_dry_run_tests_the_store_and_leaves_nothing(url, tmp_path):
    assert errors(plan(*COUNTER, "--mirror-to", f"{url}/a/b")) == []
    assert [path.name for path in tmp_path.iterdir()] == ["site"]
    Path("down").write_text("write-test")
    (error,) = errors(plan(*COUNTER, "--mirror-to", url))
    assert error["message"] == f"--mirror-to: Cannot write to the mirror {url}: no route."
    assert [path.name for path in sorted(tmp_path.iterdir())] == ["down", "site"]


@pytest.mark.thorough
def test_a_password_in_the_url_is_never_shown(url):
    typed = "s3://key:hunter/two@bucket/a"
    for words in ([*COUNTER, "--mirror-to"], [*COUNTER, "--json", "--mirror-to"], ["resume"]):
        said = toolkit(*words, typed, expect=2).output
        assert "Export the store's credentials" in said
        assert "hunter" not in said
    assert not Path("run").exists()


@pytest.mark.thorough
def test_an_outage_is_retried_without_another_checkpoint(url, start):
    Path("down").write_text("checkpoints")
    driver = start(
        *COUNTER[:4],
        "--mirror-to",
        url,
        "--save-steps",
        400,
        "--max-steps",
        10**4,
        "--step-seconds",
        0.01,
        "--logging-steps",
        100,
    )
    next(line for line in driver.stdout if "no route" in line)
    Path("down").unlink()
    wait_until(Path("store/checkpoints/step-000400/checkpoint.json").exists)
    driver.send_signal(signal.SIGINT)
    assert "incomplete" not in driver.stdout.read()
    assert steps("store") == steps("run")


@pytest.mark.thorough
def test_a_store_that_stays_dead_ends_the_wait_and_does_not_refuse_a_resume(url):
    Path("down").write_text("checkpoints")
    said = toolkit(*COUNTER, "--mirror-to", url, "--stop-at-step", 2).output
    assert said.count("is incomplete. It may lack the checkpoint of step 2;") == 1
    Path("down").write_text("")
    planned = plan("resume", "run")
    (warning,) = [f for f in planned["findings"] if f["code"] == "mirror"]
    assert warning["severity"] == "warning"
    Path("down").unlink()
    toolkit("resume", "run")
    assert steps("store") == [2, 4, 6]


@pytest.mark.thorough
def test_a_restart_does_not_wait_for_the_store(url, start):
    Path("slow").touch()
    driver = start(*COUNTER, "--mirror-to", url, "--raise-at", 5, "--max-restarts", 1)
    wait_until(lambda: len(events("run", "finish")) == 2)
    Path("slow").unlink()
    assert "incomplete" not in driver.communicate()[0]
    assert steps("store") == [2, 4]


@pytest.mark.thorough
def test_a_resume_from_a_damaged_folder_does_not_delete_the_store_s_good_checkpoint(url):
    toolkit(*COUNTER, "--mirror-to", url, "--stop-at-step", 4)
    Path("run/checkpoints/step-000004/weight.json").write_text("")
    assert f"toolkit resume {url} --output-dir" in toolkit("resume", "run", expect=2).output
    assert steps("store") == [2, 4]


@pytest.mark.thorough
def test_the_best_model_is_chosen_on_a_blank_machine(url):
    flags = ["--load-best-model-at-end", "--keep-checkpoints", 1, "--held-out", "5 5 1 3"]
    toolkit(*COUNTER, *flags, "--mirror-to", url, "--stop-at-step", 4)
    shutil.rmtree("run")
    toolkit("resume", url)
    assert json.loads(Path("store/final/weight.json").read_text())[0] == sum(range(16))


@pytest.mark.thorough
def test_resuming_from_a_url_with_flags(url, tmp_path):
    toolkit(*COUNTER, "--mirror-to", url, "--stop-at-step", 4)
    shutil.rmtree("run")
    (error,) = errors(plan(*COUNTER, "--mirror-to", url, "--resume-from-checkpoint", "auto"))
    assert error["fix"].endswith(f"toolkit resume {url}")
    before = contents(tmp_path)
    assert plan("resume", url)["settings"]["mirror_to"] == url
    assert contents(tmp_path).keys() == before.keys()
    toolkit("resume", url, "--output-dir", "new", "--max-steps", 8)
    assert steps("store") == [2, 4, 6, 8]
    assert json.loads(Path("store/final/weight.json").read_text())[0] == sum(range(64))
    shutil.rmtree("new")
    assert "The run is complete" in toolkit("resume", url).output
    assert contents("new/final") == contents("store/final")
    toolkit(
        "resume",
        "new",
        "--resume-from-checkpoint",
        "latest",
        "--max-steps",
        10,
        "--mirror-to",
        "none",
    )
    assert steps("store") == [2, 4, 6, 8]
    off = {"TOOLKIT_DISABLE_PLUGINS": "mirror"}
    assert "No add-on can fetch" in toolkit("resume", url, expect=2, env=off).output


def test_a_site_s_add_on_can_give_a_mirror_to_every_run_that_does_not_decline(url, plugin):
    source = f"""
        @hookimpl
        def derive_settings():
            return {{"mirror_to": ({url!r}, "the site's store")}}
    """
    plugin("site_policy", source)
    planned = plan(*COUNTER)
    assert not errors(planned)
    assert planned["settings"]["mirror_to"] == url
    toolkit(*COUNTER, "--mirror-to", "none")
    for length in (7, 8):
        toolkit("resume", "run", "--max-steps", length)
    assert steps("run")[-1] == 8
    assert steps("store") == []
