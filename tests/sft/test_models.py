"""Mixtures of experts, quantized bases and odd families, from the plan to the first step."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.families import shrinking, verdict
from tests.families.verdict import launched, planned
from tests.sft import reference, tiny
from tests.sft.one_step import ALONE, one_step
from toolkit import UserError
from toolkit.runs.run import seal_checkpoint
from toolkit.training.torch.distributed import process_group
from toolkit_sft.engine import model as models
from toolkit_sft.engine.model import load_model
from toolkit_sft.engine.task import SftTask
from toolkit_sft.planning import inspection

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Paged", "ignore:fan_in")]


@pytest.fixture(autouse=True)
def _alone():
    tiny.write_rows("rows.jsonl")
    with process_group(ALONE, 0):
        yield
    inspection._study.cache_clear()  # It knows the rows by their file's name.


def said(plan, severity="error"):
    return " ".join(f"{f.message} {f.fix}" for f in plan.findings if f.severity == severity)


def with_config(source, **changes):
    folder = Path(shutil.copytree(source, "changed")).absolute()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def stored_by_the_first_release(task):
    """Its checkpoints have no `router_aux_loss_coef`."""
    (folder := Path("old/checkpoints/step-000001").absolute()).mkdir(parents=True)
    task.save(folder)
    seal_checkpoint(task.run, 1, folder)
    manifest = json.loads((folder / "checkpoint.json").read_text())
    del manifest["settings"]["router_aux_loss_coef"]
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize(
    ("family", "outcome", "note"),
    [
        ("deepseek_v3", verdict.WORKS, ""),
        ("laguna", verdict.WORKS, "with aux_loss"),  # peft cannot load some of its layers' adapter.
        ("gemma4_text", verdict.WORKS, ""),  # Its layers have configs of their own.
        ("git", verdict.WORKS, ""),  # It adds to its embeddings in place.
        ("bert", verdict.WORKS, "refused as an encoder"),
        ("reformer", verdict.REFUSED, "certain lengths"),
    ],
)
def test_a_family_works_or_is_refused_with_the_true_reason(family, outcome, note):
    found = verdict.judge(family)
    assert found[0] == outcome, found
    assert note in found[1]


def test_rwkv_is_evaluated_as_it_is_trained():
    shrinking.save("rwkv", folder := Path("rwkv").absolute(), rescale_every=1)
    task = launched(planned(folder, lora_dropout=0))
    reference.draw_adapter(task.model.model)
    found = one_step(task)
    assert found["held_out"] == pytest.approx(found["loss"], abs=1e-5)


def test_a_regular_expression_adapts_the_layers_that_peft_would(model_folder):
    pattern = r".*\.layers\.[1-9]{1,2}\.(self_attn\.(q|v)|mlp\.up)_proj"
    base = tiny.load_base("llama", model_folder("llama"))
    layers = models.linear_layers(base)
    theirs = peft.get_peft_model(base, peft.LoraConfig(target_modules=pattern))
    assert [*models.chosen_layers(layers, (pattern,))] == theirs.targeted_module_names
    for wrong, problem in (("(q|v)_proj", "whole path of no"), ("(q_proj", "not a regular")):
        with pytest.raises(UserError, match=problem):
            models.chosen_layers(layers, (wrong,))


def test_beside_fused_experts_exactly_the_named_layers_are_adapted(model_folder):
    """peft would add the experts' `down_proj`, and the other layers' `q_proj`."""
    names = ("down_proj", "layers.1.self_attn.q_proj")
    task = launched(planned(model_folder("qwen2_moe"), lora_target_modules=names))
    task.export(Path("final"))
    base = tiny.load_base("qwen2_moe", model_folder("qwen2_moe"))
    expected = ["0.mlp.down_proj", "1.self_attn.q_proj"]
    expected += ["1.mlp.shared_expert.down_proj", "2.mlp.shared_expert.down_proj"]
    for model in (task.model.model, peft.PeftModel.from_pretrained(base, "final")):
        adapted = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
        assert [name.partition("layers.")[2] for name in adapted] == expected


def test_an_adapter_that_the_first_release_put_on_fused_experts_is_rebuilt(model_folder):
    folder = model_folder("qwen2_moe")
    settings = planned(folder).run.settings.model_copy(update={"lora_dropout": 0.0})
    base = tiny.load_base("qwen2_moe", folder)
    short = sorted({name.rpartition(".")[2] for name in models.linear_layers(base)})
    then = peft.get_peft_model(base, peft.LoraConfig(r=settings.lora_r, target_modules=short))
    then.save_pretrained("then")
    now = models.make_trainable(tiny.load_base("qwen2_moe", folder), settings, Path("then"))
    assert any("experts.lora_A" in name for name in now.state_dict())
    assert now.state_dict().keys() == then.state_dict().keys()


def test_the_routers_loss_has_the_model_s_weight_but_not_in_a_run_begun_without_it(model_folder):
    folder = model_folder("qwen2_moe")
    fresh = planned(folder)
    assert fresh.run.settings.router_aux_loss_coef == 0.5
    resumed = planned(
        folder,
        resume_from_checkpoint=str(stored_by_the_first_release(launched(fresh))),
        output_dir="again",
    )
    assert (said(resumed), resumed.run.settings.router_aux_loss_coef) == ("", 0)
    assert "aux_loss" not in one_step(launched(resumed))


def test_the_routers_loss_is_off_unless_the_config_or_the_user_asks(model_folder):
    folder = with_config(model_folder("qwen2_moe"), output_router_logits=False)
    assert "aux_loss" not in one_step(launched(planned(folder)))
    assert one_step(launched(planned(folder, router_aux_loss_coef=0.1)))["aux_loss"] > 1
    dense = planned(model_folder("llama"), router_aux_loss_coef=0.1)
    assert "has no load-balancing loss" in said(dense)


def test_a_stored_adapter_keeps_the_layers_that_it_has(model_folder):
    """The first release gave peft this regex, which it applies to every layer's `q_proj`."""
    folder = model_folder("qwen2_moe")
    today = launched(planned(folder, lora_target_modules=("1.self_attn.q_proj",), lora_dropout=0))
    base, pattern = tiny.load_base("qwen2_moe", folder), r"model\.layers\.1\.self_attn\.q_proj"
    old = reference.draw_adapter(reference.with_lora(base, target_modules=pattern))
    checkpoint = stored_by_the_first_release(SftTask(today.run, ALONE, old))
    with pytest.raises(UserError, match=r"adapter where this run has none, at .*layers\.0\."):
        today.load(checkpoint)
    model = load_model(today.settings, str(folder), "cpu", saved=checkpoint)
    SftTask(today.run, ALONE, model).load(checkpoint)
    torch.testing.assert_close(model.state_dict(), old.state_dict(), atol=0, rtol=0)


