"""Delivers a run's metrics to one tracker at least once, across outages and restarts."""

import json
import re
import time
from contextlib import suppress
from dataclasses import asdict

from toolkit import Outcome, RunFolder, UserError, write_versioned
from toolkit_trackers.tracker import Point, Tracker, home

FORMAT_VERSION = 1
_BATCH_SECONDS = 2
_RETRY_SECONDS = 60
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


class Feed:
    """Each method may raise `UserError`, and the feed can be used further after it."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self._name, self._tracker = name, tracker
        self._path = home(tracker.run) / f"{name}.json"
        self._run_id: str | None = None
        self._unsent: list[Point] = []
        self._open = self._failing = False
        self._not_before = 0.0
        # A resume appends to the events, and a fresh start in the same folder begins them again.
        with RunFolder(tracker.run.folder).events.open(errors="replace") as events:
            self._first_event = events.readline().strip()
        self._load()

    def add(self, point: Point) -> None:
        self._unsent.append(point)
        if time.monotonic() >= self._not_before:
            self._send()

    def settle(self) -> None:
        """Send the pending points or store them on disk: the toolkit will not replay them."""
        try:
            if not self._failing or time.monotonic() >= self._not_before:
                self._send()
        finally:
            self._store()

    def finish(self, outcome: Outcome) -> None:
        self._failing = False  # This launch's last attempt, so always report a failure.
        try:
            self._send(outcome)
        finally:
            self._store()

    def _send(self, outcome: Outcome | None = None) -> None:
        try:
            if not self._open:
                self._run_id, self._open = self._tracker.open(self._run_id), True
                self._store()
            if self._unsent:
                self._tracker.send(self._unsent)
                self._unsent = []
            if outcome:
                self._open = False
                self._tracker.close(outcome)
        except Exception as error:
            told, self._failing = self._failing, True
            self._not_before = time.monotonic() + _RETRY_SECONDS
            if not told:
                raise self._explain(error, final=outcome is not None) from None
        else:
            self._failing, self._not_before = False, time.monotonic() + _BATCH_SECONDS

    def _explain(self, error: Exception, final: bool) -> UserError:
        cause = _CREDENTIALS.sub("", f"{type(error).__name__}: {error}").partition("\n")[0][:300]
        if final:
            fix = "A resume sends what it lacks. events.jsonl and report.html have every step."
            return UserError(f"{self._name} did not get the end of the run: {cause}", fix)
        fix = "Training goes on. The metrics are kept, and sent when it works again."
        return UserError(f"{self._name} failed: {cause}", fix)

    def _load(self) -> None:
        # Without a readable file, the tracker gets a new run. That beats getting nothing.
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._path.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                message = f"{self._path} has format version {stored['format_version']}."
                raise UserError(message, "Upgrade training-toolkit.", code="format-version")
            if stored["first_event"] == self._first_event:
                self._run_id = stored["run_id"]
                self._unsent = [Point(**point) for point in stored["unsent"]]

    def _store(self) -> None:
        stored = {
            "first_event": self._first_event,
            "run_id": self._run_id,
            "unsent": [asdict(point) for point in self._unsent],
        }
        self._path.parent.mkdir(exist_ok=True)
        write_versioned(self._path, FORMAT_VERSION, stored)
