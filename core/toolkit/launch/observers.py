"""Delivers events to the `on_*` hooks, on a thread, so that no observer can hold up a run."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from toolkit.plugins.hooks import Hooks
from toolkit.runs.checkpoints import Checkpoint, checkpoint_path
from toolkit.runs.events import Event, EventReader, Metrics, Outcome
from toolkit.runs.retention import Retention
from toolkit.runs.run import Run
from toolkit.settings.common import Settings, best_flags
from toolkit.support import files
from toolkit.support.findings import Finding, UserError
from toolkit.support.redaction import redact

_KEPT = "Such a checkpoint is not pruned, and is given to the plugin again after the next one."


class Observers:
    """The file `cursor` stores the offset in `events.jsonl` at which delivery resumes.

    Checkpoints are pruned here too, so none is deleted before every observer has handled it. One
    that a plugin failed on is owed to it, and is delivered again at the next checkpoint or finish.
    """

    def __init__(
        self, hooks: Hooks, run: Run[Settings], cursor: Path, warn: Callable[[Finding], None]
    ) -> None:
        self._hooks, self._run, self._cursor, self._warn = hooks, run, cursor, warn
        self._news, self._closed = threading.Event(), False
        self._warned: set[Finding] = set()
        selects = bool(best_flags(run.settings))
        self._retention = Retention(run.folder, run.options.keep_checkpoints, selects)
        seen = 0
        with suppress(OSError, ValueError):
            seen = int(cursor.read_text())
        self._debts = cursor.with_name("undelivered.json")
        self._owed: dict[str, list[int]] = {}  # The steps, by plugin.
        with suppress(UserError), files.read_versioned(self._debts, 1) as stored:
            self._owed = stored["steps"]
        for plugin in self._owed.keys() - dict(hooks.each("on_checkpoint")):
            if self._owed[plugin]:
                message = f"Plugin {plugin} is not loaded, and the checkpoints it failed on stay."
                fix = f"Load it, or delete {self._debts} to have them pruned."
                warn(Finding("warning", "prune", message, fix))
        self._reader = EventReader(run.folder, seen)
        self._thread = threading.Thread(target=self._deliver_all, name="observers", daemon=True)
        self._thread.start()

    def poll(self) -> None:
        self._news.set()

    def close(self) -> None:
        self._closed = True
        self.poll()

    def wait(self, seconds: float) -> bool:
        """After `close`: whether everything has been delivered."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _deliver_all(self) -> None:
        is_last = False
        while not is_last:
            self._news.wait()
            self._news.clear()
            is_last = self._closed
            for event, end in self._reader.read():
                self._handle(event, end)

    def _handle(self, event: Event, end: int) -> None:
        kind, owed = event["event"], sum(map(len, self._owed.values()))
        if kind in ("metrics", "eval"):
            self._deliver(f"on_{kind}", metrics=Metrics(event))
        if kind in ("checkpoint", "finish"):
            self._deliver_owed()
        if kind == "checkpoint":
            checkpoint = Checkpoint(event["step"], self._run.folder / event["path"])
            if checkpoint.path.exists():  # Else it was superseded, or is damaged.
                for plugin in self._deliver("on_checkpoint", checkpoint=checkpoint):
                    self._owed.setdefault(plugin, []).append(checkpoint.step)
        elif kind == "finish":
            self._deliver("on_finish", outcome=Outcome.of(event))
        if kind != "metrics":
            with suppress(OSError):  # A lost cursor means only that events are seen again.
                if owed or any(self._owed.values()):
                    files.write_versioned(self._debts, 1, {"steps": self._owed})
                self._cursor.write_text(str(end))
        if kind == "checkpoint" or (kind == "finish" and owed):
            self._prune(event.get("step", 0))

    def _deliver_owed(self) -> None:
        """Stops at a plugin's first failure, so that an outage costs one more try a checkpoint."""
        for plugin, observe in self._hooks.each("on_checkpoint"):
            steps = self._owed.get(plugin, [])
            while steps:
                step = steps.pop(0)
                saved = Checkpoint(step, checkpoint_path(self._run.folder, step))
                if saved.path.exists() and not self._call(
                    "on_checkpoint", plugin, observe, checkpoint=saved
                ):
                    steps.append(step)
                    break

    def _prune(self, seen: int) -> None:
        try:
            self._retention.prune(seen, {*chain(*self._owed.values())})
        except (OSError, UserError) as error:
            self._warn_once(Finding("warning", "prune", f"An old checkpoint stays: {error}"))

    def _deliver(self, hook: str, **arguments: Any) -> list[str]:
        """Returns the plugins that failed."""
        observers = self._hooks.each(hook)
        return [name for name, call in observers if not self._call(hook, name, call, **arguments)]

    def _call(self, hook: str, plugin: str, observe: Callable[..., Any], **arguments: Any) -> bool:
        try:
            observe(run=self._run, **arguments)
        except (Exception, SystemExit) as error:
            problem = self._hooks.explain(hook, error, plugin)[0]
            if problem.code != "plugin":
                problem = replace(problem, message=redact(f"Plugin {plugin}: {problem.message}"))
            if hook == "on_checkpoint":
                problem = replace(problem, fix=f"{problem.fix} {_KEPT}".strip())
            self._warn_once(replace(problem, severity="warning"))
            return False
        return True

    def _warn_once(self, problem: Finding) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self._warn(problem)
