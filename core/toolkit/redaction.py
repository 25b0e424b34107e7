"""Keeps the environment's secrets out of plans, logs and run folders."""

import os
import re
from collections.abc import Mapping

MASK = "<redacted>"
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS)_?KEY)(_|$)"
)
_SHORTEST_SECRET = 8  # Shorter values, such as "1" or "true", occur in ordinary text.


def redact(text: str, extra_env: Mapping[str, str] | None = None) -> str:
    for name, value in {**os.environ, **(extra_env or {})}.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name.upper()):
            text = text.replace(value, MASK)
    return text


def redact_env(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: MASK if _SECRET_NAME.search(name.upper()) else redact(value, env)
        for name, value in env.items()
    }
