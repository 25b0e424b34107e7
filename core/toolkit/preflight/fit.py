"""Whether a run fits its devices' memory and its disk."""

import shutil
from collections.abc import Iterator

from toolkit import files, units
from toolkit.findings import Finding
from toolkit.preflight.description import Description
from toolkit.preflight.machine import Machine
from toolkit.runs.run import Run
from toolkit.settings.common import Settings

# Findings that say the job is too big for this machine, whatever else is wrong with it.
DOES_NOT_FIT = ("devices", "memory")


def check_fit(run: Run[Settings], machine: Machine, description: Description) -> Iterator[Finding]:
    settings, needed = run.settings, description.memory_per_device_bytes or 0
    smaller = "Spread the model over more devices, or train a smaller one."
    if settings.device != "cpu" and machine.accelerators:
        gpu = min(machine.accelerators[: settings.nproc], key=lambda gpu: gpu.memory_bytes)
        if needed > gpu.memory_bytes:
            message = (
                f"This plan needs at least {units.size(needed)} per device; "
                f"{gpu.name} has {units.size(gpu.memory_bytes)}."
            )
            yield Finding("error", "memory", message, smaller)
    elif needed * settings.nproc > machine.memory_bytes:
        message = (
            f"On the CPU, {units.counted(settings.nproc, 'worker')} would need at least "
            f"{units.size(needed * settings.nproc)}; "
            f"this machine has {units.size(machine.memory_bytes)}."
        )
        yield Finding("error", "memory", message, smaller)

    place = files.nearest_existing(run.folder)
    if description.checkpoint_bytes and place.exists():
        free, each = shutil.disk_usage(place).free, description.checkpoint_bytes
        steps_left = settings.max_steps - (run.resume.step if run.resume else 0)
        count = -(-steps_left // (settings.save_steps or settings.max_steps))
        final = description.final_bytes or 0
        if count * each + final > free:
            message = (
                f"The run writes {units.size(count * each + final)}: final/ and "
                f"{units.counted(count, 'checkpoint')} of {units.size(each)}. "
                f"The disk of {place} has {units.size(free)} free."
            )
            fix = "Free some space, or choose an --output-dir on another disk."
            hopeless = min(count, 1) * each + final > free
            yield Finding("error" if hopeless else "warning", "disk", message, fix)
