import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, events, thorough, toolkit


def build_wheel(source):
    """From a source distribution, or as pip builds one for a git URL."""
    build = ["build", "--no-isolation", "--outdir", "dist", ROOT]
    if source == "git":
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        git += [f"--git-dir={Path('repository').absolute()}", f"--work-tree={ROOT}"]
        for command in (["init"], ["add", "--all", ROOT], ["commit", "--message=All"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        build = ["pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", "-w", "dist"]
        build.append(f"git+{Path('repository').absolute().as_uri()}")
    subprocess.run([sys.executable, "-m", *build], check=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["sdist", *thorough("git")])
def test_an_install_outside_the_checkout_trains_and_imports_and_runs_a_script(source, tmp_path):
    build_wheel(source)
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

    Path("train.py").write_text("from toolkit_script import report\nreport.metrics(1, 0.5)\n")
    Path("train.sh").write_text("python train.py --learning_rate 1e-4\n")
    toolkit("import", "train.sh", "--output", "mine.yaml", command=[tmp_path / "env/bin/toolkit"])
    flags = ["--output-dir", "own", "--mirror-to", tmp_path / "store"]
    toolkit("recipe", "./mine.yaml", *flags, command=[tmp_path / "env/bin/toolkit"])
    assert events("store", "metrics")[0]["loss"] == 0.5
    for package in ("toolkit", "toolkit_trackers"):
        assert (site / package / "py.typed").exists()
    scaffold = "toolkit/cli/scaffold"
    shipped = {path.name for path in (site / scaffold).glob("*.in")}
    assert shipped == {path.name for path in (ROOT / "core" / scaffold).glob("*.in")} != set()
