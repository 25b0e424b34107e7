"""Runs that earlier releases stored must resume. Never regenerate a folder under `stored/`."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, events, series, toolkit
from toolkit.saved.evaluator import evaluate

STORED = ROOT / "tests" / "stored"


@pytest.mark.slow
@pytest.mark.parametrize("version", sorted(path.name for path in STORED.iterdir()))
def test_a_stored_run_resumes_to_the_losses_that_its_own_release_reached(version, tmp_path_factory):
    """Each folder has a stopped run, its inputs and settings, and the unbroken run's losses."""
    shutil.copytree(STORED / version, ".", dirs_exist_ok=True)
    flags = ["--config", "config.yaml", "--output-dir", "run", "--resume-from-checkpoint", "latest"]
    recipe = json.loads(Path("run/run.json").read_text())["recipe"]
    assert "differ" not in toolkit("recipe", recipe, "--profile", "local", *flags).output
    unbroken = json.loads(Path("losses.json").read_text())
    assert list(series("run", "loss").values()) == pytest.approx(unbroken, abs=1e-5)
    again = evaluate("run", None, 0, {"device": "cpu"}, str(tmp_path_factory.mktemp("scratch")))
    assert again["loss"] == pytest.approx(events("run", "eval")[-1]["loss"], abs=1e-5)
