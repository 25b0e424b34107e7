from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

from toolkit.training.torch.kernels import CappedAttention, attention

CPU, EXACT = torch.device("cpu"), {"rtol": 0, "atol": 1e-5}
CASES = pytest.mark.parametrize(
    ("cap", "window"), [(2.0, 50), (2.0, None), (0.0, 290), (0.0, None)]
)


def inputs(length):
    torch.manual_seed(0)
    return [torch.randn(2, heads, length, 16, requires_grad=True) for heads in (4, 2, 2)]


def document_starts(length):
    """Two samples, whose documents end inside a block of the mask and on its edge."""
    starts = torch.zeros(2, length, dtype=torch.long)
    for row, start in ((0, 1), (0, 41), (0, 256), (1, 70), (1, 500)):
        starts[row, start:] = start
    return starts


def second_of_three(length):
    """A context-parallel rank's queries."""
    spans = [range(length // 6, length // 3), range(length - length // 3, length - length // 6)]
    return spans, [place for span in spans for place in span]


def by_the_formula(q, k, v, cap, window, starts=None):
    k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
    scores = 0.3 * q @ k.mT
    scores = cap * torch.tanh(scores / cap) if cap else scores
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril().triu(1 - (window or 10**6))
    if starts is not None:
        seen = seen & (starts[:, None, :, None] == starts[:, None, None, :])
    return scores.masked_fill(~seen, -torch.inf).softmax(dim=-1) @ v


@CASES
@pytest.mark.parametrize(("length", "compiled"), [(90, False), (530, False), (530, True)])
def test_the_plain_path_has_the_formula_s_output_and_gradients(length, compiled, cap, window):
    attend, qkv = CappedAttention(0.3, cap).over(length, window, CPU), inputs(length)
    if compiled:
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=False)
    outputs, upstream = (attend(*qkv), by_the_formula(*qkv, cap, window)), torch.randn_like(qkv[0])
    assert_close(*outputs, **EXACT)
    assert_close(*(torch.autograd.grad(out, qkv, upstream) for out in outputs), **EXACT)


@CASES
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_the_gpu_s_call_mask_and_cap_give_the_formula_s_output(cap, window):
    """Uncompiled and forward only, which is all that flex attention can do on a CPU."""
    qkv, mask = [x.detach() for x in inputs(300)], attention.block_mask(300, window or 300, CPU)
    flex = attention._flex(*qkv, mask, 0.3, cap, None)
    assert_close(flex, by_the_formula(*qkv, cap, window), **EXACT)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("length", "cap", "window"), [(90, 0.0, None), (900, 2.0, 300)])
@pytest.mark.parametrize("masked", [False, True])
def test_some_of_the_queries_get_their_rows_of_the_formula(length, cap, window, masked):
    (spans, places), (q, k, v) = second_of_three(length), inputs(length)
    starts = document_starts(length) if masked else None
    cuts = {"spans": spans, "starts": starts[:, places] if masked else None}
    expected = by_the_formula(q, k, v, cap, window, starts)[:, :, places]
    found = CappedAttention(0.3, cap).over(length, window, CPU, **cuts)(q[:, :, places], k, v)
    assert_close(found, expected, **EXACT)
    upstream = torch.randn_like(found)
    assert_close(*(torch.autograd.grad(x, (q, k, v), upstream) for x in (found, expected)), **EXACT)

    mask = attention.block_mask(length, window or length, CPU, **cuts)
    qkv = (x.detach() for x in (q[:, :, places], k, v))
    assert_close(attention._flex(*qkv, mask, 0.3, cap, None), expected, **EXACT)


@pytest.mark.parametrize("length", [90, 1536, 1700])
@pytest.mark.parametrize("window", [100, 600, 1700])
@pytest.mark.parametrize("masked", [False, True])
def test_their_block_mask_skips_no_visible_key_and_leaves_no_hidden_one_unmasked(
    length, window, masked
):
    """Uncompiled flex attention ignores the blocks, so the test above cannot show this."""
    spans, places = second_of_three(length)
    starts = document_starts(length)[:, places] if masked else None
    ours = attention.block_mask(length, window, CPU, spans, starts)
    theirs = create_block_mask(ours.mask_mod, 1 + masked, None, len(places), length, CPU)
    assert (ours.to_dense() >= theirs.to_dense()).all()
    assert_close(*((mask.full_kv_num_blocks, mask.full_kv_indices) for mask in (ours, theirs)))
    if len(spans[0]) % 128 == 0:  # No block of queries has both spans.
        assert torch.equal(ours.to_dense(), theirs.to_dense())


@pytest.mark.parametrize("length", [100, 128, 700, 1024])
@pytest.mark.parametrize("window", [1, 127, 128, 129, 255, 256, 257, 600])
def test_the_block_mask_is_the_one_that_torch_finds_by_testing_every_position(length, window):
    ours = attention.block_mask(length, min(window, length), CPU)
    theirs = create_block_mask(ours.mask_mod, None, None, length, length, CPU)
    tensors = partial(filter, torch.is_tensor)
    assert_close(*([*tensors(mask.as_tuple())] for mask in (ours, theirs)))


@pytest.mark.slow
@pytest.mark.thorough
def test_gemma2_s_attention_compiles_within_each_card_s_shared_memory(with_triton):
    found = with_triton("-m", "benchmarks.trace.shared_memory", "A100", "L4", "H100")
    limits = {"A100": 166_912, "L4": 101_376, "H100": 232_448}
    for card, limit in limits.items():
        forward, backward = found[card]
        assert 0 < forward <= limit, card
        assert 0 < backward <= limit, card
