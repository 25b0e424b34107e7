import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Gemma2Config, Gemma2ForCausalLM

from tests.megatron.reference import ours_like, reference_model
from toolkit.plugins.registry import Registry
from toolkit.training.torch.kernels import attention, loss
from toolkit_megatron.engines.torch.model import Gemma2
from toolkit_megatron.engines.torch.parallelize import build_mesh, parallelize
from toolkit_megatron.engines.torch.task import build_on_meta
from toolkit_megatron.weights.architecture import Architecture

EXACT = {"rtol": 0, "atol": 1e-5}


def tokens(*shape):
    return torch.randint(384, shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("length", "changes"),
    [
        (24, {}),
        (24, {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        (24, {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}),
        (2 * attention.BLOCK + 30, {}),
        (2 * attention.BLOCK + 30, {"sliding_window": attention.BLOCK + 5}),
    ],
)
def test_logits_and_gradients_match_transformers(length, changes, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 384 * 11)
    theirs = reference_model(**changes)
    ours, batch = ours_like(theirs), tokens(2, length + 1)
    inputs, labels = batch[:, :-1], batch[:, 1:]
    logits = theirs(inputs).logits
    assert_close(ours(inputs), logits, **EXACT)

    expected = cross_entropy(logits.flatten(0, 1), labels.flatten())
    actual = ours(inputs, labels) / labels.numel()
    assert_close(actual, expected, **EXACT)
    (expected + actual).backward()
    gradients = [{n: p.grad for n, p in m.named_parameters()} for m in (ours, theirs.model)]
    assert_close(*gradients, **EXACT)


@pytest.mark.parametrize(
    "change",
    [
        {"attn_logit_softcapping": None},
        {"final_logit_softcapping": None},
        {"sliding_window": 8},
        {"layer_types": ["full_attention", "sliding_attention", "full_attention"]},
    ],
)
def test_that_comparison_would_notice_a_lost_cap_or_a_wrong_window(change):
    logits = [reference_model(**changes)(tokens(2, 24)).logits for changes in ({}, change)]
    assert (logits[0] - logits[1]).abs().max() > 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padded_rows_are_finite_and_change_nothing(dtype):
    model, batch = ours_like(reference_model()).to(dtype), tokens(1, 11)

    def loss_and_gradient(inputs, labels):
        total = model(inputs, labels)
        return total, torch.autograd.grad(total, model.embed_tokens.weight)[0].float()

    # Row 0 is padded by more than the window, and row 1 is nothing but padding.
    inputs, labels = torch.zeros(2, 30, dtype=torch.long), torch.full((2, 30), -100)
    inputs[0, :10], labels[0, :10] = batch[0, :-1], batch[0, 1:]
    padded = loss_and_gradient(inputs, labels)
    assert all(value.isfinite().all() for value in padded)
    if dtype == torch.float32:
        assert_close(padded, loss_and_gradient(batch[:, :-1], batch[:, 1:]), rtol=1e-5, atol=1e-5)


def test_the_chunked_loss_keeps_the_cap_on_huge_logits(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 384 * 7)
    monkeypatch.setattr(loss, "_CACHED_LOGITS", 384 * 2)
    torch.manual_seed(0)
    hidden = (torch.randn(2, 9, 16) * 10).requires_grad_()
    weight, labels = torch.randn(384, 16).requires_grad_(), tokens(2, 9)
    labels[1, 4:] = -100
    logits = (hidden @ weight.T).flatten(0, 1)
    assert logits.max() > 100
    plain = cross_entropy(30 * torch.tanh(logits / 30), labels.flatten())
    chunked = loss.ChunkedLoss(30.0)(hidden, weight, labels) / (labels != -100).sum()
    assert_close(chunked, plain, **EXACT)
    assert_close(*(torch.autograd.grad(x, [hidden, weight]) for x in (chunked, plain)), **EXACT)


def test_a_pass_makes_one_tensor_of_the_embedding_s_size_and_passes_add_up():
    theirs, batch, made = reference_model(), tokens(2, 13) % 5, set()  # Each id comes many times.
    ours = ours_like(theirs)
    weight = ours.embed_tokens.weight

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.shape == weight.shape:
                made.add(result.data_ptr())
            return result

    with Watch():
        ours(batch[:1, :-1], batch[:1, 1:]).backward()
    assert len(made - {weight.data_ptr()}) == 1
    ours(batch[1:, :-1], batch[1:, 1:]).backward()
    cross_entropy(theirs(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
    assert_close(weight.grad / 24, theirs.model.embed_tokens.weight.grad, **EXACT)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(
    ("vocabulary", "most"), [(384, 8192 * 8192 / 2), (256_000, 8192 * 256_000 / 32)]
)
def test_at_full_length_neither_all_scores_nor_all_logits_are_held(vocabulary, most, monkeypatch):
    monkeypatch.setattr(loss, "GPU_CHUNK_LOGITS", loss.CHUNK_LOGITS)  # Meta stands for a CPU.
    small = ours_like(reference_model()).arch
    sizes = {"vocab_size": vocabulary, "interleave_sliding_window": 4096, "num_layers": 2}
    stored = []

    def store(tensor):
        stored.append(tensor.numel())
        return tensor

    with torch.device("meta"):
        model, batch = Gemma2(small.model_copy(update=sizes)), torch.zeros(1, 8192, dtype=int)
    with Allocations() as seen:
        with torch.autograd.graph.saved_tensors_hooks(store, lambda x: x):
            total = model(batch, batch)
        total.backward()
    assert seen.largest <= most
    assert sum(stored) < 8192 * 8192


def test_the_full_model_has_the_weights_of_transformers_gemma2_9b():
    arch = Architecture(**Registry.discover().find("gemma2-9b").values)
    with torch.device("meta"):
        models = Gemma2(arch), Gemma2ForCausalLM(Gemma2Config(**arch.to_config())).model
    ours, theirs = ([(n, tuple(p.shape)) for n, p in m.named_parameters()] for m in models)
    assert ours == theirs == list(arch.weight_shapes().items())
    assert sum(math.prod(shape) for _, shape in ours) == 9_241_705_984


def test_what_a_plugin_froze_stays_frozen_under_tensor_parallelism():
    recipe = Registry.discover().find("gemma2-9b")
    settings = recipe.settings(**{**recipe.values, "num_layers": 1, "device": "cpu"})
    model = build_on_meta(settings).requires_grad_(False)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    try:
        parallelize(model, settings, build_mesh(settings), MixedPrecisionPolicy())
    finally:
        dist.destroy_process_group()
    assert [name for name, p in model.named_parameters() if p.requires_grad] == []
