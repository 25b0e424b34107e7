"""The loop and `TorchTask`, against a plain single-process loop that never splits a batch."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from tests.plugins import bigram
from tests.support import series, toolkit
from toolkit.training.loop import split_batch

BIGRAM = ["recipe", "bigram", "--output-dir", "run"]


@given(st.integers(0, 40), st.integers(1, 5), st.integers(1, 5))
def test_ranks_share_out_every_sample_once_in_equally_many_micro_batches(count, size, ranks):
    shares = [split_batch(range(count), size, rank, ranks) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    assert all(len(batch) <= size for share in shares for batch in share)
    assert sorted(s for share in shares for batch in share for s in batch) == list(range(count))


def plain_loop():
    torch.manual_seed(0)
    model = bigram.make_model()
    groups = [
        {"params": [model[0].weight, model[2].weight], "weight_decay": 0.1},
        {"params": [model[2].bias], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.05)
    losses, norms, tokens = {}, {}, {}
    for step in range(1, 5):
        inputs, labels = bigram.pairs(bigram.batch_of(step))
        loss = cross_entropy(model(inputs), labels)
        loss.backward()
        norms[step] = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item()
        losses[step], tokens[step] = loss.item(), len(inputs)
        optimizer.step()
        optimizer.zero_grad()
    inputs, labels = bigram.pairs(range(bigram.TRAIN, bigram.TRAIN + bigram.HELD_OUT))
    return losses, norms, tokens, cross_entropy(model(inputs), labels).item(), model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 8), (1, 2), (2, 4)])
def test_loss_norm_clipping_and_evaluation_do_not_depend_on_the_split(plugin, ranks, micro_batch):
    """Examples differ in length, every other batch is short, and 5 are held out among 2 ranks."""
    plugin("bigram")
    toolkit(*BIGRAM, "--nproc", ranks, "--micro-batch-size", micro_batch)
    losses, norms, tokens, held_out, weights = plain_loop()
    assert min(norms.values()) > 0.3, "the test must clip"
    assert series("run", "loss") == pytest.approx(losses, abs=1e-5)
    assert series("run", "grad_norm") == pytest.approx(norms, abs=1e-5)
    assert series("run", "tokens") == tokens
    assert series("run", "loss", "eval")[4] == pytest.approx(held_out, abs=1e-5)
    final = load_file("run/final/model.safetensors")
    torch.testing.assert_close(final, dict(weights), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_updates_too_small_for_bf16_reach_the_fp32_masters(plugin):
    plugin("bigram")
    toolkit(*BIGRAM, "--precision", "bf16", "--learning-rate", 1e-6, "--max-steps", 1)
    torch.manual_seed(0)
    before = bigram.make_model()[2].bias
    after = load_file("run/final/model.safetensors")["2.bias"]
    assert torch.equal((before + 1e-6).bfloat16(), before.bfloat16())
    # Adam's first step moves every weight by the learning rate.
    torch.testing.assert_close((after - before).abs(), torch.full((16,), 1e-6), rtol=0.05, atol=0)


@pytest.mark.slow
def test_resume_is_exact_with_dropout_and_a_parameter_that_gets_no_gradient(plugin):
    plugin("bigram")
    flags = ["--dropout", 0.5, "--save-steps", 3, "--max-steps", 5]
    toolkit(*BIGRAM, *flags)
    resume = ["--resume-from-checkpoint", "run/checkpoints/step-000003", "--output-dir", "again"]
    toolkit(*BIGRAM, *flags, *resume)
    assert series("again", "loss") == {s: x for s, x in series("run", "loss").items() if s > 3}
    weights = [Path(name, "final/model.safetensors").read_bytes() for name in ("run", "again")]
    assert weights[0] == weights[1]
