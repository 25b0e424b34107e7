"""Each fast path against the plain one, for loss and gradients."""

import math
from contextlib import contextmanager, nullcontext

import numpy as np
import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

from tests.sft import one_step as harness
from tests.sft import reference, tiny
from tests.sft.one_step import ALONE, build_task, one_step
from toolkit import UserError
from toolkit.training.torch.distributed import process_group
from toolkit.training.torch.kernels import swiglu
from toolkit_sft.engine import task as task_module
from toolkit_sft.engine.fast import dropout, lora
from toolkit_sft.engine.fast.lora import project
from toolkit_sft.engine.packing import Packing

pytestmark = pytest.mark.filterwarnings("ignore:Paged", "ignore:dynamo_pgo")

CPU = torch.device("cpu")
ROWS = [*tiny.ROWS[:4], {"prompt": "disk " * 70, "completion": "It is full."}]


class Gpu(str):
    """The CPU to torch, and no CPU to us."""

    type = "cuda"


@pytest.fixture
def alone():
    tiny.write_rows("rows.jsonl", ROWS)
    with process_group(ALONE, 0):
        yield


def unevenly(name, folder):
    """Norms and biases start as constants, which would hide a misplaced one."""
    model = tiny.load_base(name, tiny.save_model(name, folder))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


def warnings_of(task):
    return [finding.message for finding in task.startup_findings() if finding.severity != "info"]


