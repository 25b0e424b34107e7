"""Parameter groups with learning rates of their own, against torch's `LambdaLR`."""

from pathlib import Path

import pytest
import torch

from tests.plugins import bigram
from toolkit import Run, Worker
from toolkit.settings.schedule import learning_rate
from toolkit.training.torch.distributed import process_group

ALONE = Worker(0, 1, 0, "cpu")
SETTINGS = bigram.BigramSettings(
    precision="fp32", device="cpu", learning_rate=0.02, max_steps=5, lr_warmup_fraction=0.4
)


@pytest.fixture(autouse=True)
def _alone():
    with process_group(ALONE, 0):
        yield


def task_with(first, second, **defaults):
    class Grouped(bigram.Bigram):
        def build_optimizer(self):
            layers = {self.model[0]: first, self.model[2]: second}
            groups = [{"params": [*layer.parameters()], **own} for layer, own in layers.items()]
            return torch.optim.AdamW(groups, **defaults)

    torch.manual_seed(0)
    return Grouped(Run("bigram", SETTINGS), ALONE, bigram.make_model())


def train(task, steps):
    for step in steps:
        task.backward(step, [range(8)])
        task.update(learning_rate(SETTINGS, step))
        yield [group["lr"] for group in task.optimizer.param_groups]


@pytest.mark.parametrize(
    ("first", "second", "defaults", "peaks"),
    [
        ({}, {"lr": 0.3}, {"lr": 0.02}, (0.02, 0.3)),
        ({}, {"lr": 0.3}, {}, (0.02, 0.3)),
        ({"lr": 1e-3}, {"lr": 0.0}, {}, (1e-3, 0.0)),
        ({"lr": 0.5}, {"lr": 0.3}, {"lr": 0.5}, (0.5, 0.3)),
        ({}, {}, {}, (0.02, 0.02)),
        ({"lr": 0.0}, {"lr": 0.0}, {}, (0.02, 0.02)),
    ],
    ids=[
        "one has its own",
        "no default",
        "as torch's default",
        "as the default",
        "none has",
        "placeholders",
    ],
)
def test_the_schedule_scales_each_group_s_own_rate(first, second, defaults, peaks):
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": peak} for peak in peaks])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: learning_rate(SETTINGS, done + 1) / 0.02
    )
    for rates in train(task_with(first, second, **defaults), range(1, 5)):
        assert rates == pytest.approx(schedule.get_last_lr())
        optimizer.step()
        schedule.step()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("own_format", [False, True], ids=["ours", "with the groups in it"])
def test_a_resume_scales_the_same_peaks(own_format):
    unbroken, resumed = task_with({}, {"lr": 0.3}), task_with({}, {"lr": 0.3})
    list(train(unbroken, [1]))
    if own_format:
        resumed.optimizer.load_state_dict(unbroken.optimizer.state_dict())
    else:
        unbroken.save(Path("checkpoint"))
        resumed.load(Path("checkpoint"))
    assert [*train(resumed, [2, 3])] == [*train(unbroken, [2, 3])]
