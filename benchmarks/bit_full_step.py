"""The full-size BitTransformer takes a real optimizer step at batch 1, on one CPU worker.

It runs the recipe itself, and then checks `final/` against the initial weights. It needs about
12 GiB of memory, and 11 GiB in the temporary folder ($TMPDIR). Other arguments go to the recipe.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from toolkit_bit.engine.generate import load_model
from toolkit_bit.engine.model import BitTransformer

RECIPE = shlex.split(
    "recipe bit-transformer --device cpu --nproc 1 --global-batch-size 1 --max-steps 1 --seed 0 "
    "--data-path builtin:python-reference --eval-bytes 227"
)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "toolkit", *RECIPE, "--output-dir", folder, *sys.argv[1:]]
        if status := subprocess.run(command).returncode:
            sys.exit(status)
        lines = Path(folder, "events.jsonl").read_text(encoding="utf-8").splitlines()
        last = {event["event"]: event for event in map(json.loads, lines)}["metrics"]
        trained, config = load_model(Path(folder))
        torch.manual_seed(0)
        pairs = list(zip(BitTransformer(config).parameters(), trained.parameters(), strict=True))
        moved = sum(int((before != after).sum()) for before, after in pairs)
        furthest = max((before - after).abs().max().item() for before, after in pairs)
    print(f"\nParameters   {sum(after.numel() for _, after in pairs):,}")
    print(f"Moved        {moved:,}, by at most {furthest:.1e} at a rate of {last['lr']:.1e}")
    print(f"Step         {last['step_seconds']:.0f} s, with its telemetry")
    print(f"Peak memory  {last['peak_memory_bytes'] / 2**30:.1f} GiB")
    if not moved:
        sys.exit("The step changed no weight.")


if __name__ == "__main__":
    main()
