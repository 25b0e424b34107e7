"""One rank of `test_reversible.py`: the real task under FSDP2, against plain autograd.

python -m tests.bit.sharded RANK WORLD_SIZE FOLDER
"""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from tests.bit import reference
from tests.bit.support import random_model
from toolkit import Run, Worker
from toolkit_bit.data.corpus import prepare_corpus
from toolkit_bit.engine.task import BitTask


def compare(worker, precision):
    values = {"num_layers": 24, "seq_length": 40, "dropout": 0.2, "precision": precision}
    model = random_model(**values)
    shape, weights = model.shape, copy.deepcopy(model.state_dict())
    run = Run("bit-transformer", shape, prepared=prepare_corpus(Run("bit", shape), print))
    task = BitTask(run, worker, model)

    outputs, alive, gathered = [], [], []

    def after_layer(_layer, _inputs, streams):
        outputs.extend(StorageWeakRef(stream.untyped_storage()) for stream in streams)
        alive.append(sum(not output.expired() for output in outputs))

    def in_branch(*_):
        whole = [type(layer.attention.qkv.weight) is torch.nn.Parameter for layer in model.layers]
        gathered.append(sum(whole))

    for layer in model.layers:
        layer.register_forward_hook(after_layer)
        layer.attention.register_forward_hook(in_branch)

    micro_batches = [[4 * worker.rank, 4 * worker.rank + 1], [4 * worker.rank + 2]]
    torch.manual_seed(worker.rank)
    task.accumulate(micro_batches, training=True)
    ours = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}

    batches = [torch.from_numpy(task.samples.batch(m, True)[0]).long() for m in micro_batches]
    exact, plain = (
        reference.gradients(weights, shape, batches, worker.rank, dtype)
        for dtype in (torch.float32, task.dtype)
    )
    for gradient in (*exact.values(), *plain.values()):
        dist.all_reduce(gradient)
    return {
        "worst": reference.worst_error(ours, exact),
        "ours": reference.overall_error(ours, exact),
        "plain": reference.overall_error(plain, exact),
        "streams_alive": max(alive),
        "layers_gathered": max(gathered),
    }


if __name__ == "__main__":
    rank, world_size, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    store = dist.FileStore(str(folder / "store"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    results = {p: compare(Worker(rank, world_size, rank, "cpu"), p) for p in ("fp32", "bf16")}
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
