"""Counts a full-size micro-batch on one rank, compiled kernels included, with no GPU."""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from typing import Any

from benchmarks.trace.card import CARDS

_LONG = {"seq_length": 131_072, "context_parallel_size": 2, "activation_checkpointing": True}
_ROWS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "gemma2": ("Gemma2-9B, TP8", "gemma2", {}),
    "llama3-8b": ("Llama 3.1 8B, 8,192 tokens, FSDP2 × 8", "llama3", {}),
    "llama3-8b-long": ("The same at 131,072 tokens, CP2, recomputed", "llama3", _LONG),
    "qwen": ("Qwen3.5-2B, 2 ranks", "qwen", {}),
    "qwen-no-fla": ("The same without fla", "qwen", {"fla": False}),
    "bit": ("BitTransformer, 4 ranks", "bit", {}),
    "loss": ("The loss on 256,000 words", "loss", {}),
}
_HOST = "host"
_COLUMNS = (
    *("job", "kernels", "products, TFLOP", "other traffic, GB", "collectives", "their GB"),
    *("collectives a step", "waits a step", "peak GiB", "H100, ms", "L4, ms"),
)


def _ask(module: str, *arguments: str) -> Any:
    """In a process of its own, since the pretend device cannot be taken away again."""
    argv = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    done = subprocess.run(argv, capture_output=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout.splitlines()[-1])


def _row(title: str, found: dict[str, Any]) -> list[str]:
    if failed := {name: why for name, why in found["trials"].items() if why}:
        sys.exit(f"{title}: {failed}")
    each, rest = Counter(found["micro_batch"]), Counter(found["rest_of_step"])
    cards = CARDS["H100"], CARDS["L4"]
    bounds = (each["flops"] / card.flops + each["bytes"] / card.bandwidth for card in cards)
    return [
        title,
        f"{each['kernels']:,}",
        f"{each['flops'] / 1e12:.1f}",
        f"{each['bytes'] / 1e9:.1f}",
        f"{each['collectives']:,}",
        f"{each['collective bytes'] / 1e9:.1f}",
        *(f"{rest[name] + found['passes'] * each[name]:,}" for name in ("collectives", "waits")),
        f"{found['peak_bytes'] / 2**30:.1f}",
        *(f"{seconds * 1e3:,.0f}" for seconds in bounds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.trace", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*_ROWS, _HOST], help="Default: all.")
    wanted = parser.parse_args().only or [*_ROWS, _HOST]
    print("Counts stand in for time, and prove no speed. The times are bounds at peak rates.\n")
    for cells in (_COLUMNS, ["---"] * len(_COLUMNS)):
        print(f"| {' | '.join(cells)} |")
    for title, job, changes in (row for name, row in _ROWS.items() if name in wanted):
        cells = _row(title, _ask("step", job, json.dumps(changes)))
        print(f"| {' | '.join(cells)} |", flush=True)
    if _HOST in wanted:
        ours, plain = _ask(_HOST)
        print(f"\nGemma2-9B, TP8, host time: {ours:.3f} s a micro-batch, {ours / plain:.1f} times")
        print(f"the {plain:.3f} s of the plain model, uncompiled and on one device.")


if __name__ == "__main__":
    main()
