"""Calls a function in a subprocess, so a broken framework install cannot crash the driver."""

import gc
import json
import os
import pkgutil
import signal
import subprocess
import sys
from dataclasses import asdict
from typing import Any

from toolkit.support.findings import Finding, UserError, summarize
from toolkit.support.redaction import redact

# GC threshold during imports. At the default, GC takes a fifth of a framework's import time.
IMPORT_THRESHOLD = 100_000


def run_probe(function: str, *arguments: Any, timeout: float | None = None) -> Any:
    """Call `function`, written as "package.module:name", in a new process.

    Its arguments and result are JSON values. Whatever it raises is raised here as a `UserError`.
    """
    return _ask(function, arguments, timeout, subprocess.PIPE)


def run_aloud(function: str, *arguments: Any) -> Any:
    """`run_probe` for long work: the subprocess's standard error is shown to the user."""
    return _ask(function, arguments, None, None)


def _ask(function: str, arguments: Any, timeout: float | None, stderr: int | None) -> Any:
    argv = [sys.executable, "-P", "-c", f"from {__name__} import _answer; _answer()"]
    question = json.dumps([function, arguments]).encode()
    try:
        done = subprocess.run(
            argv, input=question, stdout=subprocess.PIPE, stderr=stderr, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"no answer within {timeout} s", code="probe") from None
    if done.returncode != 0:
        if done.returncode == -signal.SIGKILL:
            message = "The process was killed, as one is when the machine runs out of memory."
            raise UserError(message, "Free some memory, or use a larger machine.", code="probe")
        lines = (done.stderr or b"").decode(errors="replace").strip().splitlines()
        problem = lines[-1] if lines else f"exit status {done.returncode}"
        raise UserError(redact(problem), code="probe")
    answer = json.loads(done.stdout)
    if "findings" in answer:
        raise UserError.of(Finding(**fields) for fields in answer["findings"])
    return answer["result"]


def _answer() -> None:
    gc.set_threshold(IMPORT_THRESHOLD)
    function, arguments = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)  # What the libraries print must not land in the answer.
        try:
            answer = {"result": pkgutil.resolve_name(function)(*arguments)}
        except UserError as error:
            masked = [{**asdict(f), "message": redact(f.message)} for f in error.findings]
            answer = {"findings": masked}
        except Exception as error:
            problem = redact(" ".join(summarize(error).split()))
            answer = {"findings": [asdict(Finding("error", "probe", problem))]}
        except KeyboardInterrupt:  # The driver received the SIGINT too.
            sys.exit(128 + signal.SIGINT)
        json.dump(answer, channel)
    gc.freeze()  # The collections at exit would take a second more.
