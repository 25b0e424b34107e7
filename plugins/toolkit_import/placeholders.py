"""Recognises the text that a script's author left for its user to replace."""

import re

_PLACEHOLDER = re.compile(
    r"\byour ([\w.]+ ){0,5}(path|dir|directory|folder|file|ip|address|name|key|token|id)\b"
    r"|(^|[/:=])your[_-]\w|(^|/)path[/_]to[/_]|(^|[/_.-])x{3,}($|[/_.-])"
    r"|<[\w ]{0,40}(your|path|dir|name|specify)[^<>]{0,80}>|^(change_?me|todo)$",
    re.I,
)


def is_placeholder(text: str) -> bool:
    """False for a list of flags, of which a placeholder is only one value."""
    return bool(_PLACEHOLDER.search(text)) and not re.search(r"(^|\s)--\w", text)
