"""What the host spends on a micro-batch of Gemma2-9B at TP8, whatever the device.

The tensors are real, on the CPU and too small to matter, and the collectives are fake.
"""

import json
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from toolkit import Run, Worker
from toolkit.training.torch.kernels import CappedAttention
from toolkit_megatron.engines.torch import model, rehearsal, task
from toolkit_megatron.settings import PretrainSettings, load_recipe

_TINY = {"hidden_size": 16, "ffn_hidden_size": 16, "kv_channels": 2, "vocab_size": 16}


def _seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=6))


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    values = {**load_recipe("gemma2-9b").values, **_TINY, "seq_length": 16, "device": "cpu"}
    values["reshard_each_pass"] = False
    run = Run("gemma2-9b", PretrainSettings(**values, torch_compile=True), prepared={"corpus": []})
    run = replace(run, prepared=rehearsal.stand_in(run, lambda _: None))
    # Fake collectives leave their outputs unwritten, so no trial could agree.
    with patch("toolkit.training.torch.tuning.relative_error", lambda *_: 0.0):
        job = task.PretrainTask(run, Worker(0, 8, 0, "cpu"), task.build_on_meta(run.settings))
    assert not any(job.tuner.trials.values()), job.tuner.trials

    def step(passes: int) -> None:
        job.backward(1, [range(1)] * passes)
        job.model.zero_grad()

    ours = (_seconds(lambda: step(6)) - _seconds(lambda: step(2))) / 4
    # In the plain model, attention and a norm are one operation each, as on a GPU.
    patch.object(CappedAttention, "over", lambda *_, **__: rehearsal.FlexAttention.apply).start()
    patch.object(torch.nn.functional, "rms_norm", lambda x, _, gain, eps: x * gain).start()
    plain, ids = model.Decoder(run.settings), torch.zeros(1, 16, dtype=torch.long)
    print(json.dumps([ours, _seconds(lambda: plain(ids, ids).backward())]))


if __name__ == "__main__":
    main()
