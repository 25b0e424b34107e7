"""fp16 against fp32, on a third party's task."""

import json
from pathlib import Path

import pytest
import torch

from tests.plugins import bigram
from tests.support import series, toolkit
from toolkit import Run, UserError, Worker
from toolkit.training.torch import loss_scale
from toolkit.training.torch.distributed import process_group

ALONE = Worker(0, 1, 0, "cpu")
# Far too high a start, and a scale that doubles every third step.
IMPATIENT = """
    from toolkit.training.torch import loss_scale
    loss_scale.GROWTH_STEPS = 3
    loss_scale.LossScale.__init__.__defaults__ = (2.0**20, 0)

    @hookimpl
    def preflight(): ...
"""


@pytest.fixture
def make():
    def make(precision, kind=bigram.Bigram):
        torch.manual_seed(0)
        run = Run("bigram", bigram.BigramSettings(precision=precision, device="cpu"))
        return kind(run, ALONE, bigram.make_model(dropout=0.3))

    with process_group(ALONE, 0):
        yield make


def gradient(task):
    task.backward(1, [range(4), range(4, 8)])
    return task.model[0].weight.grad.full_tensor()


def test_gradients_too_small_for_fp16_survive(make):
    class Faint(bigram.Bigram):
        def loss(self, samples, training):
            loss = super().loss(samples, training)
            return bigram.Loss(loss.total * 1e-8, loss.targets, loss.tokens)

    exact, scaled, unscaled = (make(precision, Faint) for precision in ("fp32", "fp16", "fp16"))
    scaled._loss_scale.value, unscaled._loss_scale.value = 2.0**20, 1.0
    assert not gradient(unscaled).any()
    torch.testing.assert_close(gradient(scaled) * 1e8, gradient(exact) * 1e8, rtol=0, atol=0.01)


def test_a_step_that_overflows_is_run_again_with_the_same_dropout_and_is_not_skipped(make):
    task = make("fp16")
    task._loss_scale.value = 2.0**24
    torch.testing.assert_close(gradient(task), gradient(make("fp32")), rtol=0, atol=0.01)
    assert 2**8 < task.metrics("metrics", 0)["loss_scale"] < 2**16


def test_a_forward_pass_that_overflows_is_not_tried_again(make):
    task = make("fp16")
    task.model[0].weight.data.fill_(1e6)
    assert not gradient(task).isfinite().all()
    assert task._loss_scale == loss_scale.LossScale()


def test_a_task_that_calls_backward_itself_without_the_scale_is_refused(make):
    class Own(bigram.Bigram):
        def accumulate(self, micro_batches, training):
            self.loss(micro_batches[0], training).total.backward()

    with pytest.raises(UserError, match="does not scale its loss"):
        gradient(make("fp16", Own))


@pytest.mark.slow
def test_the_scale_is_part_of_the_checkpoint_and_two_workers_resume_bit_for_bit(plugin):
    plugin("bigram")
    plugin("impatient", IMPATIENT)
    job = ["recipe", "bigram", "--nproc", 2, "--precision", "fp16", "--max-steps", 12]
    toolkit(*job, "--save-steps", 5, "--output-dir", "whole")
    checkpoint = Path("whole/checkpoints/step-000005")
    toolkit(*job, "--resume-from-checkpoint", checkpoint, "--output-dir", "resumed")
    scales = series("whole", "loss_scale")
    assert len({*scales.values()}) > 1
    assert json.loads((checkpoint / loss_scale.FILE).read_text())["value"] == scales[5] < 2**20
    for field in ("loss", "grad_norm", "loss_scale"):
        assert series("resumed", field) == dict([*series("whole", field).items()][5:])


def test_a_task_with_no_loss_scaling_refuses_fp16(plugin):
    plugin("counter")
    said = toolkit("recipe", "counter", "--precision", "fp16", expect=1).output
    assert "counter has no loss scaling" in said
