"""Real steps of `qwen-lora-sft` at Qwen3.5-2B's size, with random weights, through the command.

    python -m benchmarks.sft_full_size [--max-length N] [any other flag of the recipe]

It writes a 4 GB model to a temporary folder. On a CPU a sequence has 512 tokens; the launcher's
--max-length 4096 needs 10 GB of memory there, and many minutes a step.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file

from benchmarks.speed import inputs
from toolkit import size_text
from toolkit_sft.data import builtin

STEPS = 2  # The first has a learning rate of 0.


def write_inputs(folder: Path) -> None:
    inputs.write_model(inputs.qwen3_5(layers=24), folder / "model")
    # Longer than the launcher's limits, so that each sequence is as long as they allow.
    rows = list(builtin.rows())[:40]
    row = {key: "\n".join(row[key] for row in rows) for key in ("prompt", "completion")}
    (folder / "rows.jsonl").write_text(json.dumps(row))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        command = [sys.executable, "-m", "toolkit", "recipe", "qwen-lora-sft", "--json"]
        command += ["--model-name=model", "--train-file=rows.jsonl", "--output-dir=run"]
        command += [f"--device={device}", "--gpu-count=0", f"--max-steps={STEPS}"]
        command += ["--max-length=512"] * (device == "cpu") + sys.argv[1:]
        done = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(done.stdout)
        plan, *events = map(json.loads, done.stdout.splitlines())
        adapter = load_file(Path(scratch, "run/final/adapter_model.safetensors"))

    settings, parameters = plan["settings"], plan["parameters"]
    print(f"{device}, {settings['precision']}, {settings['optim']}")
    print(f"{parameters['trainable']:,} of {parameters['total']:,} parameters are trained")
    saved = sum(tensor.numel() for tensor in adapter.values())
    starts_at_zero = [tensor for name, tensor in adapter.items() if "lora_B" in name]
    moved = sum(bool(tensor.any()) for tensor in starts_at_zero)
    print(f"The adapter has {saved:,}; {moved} of its {len(starts_at_zero)} layers have moved")
    for event in events:
        if event["event"] == "metrics":
            peak = size_text(event["peak_memory_bytes"])
            print(
                f"step {event['step']}: loss {event['loss']:.3f}, {event['tokens']:,} tokens in "
                f"{event['step_seconds']:.0f} s, peak memory {peak}"
            )


if __name__ == "__main__":
    main()
