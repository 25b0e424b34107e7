"""Whether a run fits its devices' memory and its disk."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from toolkit.machine.detection import Machine
from toolkit.plugins.values import Description
from toolkit.runs.run import Run
from toolkit.settings.common import RunOptions, Settings, best_flags
from toolkit.support import files, units
from toolkit.support.findings import Finding, Scope

# Findings that say the job is too big for this machine, whatever else is wrong with it.
DOES_NOT_FIT: tuple[Scope, ...] = ("devices", "memory")
RUNTIME = "runtime"
MARGIN = 0.15  # How far the estimate may be from the real peak, either way.

# Baseline memory. CPU: that of a worker with a tiny model. Accelerators: an unmeasured allowance
# for the device context and the collectives' buffers.
_CPU_RUNTIME_BYTES, _DEVICE_RUNTIME_BYTES = 350 * 2**20, 2**30
# glibc mmaps tensors above this size. Smaller ones share a heap, which each pass's temporaries
# fragment. The fraction lost is the only constant that is fitted to measured peaks.
_HEAP_TENSOR_BYTES, _HOLES = 32 * 2**20, 0.3


def peak_parts(settings: Settings, description: Description) -> dict[str, int]:
    """Peak memory by part: the recipe's estimate plus runtime overhead. Empty with no estimate."""
    parts = {name: int(size) for name, size in description.peak_memory_parts.items() if size >= 1}
    if not parts:
        return {}
    on_cpu, hidden = settings.device == "cpu", description.hidden_state_bytes
    runtime = parts.pop(RUNTIME, 0) + (_CPU_RUNTIME_BYTES if on_cpu else _DEVICE_RUNTIME_BYTES)
    if on_cpu and hidden and hidden < _HEAP_TENSOR_BYTES:
        # About half of a pass's bytes are in the feed-forward layer's wider tensors.
        share = 1 if 4 * hidden < _HEAP_TENSOR_BYTES else 0.5
        passing = share * parts.get("activations", 0) + parts.get("gathered", 0)
        parts["allocator"] = int(_HOLES * passing)
    return {**parts, RUNTIME: runtime}


def needed_bytes(settings: Settings, description: Description) -> int | None:
    """A worker's estimated peak memory, or else the recipe's lower bound."""
    floor, parts = description.memory_per_device_bytes, peak_parts(settings, description)
    return max(sum(parts.values()), floor or 0) if parts else floor


@dataclass(frozen=True)
class Room:
    """The memory that `workers` share: one device, or all of the host's."""

    name: str
    memory_bytes: int
    workers: int = 1

    @classmethod
    def find(cls, settings: Settings, machine: Machine) -> Self | None:
        if settings.device == "cpu":
            return cls("this machine", machine.memory_bytes, settings.nproc)
        gpus = machine.accelerators[: settings.nproc]
        smallest = min(gpus, key=lambda gpu: gpu.memory_bytes, default=None)
        return cls(smallest.name, smallest.memory_bytes) if smallest else None

    def holds(self, each: float) -> bool:
        return each * self.workers <= self.memory_bytes

    def surely_holds(self, estimate: int) -> bool:
        return self.holds(estimate * (1 + MARGIN))

    def judge(self, estimate: int, subject: str) -> Iterator[Finding]:
        if not self.holds(estimate * (1 - MARGIN)):
            yield Finding("error", "memory", self.compare(estimate, f"{subject} needs about"))
        elif not self.surely_holds(estimate):
            message = self.compare(estimate, f"{subject} may run out of memory: it needs about")
            yield Finding("warning", "memory", message)

    def compare(self, each: int, lead: str) -> str:
        share = f"for {self.workers} workers on the CPU" if self.workers > 1 else "per device"
        needed, there = units.size(each * self.workers), units.size(self.memory_bytes)
        return f"{lead} {needed} {share}; {self.name} has {there}."


@dataclass(frozen=True)
class Writing:
    """The peak disk space that the rest of a run needs."""

    checkpoints: int
    each_bytes: int
    final_bytes: int

    @classmethod
    def of(cls, run: Run[Settings], description: Description) -> Self | None:
        if not description.checkpoint_bytes:
            return None
        settings, done = run.settings, run.resume.step if run.resume else 0

        def multiples(interval: int) -> int:
            return (settings.max_steps - 1) // interval - done // interval if interval else 0

        saves = settings.save_steps
        evals = settings.eval_steps if best_flags(settings) else 0  # Each may be a new best.
        on_the_way = multiples(saves) + multiples(evals) - multiples(math.lcm(saves, evals))
        count = on_the_way + 1 if done < settings.max_steps else 0
        if kept := RunOptions.of(settings).keep_checkpoints:
            count = min(count, kept + 2)  # The best one too, and the one being written.
        return cls(count, description.checkpoint_bytes, description.final_bytes or 0)

    @property
    def total_bytes(self) -> int:
        return self.checkpoints * self.each_bytes + self.final_bytes

    def __str__(self) -> str:
        saved = f"{units.counted(self.checkpoints, 'checkpoint')} of {units.size(self.each_bytes)}"
        final = f", and final/ of {units.size(self.final_bytes)}" if self.final_bytes else ""
        return f"{units.size(self.total_bytes)}: {saved}{final}"


def check_fit(run: Run[Settings], machine: Machine, description: Description) -> Iterator[Finding]:
    yield from check_memory(run.settings, machine, description)
    yield from _disk(run, description)


def check_memory(
    settings: Settings, machine: Machine, description: Description
) -> Iterator[Finding]:
    floor, parts = description.memory_per_device_bytes or 0, peak_parts(settings, description)
    room = Room.find(settings, machine)
    # With no such devices here, say whether the CPU would do in their place.
    host = room or Room("this machine", machine.memory_bytes, settings.nproc)
    if not host.holds(floor):
        fix = "Spread the model over more devices, or train a smaller one."
        yield Finding("error", "memory", host.compare(floor, "This plan needs at least"), fix)
    elif room and parts:
        yield from room.judge(sum(parts.values()), "This plan")


def _disk(run: Run[Settings], description: Description) -> Iterator[Finding]:
    place, writing = files.nearest_existing(run.folder), Writing.of(run, description)
    if not (writing and place.exists()):
        return
    free = shutil.disk_usage(place).free
    if writing.total_bytes > free:
        message = f"The run writes {writing}. The disk of {place} has {units.size(free)} free."
        fix = "Free some space, or choose an --output-dir on another disk."
        if (kept := (free - writing.final_bytes) // writing.each_bytes - 2) > 0:
            fix = f"--keep-checkpoints {kept} or fewer would fit. {fix}"
        # A run that can save once loses nothing to a full disk, and may be stopped before it.
        hopeless = min(writing.checkpoints, 1) * writing.each_bytes + writing.final_bytes > free
        yield Finding("error" if hopeless else "warning", "disk", message, fix)
