"""A blank stands for a value that the user has yet to give. Settings with one are refused."""

import re

_BLANK = re.compile(r"<fill in: [^<>]*>")


def blank(what: str) -> str:
    """`<fill in: what>`. A run is refused while a setting, or an item of one, contains this."""
    return f"<fill in: {' '.join(re.sub('[<>]', ' ', what).split())}>"


def blanks_in(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [found for item in items if isinstance(item, str) for found in _BLANK.findall(item)]
