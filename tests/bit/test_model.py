import numpy as np
import pytest
import torch

from tests.bit import reference
from tests.bit.support import random_bits, random_model, settings
from toolkit_bit.data.bits import encode
from toolkit_bit.engine.model import BitTransformer
from toolkit_bit.engine.sampler import Sampler


def test_the_full_model_has_the_launchers_parameters():
    with torch.device("meta"):
        model = BitTransformer(settings(profile=None))
    assert sum(parameter.numel() for parameter in model.parameters()) == 679_630_848


def test_the_plans_count_is_the_models_at_any_shape():
    model = random_model(num_layers=5, d_model=24, num_heads=3, dim_feedforward=50)
    assert sum(p.numel() for p in model.parameters()) == model.shape.parameter_count


def test_logits_equal_the_references():
    model, bits = random_model(dropout=0.5).eval(), random_bits(2, 50)
    expected = reference.logits(model.state_dict(), model.shape, bits, training=False)
    torch.testing.assert_close(model(bits), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_position_sees_its_own_bit_or_a_later_one(dtype):
    model, length = random_model().to(dtype), 40
    bits = random_bits(1, length).expand(length, -1)
    flipped = bits ^ torch.eye(length, dtype=torch.long)  # Row i has bit i flipped.
    changed = (model(flipped) != model(bits)).any(dim=-1)
    assert not changed.tril().any()
    assert changed.diagonal(1).all()


def test_the_cache_gives_the_logits_of_a_whole_pass():
    model, bits = random_model().eval(), random_bits(2, 60)
    for prompt in (0, 1, 23):
        cache = model.new_cache()
        stepped = torch.stack([model.predict(bits[:, :n], cache) for n in range(prompt, 60)], 1)
        torch.testing.assert_close(stepped, model(bits)[:, prompt:], rtol=0, atol=1e-5)


@pytest.mark.parametrize("prompt", [b"", b"ab", b"longer than the context"])
def test_past_its_context_the_sampler_goes_on_from_the_later_half(prompt):
    model = random_model(seq_length=58).eval()  # 6 whole bytes.
    sample = Sampler(model, prompt).take(12)
    prefix = encode(np.frombuffer(prompt, np.uint8))
    bits, start = torch.from_numpy(np.concatenate([prefix, sample.bits[0]])).long(), 0
    for at in range(len(prefix), len(bits), 9):
        start = at - 27 if at - start >= 54 else start
        logits = model(bits[None, start : at + 9])[0, -9:].detach().numpy()
        drawn = sample.log_odds[0, at - len(prefix) :][:9]
        assert drawn == pytest.approx(logits[:, 1] - logits[:, 0], abs=1e-4)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_bits_are_drawn_at_the_models_odds(temperature):
    sample = Sampler(random_model(num_layers=1), count=2000, temperature=temperature).take(1)
    expected = 1 / (1 + np.exp(-sample.log_odds / temperature))
    assert sample.bits.mean(axis=0) == pytest.approx(expected.mean(axis=0), abs=0.04)


def test_temperature_0_is_greedy_and_torchs_random_state_is_untouched():
    model = random_model().eval()
    before = torch.get_rng_state()
    sample = Sampler(model, temperature=0).take(4)
    assert (sample.bits == (sample.log_odds > 0)).all()
    assert torch.equal(torch.get_rng_state(), before)
