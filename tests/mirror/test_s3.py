"""Against a real S3 server."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.mirror.conftest import KEY, SECRET
from tests.support import (
    ROOT,
    TOOLKIT,
    errors,
    events,
    plan,
    processes_of,
    series,
    thorough,
    toolkit,
    wait_until,
)
from toolkit import UserError
from toolkit_mirror.store import Store

pytestmark = pytest.mark.slow

# Each recipe, with the stored run whose inputs and settings it borrows.
RECIPES = {"gemma2-9b": "v1", "bit-transformer": "bit-v1", "qwen-lora-sft": "sft-v1"}


def weights(folder):
    found = {path.name: path.read_bytes() for path in Path(folder).glob("final/**/*.safetensors")}
    assert found
    return found


@pytest.mark.parametrize(
    "case", ["gemma2-9b after", *thorough(*(f"{name} during" for name in RECIPES))]
)
def test_a_run_killed_in_an_upload_resumes_on_a_blank_machine_to_the_same_weights(
    case, bucket, link, tmp_path, monkeypatch
):
    """The kill comes during training, or after it. The latter saves two launches."""
    recipe, when = case.split()

    def arrive_at(machine):
        """With the data, which is the user's to bring, and with no cache."""
        (home := tmp_path / machine).mkdir()
        monkeypatch.chdir(home)
        monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        stored, ignore = ROOT / "tests/stored" / RECIPES[recipe], shutil.ignore_patterns("run")
        shutil.copytree(stored, home, ignore=ignore, dirs_exist_ok=True)

    arrive_at("first")
    url, job = f"{bucket}/runs/a", ["recipe", recipe, "--profile", "local", "--config=config.yaml"]
    job += ["--nproc", 1, "--save-steps", 2, "--eval-steps", 2]
    mirrored, unbroken = ["--output-dir", "run", "--mirror-to", url], tmp_path / "unbroken"
    if when == "during":
        toolkit(*job, "--output-dir", unbroken)
        toolkit(*job, *mirrored, "--stop-at-step", 2)
        doomed = ["resume", "run"]
    else:  # Patience makes the copies go oldest first, so step 2 arrives before the link stalls.
        doomed = [*job, *mirrored, "--early-stopping-patience", 9]

    link.stall_at = re.compile(rb"^PUT \S*/step-00000[46]/\S*distcp")
    env = {**os.environ, "AWS_ENDPOINT_URL": link.endpoint}
    with subprocess.Popen([*TOOLKIT, *map(str, doomed)], env=env) as driver:
        try:
            wait_until(lambda: link.stalled.is_set() or driver.poll() is not None)
            if when == "after":  # The stalled store does not hold training up.
                wait_until(lambda: events("run", "finish"))
                shutil.copytree("run", unbroken, ignore=shutil.ignore_patterns(".*"))
        finally:
            family = (
                [] if driver.returncode is not None else psutil.Process(driver.pid).children(True)
            )
            driver.kill()
            for process in family + processes_of("run"):
                with suppress(psutil.Error):
                    process.kill()
    wait_until(lambda: not processes_of("run"))  # A dying worker could still write to the folder.
    assert (driver.returncode, link.stalled.is_set()) == (-signal.SIGKILL, True)
    link.cut()
    index = json.loads(Store(url).read("mirror.json"))
    assert {*index["parts"]} - {"prepared"} == {"checkpoints/step-000002"}
    (torn,) = index["unfinished"]
    assert f"{torn}/checkpoint.json" not in Store(url).sizes()

    arrive_at("second")
    shutil.rmtree(tmp_path / "first")
    said = toolkit("resume", url).output
    assert events("outputs/run", "start")[-1]["step"] == 2
    assert weights("outputs/run") == weights(unbroken)
    assert series("outputs/run", "loss") == series(unbroken, "loss")

    # It went on mirroring, and left nothing of the broken upload.
    store, folder = Store(url), Path("outputs/run")
    copied = {name: store.read(name) for name in store.sizes()}
    here = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert copied.keys() - {"mirror.json"} == {n for n in here if not n.startswith((".", "logs/"))}
    assert all(copied[name] == (folder / name).read_bytes() for name in copied.keys() & here)
    written = b"".join(
        [said.encode(), *copied.values(), *((folder / n).read_bytes() for n in here)]
    )
    assert SECRET.encode() not in written
    assert KEY.encode() not in written


def test_the_write_test_leaves_nothing_and_says_what_s3_refused(bucket, monkeypatch):
    Store(f"{bucket}/deep/er").test_writing(leave_no_folder=True)
    assert Store(bucket).names() == set()
    with pytest.raises(
        UserError, match=r"Cannot write to the mirror s3://no-such-bucket/a: .*BUCKET"
    ):
        Store("s3://no-such-bucket/a").test_writing(leave_no_folder=False)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy-secret")
    with pytest.raises(UserError, match="ACCESS_DENIED") as refused:
        Store(f"{bucket}/a").test_writing(leave_no_folder=False)
    assert "AWS_SECRET_ACCESS_KEY" in refused.value.findings[0].fix


@pytest.mark.thorough
def test_a_server_that_is_down_refuses_a_new_run(plugin):
    plugin("counter")
    (error,) = errors(plan("recipe", "counter", "--mirror-to", "s3://bucket/a"))
    assert error["message"].startswith("--mirror-to: Cannot read the mirror s3://bucket/a")


@pytest.mark.thorough
def test_a_large_file_is_streamed_both_ways(bucket):
    script = f"""
from pathlib import Path
from toolkit_mirror.store import Store
store = Store("{bucket}/a")
with open("large", "wb") as large:
    large.truncate(2**30)
sent = store.upload(open("large", "rb"), "large")
assert store.download("large", Path("back")) == sent and Path("back").stat().st_size == 2**30
store.delete("large")
Path("back").unlink()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    peak_kib = int(toolkit("-c", script, command=TOOLKIT[:1]).stdout)
    assert peak_kib < 300 * 2**10
