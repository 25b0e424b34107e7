"""One job on the pretend device: `python -m benchmarks.trace.step JOB [SETTINGS_AS_JSON]`."""

import json
import sys
from collections import Counter
from typing import Any

from torch.fx import GraphModule

from benchmarks.trace import device
from benchmarks.trace.card import CARDS
from benchmarks.trace.counting import Counts
from benchmarks.trace.jobs import JOBS
from toolkit import Worker


def trace(job: str, count: bool = True, **changes: Any) -> dict[str, Any]:
    """Trains and evaluates. The counts are of a micro-batch in mid-step, and of a step's rest."""
    run, build = JOBS[job](**changes)
    settings, card = run.settings, CARDS["H100"]
    worker, counts = Worker(0, settings.world_size, 0, f"{device.NAME}:0"), Counts(card)
    counting, steps = False, []

    def run_graph(graph: GraphModule, inputs: list[Any]) -> Any:
        return counts.run_graph(graph, inputs, ledger) if counting else graph(*inputs)

    def step(passes: int) -> None:
        size = settings.micro_batch_size
        task.backward(1, [range(at * size, (at + 1) * size) for at in range(passes)])
        task.scale_gradients(1.0)
        task.update(1e-5)

    with device.pretending(worker, card.capability, run_graph) as ledger, counts.of_triton():
        task = build(worker)
        step(2)
        task.evaluate([range(settings.micro_batch_size)])
        ledger.peak, counting = ledger.live, count
        for passes in (2, 3) if count else (2,):
            counts.totals = Counter()
            with counts:
                step(passes)
            steps.append(counts.totals)
    each = steps[-1] - steps[0]
    return {
        "trials": task.tuner.trials,
        "passes": settings.global_batch_size
        // settings.micro_batch_size
        // settings.data_parallel_size,
        "micro_batch": each,
        "rest_of_step": steps[0] - each - each,
        "peak_bytes": ledger.peak,
    }


if __name__ == "__main__":
    found = trace(sys.argv[1], **json.loads(sys.argv[2] if sys.argv[2:] else "{}"))
    print(json.dumps(found))