def test_a_base_published_in_4_bits_takes_only_an_unsharded_adapter(model_folder):
    packing = transformers.BitsAndBytesConfig(load_in_4bit=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    folder = Path(shutil.copytree(model_folder("llama"), "packed")).absolute()
    load(model_folder("llama"), quantization_config=packing, device_map="cpu").save_pretrained(
        folder
    )
    about = "is quantized to 4 bits with bitsandbytes, and"
    assert f"{about} --lora-r 0 cannot train" in said(planned(folder, lora_r=0))
    assert f"{about} --fsdp cannot shard" in said(planned(folder, fsdp=True))
    plan = planned(folder, lora_dropout=0)
    assert said(plan) == ""
    task = launched(plan)
    reference.draw_adapter(task.model.model)
    theirs = reference.draw_adapter(reference.with_lora(load(folder, device_map="cpu")))
    loss = reference.backward(theirs.train(), list(reference.examples("llama", folder)))
    assert one_step(task)["loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(
    ("method", "values", "message"),
    [
        ({"quant_method": "exl2"}, {}, "with exl2, which transformers cannot load"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, {"lora_r": 0}, "cannot train"),
        ({"quant_method": "higgs"}, {}, "transformers cannot train through such weights"),
        ({"quant_method": "eetq"}, {"use_dora": True}, "peft has no DoRA"),
        ({"quant_method": "gptq", "bits": 4}, {}, "4 bits with gptq, and cannot be loaded here"),
        ({"quant_method": "fp8"}, {"load_in_4bit": True}, "cannot quantize it again"),
    ],
)
def test_other_quantized_bases_are_refused_with_the_reason(method, values, message, model_folder):
    folder = with_config(model_folder("llama"), quantization_config=method)
    assert message in said(planned(folder, **values))


def test_a_base_in_fp8_is_dequantized_for_a_full_fine_tune(model_folder):
    method = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    folder = with_config(model_folder("llama"), quantization_config=method)
    tensors, exact = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = (8 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([n // 16 for n in tensors[name].shape], 1 / 8)
        exact[name] = tensors[name].float() / 8
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    plan = planned(folder, lora_r=0)
    assert "dequantized for training" in said(plan, "info")
    launched(plan).export(Path("final"))
    saved = transformers.AutoModelForCausalLM.from_pretrained("final").state_dict()
    torch.testing.assert_close({name: saved[name] for name in exact}, exact, atol=0, rtol=0)


def test_a_model_that_sees_later_tokens_is_refused_unless_its_run_has_begun(model_folder):
    folder = with_config(model_folder("llama"), is_causal=False)
    plan = planned(folder)
    assert "see later tokens: its config has is_causal: false" in said(plan)
    task = launched(plan)
    assert "not-causal" in [finding.code for finding in task.startup_findings()]
    checkpoint = stored_by_the_first_release(task)
    resumed = planned(folder, resume_from_checkpoint=str(checkpoint), output_dir="again")
    assert said(resumed) == ""
    assert "see later tokens" in said(resumed, "warning")
