"""Runs us and our peers in turn, on one work."""

import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.speed.jobs import job_of
from benchmarks.speed.machine import Hardware
from benchmarks.speed.measure import WARM_UP, Measurement, measure
from benchmarks.speed.works import UNSHARED

OURS = "toolkit"


@dataclass
class Contest:
    sides: dict[str, list[Measurement]] = field(default_factory=dict)
    flops_per_token: float = 0.0


def run_ours(command: list[str], hardware: Hardware, folder: Path) -> Measurement:
    """`command` is what follows `toolkit recipe`."""
    shutil.rmtree(folder, ignore_errors=True)
    argv = [sys.executable, "-m", "toolkit", "recipe", *command, f"--output-dir={folder}"]
    argv += [f"--device={hardware.device}", f"--precision={hardware.precision}"]
    argv += ["--save-steps=0", "--eval-steps=0"]
    return measure(argv, folder / "events.jsonl", hardware.device == "cuda", {})


def compare(
    command: list[str], peers: list[str], hardware: Hardware, turns: int, folder: Path
) -> Contest:
    contest, run, job_file = Contest(), folder / OURS, folder / "job.json"
    for _ in range(turns):
        _record(contest, OURS, run_ours(command, hardware, run))
        job = job_of(run)
        job_file.write_text(json.dumps(job))
        contest.flops_per_token = job["flops_per_token"]
        for peer in peers:
            if peer == "unshared":
                same = [flag for flag in command if flag != "--shared-prefixes"]
                _record(contest, peer, run_ours([*same, UNSHARED], hardware, folder / peer))
                continue
            shutil.rmtree(folder / peer, ignore_errors=True)
            module = ["bare_loop", run] if peer == "bare" else ["peer", peer, job_file]
            argv = [sys.executable, "-m", f"{__package__}.{module[0]}", *module[1:], folder / peer]
            events = folder / peer / "events.jsonl"
            # Our launcher turns huge pages on, so all but the untuned peer have them too.
            env = {} if peer == "defaults" else {"THP_MEM_ALLOC_ENABLE": "1"}
            # Compiled TRL compiles again when its second batch has another length.
            warm_up = WARM_UP + (peer == "compiled")
            found = measure([*map(str, argv)], events, hardware.device == "cuda", env, warm_up)
            _record(contest, peer, found)
    return contest


def _record(contest: Contest, side: str, found: Measurement) -> None:
    contest.sides.setdefault(side, []).append(found)
    speed, size = found.tokens_per_second, found.peak_bytes / 2**30
    print(f"  {side}: {speed:,.0f} tokens/s, {size:.2f} GiB", file=sys.stderr, flush=True)
