"""Checkpoints that are written while training goes on."""

import json
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.plugins.counter import Counter, CounterSettings
from tests.support import events
from toolkit import Run, UserError, Worker
from toolkit.runs.checkpoints import list_checkpoints
from toolkit.training.diagnosis import diagnose
from toolkit.training.loop import Loop
from toolkit.training.torch import storage
from toolkit.training.torch.distributed import process_group

ALONE = Worker(0, 1, 0, "cpu")


class InTheBackground(Counter):
    """Each write waits for the next step to begin, so none could end in the foreground."""

    error = None

    def begin_background_save(self, folder):
        weight, self.stepped = self.weight, threading.Event()

        def write(stepped=self.stepped):
            assert stepped.wait(60)
            (folder / "weight.json").write_text(json.dumps(weight))
            if self.error:
                raise self.error

        return write

    def backward(self, step, micro_batches):
        getattr(self, "stepped", threading.Event()).set()
        return super().backward(step, micro_batches)


class WithItsOwnSave(InTheBackground):
    def save(self, folder):
        super().save(folder)
        (folder / "thread").write_text(threading.current_thread().name)


def train(kind, **values):
    Path("run").mkdir()
    settings = CounterSettings(output_dir="run", max_steps=6, save_steps=2, **values)
    Loop(Run("counter", settings), ALONE, kind(settings), lambda: None).train()


def saved(name="weight.json"):
    return {c.step: (c.path / name).read_text() for c in list_checkpoints(Path("run"))}


def test_each_checkpoint_holds_its_own_step_though_training_went_on():
    train(InTheBackground)
    assert saved() == {step: str(sum(range(step * 8))) for step in (2, 4, 6)}
    assert [event["step"] for event in events("run", "checkpoint")] == [2, 4, 6]


def test_a_subclass_that_overrides_save_is_called_in_the_foreground():
    train(WithItsOwnSave)
    assert saved("thread") == dict.fromkeys((2, 4, 6), threading.current_thread().name)


def test_a_step_that_fails_does_not_take_the_checkpoint_before_it_along():
    with pytest.raises(UserError, match="Step 3 has loss nan"):
        train(InTheBackground, nan_at=3)
    assert list(saved()) == [2]


def test_a_write_that_fails_ends_the_run_and_leaves_no_checkpoint(monkeypatch):
    monkeypatch.setattr(InTheBackground, "error", OSError("the server is away"))
    with pytest.raises(OSError, match="the server is away"):
        train(InTheBackground)
    assert saved() == {}


@pytest.fixture
def trained():
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.tensor(-torch.inf))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    with process_group(ALONE, seed=0):
        yield storage.live_state(model, optimizer)


def test_torch_writes_the_state_as_it_was_when_the_save_began(trained):
    weight = trained["model"]["weight"]
    before = weight.clone()
    rest = storage.begin_writing_state(Path("saved"), trained, local_workers=1)
    weight += 1
    rest()
    dcp.load(trained, checkpoint_id="saved")
    assert torch.equal(weight, before)


def test_with_no_memory_for_a_copy_torch_writes_at_once(trained):
    assert storage.begin_writing_state(Path("saved"), trained, local_workers=2**60) is None
    assert Path("saved/.metadata").exists()


@pytest.mark.parametrize("part", ["weight", "exp_avg_sq"])
def test_state_that_overflowed_in_the_update_is_not_saved(trained, part):
    {**trained["model"], **trained["optimizer"]["weight"]}[part][1, 0] = torch.inf
    with pytest.raises(UserError, match="no longer finite"):
        storage.write_state(Path("saved"), trained)
    with pytest.raises(UserError, match="no longer finite"):
        storage.begin_writing_state(Path("saved"), trained, local_workers=1)
    assert not Path("saved").exists()


def test_torchs_own_error_for_too_little_memory_is_recognized():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**58)
    (finding,) = diagnose(failure.value, Path(), CounterSettings(micro_batch_size=2))
    assert finding.fix.startswith("Lower --micro-batch-size from 2 to 1")
