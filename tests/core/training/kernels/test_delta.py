import pytest
import torch
from torch.testing import assert_close
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from tests.support import ROOT
from toolkit.training.torch.kernels import delta
from toolkit_sft.engine.linear_attention import torch_version


@pytest.mark.parametrize("rule", [delta.delta_rule, delta.batched_delta_rule])
@pytest.mark.parametrize(("length", "continues"), [(150, False), (150, True), (20, True)])
def test_the_chunked_delta_rule_equals_the_recurrence(rule, length, continues):
    torch.manual_seed(0)
    q, k = torch.randn(2, 2, length, 2, 8, requires_grad=True)
    v = torch.randn(2, length, 4, 6, requires_grad=True)  # Two value heads for each key head.
    g, beta = torch.rand(2, 2, length, 4)
    g = g * torch.tensor([-0.01, -0.3, -3, -30])  # From a long memory to none.
    inputs = q, k, v, g.requires_grad_(), beta.requires_grad_()
    state = torch.randn(2, 4, 8, 6, requires_grad=True) if continues else None
    repeated = (x.repeat_interleave(2, dim=2) for x in (q, k))
    recurrence = torch_version(torch_recurrent_gated_delta_rule)
    assert recurrence.__code__.co_filename.endswith("modeling_qwen3_5.py"), "and so never fla's"
    options = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}
    theirs = recurrence(*repeated, v, g, beta, initial_state=state, **options)
    ours, inputs = rule(*inputs, state), (*inputs, state) if continues else inputs
    upstream = [*map(torch.randn_like, ours)]
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (ours, theirs)))


@pytest.mark.slow
def test_our_calls_of_fla_s_kernels_match_the_plain_path_in_triton_s_interpreter(with_triton):
    script = ROOT / "tests/core/training/kernels/interpreted_fla.py"
    errors = with_triton(str(script), TRITON_INTERPRET="1", FLA_CACHE_RESULTS="0")
    assert len(errors) == 4, "the output, and three gradients"
    assert max(errors) < 1e-5
