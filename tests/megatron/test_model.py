import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from tests.megatron.reference import FAMILIES, LLAMA3, by_our_names, ours_like, reference_model
from toolkit.plugins.registry import Registry
from toolkit.training.torch.kernels import attention, loss
from toolkit_megatron.engines.torch.model import Decoder
from toolkit_megatron.engines.torch.parallelize import build_mesh, parallelize
from toolkit_megatron.engines.torch.task import build_on_meta
from toolkit_megatron.families.architecture import Architecture
from toolkit_megatron.families.config import write_config

EXACT = {"rtol": 0, "atol": 1e-5}


def tokens(*shape):
    return torch.randint(384, shape, generator=torch.Generator().manual_seed(1))


LONG = 2 * attention.BLOCK + 30
NO_CAPS = {"attn_logit_softcapping": None, "final_logit_softcapping": None}


@pytest.mark.parametrize(
    ("family", "length", "changes"),
    [
        *(
            (family, 150, {"tie_word_embeddings": tied})
            for family in FAMILIES
            for tied in (False, True)
        ),
        ("llama", 24, {"rope_parameters": None, "num_key_value_heads": 4}),  # Llama 2.
        ("llama", LONG, {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("mistral", LONG, {"rope_parameters": LLAMA3}),
        ("mistral", 24, {"sliding_window": None}),
        ("qwen2", 24, {"use_sliding_window": False}),
        ("gemma2", 24, NO_CAPS),
        ("gemma2", 24, {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}),
        ("gemma2", 150, {"rope_parameters": LLAMA3}),
        ("gemma2", LONG, {}),
        ("gemma2", LONG, {"sliding_window": attention.BLOCK + 5}),
    ],
)
def test_logits_and_gradients_match_transformers(family, length, changes, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 384 * 11)
    theirs = reference_model(family, **changes)
    # SDPA is transformers' default and our kernel. Eager attention rounds 1e-5 away from it here.
    if family in ("llama", "qwen3"):
        theirs.set_attn_implementation("sdpa")
    ours, batch = ours_like(theirs), tokens(2, length + 1)
    inputs, labels = batch[:, :-1], batch[:, 1:]
    logits = theirs(inputs).logits
    assert_close(ours(inputs), logits, **EXACT)

    expected = cross_entropy(logits.flatten(0, 1), labels.flatten())
    actual = ours(inputs, labels) / labels.numel()
    assert_close(actual, expected, **EXACT)
    (expected + actual).backward()
    gradients = [{n: p.grad for n, p in by_our_names(m).items()} for m in (ours, theirs)]
    assert_close(*gradients, **EXACT)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"sliding_window": 8}),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("gemma3_text", {"rope_scaling": None}),
        ("gemma3_text", {"rope_local_base_freq": 1e6}),
        ("llama", {"rope_parameters": {"rope_theta": 500.0}}),
        ("llama", {"rope_parameters": {**LLAMA3, "high_freq_factor": 8.0}}),
        ("mistral", {"sliding_window": 8}),
        ("qwen2", {"max_window_layers": 2}),
        ("qwen3", {"rope_parameters": {"rope_theta": 500.0}}),
    ],
)
def test_that_comparison_would_notice_a_lost_cap_window_or_scaling(family, change):
    logits = [reference_model(family, **changes)(tokens(2, 150)).logits for changes in ({}, change)]
    assert (logits[0] - logits[1]).abs().max() > 0.05


@pytest.mark.parametrize(("family", "length"), [("llama", 40), ("gemma3_text", LONG)])
def test_masked_documents_give_the_logits_of_each_alone(family, length):
    theirs, batch = reference_model(family), tokens(2, length)
    rows = [[3, 1, length - 4], [length - 9, 9]]
    starts = [[sum(row[:n]) for n, size in enumerate(row) for _ in range(size)] for row in rows]
    alone = [
        torch.cat([theirs(document[None]).logits[0] for document in ids.split(row)])
        for ids, row in zip(batch, rows, strict=True)
    ]
    # Rotary angles are rounded by position, and transformers counts from each document's start.
    found = ours_like(theirs)(batch, starts=torch.tensor(starts))
    assert_close(found, torch.stack(alone), rtol=0, atol=1e-4)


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
        model, batch = Decoder(small.model_copy(update=sizes)), torch.zeros(1, 8192, dtype=int)
    with Allocations() as seen:
        with torch.autograd.graph.saved_tensors_hooks(store, lambda x: x):
            total = model(batch, batch)
        total.backward()
    assert seen.largest <= most
    assert sum(stored) < 8192 * 8192


@pytest.mark.parametrize(
    ("recipe", "count"),
    [("gemma2-9b", 9_241_705_984), ("llama3-8b", 8_030_261_248), ("qwen3-8b", 8_190_735_360)],
)
def test_each_full_model_has_the_weights_of_transformers(recipe, count):
    arch = Architecture(**Registry.discover().find(recipe).values)
    with torch.device("meta"):
        config = AutoConfig.for_model(**write_config(arch))
        models = Decoder(arch), AutoModelForCausalLM.from_config(config)
    ours, theirs = ([(n, tuple(p.shape)) for n, p in by_our_names(m).items()] for m in models)
    assert ours == theirs == list(arch.weight_shapes().items())
    assert sum(math.prod(shape) for _, shape in ours) == count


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
