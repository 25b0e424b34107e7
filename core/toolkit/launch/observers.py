"""Delivers events to the `on_*` hooks, on a thread, so that no observer can hold up a run."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.plugins.hooks import Hooks
from toolkit.runs.checkpoints import Checkpoint
from toolkit.runs.events import Event, EventReader, Metrics, Outcome
from toolkit.runs.retention import Retention
from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.support.findings import Finding, UserError
from toolkit.support.redaction import redact


class Observers:
    """The file `cursor` stores the offset in `events.jsonl` at which delivery resumes.

    Checkpoints are pruned here too, so none is deleted before every observer has handled it.
    """

    def __init__(
        self, hooks: Hooks, run: Run[Settings], cursor: Path, warn: Callable[[Finding], None]
    ) -> None:
        self._hooks, self._run, self._cursor, self._warn = hooks, run, cursor, warn
        self._queue: queue.SimpleQueue[tuple[Event, int] | None] = queue.SimpleQueue()
        self._warned: set[Finding] = set()
        self._retention = Retention(run.folder, run.options.keep_checkpoints)
        seen = 0
        with suppress(OSError, ValueError):
            seen = int(cursor.read_text())
        self._reader = EventReader(run.folder, seen)
        self._thread = threading.Thread(target=self._deliver_all, name="observers", daemon=True)
        self._thread.start()

    def poll(self) -> None:
        for item in self._reader.read():
            self._queue.put(item)

    def close(self) -> None:
        self.poll()
        self._queue.put(None)

    def wait(self, seconds: float) -> bool:
        """After `close`: whether everything has been delivered."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _deliver_all(self) -> None:
        while item := self._queue.get():
            event, end = item
            if event["event"] in ("metrics", "eval"):
                self._deliver(f"on_{event['event']}", metrics=Metrics(event))
            elif event["event"] == "checkpoint":
                checkpoint = Checkpoint(event["step"], self._run.folder / event["path"])
                if checkpoint.path.exists():  # Else it was superseded, or is damaged.
                    self._deliver("on_checkpoint", checkpoint=checkpoint)
            elif event["event"] == "finish":
                self._deliver("on_finish", outcome=Outcome.of(event))
            if event["event"] != "metrics":
                with suppress(OSError):  # A lost cursor means only that events are seen again.
                    self._cursor.write_text(str(end))
            if event["event"] == "checkpoint":
                self._prune(event["step"])

    def _prune(self, seen: int) -> None:
        try:
            self._retention.prune(seen)
        except (OSError, UserError) as error:
            self._warn_once(Finding("warning", "prune", f"An old checkpoint stays: {error}"))

    def _deliver(self, hook: str, **arguments: Any) -> None:
        for plugin, observe in self._hooks.each(hook):
            try:
                observe(run=self._run, **arguments)
            except (Exception, SystemExit) as error:
                problem = self._hooks.explain(hook, error, plugin)[0]
                if problem.code != "plugin":
                    message = redact(f"Plugin {plugin}: {problem.message}")
                    problem = replace(problem, message=message)
                self._warn_once(replace(problem, severity="warning"))

    def _warn_once(self, problem: Finding) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self._warn(problem)
