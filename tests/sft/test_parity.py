"""Losses and gradients against plain transformers and peft, on examples of unequal length."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.sft import reference, tiny
from tests.sft.one_step import ALONE, build_task, on_two_workers, one_step
from toolkit.training.torch.distributed import process_group
from toolkit.training.torch.kernels import loss as chunked

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Paged", "ignore:fan_in")]

FAMILIES = ["qwen3_5", "qwen3", "llama", "gemma2", "gpt2"]
MLP = ["gate", "up", "down"]


@pytest.fixture(autouse=True)
def _alone():
    tiny.write_rows("rows.jsonl")
    with process_group(ALONE, 0):
        yield


def expected(name, folder, base=None, lora=True, **options):
    model = base or tiny.load_base(name, folder)
    if lora:
        model = reference.draw_adapter(reference.with_lora(model, **options))
    loss = reference.backward(model.train(), list(reference.examples(name, folder)))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    assert not lora or all(gradient.abs().max() > 1e-4 for gradient in gradients.values())
    return {"held_out": loss, "loss": loss, "norm": norm, **gradients}


def expected_with_routers(folder, weight=0.5):
    """transformers adds the weighted load-balancing loss to the loss. We report the two apart."""
    names = [f"{part}.{name}_proj" for part in ("mlp", "shared_expert") for name in MLP]
    names += ["shared_expert_gate", *(f"{name}_proj" for name in "qkvo")]
    found = []
    for coefficient in (0.0, weight):
        base = tiny.load_base("qwen2_moe", folder)
        base.router_aux_loss_coef = coefficient
        found.append(expected("qwen2_moe", folder, base, target_modules=names))
    plain, total = found[0]["loss"], found[1]["loss"]
    logged = {"aux_loss": (total - plain) / weight} if weight else {}
    return {**found[1], "held_out": plain, "loss": plain, **logged}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", [*FAMILIES, "granite", "phi"])
def test_an_example_counts_the_same_in_a_padded_batch_as_alone(name, model_folder, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_LOGITS", 5 * tiny.VOCABULARY)
    task = build_task(model_name=str(model_folder(name)), micro_batch_size=3)
    assert task.model.loss, "the logits are made in chunks"
    assert_same(one_step(task), expected(name, model_folder(name)))


def test_two_ranks_match_with_copies_and_with_shards(model_folder):
    jobs = [(name, {}) for name in FAMILIES]
    jobs += [("qwen3_5", {"fsdp": True, "gradient_checkpointing": True, "micro_batch_size": 2})]
    jobs += [("gemma2", {"fsdp": True, "lora_r": 0, "per_device_eval_batch_size": 3})]
    jobs += [("qwen2_moe", {"fsdp": True, "gradient_checkpointing": True, "micro_batch_size": 3})]
    listed = [{"model_name": str(model_folder(name)), **values} for name, values in jobs]
    for (name, values), ours in zip(jobs, on_two_workers(listed), strict=True):
        if name == "qwen2_moe":
            assert_same(ours, expected_with_routers(model_folder(name)))
        else:
            assert_same(ours, expected(name, model_folder(name), lora="lora_r" not in values))


@pytest.mark.parametrize(("size", "weight"), [(1, None), (4, 2.0), (4, 0.0)])
def test_the_routers_loss_is_each_example_s_own_in_any_micro_batch(size, weight, model_folder):
    folder = model_folder("qwen2_moe")
    task = build_task(model_name=str(folder), micro_batch_size=size, router_aux_loss_coef=weight)
    assert_same(one_step(task), expected_with_routers(folder, 0.5 if weight is None else weight))


@pytest.mark.parametrize("option", ["use_rslora", "use_dora"])
def test_variants_of_lora_match_peft(option, model_folder):
    task = build_task(model_name=str(model_folder("llama")), **{option: True})
    assert_same(one_step(task), expected("llama", model_folder("llama"), **{option: True}))


@pytest.mark.parametrize("name", ["phi", "granite"])
def test_a_full_fine_tune_has_the_head_s_gradient_too(name, model_folder):
    ours = one_step(build_task(model_name=str(model_folder(name)), lora_r=0))
    model = tiny.load_base(name, model_folder(name))
    loss = reference.backward(model, list(reference.examples(name, model_folder(name))))
    assert ours["loss"] == pytest.approx(loss, abs=1e-5)
    for key, parameter in model.named_parameters():
        assert_close(ours[key], parameter.grad, atol=1e-5, rtol=0)


def test_qlora_trains_on_the_same_weights_after_an_evaluation(model_folder):
    folder = model_folder("llama")
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=nf4, device_map="cpu"
    )
    ours = one_step(build_task(model_name=str(folder), load_in_4bit=True))
    assert_same(ours, expected("llama", folder, base))
    assert abs(ours["loss"] - expected("llama", folder)["loss"]) > 1e-3


def test_recomputation_draws_the_same_dropout_mask(model_folder):
    values = {"model_name": str(model_folder("qwen3")), "lora_dropout": 0.3}
    stored = one_step(build_task(**values))
    assert_same(one_step(build_task(**values, gradient_checkpointing=True)), stored)
    assert abs(stored["loss"] - stored["held_out"]) > 1e-3


def test_a_head_of_an_unknown_kind_gets_the_model_s_own_logits(model_folder, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def bent(self, input_ids, labels=None, **_):
        output = forward(self, input_ids)
        output.logits = output.logits.clamp(min=0)
        if labels is not None:
            output.loss = self.loss_function(output.logits, labels, tiny.VOCABULARY)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", bent)
    task = build_task(model_name=str(model_folder("llama")))
    assert_same(one_step(task), expected("llama", model_folder("llama")))
    assert [finding.code for finding in task.startup_findings()] == ["whole-logits"]


def test_logits_are_made_only_where_a_token_is_supervised(model_folder):
    rows = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten.mm.default and result.shape[1] == tiny.VOCABULARY:
                rows.append(len(result))
            return result

    task = build_task(model_name=str(model_folder("gemma2")))
    with Watch():
        tally = task.backward(1, [[0, 1], [2]])
    assert sum(rows) == tally.targets < tally.tokens / 2


@pytest.mark.parametrize("lora_r", [16, 0])
def test_in_bf16_an_update_too_small_for_bf16_is_kept(lora_r, model_folder):
    folder = model_folder("qwen3_5")
    task = build_task(model_name=str(folder), precision="bf16", lora_r=lora_r)
    trained = [p for p in task.model.parameters() if p.requires_grad]
    before = torch.nn.utils.parameters_to_vector(trained).clone()
    plain, ours = expected("qwen3_5", folder, lora=bool(lora_r)), one_step(task)
    assert 0 < abs(ours["loss"] - plain["loss"]) < 0.05
    names = [name for name, value in plain.items() if torch.is_tensor(value)]
    gradients = (torch.cat([side[name].flatten() for name in names]) for side in (ours, plain))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
    task.update(1e-6)
    moved = torch.nn.utils.parameters_to_vector(trained) != before
    assert moved.float().mean() > 0.9


@pytest.mark.parametrize("name", ["phimoe", "mamba"])
def test_layers_that_no_adapter_can_wrap_are_left_alone(name, model_folder):
    values = {"model_name": str(model_folder(name)), "attn_implementation": "eager"}
    task = build_task(**values)
    plain = reference.backward(
        task.model.model.eval(), list(reference.examples(name, model_folder(name)))
    )
    ours = one_step(build_task(**values))
    assert ours["held_out"] == pytest.approx(plain, abs=1e-5)
    assert ours["norm"] > 0
