"""What Slurm's commands are asked, and answers that the test cluster cannot give."""

import os
from pathlib import Path

import pytest

from toolkit import Run, Settings
from toolkit.runs import slurm_job
from toolkit.runs.status import read_status
from toolkit.slurm.script import batch_script


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Stands in for a command, which keeps its arguments in `NAME.asked`."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def install(name, text=""):
        Path(name).write_text(f'#!/bin/sh\necho "$@" >"$0.asked"\ncat <<END\n{text}\nEND\n')
        Path(name).chmod(0o755)

    return install


def test_a_job_on_another_cluster_is_found_and_cancelled_there(answer, tmp_path):
    answer("sbatch", "41;north")
    answer("squeue", f"CLUSTER: north\nPENDING|Priority|{tmp_path}")
    answer("scancel")
    assert slurm_job.submit_script(tmp_path, "#!/bin/bash\n") == "41"
    slurm_job.cancel(slurm_job.live_job(tmp_path))
    assert {"--jobs=41", "--clusters=north"} <= {*Path("squeue.asked").read_text().split()}
    assert Path("scancel.asked").read_text() == "--clusters=north 41\n"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *((state, "queued") for state in ("REQUEUE_HOLD", "EXPEDITING", "RESV_DEL_HOLD")),
        ("SIGNALING", "starting"),
        ("STAGE_OUT", "stopping"),
        *((state, "failed") for state in ("TIMEOUT", "CANCELLED", "OUT_OF_MEMORY")),
    ],
)
def test_a_job_is_live_until_slurm_says_that_it_has_ended(answer, tmp_path, theirs, ours):
    Path(".control").mkdir()
    Path(".control/slurm.json").write_text('{"format_version": 1, "job": "41"}')
    answer("squeue", f"{theirs}|None|{tmp_path}")
    status = read_status(tmp_path)
    assert (status.state, status.live) == (ours, ours != "failed")


@pytest.mark.parametrize("option", ["cpus-per-gpu=8", "tres-per-task=cpu=8"])
def test_cores_are_asked_for_in_one_way_only(option):
    script = batch_script(Run("any", Settings(device="cuda", slurm_option=[option])), [])
    assert f"#SBATCH --{option}\n" in script
    assert "#SBATCH --cpus-per-task" not in script
