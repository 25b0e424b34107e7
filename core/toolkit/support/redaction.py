"""Keeps the environment's secrets out of plans, logs and run folders."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

MASK = "<redacted>"
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS)_?KEY)(_|$)"
)
_NOT_A_SECRET = re.compile(r"_(DIR|PATH|FILE|CACHE)$|(^|_)(BOS|EOS|PAD|UNK)_TOKEN$")
_SHORTEST_SECRET = 8  # Shorter values, such as "1" or "true", occur in ordinary text.
_BLOCK_BYTES = 2**20
_REFERENCE = re.compile(r"<redacted:([^<>=\s]+)>")


def redact(text: str, extra_env: Mapping[str, str] | None = None) -> str:
    for secret in _secrets(extra_env):
        text = text.replace(secret, MASK)
    return text


def redact_texts(value: Any) -> Any:
    """`redact` each string in JSON values, and mask those that are `SOME_TOKEN=value`."""
    return _each_text(value, _redact_word)


def _redact_word(text: str) -> str:
    name, _, value = text.partition("=")
    assigns = name.isidentifier() and name.isupper() and len(value) >= _SHORTEST_SECRET
    if assigns and _is_secret(name) and not _REFERENCE.fullmatch(value):
        return f"{name}={MASK}"
    return redact(text)


def with_references(value: Any) -> Any:
    """For storing JSON values: each secret in them becomes `<redacted:NAME>`, by its variable."""
    names = {os.environ[name]: name for name in sorted(os.environ) if _is_secret(name)}
    if not (secrets := _secrets(None)):
        return value
    any_secret = re.compile("|".join(map(re.escape, secrets)))
    return _each_text(value, partial(any_secret.sub, lambda found: f"<redacted:{names[found[0]]}>"))


def with_secrets(value: Any) -> Any:
    """Undoes `with_references`, for the variables that are set here."""

    def secret(reference: re.Match[str]) -> str:
        return (_is_secret(reference[1]) and os.environ.get(reference[1])) or reference[0]

    return _each_text(value, partial(_REFERENCE.sub, secret))


def unset_secrets(value: Any) -> list[str]:
    """The variables that the result of `with_secrets` still refers to."""
    return sorted(filter(_is_secret, {*_REFERENCE.findall(str(value))}))


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _each_text(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def redact_env(env: Mapping[str, str]) -> dict[str, str]:
    return {name: MASK if _is_secret(name) else redact(value, env) for name, value in env.items()}


def redact_values(value: Any) -> Any:
    """Mask secrets in JSON values, by key or by value, and URLs' credentials and queries."""
    if isinstance(value, dict):
        masked = redact_env({name: text for name, text in value.items() if isinstance(text, str)})
        return {name: redact_values(item) for name, item in {**value, **masked}.items()}
    if isinstance(value, list):
        return [redact_values(item) for item in value]
    if not isinstance(value, str):
        return value
    # A password may hold a slash, as AWS's secret keys do.
    credentials_or_query = r"(?<=://)(?:[^/:@]*:(?!\d+/)\S*|[^/]*)(?=@)|(?<=\?).*"
    return _redact_word(re.sub(credentials_or_query, MASK, value) if "://" in value else value)


class LogMask:
    """Overwrites secrets in logs that other processes append to, such as a library's own prints."""

    def __init__(self, extra_env: Mapping[str, str]) -> None:
        self._secrets = [os.fsencode(secret) for secret in _secrets(extra_env)]
        self._done: dict[Path, int] = {}

    def apply(self, logs: Iterable[Path]) -> None:
        for log in logs if self._secrets else ():
            with suppress(OSError):
                if log.stat().st_size != self._done.get(log):
                    self._mask(log)

    def _mask(self, log: Path) -> None:
        overlap = len(self._secrets[0])  # A secret may be half written, or span two blocks.
        done = self._done.get(log, 0)
        done = done if done < log.stat().st_size else 0  # msrun starts its logs afresh.
        with log.open("r+b", buffering=0) as stream:
            while True:
                start = stream.seek(max(0, done - overlap))
                block = stream.read(_BLOCK_BYTES + overlap)
                if start + len(block) <= done:
                    break
                for secret in self._secrets:
                    cover = MASK.encode().ljust(len(secret))[: len(secret)]
                    for match in re.finditer(re.escape(secret), block):
                        os.pwrite(stream.fileno(), cover, start + match.start())
                done = start + len(block)
        self._done[log] = done


def _secrets(extra_env: Mapping[str, str] | None) -> list[str]:
    """The secret values, longest first, since one may contain another."""
    found = {os.environ.get(name, "") for name in os.environ if _is_secret(name)}
    found |= {value for name, value in (extra_env or {}).items() if _is_secret(name)}
    return sorted((text for text in found if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)


@cache  # Every finding is masked, and a bad file can have a finding for each row.
def _is_secret(name: str) -> bool:
    name = str(name).upper()
    return bool(_SECRET_NAME.search(name)) and not _NOT_A_SECRET.search(name)
