"""Delivers events to the `on_*` hooks, on a thread, so that no observer can hold up a run."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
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
    One for which a plugin returned a future is owed until that future succeeds.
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
        self._pending: dict[tuple[str, int], Future[Any]] = {}
        self._seen = 0  # Later steps' checkpoints have not been offered yet.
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
            self._settle()

    def _handle(self, event: Event, end: int) -> None:
        kind, owed = event["event"], sum(map(len, self._owed.values()))
        if kind in ("metrics", "eval"):
            self._deliver(f"on_{kind}", metrics=Metrics(event))
        if kind == "start":
            self._seen = min(self._seen, event["step"])
        if kind in ("checkpoint", "finish"):
            self._settle()
            self._deliver_owed()
        if kind == "checkpoint":
            checkpoint = Checkpoint(event["step"], self._run.folder / event["path"])
            if checkpoint.path.exists():  # Else it was superseded, or is damaged.
                for plugin, observe in self._hooks.each("on_checkpoint"):
                    self._offer(plugin, observe, checkpoint)
        elif kind == "finish":
            self._deliver("on_finish", outcome=Outcome.of(event))
        if kind != "metrics":
            with suppress(OSError):  # A lost cursor means only that events are seen again.
                if owed or any(self._owed.values()):
                    files.write_versioned(self._debts, 1, {"steps": self._owed})
                self._cursor.write_text(str(end))
        if kind == "checkpoint" and "keep" in event and "keep_checkpoints" not in self._run.given:
            self._retention.count = event["keep"]  # An external trainer's own limit.
        if kind == "checkpoint" or (kind == "finish" and owed):
            self._seen = event.get("step", 0)
            self._prune()

    def _deliver_owed(self) -> None:
        """Stops at a plugin's first failure, so that an outage costs one more try a checkpoint."""
        for plugin, observe in self._hooks.each("on_checkpoint"):
            steps = self._owed.get(plugin, [])
            for step in [step for step in steps if (plugin, step) not in self._pending]:
                saved = Checkpoint(step, checkpoint_path(self._run.folder, step))
                if not saved.path.exists():
                    steps.remove(step)
                elif not self._offer(plugin, observe, saved):
                    break

    def _offer(self, plugin: str, observe: Callable[..., Any], checkpoint: Checkpoint) -> bool:
        """Calls one plugin's `on_checkpoint`, and notes any debt. False if the call failed."""
        results = self._call("on_checkpoint", plugin, observe, checkpoint=checkpoint)
        future = next((result for result in results or () if isinstance(result, Future)), None)
        steps = self._owed.setdefault(plugin, [])
        steps[:] = [step for step in steps if step != checkpoint.step]
        if results is None or future:
            steps.append(checkpoint.step)
        if future:
            self._pending[plugin, checkpoint.step] = future
            future.add_done_callback(lambda _: self.poll())
        return results is not None

    def _settle(self) -> None:
        """Clears the debts whose futures have succeeded. Unfinished ones are never waited for."""
        done = {key: future for key, future in self._pending.items() if future.done()}
        for (plugin, step), future in done.items():
            del self._pending[plugin, step]
            try:
                future.result()
            except (Exception, SystemExit) as error:
                self._blame("on_checkpoint", plugin, error)
            else:
                self._owed[plugin] = [other for other in self._owed[plugin] if other != step]
        if done:
            with suppress(OSError):
                files.write_versioned(self._debts, 1, {"steps": self._owed})
            self._prune()

    def _prune(self) -> None:
        try:
            self._retention.prune(self._seen, {*chain(*self._owed.values())})
        except (OSError, UserError) as error:
            self._warn_once(Finding("warning", "prune", f"An old checkpoint stays: {error}"))

    def _deliver(self, hook: str, **arguments: Any) -> None:
        for plugin, observe in self._hooks.each(hook):
            self._call(hook, plugin, observe, **arguments)

    def _call(
        self, hook: str, plugin: str, observe: Callable[..., Any], **arguments: Any
    ) -> list[Any] | None:
        """Returns the hook's results, or None if it failed."""
        try:
            return observe(run=self._run, **arguments)
        except (Exception, SystemExit) as error:
            self._blame(hook, plugin, error)
            return None

    def _blame(self, hook: str, plugin: str, error: BaseException) -> None:
        problem = self._hooks.explain(hook, error, plugin)[0]
        if problem.code != "plugin":
            problem = replace(problem, message=redact(f"Plugin {plugin}: {problem.message}"))
        if hook == "on_checkpoint":
            problem = replace(problem, fix=f"{problem.fix} {_KEPT}".strip())
        self._warn_once(replace(problem, severity="warning"))

    def _warn_once(self, problem: Finding) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self._warn(problem)
