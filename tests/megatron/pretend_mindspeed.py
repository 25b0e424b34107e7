"""Stands in for MindSpeed's pretrain_gpt.py under real msrun: its log, signals and checkpoints.

It trains nothing. What it saves are the files that it loaded. `PRETEND` makes it misbehave.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

TRACKER = "latest_checkpointed_iteration.txt"

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--train-iters", "--save-interval", "--exit-interval", "--eval-iters"):
    parser.add_argument(flag, type=int, default=0)
for flag in ("--load", "--save"):
    parser.add_argument(flag, type=Path)
for flag in ("--exit-signal-handler", "--no-load-optim", "--override-opt_param-scheduler"):
    parser.add_argument(flag, action="store_true")
for flag in ("--add-qkv-bias", "--untie-embeddings-and-output-weights"):
    parser.add_argument(flag, action="store_true")
parser.add_argument("--spec", nargs=2, default=[""])
args, _ = parser.parse_known_args()
rank, ranks = int(os.environ["RANK_ID"]), int(os.environ["RANK_SIZE"])
pretend = os.environ.get("PRETEND", "")
meeting = args.save.parent / "meeting" / os.environ.get("PRETEND_LAUNCH", "0")
signalled = []


def gather(name, value=""):
    meeting.mkdir(parents=True, exist_ok=True)
    (meeting / f".{name}-{rank}").write_text(value)
    (meeting / f".{name}-{rank}").rename(meeting / f"{name}-{rank}")
    paths = [meeting / f"{name}-{other}" for other in range(ranks)]
    while not all(path.exists() for path in paths):
        time.sleep(0.01)
    return [path.read_text() for path in paths]


def save(step, state):
    path = args.save / f"iter_{step:07}/mp_rank_{rank:02}/model_optim_rng.pt"
    path.parent.mkdir(parents=True)
    path.write_bytes(state[: len(state) // 2])
    if pretend == "die-while-saving" and step > args.save_interval:
        gather("half")
        if rank == 1:
            (args.save / TRACKER).write_text(str(step))  # Worse than MindSpeed ever does.
            raise OSError(f"No space left on device; my token is {os.environ['HF_TOKEN']}")
        time.sleep(99)
    time.sleep(0.2)
    path.write_bytes(state)
    path.with_name("distrib_optim.pt").write_bytes(state)
    gather(f"saved-{step}")
    if rank == 0:
        with (args.save / TRACKER).open("w") as tracker:
            time.sleep(0.2)
            tracker.write(str(step))


def train():
    if args.exit_signal_handler:
        signal.signal(signal.SIGTERM, lambda *_: signalled.append(True))
    loaded = int((args.load / TRACKER).read_text())
    folder = args.load / f"iter_{loaded:07}/mp_rank_{rank:02}"
    state = (folder / "model_optim_rng.pt").read_bytes()
    built = {  # Megatron loads strictly: the file must have the weights that the flags build.
        b"linear_qkv.bias": args.add_qkv_bias,
        b"output_layer.weight": args.untie_embeddings_and_output_weights,
        b"q_layernorm": args.spec[0].endswith("qwen3_spec"),
        b"post_attn_norm": args.spec[0].endswith("gemma2_spec"),
    }
    assert built == {key: key in state for key in built}
    if not args.no_load_optim:
        assert (folder / "distrib_optim.pt").read_bytes() == state
        assert args.override_opt_param_scheduler, "The checkpoint's schedule may be another."
    for step in range(1 if args.no_load_optim else loaded + 1, args.train_iters + 1):
        time.sleep(0.05)
        if rank == ranks - 1:
            line = (
                f" [2025-01-01 12:00:00] iteration {step:8d}/{args.train_iters:8d} | consumed "
                f"samples: {8 * step:12d} | elapsed time per iteration (ms): 250.0 | learning "
                f"rate: 6.250000E-08 | global batch size:     8 | lm loss: {100 / step:.6E} | loss "
                "scale: 1.0 | grad norm: 1.234 | number of skipped iterations:   0 | number of "
                "nan iterations:   0 |\n"
            )
            for half in (line[:150], line[150:]):
                print(half, end="", flush=True)
                time.sleep(0.03)
        stop = any(gather(f"step-{step}", "stop" * bool(signalled)))
        at_exit = args.exit_interval and step % args.exit_interval == 0
        if stop or at_exit or step % args.save_interval == 0 or step == args.train_iters:
            save(step, state)
        if stop and rank == 0:
            print("[exiting program after receiving SIGTERM.] datetime: 2025-01-01 12:00:00")
        if stop or at_exit:
            sys.exit()
    for kind, loss in (("validation", 2.5), ("test", 9.0)) if rank == ranks - 1 else ():
        print(f" validation loss at iteration {step} on {kind} set | lm loss value: {loss:.6E} | ")


if os.environ["MS_ROLE"] == "MS_WORKER":
    train()
elif pretend:
    time.sleep(99)  # After a failure, the real scheduler keeps msrun waiting.
