"""What the `build_launcher` hook returns."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Launch:
    """A command that starts the workers and lasts until they end. No shell ever sees it."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    """Added to the driver's environment."""
    cwd: str | Path | None = None
    watch: Callable[[], Iterable[Mapping[str, Any]]] | None = None
    """For a trainer that writes no events: polled while it runs, and once after, for new ones."""
    stop: Callable[[int], None] | None = None
    """For a trainer that reads no stop request: given the command's process id at Ctrl+C."""
    rendezvous_port: int | None = field(default=None, kw_only=True)
    """If each node runs this command: its port on node 0. The drivers meet there first, to check
    that they share the run folder and agree on the run, and then watch over each other."""

    def __post_init__(self) -> None:
        if isinstance(self.argv, str) or not self.argv:
            raise TypeError("Launch.argv must be a list of words")
        object.__setattr__(self, "argv", [os.fspath(word) for word in self.argv])
        object.__setattr__(self, "env", {name: str(value) for name, value in self.env.items()})
