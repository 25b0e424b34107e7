"""A short part of `make chaos`."""

import shutil
import subprocess
import sys

import pytest

from tests.chaos.__main__ import OWN_MOUNTS
from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_that_is_broken_again_and_again_ends_with_the_same_bits():
    if not shutil.which("unshare") or subprocess.run([*OWN_MOUNTS, "true"]).returncode:
        pytest.skip("needs a mount namespace, for a disk to fill")
    argv = [sys.executable, "-m", "tests.chaos", "--jobs", "bit", "--faults", "6", "--seed", "19"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "6 faults, no bit changed" in done.stdout
