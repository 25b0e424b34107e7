"""Recognises the text that a file's author left for its user to replace."""

import re

_PLACEHOLDER = re.compile(
    r"\byour ([\w.]+ ){0,5}(path|dir|directory|folder|file|ip|address|name|key|token|id)\b"
    r"(?! is |\?)"  # A prompt may say "Your name is Bob."
    r"|(^|[/:=])your[_-]\w|(^|/)path[/_]to[/_]|(^|[/_.-])x{3,}($|[/_.-])"
    r"|<[\w ]{0,40}(your|path|dir|name|specify|insert)[^<>]{0,80}>|^(change_?me|todo)$",
    re.I,
)
_VARIABLE = re.compile(r"\$\{[^{}]*\}|^\$\w+|\{\{[^{}]*\}\}|^\?\?\?$")


def is_placeholder(text: str) -> bool:
    """False for a list of flags, of which a placeholder is only one value."""
    return bool(_PLACEHOLDER.search(text)) and not re.search(r"(^|\s)--\w", text)


def is_unfilled(value: object, key: str = "") -> bool:
    """In a config, a template's variable counts too. A token may well be `<repo_name>`."""
    texts = [item for item in (value if isinstance(value, list) else [value]) if type(item) is str]
    return any(
        _VARIABLE.search(text) or (not key.endswith("tokens") and is_placeholder(text))
        for text in texts
    )
