"""A tuned path is used only where it has run and agreed, on every worker."""

from pathlib import Path

import pytest
import torch

from tests.support import events, series, toolkit
from toolkit.training.torch import Tuner


class WrongBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, grad: grad)


class Unsupported(WrongBackward):
    backward = staticmethod(lambda ctx, grad: {}["no kernel for this card"])


def alone(dtype=torch.float32):
    return Tuner(torch.device("cpu"), dtype, lambda values: [[*values]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tuned", "reason"),
    [
        (lambda x: (torch.pi / 2 - x.float()).cos().to(x.dtype), None),
        (lambda x: x.sin() * 1.2, "its output 0 differs from the plain path's by 20"),
        (lambda x: x.sin() * torch.nan, "by nan"),
        (lambda x: x.sin()[1:], "has another shape"),
        (lambda x: x.sin().detach(), "its gradient 0 is missing"),
        (WrongBackward.apply, "its gradient 0 differs"),
        (Unsupported.apply, "KeyError: 'no kernel for this card'"),
    ],
)
def test_a_path_that_fails_forward_or_backward_is_turned_down_and_named(tuned, reason, dtype):
    tuner = alone(dtype)
    assert tuner.passes("a sine", torch.sin, tuned, tuner.random(50, 20)) == (reason is None)
    (finding,) = tuner.findings()
    assert finding.severity == ("warning" if reason else "info")
    assert "a sine" in finding.message
    assert (reason or "in use") in finding.message


def test_a_trial_with_nothing_finite_to_compare_does_not_pass():
    tuner = alone()
    assert not tuner.passes("NaN", torch.sin, torch.sin, torch.full((9,), torch.nan))


def test_a_trial_leaves_no_gradient_and_draws_none_of_the_run_s_random_numbers():
    tuner, layer = alone(), torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
    before = torch.get_rng_state()
    assert tuner.passes("dropout", layer, layer, tuner.random(9, 4), parameters=layer.parameters())
    assert torch.equal(torch.get_rng_state(), before)
    assert [parameter.grad for parameter in layer.parameters()] == [None, None]


# The compiled graph has a collective, in which rank 0 would wait for ever.
RANK_1_CANNOT_COMPILE = """
    @hookimpl(wrapper=True)
    def build_task(worker):
        import torch
        from torch.distributed import _functional_collectives as collectives

        def summed(x):
            return collectives.all_reduce(x, "sum", torch.distributed.group.WORLD) * 2

        def backend(graph, inputs):
            assert worker.rank == 0, "the cache's disk is full"
            return graph

        task = yield
        x = task.tuner.random(4).detach()
        assert not task.tuner.passes("sums", summed, torch.compile(summed, backend=backend), x)
        assert not task.tuner.passes("signs", torch.abs, torch.neg if worker.rank else torch.abs, x)
        # The subgroups of a mesh wait as long as the world does.
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2, 1))
        group = mesh.get_group(1)._get_backend(torch.device("cpu"))
        assert group.options._timeout.days == 14
        return task
"""


@pytest.mark.slow
def test_when_one_rank_fails_all_take_the_plain_path_and_the_run_says_so_before_step_1(plugin):
    plugin("bigram")
    plugin("fault", RANK_1_CANNOT_COMPILE)
    said = toolkit("recipe", "bigram", "--nproc", 2, "--output-dir", "run").output
    for name in ("sums", "signs"):
        assert f"The run goes on without {name}: it failed on rank 1, whose log says why." in said
    assert [event["step"] for event in events("run", "finding")] == [0, 0]
    assert "the cache's disk is full" in Path("run/logs/rank-1.log").read_text()
    assert max(series("run", "loss")) == 4


@pytest.mark.slow
def test_doctor_names_each_check_that_fails():
    """tests/gpu has the ones that pass."""
    said = toolkit("doctor", "--test", env={"CXX": "false"}, expect=1).output
    assert said.count("FAILED") == 2
