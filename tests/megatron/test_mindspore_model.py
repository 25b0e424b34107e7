"""The MindSpore model on one worker, against transformers."""

import os
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from tests.megatron.reference import reference_model
from toolkit_megatron.data.samples import IGNORED
from toolkit_megatron.families.config import read_config

pytestmark = pytest.mark.slow
# MindSpore sets variables. Other tests' commands would inherit them, and miss `tests/warm/`.
with patch.dict(os.environ):
    ms = pytest.importorskip("mindspore")

from toolkit_megatron.engines.mindspore import attention, loss, weights  # noqa: E402
from toolkit_megatron.engines.mindspore.collectives import Group  # noqa: E402
from toolkit_megatron.engines.mindspore.model import Gemma2  # noqa: E402
from toolkit_megatron.engines.mindspore.parallel import Stream, region  # noqa: E402

LENGTH = 24


@pytest.fixture(scope="module", autouse=True)
def _on_the_cpu():
    with patch.dict(os.environ):
        ms.set_device("CPU")
        ms.runtime.launch_blocking()
        yield


def largest_errors(theirs, dtype=ms.float32, recompute=False):
    """Of the mean loss and of its gradients, on a batch with a padded row."""
    arch = read_config(theirs.config.to_dict())
    ours, state = Gemma2(arch, Stream(Group(), False), dtype, recompute), theirs.model.state_dict()
    weights.fill(ours, arch, lambda name, shape, part: state[name][part].numpy())
    batch = torch.randint(384, (2, LENGTH + 1), generator=torch.Generator().manual_seed(1))
    inputs, labels = batch[:, :-1], batch[:, 1:].clone()
    labels[1, -5:] = IGNORED
    expected = cross_entropy(theirs(inputs).logits.flatten(0, 1), labels.flatten())
    expected.backward()

    names, parameters = zip(*ours.set_train().parameters_and_names(), strict=True)
    assert sorted(names) == sorted(state)
    count = int((labels != IGNORED).sum())
    mean = ms.value_and_grad(lambda *batch: ours(*batch) / count, None, parameters)
    actual, gradients = mean(*(ms.Tensor(x.numpy(), ms.int32) for x in (inputs, labels)))
    assert {gradient.dtype for gradient in gradients} == {ms.float32}
    errors = [
        gradient.asnumpy() - theirs.model.get_parameter(name).grad.numpy()
        for name, gradient in zip(names, gradients, strict=True)
    ]
    return abs(float(actual) - expected.item()), np.max([abs(error).max() for error in errors])


@pytest.mark.parametrize(
    ("block", "recompute", "changes"),
    [
        (LENGTH, False, {}),
        (LENGTH, False, {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        (10, True, {}),
        (5, False, {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}),
    ],
)
def test_loss_and_gradients_match_transformers(block, recompute, changes, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", block)
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 384 * 11)
    errors = largest_errors(reference_model(**changes), recompute=recompute)
    assert errors == pytest.approx((0, 0), abs=1e-5)


def test_half_precision_computes_with_fp32_weights_and_gradients():
    """In fp16, which the CPU has. bf16 on Ascend takes the same casts."""
    errors = largest_errors(reference_model(), ms.float16)
    assert 1e-5 < max(errors) < 1e-2


def test_scores_and_logits_are_only_ever_made_in_pieces(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 4)
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 384 * 11)
    shapes = {attention: set(), loss: set()}
    for module, seen in shapes.items():

        def spy(x, cap, seen=seen, soft_cap=module.soft_cap):
            seen.add(x.shape[-2:])
            return soft_cap(x, cap)

        monkeypatch.setattr(module, "soft_cap", spy)
    largest_errors(reference_model(num_hidden_layers=1))
    assert max(shapes[attention]) == (2 * 4, 4 + 7 - 1)  # Two heads' block, and its window.
    assert max(shapes[loss]) == (11, 384)


@pytest.mark.parametrize(("name", "axis"), [("up_proj.weight", 0), ("down_proj.weight", 1)])
def test_random_weights_do_not_depend_on_the_layout(name, axis):
    def drawn(seed, group):
        shape = (300, 90)
        return weights.random_weights(seed, 0.5)(name, shape, region(name, shape, group))

    whole = drawn(1, Group())
    parts = [drawn(1, Group("", rank, 3)) for rank in range(3)]
    assert np.array_equal(np.concatenate(parts, axis), whole)
    assert whole.std() == pytest.approx(0.5, rel=0.02)
    assert len(np.unique(whole, axis=0)) == 300
    assert not np.array_equal(drawn(2, Group()), whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_region_of_a_stored_weight_is_read_exactly(dtype):
    stored = torch.randn(6, 8).to(dtype)
    save_file({"key": stored}, "file")
    read = weights.stored_weights({"name": ("file", "key")})
    values = read("name", stored.shape, (slice(2, 5), slice(4, 8)))
    assert np.array_equal(values, stored[2:5, 4:8].float().numpy())
