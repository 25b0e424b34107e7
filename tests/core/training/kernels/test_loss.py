import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from toolkit.training.torch import ChunkedLoss, Tuner
from toolkit.training.torch.kernels import loss
from toolkit.training.torch.tuning import relative_error


def problem(rows, words, std):
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(rows, 16) * std, torch.randn(words, 16), torch.randn(words)
    labels = torch.randint(words, (rows,))
    labels[::4] = -100
    return [x.requires_grad_() for x in (hidden, weight, bias)], labels


def by_the_formula(hidden, weight, bias, labels, cap, scale):
    logits = scale * (hidden @ weight.T + bias)
    return cross_entropy(cap * torch.tanh(logits / cap) if cap else logits, labels, reduction="sum")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("cap", "scale"), [(0.0, 1.0), (30.0, 0.5), (200.0, 1.0)])
def test_loss_and_gradients_are_the_formula_s_on_huge_logits(fused, cap, scale, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 384 * 7)
    (hidden, weight, bias), labels = problem(20, 384, std=10)
    ours = ChunkedLoss(cap, scale=scale)
    ours._fused = (loss._statistics, loss._to_gradient) if fused else None
    totals = (
        ours(hidden, weight, labels, bias),
        by_the_formula(hidden, weight, bias, labels, cap, scale),
    )
    assert_close(*totals)
    grads = (torch.autograd.grad(total / 15, [hidden, weight, bias]) for total in totals)
    assert_close(*grads, rtol=0, atol=1e-5)


def test_in_fp16_rare_words_keep_their_gradient_and_a_large_sum_awaits_the_loss_scale():
    (hidden, weight, _), labels = problem(600, 20_000, std=0.3)
    hidden.data[:, 0], weight.data[:, 0] = 300, 0  # The head's summed gradient exceeds 65,504.
    labels[labels >= 0], bias = 7, torch.full((20_000,), -6.0).index_fill(0, torch.tensor(0), 6.0)
    narrow = [x.detach().half().requires_grad_() for x in (hidden, weight)]
    (ChunkedLoss()(*narrow, labels, bias.half()) / 4).backward()
    (by_the_formula(hidden, weight, bias, labels, 0, 1) / 4).backward()
    assert weight.grad.abs().max() * 4 > 65_504
    for rows in (slice(None), slice(100, None)):
        assert relative_error(narrow[1].grad[rows], weight.grad[rows]) < 0.005


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_a_cpu_s_ways_with_a_large_head_give_the_formula_s_gradients(dtype, tolerance, monkeypatch):
    for name, value in {"CHUNK_LOGITS": 1 << 18, "_SLAB_ELEMENTS": 1 << 16}.items():
        monkeypatch.setattr(loss, name, value)
    monkeypatch.setattr(loss, "_has_avx512", lambda: True)
    (hidden, weight, _), labels = problem(20, 40_000, std=0.5)
    ours, tuner = ChunkedLoss(5.0), Tuner(torch.device("cpu"), dtype, lambda values: [[*values]])
    ours.tune(tuner, len(weight), compiled=False)
    assert [*tuner.trials.values()] == [None] * (dtype == torch.float32)
    inputs = [x.detach().to(dtype).requires_grad_() for x in (hidden, weight)]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    totals = ours(*inputs, labels), by_the_formula(*exact, 0, labels, 5.0, 1)
    sum(totals).backward()
    for found, expected in (
        totals,
        *((a.grad, b.grad) for a, b in zip(inputs, exact, strict=True)),
    ):
        assert relative_error(found, expected) < tolerance
