import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, events, toolkit


@pytest.mark.slow
def test_a_wheel_installed_outside_the_checkout_runs_the_local_profile(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    venv.create("env", symlinks=True)
    python = tmp_path / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps"]
    subprocess.run([*pip, *Path("dist").glob("*.whl")], check=True, capture_output=True)
    # The dependencies are borrowed. A path in a .pth file brings no editable install with it.
    (site,) = Path("env/lib").glob("python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = subprocess.check_output([python, "-c", "import toolkit; print(toolkit.__file__)"])
    assert where.decode().startswith(str(tmp_path))

    flags = ["--profile", "local", "--max-steps", 2, "--output-dir", "run"]
    flags += ["--eval-iters", 1, "--global-batch-size", 2]
    toolkit("recipe", "gemma2-9b", *flags, command=[tmp_path / "env/bin/toolkit"])
    assert events("run", "start")[0]["world_size"] == 2
    assert Path("run/final/model.safetensors").exists()
    assert "Plotly.react" in Path("run/report.html").read_text()
    for package in ("toolkit", "toolkit_trackers"):
        assert (site / package / "py.typed").exists()
    scaffold = "toolkit/cli/scaffold"
    shipped = {path.name for path in (site / scaffold).glob("*.in")}
    assert shipped == {path.name for path in (ROOT / "core" / scaffold).glob("*.in")} != set()
