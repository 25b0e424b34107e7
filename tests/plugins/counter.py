"""A recipe with no framework, for tests of the driver and the loop that take under a second."""

import json
import math
import time
from pathlib import Path
from typing import ClassVar, Literal

from toolkit import Finding, Launch, Recipe, Settings, Tally, Task, hookimpl


class CounterSettings(Settings):
    aliases: ClassVar = {"COUNTER_NOTE": "note"}
    free_on_resume = (
        *("step_seconds", "save_seconds", "data"),
        *("nan_at", "raise_at", "warn_at", "object_at"),
    )

    engine: Literal["plain"] = "plain"
    step_seconds: float = 0
    save_seconds: float = 0
    nan_at: int = 0
    raise_at: int = 0
    warn_at: int = 0
    object_at: int = 0
    note: str = ""
    data: str = ""
    held_out: str = ""  # The held-out loss at each step from 0, as words. The last one repeats.


class Counter(Task):
    """Its one weight is the sum of all the samples that it has been trained on."""

    data_rank = 0

    def __init__(self, settings):
        self.settings, self.weight, self.gradient = settings, 0, 0

    def train_samples(self, step):
        size = self.settings.global_batch_size
        return range((step - 1) * size, step * size)

    def eval_samples(self):
        return range(11)

    def backward(self, step, micro_batches):
        time.sleep(self.settings.step_seconds)
        if step == self.settings.raise_at:
            raise RuntimeError(f"the counter broke: {self.settings.note}")
        samples = [sample for batch in micro_batches for sample in batch]
        self.gradient = math.nan if step == self.settings.nan_at else sum(samples)
        return Tally(self.gradient, len(samples), 2 * len(samples))

    def scale_gradients(self, factor):
        return self.gradient * factor

    def update(self, learning_rate):
        self.weight += self.gradient

    def evaluate(self, micro_batches):
        samples = [sample for batch in micro_batches for sample in batch]
        if curve := self.settings.held_out.split():
            step = (math.isqrt(2 * self.weight) + 1) // self.settings.global_batch_size
            return Tally(float(curve[min(step, len(curve) - 1)]) * len(samples), len(samples))
        return Tally(sum(samples), len(samples), len(samples))

    def review(self, step, loss):
        severity = {self.settings.warn_at: "warning", self.settings.object_at: "error"}.get(step)
        return [Finding(severity, "odd", f"Step {step} looks odd.", "Look.")] if severity else []

    def metrics(self, event, loss):
        return {"weight": self.weight}

    def save(self, folder):
        (folder / "weight.json").write_text(json.dumps(self.weight))
        time.sleep(self.settings.save_seconds)

    def load(self, folder):
        self.weight = json.loads((folder / "weight.json").read_text())

    def export(self, folder):
        (folder / "weight.json").write_text(json.dumps([self.weight, self.settings.note]))

    def exchange(self, values):
        return [list(values)]

    def peak_memory_bytes(self):
        return 1


@hookimpl
def register_recipes():
    values = {"max_steps": 6, "device": "cpu"}
    return [Recipe("counter", "Counts.", CounterSettings, values, {"long": {"max_steps": 9}})]


@hookimpl
def build_launcher(run):
    return Launch(run.worker_argv, rendezvous_port=run.settings.master_port)


@hookimpl
def prepare(run):
    if run.settings.data:
        text = Path(run.settings.data).read_text()
        (run.folder / "prepared").mkdir(exist_ok=True)
        (run.folder / "prepared" / "data").write_text(text)
        return {"data_fingerprint": text}


@hookimpl
def build_task(run):
    return Counter(run.settings)
