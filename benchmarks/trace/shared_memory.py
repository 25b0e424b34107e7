"""The bytes of shared memory that Gemma2-9B's attention takes, forward and backward, on each card.

python -m benchmarks.trace.shared_memory L4 H100 T4:fp16
"""

import json
import sys
from typing import Any

import torch
from torch.fx import GraphModule

from benchmarks.trace import device
from benchmarks.trace.card import CARDS, Card, lowered, template_shared_memory
from toolkit import Worker
from toolkit.training.torch import Tuner, dtype_of
from toolkit.training.torch.kernels import CappedAttention

_LENGTH, _SIZE = 8192, 256


def measure(card: Card, dtype: torch.dtype) -> list[int]:
    worker, attention = Worker(0, 1, 0, f"{device.NAME}:0"), CappedAttention(_SIZE**-0.5, 50.0)
    place, graphs = torch.device(worker.device), []

    def run_graph(graph: GraphModule, inputs: list[Any]) -> Any:
        graphs.append((graph, [*inputs]))
        return graph(*inputs)

    with device.pretending(worker, card.capability, run_graph):
        tuner = Tuner(place, dtype, lambda values: [[*values]])
        attention.tune(tuner, 2, 1, _SIZE)
        q, k, v = (tuner.random(1, heads, _LENGTH, _SIZE) for heads in (2, 1, 1))
        assert not any(tuner.trials.values()), tuner.trials
        graphs.clear()
        attention.over(_LENGTH, _LENGTH // 2, place)(q, k, v).sum().backward()
        found: list[int] = []
        for graph, inputs in graphs:
            with lowered(graph, inputs, card) as lowering:
                found += template_shared_memory(lowering, card)
    return found


if __name__ == "__main__":
    asked = {word: word.partition(":")[::2] for word in sys.argv[1:]}
    print(json.dumps({w: measure(CARDS[c], dtype_of(p or "bf16")) for w, (c, p) in asked.items()}))
