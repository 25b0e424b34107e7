"""The run as it goes: a live bar on a terminal, plain lines anywhere else."""

import json
import math
from collections import deque
from collections.abc import Iterable
from itertools import islice
from statistics import median
from typing import Self, TextIO

from rich import progress
from rich.console import Console

from toolkit.cli.output import show_findings, show_row
from toolkit.runs.events import SOURCE_LOSS, Event, Metrics, finding_of, milestones
from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.support import units
from toolkit.support.findings import Finding

_COMMON = ("time", "step", "loss")


class Progress:
    """`shown` are the plan's findings, which are not repeated. Events are copied to `json_out`."""

    def __init__(
        self,
        console: Console,
        run: Run[Settings],
        shown: Iterable[Finding],
        json_out: TextIO | None,
    ) -> None:
        earlier = (e for e in milestones(run.folder) if e["event"] == "eval") if run.resume else ()
        self.held_out = [Metrics(event).loss for event in islice(earlier, 1)]
        self._console, self._json_out = console, json_out
        self._shown = {finding.message for finding in shown}
        self._workers = units.counted(run.settings.world_size, "worker")
        self._loops = run.settings.uses_loop
        self.steps = run.settings.max_steps if self._loops else None  # Else events may tell.
        self._step_seconds: deque[float] = deque(maxlen=20)
        self._live = console.is_interactive
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        status = "starting" if run.settings.node_rank == 0 else "node 0 shows the progress"
        done = run.resume.step if run.resume else 0
        self._task = self._bar.add_task(status, total=self.steps, completed=done)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def say(self, text: str) -> None:
        if text not in self._shown:
            self._console.print(text)

    def launched(self) -> None:
        pass

    def finding(self, finding: Finding) -> None:
        show_findings(self._console, [finding])

    def event(self, event: Event) -> None:
        if self._json_out:
            print(json.dumps(event), file=self._json_out, flush=True)
        if not self._loops and event.get("max_steps"):
            self.steps = event["max_steps"]
            self._bar.update(self._task, total=self.steps)
        if event["event"] == "start" and not self._loops:
            resumed = f" from step {event['step']}" * bool(event["step"])
            self.say(f"Running on {self._workers}{resumed}. Ctrl+C stops it.")
            self._bar.update(self._task, description="running")
        elif event["event"] == "start":
            self.say(
                f"Training on {self._workers} from step {event['step']}. Ctrl+C saves and stops."
            )
        elif event["event"] == "metrics":
            self._metrics(Metrics(event))
        elif event["event"] == "eval":
            self._evaluation(Metrics(event))
        elif event["event"] == "checkpoint":
            self.say(f"{self._label(event['step'])}  saved {event['path']}")
        elif event["event"] == "finding" and event["severity"] != "error":  # Errors are shown last.
            self.finding(finding_of(event))

    def _evaluation(self, event: Metrics) -> None:
        self.held_out.append(event.loss)
        sources = [name for name in event if name.startswith(SOURCE_LOSS)]
        own = {n: v for n, v in event.items() if n not in (*_COMMON, *sources) and type(v) is float}
        figures = {"held-out loss": event.loss, **own}
        parts = [f"{name.replace('_', ' ')} {value:.4f}" for name, value in figures.items()]
        label = self._label(event.step)
        show_row(self._console, label, "  ".join(parts), len(label) + 2, style="")
        for field in sources:  # The figure comes first, so that figures line up whatever the names.
            name = field.removeprefix(SOURCE_LOSS)
            figure = f"{_number(event[field]):.4f}".rjust(len(label) + 2 + len(parts[0]))
            self._console.print(f"{figure}  {name if name.isprintable() else repr(name)}")

    def _metrics(self, metrics: Metrics) -> None:
        parts = [f"loss {metrics.loss:.4f}"]
        if speed := metrics.get("tokens_per_second"):
            parts.append(f"{speed:,.0f} tokens/s")
        if self.steps and (seconds := metrics.get("step_seconds")):
            self._step_seconds.append(seconds)
            left = (self.steps - metrics.step) * median(self._step_seconds)
            parts.append(f"{units.duration(left)} left")
        if self._live:
            self._bar.update(self._task, completed=metrics.step, description="  ".join(parts))
        elif not self._json_out:
            rate, norm = (metrics.get(name) for name in ("lr", "grad_norm"))
            shown = {"lr": f"lr {_number(rate):.2e}", "grad_norm": f"grad norm {_number(norm):.3f}"}
            parts[1:1] = [text for name, text in shown.items() if self._loops or name in metrics]
            self.say("  ".join([self._label(metrics.step), *parts]))

    def _label(self, step: int) -> str:
        if not self.steps:
            return f"step {step}"
        return f"step {step:>{len(str(self.steps))}}/{self.steps}"


def _number(value: object) -> float:
    return value if isinstance(value, int | float) else math.nan
