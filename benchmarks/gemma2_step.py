"""One forward and backward pass of our Gemma2 and of transformers', at the real vocabulary.

Each side runs in a process of its own, in turn, from the same weights and tokens. transformers uses
its eager attention, the only kind that soft-caps and has a backward pass on the CPU.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from transformers import AutoModelForCausalLM, Gemma2Config

from toolkit_gemma2.architecture import Architecture, values_from_config
from toolkit_gemma2.engines.torch.model import Gemma2

CASES = {
    "vocabulary 256,000, 1,024 tokens": (256_000, 1024),
    "vocabulary 2,048, 8,192 tokens": (2048, 8192),
}


def measure(ours: bool, vocabulary: int, length: int, passes: int) -> tuple[float, float, float]:
    """The median seconds of a pass after one to warm up, the peak resident bytes, and the loss."""
    config = Gemma2Config(
        vocab_size=vocabulary,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )
    torch.manual_seed(0)
    model: torch.nn.Module = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.bfloat16
    )
    tokens = torch.randint(3, vocabulary, (1, length))
    if ours:
        weights = model.get_submodule("model").state_dict()
        with torch.device("meta"):
            model = Gemma2(Architecture(**values_from_config(config.to_dict())))
        model.load_state_dict(weights, assign=True)
    labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
    seconds = []
    for _ in range(passes + 1):
        began = time.perf_counter()
        loss = model(tokens, labels) / (length - 1) if ours else model(tokens, labels=tokens).loss
        loss.backward()
        model.zero_grad()
        seconds.append(time.perf_counter() - began)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return statistics.median(seconds[1:]), peak, loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=3)
    passes = parser.parse_args().passes
    print("| case | seconds, ours / theirs | speed | peak GiB, ours / theirs | memory | losses |")
    print("| --- | --- | --- | --- | --- | --- |")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name, case in CASES.items():
            ours = pool.submit(measure, True, *case, passes).result()
            theirs = pool.submit(measure, False, *case, passes).result()
            print(
                f"| {name} | {ours[0]:.1f} / {theirs[0]:.1f} | {theirs[0] / ours[0]:.1f}× "
                f"| {ours[1] / 2**30:.1f} / {theirs[1] / 2**30:.1f} | {ours[1] / theirs[1]:.0%} "
                f"| {ours[2]:.4f} / {theirs[2]:.4f} |"
            )


if __name__ == "__main__":
    main()
