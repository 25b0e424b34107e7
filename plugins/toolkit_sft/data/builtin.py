"""The built-in sets: made-up service logs, each with a JSON verdict. All is generated here."""

import json
import random
from collections.abc import Iterator

NAME, PAIRS = "builtin:log-triage", "builtin:log-triage-pairs"
_ROWS = 400
_SERVICES = ("auth", "billing", "cache", "gateway", "mailer", "orders", "search", "storage")
_ROUTINE = (
    "request served in {n} ms",
    "health check passed",
    "refreshed {n} sessions",
    "queue depth is {n}",
    "flushed {n} records",
    "config reloaded",
    "opened a connection to the pool",
)
# Each is (cause, severity, log line).
_FAULTS = (
    ("disk_full", "critical", "write failed: no space left on device"),
    ("out_of_memory", "critical", "worker {n} killed: out of memory"),
    ("timeout", "error", "upstream timed out after {n} ms"),
    ("connection_refused", "error", "connection refused by the database"),
    ("certificate_expired", "error", "handshake failed: certificate has expired"),
    ("rate_limited", "warning", "rate limit reached, retrying in {n} s"),
)
_QUESTION = "Triage this log."


def rows() -> Iterator[dict[str, str]]:
    # Of Python's generator, only random() is promised to stay the same in every release.
    draw = random.Random(0).random

    def below(count: int) -> int:
        return int(draw() * count)

    for _ in range(_ROWS):
        cause, severity, symptom = _FAULTS[below(len(_FAULTS))]
        culprit, count = _SERVICES[below(len(_SERVICES))], 12 + below(8)
        at_fault, second, lines = below(count), below(600), []
        for index in range(count):
            second += 1 + below(9)
            level, service, text = "INFO", _SERVICES[below(len(_SERVICES))], _ROUTINE[below(7)]
            if index == at_fault:
                level, service, text = severity.upper(), culprit, symptom
            stamp = f"{second // 60:02}:{second % 60:02}"
            lines.append(f"{stamp} {level} {service}: {text.format(n=1 + below(99))}")
        verdict = {"severity": severity, "service": culprit, "cause": cause}
        yield {"prompt": "\n".join([*lines, "", _QUESTION]), "completion": json.dumps(verdict)}


def pairs() -> Iterator[dict[str, str]]:
    """The rejected verdict names another fault."""
    draw = random.Random(1).random
    for row in rows():
        verdict = json.loads(row["completion"])
        others = [fault for fault in _FAULTS if fault[0] != verdict["cause"]]
        verdict["cause"], verdict["severity"], _ = others[int(draw() * len(others))]
        yield {
            "prompt": row["prompt"],
            "chosen": row["completion"],
            "rejected": json.dumps(verdict),
        }


SETS = {NAME: rows, PAIRS: pairs}
