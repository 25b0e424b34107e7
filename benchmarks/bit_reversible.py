"""What reversible layers save and cost, beside stored activations and activation checkpointing.

All three run the same blocks, weights and bits. The two peers add their residuals in fp32, as a
usual transformer does. Memory is the allocator's peak above the weights and their gradients. A step
is forward and backward; the three take turns, and each ratio is the median over the turns.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from toolkit_bit.engine.model import BitTransformer
from toolkit_bit.settings import Architecture

Forward = Callable[[BitTransformer, Tensor], Tensor]


def plain_layer(layer: nn.Module, dtype: torch.dtype, x1: Tensor, x2: Tensor) -> tuple[Tensor, ...]:
    attention, feed_forward = layer.children()
    x1 = x1 + attention(x2.to(dtype))
    return x1, x2 + feed_forward(x1.to(dtype))


def plain(model: BitTransformer, bits: Tensor, recompute: bool = False) -> Tensor:
    x1 = x2 = model.embed(bits[:, :-1])
    for layer in model.layers:
        call = partial(plain_layer, layer, model.head.weight.dtype)
        x1, x2 = checkpoint(call, x1, x2, use_reentrant=False) if recompute else call(x1, x2)
    return model.read_out(x1, x2)


WAYS: dict[str, Forward] = {
    "stored": plain,
    "checkpointed": partial(plain, recompute=True),
    "reversible": BitTransformer.forward,
}


def step(forward: Forward, model: BitTransformer, bits: Tensor) -> float:
    """Returns its seconds."""
    torch.manual_seed(0)
    began = time.perf_counter()
    F.cross_entropy(forward(model, bits).transpose(1, 2), bits).backward()
    return time.perf_counter() - began


def activation_bytes(forward: Forward, model: BitTransformer, bits: Tensor) -> int:
    step(forward, model, bits)  # It allocates the gradients.
    with profile(profile_memory=True) as traced:
        step(forward, model, bits)
    assert traced.profiler
    assert traced.profiler.kineto_results
    events = sorted(traced.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def gradient(forward: Forward, model: BitTransformer, bits: Tensor) -> Tensor:
    model.zero_grad()
    step(forward, model, bits)
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d-model", type=int, default=256)
    parser.add_argument("--seq-length", type=int, default=2048)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32

    def build(layers: int) -> BitTransformer:
        width = options.d_model
        shape = {"num_heads": max(1, width // 64), "dim_feedforward": 4 * width, **vars(options)}
        return BitTransformer(Architecture(num_layers=layers, **shape))

    torch.manual_seed(0)
    bits, master = torch.randint(2, (1, options.seq_length)), build(24)
    shallow, deep = build(4).to(dtype), copy.deepcopy(master).to(dtype)
    exact = gradient(plain, master, bits)
    errors = {name: gradient(way, deep, bits).dist(exact) for name, way in WAYS.items()}
    turns = [{n: step(way, deep, bits) for n, way in WAYS.items()} for _ in range(options.turns)]

    print("| activations | MiB, 4 layers | MiB, 24 layers | growth | step | gradient error |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, way in WAYS.items():
        low, high = (activation_bytes(way, model, bits) / 2**20 for model in (shallow, deep))
        seconds = statistics.median(turn[name] for turn in turns)
        ratio = statistics.median(turn[name] / turn["stored"] for turn in turns)
        print(
            f"| {name} | {low:.0f} | {high:.0f} | {high / low:.2f}× "
            f"| {seconds:.2f} s, {ratio:.2f}× | {errors[name] / exact.norm():.1e} |"
        )


if __name__ == "__main__":
    main()
