"""The plan's estimate of a worker's peak memory, beside the peak that a real run reports.

    python -m benchmarks.memory_estimate [CASE...]

Each case takes two steps on the CPU in fp32, since the second is the first with the optimizer's
state, and is then killed. The models are large and do little arithmetic. None needs over 5 GB.
"""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

GEMMA2 = "gemma2-9b --split 100,0,0 --eval-iters 0 --tensor-model-parallel-size 1"
BIT = "bit-transformer --eval-bytes 0"
SFT = "qwen-lora-sft --dev-fraction 0 --optim adamw_torch"
WIDE = "--hidden-size 1024 --ffn-hidden-size 4096 --kv-channels 256"
ONE_PASS = "--micro-batch-size {0} --global-batch-size {0}".format

CASES = {
    "gemma2-weights": f"{GEMMA2} {WIDE} --vocab-size 32768 --seq-length 32 {ONE_PASS(1)}",
    "gemma2-activations": f"{GEMMA2} --num-layers 8 --seq-length 512 {ONE_PASS(16)}",
    "gemma2-fsdp": f"{GEMMA2} {WIDE} --num-layers 8 --vocab-size 16384 --seq-length 32 --nproc 2 "
    "--micro-batch-size 1 --global-batch-size 4",
    "bit-weights": f"{BIT} --num-layers 8 --d-model 1024 --num-heads 8 --dim-feedforward 4096 "
    f"--seq-length 36 {ONE_PASS(1)}",
    "bit-activations": f"{BIT} --num-layers 2 --seq-length 144 {ONE_PASS(1024)}",
    "bit-fsdp": f"{BIT} --num-layers 4 --d-model 1536 --num-heads 24 --dim-feedforward 6144 "
    "--seq-length 36 --nproc 2 --micro-batch-size 1 --global-batch-size 2",
    "sft-weights": f"{SFT} --model-name llama-400m --train-file short.jsonl {ONE_PASS(1)}",
    "sft-activations": f"{SFT} --model-name llama-narrow --train-file long.jsonl {ONE_PASS(16)}",
    # The formulas were fixed before any of these was run.
    "gemma2-recompute": f"{GEMMA2} --num-layers 3 --vocab-size 512 --seq-length 512 "
    f"--activation-checkpointing {ONE_PASS(48)}",
    "gemma2-tensor": f"{GEMMA2} --num-layers 2 --hidden-size 512 --vocab-size 131072 --nproc 2 "
    "--tensor-model-parallel-size 2 --micro-batch-size 1 --global-batch-size 2",
    "gemma2-pipeline": f"{GEMMA2} {WIDE} --num-layers 6 --seq-length 32 --nproc 2 "
    "--pipeline-model-parallel-size 2 --micro-batch-size 1 --global-batch-size 2",
    "bit-accumulation": f"{BIT} --num-layers 16 --d-model 768 --num-heads 12 --nproc 2 "
    "--dim-feedforward 3072 --seq-length 72 --micro-batch-size 1 --global-batch-size 4",
    "sft-full": f"{SFT} --model-name llama-100m --train-file short.jsonl --lora-r 0",
    "sft-fsdp": f"{SFT} --model-name llama-100m --train-file short.jsonl --lora-r 0 "
    "--nproc 2 --fsdp",
    "sft-recompute": f"{SFT} --model-name llama-shallow --train-file long.jsonl "
    f"--gradient-checkpointing {ONE_PASS(40)}",
    "sft-plain": f"{SFT} --model-name llama-narrow --train-file long.jsonl --no-fast-path "
    f"{ONE_PASS(6)}",
}


def write_inputs(flags: list[str], folder: Path) -> None:
    import transformers

    from benchmarks.speed import inputs

    def llama(layers: int, hidden: int, ffn: int, heads: int) -> Any:
        sizes: dict[str, Any] = {"num_hidden_layers": layers, "num_attention_heads": heads}
        sizes |= {
            "hidden_size": hidden,
            "intermediate_size": ffn,
            "num_key_value_heads": heads // 2,
        }
        return transformers.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **sizes)

    models = {
        "llama-400m": llama(6, 2048, 6144, 16),
        "llama-100m": llama(4, 1024, 4096, 8),
        "llama-shallow": llama(3, 128, 512, 2),
        "llama-narrow": llama(8, 128, 512, 2),
    }
    for name in models.keys() & flags:
        inputs.write_model(models[name], folder / name)
    short = ({"prompt": f"What is {n} doubled?", "completion": f"{2 * n}"} for n in range(10, 99))
    inputs.write_rows(short, 64, folder / "short.jsonl")
    inputs.write_rows(inputs.long_logs(lines=60), 64, folder / "long.jsonl")


def measure(case: str, folder: Path) -> tuple[dict[str, Any], int]:
    """The plan, and the fullest worker's peak resident size."""
    recipe, *flags = shlex.split(CASES[case])
    if "--model-name" in flags:
        write_inputs(flags, folder)
    command = [sys.executable, "-m", "toolkit", "recipe", recipe, "--profile=local", "--json"]
    command += ["--precision=fp32", "--nproc=1", "--max-steps=100", "--logging-steps=1"]
    command += ["--save-steps=0", f"--output-dir=run-{case}", *flags]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with psutil.Popen(command, cwd=folder, text=True, **pipes) as driver:
        lines: Iterator[dict[str, Any]] = map(json.loads, driver.stdout)
        plan = next(lines)
        for event in lines:
            if (event["event"], event.get("step")) == ("metrics", 2):
                break
        else:
            sys.exit(f"{case} did not take two steps: {shlex.join(command)}")
        for process in (driver, *driver.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    return plan, event["peak_memory_bytes"]


def main() -> None:
    cases = sys.argv[1:] or [*CASES]
    if unknown := [case for case in cases if case not in CASES]:
        sys.exit(f"There is no case {unknown[0]}. There are: {', '.join(CASES)}")
    print("| case | largest part | estimate, MiB | measured, MiB | error |\n" + "| --- " * 5 + "|")
    with TemporaryDirectory() as scratch:
        for case in cases:
            plan, peak = measure(case, Path(scratch))
            estimate, parts = plan["memory_per_device_bytes"], plan["memory_parts"]
            cells = max(parts, key=parts.get), f"{estimate >> 20:,}", f"{peak >> 20:,}"
            print(f"| `{case}` | {' | '.join(cells)} | {estimate / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
