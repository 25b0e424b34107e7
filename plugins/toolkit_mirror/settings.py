"""`--mirror-to`, and which URLs it takes."""

import re
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from toolkit import Settings, UserError


def store_url(text: str) -> str:
    """The URL as it is stored. A `ValueError` never repeats it, since it may hold a password."""
    if text.startswith("/"):
        text = f"file://{text}"
    if (
        not (match := re.fullmatch(r"([a-z][a-z0-9+.-]*)://(.+)", text))
        or "::" in text.split("[")[0]
    ):
        raise ValueError("it must be a URL such as s3://bucket/run, or an absolute path")
    protocol, rest = match.groups()
    if protocol in ("file", "local"):
        if not rest.startswith("/"):
            raise ValueError("a file URL must hold an absolute path, as in file:///mnt/run")
        return f"file://{Path(rest)}"
    if "?" in rest or re.match(r"[^/:@]*:(?!\d+/).*@", rest):
        raise ValueError(
            "it must hold no password or query. Export the store's credentials instead"
        )
    if protocol == "memory":
        raise ValueError("a store in memory would vanish with the run")
    return text.rstrip("/")


def typed_url(text: str, name: str) -> str:
    """`store_url` for a command's argument."""
    try:
        return store_url(text)
    except ValueError as error:
        raise UserError(f"{name} is not usable: {error}.", code="mirror") from None


def _url_or_none(text: str | None) -> str | None:
    return None if text in (None, "none") else store_url(str(text))


class MirrorSettings(Settings):
    free_on_resume: ClassVar[tuple[str, ...]] = ("mirror_to",)

    mirror_to: Annotated[str | None, AfterValidator(_url_or_none)] = Field(
        None,
        description="Keep a copy of the run at this URL, such as s3://bucket/run, or none.",
        # A plugin may rebuild its own settings class from a run's, and that forbids other keys.
        exclude_if=lambda url: url is None,
    )
