"""An add-on that strikes from inside a worker, at the very moment that `tests.chaos` has drawn."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from toolkit import hookimpl

ORDERS = json.loads(os.environ.get("CHAOS", "{}"))
PHASES = ("backward", "scale_gradients", "update")


class Saboteur:
    def __init__(self, run, task, blow):
        self.blow, self.folder = blow, run.folder
        self.steps = self.operations = 0
        self.struck = False
        launcher = psutil.Process(os.getppid() if run.settings.nproc > 1 else None)
        self.pids = {"worker": os.getpid(), "launcher": launcher.pid, "driver": launcher.ppid()}
        for phase in PHASES:
            setattr(task, phase, self.watched(phase, getattr(task, phase)))
        # Not by replacing `save`, which would keep checkpoints out of the background.
        sys.addaudithook(self.on_audit)

    def watched(self, phase, method):
        def call(*arguments):
            self.steps += phase == "backward"
            if self.struck:
                time.sleep(0.05)  # These steps are so short that a stop would come many later.
                if self.blow["kind"] == "full disk":
                    self.fill_the_disk()  # Again, since pruning a checkpoint may have made room.
            elif self.is_due("step") and phase == PHASES[self.blow["point"]]:
                self.struck = True
                threading.Timer(self.blow["delay"], self.strike).start()
            return method(*arguments)

        return call

    def on_audit(self, event, arguments):
        on_files = event in ("open", "os.mkdir", "os.rename")
        if on_files and self.is_due("save") and "checkpoints/.step-" in str(arguments[0]):
            self.operations += 1
            if self.operations == self.blow["point"] + 1:
                self.struck = True
                self.strike()
                time.sleep(0.3)  # So that it lands while the save is still unfinished.

    def is_due(self, moment):
        return self.blow["moment"] == moment and self.steps >= self.blow["after_steps"]

    def strike(self):
        Path(ORDERS["receipt"]).write_text(str(self.steps))
        if self.blow["kind"] == "full disk":
            self.fill_the_disk()
        else:
            os.kill(self.pids[self.blow["target"]], signal.Signals[self.blow["kind"]])

    def fill_the_disk(self):
        with (self.folder.parent / "filler").open("ab", buffering=0) as filler, suppress(OSError):
            while filler.write(bytes(2**20)):
                pass


@hookimpl(wrapper=True)
def build_task(run, worker):
    task = yield
    if (blow := ORDERS.get("blow")) and blow["rank"] == worker.rank:
        Saboteur(run, task, blow)
    return task


@hookimpl
def on_checkpoint():
    if ORDERS.get("observer_raises"):
        raise ConnectionError("the bucket is away")
