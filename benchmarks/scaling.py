"""Start-up time, memory and speed of each recipe, on some data and on ten times as much.

The models are small, so that the data's share shows. Nothing is in the token cache.
"""

import os
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from huggingface_hub.constants import HF_HOME

from benchmarks.speed import inputs, machine
from benchmarks.speed.contest import run_ours
from benchmarks.speed.works import fine_tune
from toolkit_sft.data import builtin

ROWS = 4000


def commands(count: int, folder: Path) -> dict[str, list[str]]:
    logs = inputs.write_rows(cycle(builtin.rows()), count, folder / "logs.jsonl")
    texts = ({"text": row["prompt"]} for row in cycle(builtin.rows()))
    pretraining = ["--profile=local", "--nproc=1"]
    pretraining += [f"--data-path={inputs.write_rows(texts, count, folder / 'texts.jsonl')}"]
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
    config = transformers.AutoConfig.from_pretrained(
        inputs.SMOL, **sizes, num_attention_heads=4, num_key_value_heads=2, head_dim=32
    )
    return {
        "qwen-lora-sft": fine_tune(inputs.write_model(config, folder / "llama"), logs, 4),
        "gemma2-9b": ["gemma2-9b", *pretraining, "--tensor-model-parallel-size=1"],
        "bit-transformer": ["bit-transformer", *pretraining],
    }


def main() -> None:
    hardware = machine.detect(None)
    print("| recipe | rows | first step, s | peak GiB | tokens/s |")
    print("| --- " * 5 + "|")
    for count in (ROWS, 10 * ROWS):
        with TemporaryDirectory(prefix="toolkit-bench-") as scratch:
            os.environ.update(XDG_CACHE_HOME=scratch, HF_HOME=HF_HOME)
            for name, command in commands(count, Path(scratch)).items():
                found = run_ours([*command, "--max-steps=16"], hardware, Path(scratch, "run"))
                print(
                    f"| {name} | {count:,} | {found.first_step_seconds:.0f} "
                    f"| {found.peak_bytes / 2**30:.2f} | {found.tokens_per_second:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
