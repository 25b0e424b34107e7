"""Runs a trainer, and reads its speed from the times of its events and its memory from outside."""

import json
import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from toolkit.machine.detection import detect_machine

WARM_UP = 1  # Steps.


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float
    first_step_seconds: float
    """From the start of the command to the end of its first step."""
    peak_bytes: int
    losses: list[float]
    held_out_losses: list[float]


def measure(
    argv: list[str], events: Path, on_gpu: bool, env: dict[str, str], warm_up: int = WARM_UP
) -> Measurement:
    """`argv` must write `events`, as a run writes events.jsonl."""
    env = {"OMP_NUM_THREADS": str(detect_machine().cpu_count), **env, **os.environ}
    log, began, peak = events.parent.with_suffix(".log"), time.time(), 0
    with log.open("w") as out, subprocess.Popen(argv, stdout=out, stderr=out, env=env) as process:
        root, tree, looked = psutil.Process(process.pid), [], 0.0
        while process.poll() is None:
            if time.monotonic() - looked > 0.5:  # Listing processes is the costly part.
                tree, looked = [root, *root.children(recursive=True)], time.monotonic()
            peak = max(peak, _resident(tree))
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{' '.join(argv)} failed:\n{log.read_text()[-3000:]}")
    lines: list[dict[str, Any]] = [json.loads(line) for line in events.read_text().splitlines()]
    steps, evaluations = ([e for e in lines if e["event"] == kind] for kind in ("metrics", "eval"))
    seconds = steps[-1]["time"] - steps[warm_up - 1]["time"]
    return Measurement(
        tokens_per_second=sum(step["tokens"] for step in steps[warm_up:]) / seconds,
        first_step_seconds=steps[0]["time"] - began,
        peak_bytes=steps[-1]["peak_memory_bytes"] if on_gpu else peak,
        losses=[step["loss"] for step in steps],
        held_out_losses=[evaluation["loss"] for evaluation in evaluations],
    )


def _resident(tree: list[psutil.Process]) -> int:
    """Every process's own pages, and the mapped files once: the processes share their libraries."""
    own = mapped = 0
    for process in tree:
        with suppress(psutil.Error):
            memory = process.memory_info()
            shared = getattr(memory, "shared", 0)
            own, mapped = own + memory.rss - shared, max(mapped, shared)
    return own + mapped
