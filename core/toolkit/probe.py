"""Asks a subprocess what only a framework knows, so a broken install cannot crash the driver."""

import json
import subprocess
import sys
from typing import Any

from toolkit.findings import UserError
from toolkit.redaction import redact


def probe(name: str, *arguments: str, timeout: float | None = None) -> Any:
    """The result of the function `name` in `toolkit.probes`."""
    argv = [sys.executable, "-P", "-m", "toolkit.probes", name, *arguments]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise UserError(f"no answer within {timeout} s", code="probe") from None
    if done.returncode != 0:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        problem = lines[-1] if lines else f"exit status {done.returncode}"
        raise UserError(redact(problem), code="probe")
    return json.loads(done.stdout.splitlines()[-1])