def both(**values):
    fast, plain = (build_task(**values, fast_path=on) for on in (True, False))
    assert fast.model.fast, warnings_of(fast)
    assert not plain.model.fast
    return fast, plain


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("llama", {"lora_target_modules": ("q_proj", "down_proj")}),
        ("mistral", {"gradient_checkpointing": True}),
        ("qwen2", {}),
        ("qwen3", {"lora_r": 0}),
        ("qwen3_5", {"lora_r": 0}),
        ("qwen3_5_whole", {}),
        ("olmo2", {"lora_r": 0}),
        ("qwen2", {"load_in_4bit": True}),
        ("qwen3_5_recurrent_last", {}),
    ],
)
def test_the_fast_path_gives_the_model_s_own_loss_and_gradients(name, values, monkeypatch):
    fast, plain = both(model_name=unevenly(name, "model"), micro_batch_size=2, **values)
    expected = one_step(plain)
    assert_close(one_step(fast), expected, atol=1e-5, rtol=1e-5)

    monkeypatch.setattr(task_module, "Packing", lambda rows, _, n: Packing(rows, Gpu("cpu"), n))
    fast.model.zero_grad()
    assert_close(one_step(fast), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(
    "name", ["gemma2", "gemma3", "phi3", "olmo2", "mistral_windowed", "qwen2_windowed"]
)
def test_windows_caps_and_each_family_s_norms_are_those_of_transformers_and_peft(name, monkeypatch):
    folder = unevenly(name, name)
    model = reference.draw_adapter(reference.with_lora(tiny.load_base(name, folder)))
    loss = reference.backward(model, examples := [*reference.examples(name, folder, ROWS)])
    lengths = [ids.shape[1] for ids, _ in examples]
    assert 16 < min(lengths) < 90 < max(lengths), "on both sides of Phi3's switch"
    expected = {key: p.grad for key, p in model.named_parameters() if p.requires_grad}
    expected |= {"loss": loss, "held_out": loss}

    task = build_task(model_name=folder, micro_batch_size=5, per_device_eval_batch_size=5)
    assert task.model.fast, warnings_of(task)
    for device in (CPU, Gpu("cpu")):
        monkeypatch.setattr(
            task_module, "Packing", lambda rows, _, n, d=device: Packing(rows, d, n)
        )
        task.model.zero_grad()
        ours = one_step(task)
        assert_close({key: ours[key] for key in expected}, expected, atol=1e-5, rtol=0)


def test_on_a_gpu_a_long_example_does_not_pad_the_short_ones_beside_it():
    lengths = [20] * 40 + [2000, 300, 280]
    packing = Packing([(np.arange(n), np.arange(n) > 0) for n in lengths], Gpu("cpu"))
    shapes = []
    sums = packing.apart(lambda x: shapes.append(x.shape) or x.cumsum(dim=1), packing.ids)
    assert torch.equal(sums, packing.ids * (packing.ids + 1) // 2)
    assert len(shapes) <= 3
    assert sum(map(math.prod, shapes)) < 1.6 * sum(lengths)


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
def test_compiled_it_is_the_same_under_dropout_and_new_lengths_compile_nothing():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    values = {"model_name": unevenly("qwen3_5", "model"), "lora_dropout": 0.2}
    tasks = [build_task(**values, torch_compile=compiled) for compiled in (True, False)]
    assert warnings_of(tasks[0]) == []
    with torch.compiler.set_stance("fail_on_recompile"):
        losses = [task.backward(1, [[3], [4], [0, 2]]).loss for task in tasks]
        bare = []
        for task in tasks:
            with torch.no_grad(), task.model.model.disable_adapter():
                bare.append(task.model(Packing([task.train[3]], CPU), "hidden"))
    assert_close(*bare)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 6, "four halves, and the loss"
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    ours, theirs = ([p.grad for p in task.model.parameters()] for task in tasks)
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)  # Of sums, and not of means.


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
def test_a_compiler_that_fails_is_reported_and_the_run_goes_on(model_folder):
    torch._dynamo.reset()
    with torch._inductor.config.patch({"cpp.cxx": ("/bin/false",), "force_disable_caches": True}):
        fast, plain = both(model_name=str(model_folder("llama")), torch_compile=True)
    assert ["C++ compiler" in message for message in warnings_of(fast)] == [True] * 3
    assert_close(one_step(fast), one_step(plain), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("widened", [False, True], ids=["bf16 base", "a plugin's fp32 base"])
def test_in_bf16_it_is_as_near_to_fp32_as_the_plain_path_is(widened, model_folder, monkeypatch):
    values = {"model_name": str(model_folder("qwen3"))}
    exact = one_step(build_task(**values))
    if widened:
        monkeypatch.setattr(harness, "draw_adapter", lambda m: reference.draw_adapter(m).float())

    def error(task):
        found = one_step(task)
        return sum((found[name] - exact[name]).square().sum() for name in found if "lora" in name)

    fast, plain = map(error, both(**values, precision="bf16"))
    assert 0 < fast.sqrt() < 1.5 * plain.sqrt()


@contextmanager
def merged(model):
    model.merge_adapter()
    yield
    model.unmerge_adapter()


@contextmanager
def merged_and_disabled(model):
    model.merge_adapter()
    with model.disable_adapter():  # peft unmerges each layer as it runs it.
        yield


@contextmanager
def with_none_active(model):
    model.base_model.set_adapter([])
    yield
    model.base_model.set_adapter("default")


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
def test_an_adapter_that_peft_has_switched_off_or_merged_is_not_added(model_folder):
    folder = model_folder("llama")
    task = build_task(model_name=str(folder))
    assert task.model.fast
    batch, base = list(reference.examples("llama", folder, ROWS)), tiny.load_base("llama", folder)
    without = reference.backward(base, batch)
    adapted = reference.backward(reference.draw_adapter(reference.with_lora(base)), batch)
    assert abs(adapted - without) > 1e-3
    switches = {
        peft.PeftModel.disable_adapter: without,
        merged: adapted,
        merged_and_disabled: without,
        with_none_active: without,
        nullcontext: adapted,
    }
    task.dev = task.train
    for switch, expected in switches.items():
        with switch(task.model.model):
            tally = task.evaluate([[sample] for sample in range(len(ROWS))])
        assert tally.loss / tally.targets == pytest.approx(expected, abs=1e-5), switch


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
def test_in_bf16_one_layer_s_adapter_can_be_switched_off(model_folder):
    gradients = []
    for task in both(model_name=str(model_folder("llama")), precision="bf16"):
        layer = task.model.model.get_decoder().layers[0]
        layer.mlp.up_proj.enable_adapters(False)
        task.backward(1, [[0], [1]])
        gradients.append(layer.mlp.down_proj.lora_B["default"].weight.grad.flatten())
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


def halve_an_output(model):
    model.get_decoder().layers[0].mlp.register_forward_hook(lambda *args: args[-1] / 2)


def replace_a_norm(model):
    class Norm(nn.Module):
        def forward(self, x):
            return x.tanh()

    model.get_decoder().norm = Norm()


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (halve_an_output, "mlp has a hook"),
        (replace_a_norm, "norm is a Norm"),
        (None, "differs from"),
    ],
    ids=["hook", "module", "library"],
)
def test_it_steps_aside_for_a_changed_model(change, reason, model_folder, monkeypatch):
    if change:
        monkeypatch.setattr(
            harness, "draw_adapter", lambda model: change(model) or reference.draw_adapter(model)
        )
    else:
        monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    values = {"model_name": str(model_folder("llama"))}
    task = build_task(**values)
    (message,) = warnings_of(task)
    assert reason in message
    assert_close(one_step(task), one_step(build_task(**values, fast_path=False)), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
def test_it_steps_aside_when_one_example_reaches_the_next_however_faintly(
    model_folder, monkeypatch
):
    apart = Packing.apart

    def leaking(self, mix, *tensors):
        mixed = apart(self, mix, *tensors)
        return mixed + 1e-4 * mixed.roll(1, 0)

    monkeypatch.setattr(Packing, "apart", leaking)
    assert not build_task(model_name=str(model_folder("qwen3_5"))).model.fast


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
def test_sharded_it_trains_on_the_plain_path_after_a_trial_that_died_in_backward(
    model_folder, monkeypatch
):
    monkeypatch.setattr(lora._Projection, "backward", lambda *_: {}["no kernel"])
    values = {"model_name": str(model_folder("llama")), "fsdp": True}
    if not hasattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state"):
        with pytest.raises(UserError, match="failed its check: KeyError"):
            build_task(**values)
        return
    task = build_task(**values)
    assert "no kernel" in warnings_of(task)[0]
    assert_close(one_step(task), one_step(build_task(**values, fast_path=False)), atol=0, rtol=0)


def as_mask(dropped, count):
    if dropped.dtype == torch.bool:
        return dropped.flatten().float()
    return torch.ones(count).index_fill(0, dropped.long(), 0)


@pytest.mark.parametrize("draw", [dropout.draw_places, dropout.draw_mask])
@pytest.mark.parametrize("tokens", [3, 200])
def test_fused_adapters_equal_peft_s_under_the_same_masks(tokens, draw, monkeypatch):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(24, 40) for name in ("one", "two", "bare")})
    config = peft.LoraConfig(r=4, lora_alpha=12, lora_dropout=0.3, target_modules=["one", "two"])
    layers = list(reference.draw_adapter(peft.inject_adapter_in_model(config, model)).values())
    gate, up = (torch.randn(tokens, 24, requires_grad=True) for _ in range(2))
    leaves = [gate, up, *(p for p in model.parameters() if p.requires_grad)]
    upstream, drawn = torch.randn(3, tokens, 40), []
    monkeypatch.setattr(dropout, "draw", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    ours = torch.stack(project(layers, swiglu, gate, up))

    assert not torch.equal(*drawn), "each adapter has its own mask"
    for layer, places in zip(layers, drawn, strict=False):
        mask = as_mask(places, tokens * 24).view(tokens, 24) / 0.7
        layer.lora_dropout["default"].forward = mask.mul
    theirs = torch.stack([layer(nn.functional.silu(gate) * up) for layer in layers])
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(out, leaves, upstream) for out in (ours, theirs)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "count", "rate"),
    [(dropout.draw_places, *case) for case in ((50, 0.05), (2500, 0.05), (400, 0.5), (150, 0.9))]
    + [(dropout.draw_mask, 50, 0.05)],
)
def test_each_element_is_dropped_on_its_own_at_the_stated_rate(draw, count, rate):
    torch.manual_seed(0)
    masks = 1 - torch.stack([as_mask(draw(torch.empty(count), rate), count) for _ in range(2000)])
    standard = (masks - rate) / math.sqrt(rate * (1 - rate))  # Mean 0 and variance 1.

    def deviations(values):
        return abs(values.sum()) / math.sqrt(values.numel())

    assert deviations(standard) < 4
    assert max(deviations(standard[:, place]) for place in (0, 1, count // 2, -2, -1)) < 4
    assert max(deviations(standard[:, lag:] * standard[:, :-lag]) for lag in (1, 2, 20)) < 4
    assert deviations(standard[1:] * standard[:-1]) < 4
    assert standard.sum(dim=1).var() / count == pytest.approx(1, abs=0.13), "the count is binomial"


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
def test_it_is_scored_wherever_a_conversation_is_supervised(model_folder):
    fast, plain = both(model_name=str(model_folder("qwen3_5")))
    draw = np.random.default_rng(0)
    examples = [(draw.integers(9, 600, n), np.arange(n) % 7 > 3) for n in (30, 5, 90)]
    losses = [task.model(Packing(examples, CPU)) for task in (fast, plain)]
    assert_close(*losses)


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("nf4", [False, True], ids=["lora", "qlora"])
def test_it_saves_under_half_of_the_activations(nf4, model_folder):
    saved, values = [], {"lora_dropout": 0.05, "lora_r": 2, "load_in_4bit": nf4}
    for task in both(model_name=str(model_folder("llama")), **values):
        held = {}

        def note(tensor, held=held):
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = task.model.train()(Packing([task.train[4]], CPU))
        weights = {p.untyped_storage().data_ptr() for p in task.model.parameters()}
        saved.append(sum(size for place, size in held.items() if place not in weights))
        del loss
    assert saved[0] < saved[1] / 2
