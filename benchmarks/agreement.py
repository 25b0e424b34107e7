"""Our held-out loss and TRL's, after 100 steps from the same adapter on the same examples.

Dropout is on, and each side draws its own masks.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed import inputs, machine
from benchmarks.speed.contest import OURS, compare
from benchmarks.speed.works import fine_tune


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("--train-file", type=Path, help="Default: generated rows.")
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    with TemporaryDirectory(prefix="toolkit-bench-") as scratch:
        folder = Path(scratch)
        rows = options.train_file or inputs.write_rows(
            inputs.long_answers(), 800, folder / "a.jsonl"
        )
        command = [*fine_tune(inputs.SMOL, rows, options.batch), "--max-steps=100"]
        command += ["--dev-fraction=0.05", "--max-dev-rows=24"]
        sides = compare(command, ["fastest"], machine.detect(None), 1, folder).sides
    ours, theirs = (sides[side][0].held_out_losses for side in (OURS, "fastest"))
    print(f"Held-out loss: {ours[0]:.4f} before; ours {ours[-1]:.4f} and TRL's {theirs[-1]:.4f}")
    print(f"They differ by {abs(ours[-1] / theirs[-1] - 1):.2%}")


if __name__ == "__main__":
    main()
