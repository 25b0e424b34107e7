"""Start-up time, memory and speed of each recipe, on some data and on much more.

The models are small, so that the data's share shows. The first launch finds an empty token cache.
"""

import argparse
import os
from itertools import cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from huggingface_hub.constants import HF_HOME

from benchmarks.speed import inputs, machine
from benchmarks.speed.contest import run_ours
from benchmarks.speed.works import fine_tune
from toolkit_sft.data import builtin

ROWS = 4000
RECIPES = "qwen-lora-sft", "gemma2-9b", "bit-transformer"


def commands(count: int, folder: Path) -> dict[str, list[str]]:
    rows = enumerate(cycle(builtin.rows()))
    distinct = ({**row, "prompt": f"{at}\n{row['prompt']}"} for at, row in rows)
    logs = inputs.write_rows(distinct, count, folder / "logs.jsonl")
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
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--rows", nargs="+", type=int, default=[ROWS, 10 * ROWS])
    options, hardware = parser.parse_args(), machine.detect(None)
    print("| recipe | rows | MB | launch | first step, s | peak GiB | tokens/s |")
    print("| --- " * 7 + "|")
    for count in options.rows:
        with TemporaryDirectory(prefix="toolkit-bench-") as scratch:
            os.environ.update(XDG_CACHE_HOME=scratch, HF_HOME=HF_HOME)
            known = commands(count, Path(scratch))
            size = Path(scratch, "logs.jsonl").stat().st_size / 1e6
            for name, launch in product(options.only, ("first", "second")):
                found = run_ours([*known[name], "--max-steps=16"], hardware, Path(scratch, "run"))
                print(
                    f"| {name} | {count:,} | {size:.0f} | {launch} "
                    f"| {found.first_step_seconds:.0f} | {found.peak_bytes / 2**30:.2f} "
                    f"| {found.tokens_per_second:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
