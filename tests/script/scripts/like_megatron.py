"""Stands in for Megatron's pretrain_gpt.py on one or more ranks: its flags, log and saves."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

TRACKER = "latest_checkpointed_iteration.txt"

parser = argparse.ArgumentParser()
for flag in ("--train-iters", "--save-interval", "--micro-batch-size", "--exit-interval"):
    parser.add_argument(flag, type=int)
for flag in ("--load", "--save"):
    parser.add_argument(flag, type=Path)
for flag in ("--exit-signal-handler", "--finetune", "--no-load-optim"):
    parser.add_argument(flag, action="store_true")
args = parser.parse_args()
if os.environ.get("MS_ROLE") == "MS_SCHED":
    sys.exit()
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
signalled = []
if args.exit_signal_handler:
    signal.signal(signal.SIGTERM, lambda *_: signalled.append(True))


def shard(folder, step, rank):
    return folder / f"iter_{step:07}" / f"__{rank}_0.distcp"


step, loss = 0, 64.0
if args.load and (args.load / TRACKER).exists():
    loaded = int((args.load / TRACKER).read_text())
    step = 0 if args.finetune else loaded
    loss = loss if args.no_load_optim else float(shard(args.load, loaded, rank).read_text())
while step < args.train_iters:
    step, loss = step + 1, loss / 2
    if rank == ranks - 1:
        print(
            f" [2025-01-01 12:00:00] iteration {step:8d}/{args.train_iters:8d} | elapsed time per "
            f"iteration (ms): 250.0 | learning rate: 6.250000E-08 | lm loss: {loss:.6E} |"
        )
    while Path(f"hold-{step}").exists() and not signalled:
        Path(f"held-{rank}").touch()
        time.sleep(0.02)
    leaves = signalled or step == args.exit_interval
    if leaves or step % args.save_interval == 0 or step == args.train_iters:
        shard(args.save, step, rank).parent.mkdir(parents=True, exist_ok=True)
        shard(args.save, step, rank).write_text(str(loss))
        if Path(f"crash-{step}").exists():
            Path(f"crash-{step}").unlink()
            raise OSError("Stale file handle")
        while not all(shard(args.save, step, other).exists() for other in range(ranks)):
            time.sleep(0.02)
        if rank == 0:
            (args.save / TRACKER).write_text(str(step))
    if leaves:
        break
