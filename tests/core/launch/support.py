"""Text that no launcher may touch, and what the tests that make namespaces need."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

AWKWARD = 'it\'s a "run" $(touch expanded) `touch expanded` $local_rank $$ %j \\ é 语\r\nline two'
SECRET = "hf_not_a_real_one"


def files_holding(text, folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in found if text.encode() in path.read_bytes()]


def require_namespaces(*programs):
    if missing := [name for name in ("unshare", *programs) if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if os.geteuid() or not _may_unshare():
        pytest.skip("needs root, with the right to make namespaces")


@cache
def _may_unshare():
    argv = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "true"]
    return subprocess.run(argv, capture_output=True).returncode == 0
