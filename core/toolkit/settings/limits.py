"""What no setting may hold, whichever recipe or plugin declares it."""

import math
from collections.abc import Mapping

from pydantic import BaseModel

from toolkit.settings.roles import Role, with_role
from toolkit.support.files import is_url

MAX_INTEGER = 2**63 - 1  # Frameworks hold a count in an int64, and a factor in an fp32.
MAX_FLOAT = 3.4e38
_CORE_PATHS = ("output_dir", "resume_from_checkpoint")


def setting_problem(settings: BaseModel, name: str) -> str | None:
    """Why the field's value is unusable, as the words that follow "but"."""
    value, kind = getattr(settings, name), type(settings)
    if name in (*_CORE_PATHS, *with_role(kind, Role.PATH)):
        paths = value if isinstance(value, list | tuple) else [value]
        if any(is_url(str(path)) for path in paths):
            return "it must be a path on this machine, and not a URL"
    rules = kind.model_fields[name].metadata
    has_maximum = any(getattr(rule, n, None) is not None for rule in rules for n in ("le", "lt"))
    return None if has_maximum and isinstance(value, int | float) else value_problem(value)


def value_problem(value: object) -> str | None:
    if isinstance(value, int) and abs(value) > MAX_INTEGER:
        return f"a whole number can be no larger than {MAX_INTEGER:,}"
    if isinstance(value, float) and MAX_FLOAT < abs(value) < math.inf:
        return f"a number can be no larger than {MAX_FLOAT}"
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple | set | frozenset | BaseModel):
        return next(filter(None, map(value_problem, value)), None)
    return None if isinstance(value, int | float | None) else _text_problem(str(value))


def _text_problem(text: str) -> str | None:
    """No path, command line or variable can carry these."""
    if "\0" in text:
        return "text cannot hold a NUL character"
    try:
        text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return "text cannot hold half of a surrogate pair"
    return None
