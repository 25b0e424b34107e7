"""Real prose that needs no download: the language reference that ships with CPython."""

from collections.abc import Iterator

from toolkit.findings import UserError

NAME = "builtin:python-reference"


def python_reference() -> Iterator[str]:
    """One document for each topic.

    Long topics quote short ones whole. Each paragraph is kept once, so that held-out text has not
    been trained on.
    """
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UserError(
            "This Python was installed without pydoc_data, which holds the built-in text.",
            "Give some text of your own with --data-path.",
            code="data",
        ) from None
    seen: set[str] = set()
    for name in sorted(topics):
        paragraphs = [p for p in dict.fromkeys(topics[name].split("\n\n")) if p not in seen]
        seen.update(paragraphs)
        if paragraphs:
            yield "\n\n".join(paragraphs)
