"""What needs no run: the collective's device, and which of a Trainer's saves are whole."""

import os
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace as Fake

import pytest

from tests.script.support import written
from tests.script.test_plan import plan
from toolkit_script import channel, planning


@pytest.mark.parametrize(
    ("backends", "used", "device"),
    [
        ("cuda:nccl", 0, "cuda"),
        ("cuda:nccl", 1, "cuda:1"),  # The script never called set_device.
        ("cpu:gloo,cuda:nccl", 1, "cpu"),
    ],
)
def test_the_ranks_agree_on_a_device_that_their_backend_takes(monkeypatch, backends, used, device):
    reduced = []
    cuda = Fake(
        memory_allocated=lambda at=0: at == used, current_device=lambda: 0, device_count=lambda: 2
    )
    torch = Fake(cuda=cuda, tensor=lambda value, device: Fake(device=device, item=lambda: value))
    dist = Fake(
        is_available=lambda: True,
        is_initialized=lambda: True,
        get_world_size=lambda: 2,
        get_rank=lambda: 1,
        get_backend_config=lambda: backends,
        all_reduce=reduced.append,
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch)
        patch.setitem(sys.modules, "torch.distributed", dist)
        assert (channel.any_rank(True), channel.rank()) == (True, 1)
    assert [tensor.device for tensor in reduced] == [device]


@pytest.mark.parametrize(
    ("ranks_done", "state_time", "stays"), [(2, 200, True), (1, 200, False), (2, 50, False)]
)
def test_only_a_half_written_save_is_renamed(ranks_done, state_time, stays):
    run = plan(written(""), nproc=2, output_dir="run").run
    saved, note = Path("checkpoint-4").absolute(), run.folder / channel.HOME / channel.SAVING
    saved.mkdir()
    for rank in range(ranks_done):
        zipfile.ZipFile(saved / f"rng_state_{rank}.pth", "w").close()
    (saved / "trainer_state.json").write_text("{}")
    os.utime(saved / "trainer_state.json", (state_time, state_time))
    note.parent.mkdir(parents=True)
    note.write_text(str(saved))
    os.utime(note, (100, 100))
    planning.prepare(run, print)
    assert saved.exists() == stays
