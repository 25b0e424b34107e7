"""The toolkit beside the stock trainers: the same model, tokens, order, precision and threads."""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed import machine, results
from benchmarks.speed.contest import compare
from benchmarks.speed.start_up import seconds_to_answer
from benchmarks.speed.works import PEERS, WORKS

_START_UP = "start-up"
_ON_A_GPU = {"liger": "liger_kernel", "unsloth": "unsloth"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORKS, _START_UP], help="Default: all.")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="In place of each work's own.")
    parser.add_argument("--turns", type=int, default=2, help="Runs of each side, alternating.")
    parser.add_argument("--steps", type=int, help="Default: a few, and ten times that on a GPU.")
    parser.add_argument("--precision", choices=["bf16", "fp32"], help="Default: bf16 if native.")
    parser.add_argument("--plot", type=Path, metavar="PNG")
    parser.add_argument("flags", nargs="*", help="After --, more flags for `toolkit recipe`.")
    options = parser.parse_args()
    hardware, contests = machine.detect(options.precision), {}
    on_gpu = hardware.device == "cuda"
    possible = [name for name, work in WORKS.items() if on_gpu or not work.needs_gpu]
    wanted = options.only or [*possible, _START_UP]
    if lacking := [name for name in wanted if name not in (*possible, _START_UP)]:
        parser.error(f"{lacking[0]} needs a GPU, and there is none here")
    # One GPU, since Trainer would otherwise spread over all that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    print(f"{hardware.name}, {hardware.precision}: {hardware.limit / 1e9:,.0f} GFLOP/s\n")
    with TemporaryDirectory(prefix="toolkit-bench-") as scratch:
        for name in filter(WORKS.__contains__, wanted):
            work = WORKS[name]
            print(work.title, file=sys.stderr)
            peers = list(work.peers if options.peers is None else options.peers)
            if on_gpu and "fastest" in peers:
                peers += [peer for peer, module in _ON_A_GPU.items() if find_spec(module)]
            steps = options.steps or work.steps * (10 if on_gpu else 1)
            command = [*work.command(Path(scratch)), f"--max-steps={steps}", *options.flags]
            contests[name] = compare(command, peers, hardware, options.turns, Path(scratch))
    if contests:
        print(*results.table(contests, hardware), "", sep="\n")
    if contests and options.plot:
        results.plot(contests, hardware, options.plot)
    if _START_UP in wanted:
        print(*results.start_up_table(seconds_to_answer()), sep="\n")


if __name__ == "__main__":
    main()
