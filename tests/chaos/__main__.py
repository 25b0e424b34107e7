"""`python -m tests.chaos`: breaks real runs at seeded moments, and resumes each exactly."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from tests.chaos.faults import Deck
from tests.chaos.ordeal import Ordeal
from tests.support import TINY, install_plugin
from toolkit.data.documents import python_reference

BIT = shlex.split(
    "recipe bit-transformer --profile local --num-layers 1 --d-model 32 --dim-feedforward 32 "
    "--seq-length 36 --global-batch-size 4 --dropout 0.1 --eval-bytes 20 --logging-steps 1 "
    "--telemetry-steps 1000 --eval-steps 30"
)
GEMMA2 = TINY + shlex.split(
    "--precision fp32 --num-layers 1 --global-batch-size 2 --eval-iters 1 --eval-steps 30 "
    "--logging-steps 1"
)
SFT = shlex.split(
    "recipe qwen-lora-sft --profile local "
    "--lora-r 32 --lora-dropout 0.2 --logging-steps 1 --global-batch-size 2 --eval-steps 30"
)
# Each with its workers and its share of the faults. The fine-tune is the slowest to start.
JOBS = {
    "sft": (SFT, 2, 10),
    "bit": (BIT, 1, 45),
    "gemma2-tp2": ([*GEMMA2, "--tensor-model-parallel-size", 2], 2, 15),
    "gemma2-fsdp2": ([*GEMMA2, "--tensor-model-parallel-size", 1, "--micro-batch-size", 1], 2, 15),
    "bit-fsdp2": (BIT, 2, 15),
}
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--parallel", type=int, default=2, help="how many jobs at a time")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scratch is None:
        # Again in a mount namespace, where a small disk can be made and filled with no harm done.
        with tempfile.TemporaryDirectory(prefix="chaos-") as scratch:
            again = [sys.executable, "-m", "tests.chaos", *sys.argv[1:], "--scratch", scratch]
            sys.exit(subprocess.run([*OWN_MOUNTS, *again]).returncode)

    set_the_stage(options.scratch, options.jobs)
    shares, dealt, ordeals = sum(JOBS[name][2] for name in options.jobs), 0, []
    for name in options.jobs:
        command, workers, share = JOBS[name]
        faults = -(-options.faults * share // shares)
        command = [*command, *make_inputs(name, Path(f"inputs-{name}"))]
        ordeals.append(Ordeal(name, command, workers, faults, Deck(options.seed, dealt)))
        dealt += faults
    with ThreadPoolExecutor(options.parallel) as pool:
        injected = Counter(fault for faults in pool.map(Ordeal.run, ordeals) for fault in faults)
    for fault, count in sorted(injected.items()):
        print(f"{count:4}  {fault}")
    print(f"{injected.total()} faults, no bit changed, no process left")


def set_the_stage(scratch, jobs):
    for name in jobs:
        (scratch / name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", name, scratch / name], check=True)
    install_plugin(scratch / "site", "saboteur")
    path = os.pathsep.join(filter(None, [str(scratch / "site"), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=path, XDG_CACHE_HOME=str(scratch), CUDA_VISIBLE_DEVICES="")
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    os.chdir(scratch)


def make_inputs(job, folder):
    """Each job has its own, since they get swapped. Returns the flags that name them."""
    folder.mkdir()
    if job == "sft":
        from tests.sft import tiny

        tiny.save_model("llama", folder / "model")
        tiny.write_rows(folder / "rows.jsonl")
        return ["--model-name", folder / "model", "--train-file", folder / "rows.jsonl"]
    for number, text in enumerate(islice(python_reference(), 12)):
        (folder / f"{number}.txt").write_text(text)
    return ["--data-path", folder]


if __name__ == "__main__":
    main()
