"""`--format merged`, with peft's own forward pass over base and adapter as the reference."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.sft import tiny
from toolkit import Export, Run, SavedModel, UserError
from toolkit.saved.casting import cast
from toolkit_sft.engine.export import write_final
from toolkit_sft.engine.model import load_model
from toolkit_sft.saved.merge import export_merged
from toolkit_sft.settings import SftSettings, load_recipe

IDS = torch.arange(10, 50)[None]
MTP = "mtp.layers.0.mlp.up_proj.weight"  # It ends as an adapted layer's name does.


def rewrite(change):
    weights = change(load_file("base/model.safetensors"))
    save_file({key: t.clone() for key, t in weights.items()}, "base/model.safetensors")


def train(size=0.05, **values):
    """The recipe's model, with every trained weight moved, and its `final/`."""
    local = {"model_name": "base", "precision": "fp32", "device": "cpu", "output_dir": "run"}
    local["attn_implementation"] = "eager"
    settings = SftSettings(**{**load_recipe().values, **local, **values})
    model = load_model(settings, "base", "cpu").eval()
    trained = {name: p.data for name, p in model.named_parameters() if p.requires_grad}
    for weight in trained.values():
        weight += size * torch.randn_like(weight)
    tiny.tokenizer("smollm2").save_pretrained("tokenizer")
    transformers.GenerationConfig(eos_token_id=[2, 0]).save_pretrained("tokenizer")
    (final := Path("run/final")).mkdir(parents=True)
    weights = trained if settings.lora_r else model.state_dict()
    write_final(final, model, weights, Path("base"), Path("tokenizer"))
    return model, SavedModel(final, 1, Run("qwen-lora-sft", settings))


def merge(saved, dtype=None):
    said, folder = [], Path("merged")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    export_merged(Export(saved.path, "merged", folder, saved=saved, dtype=dtype, say=said.append))
    return said


@torch.no_grad()
def assert_same_logits(name, model):
    expected = model(input_ids=IDS).logits
    torch.testing.assert_close(
        tiny.load_base(name, "merged")(IDS).logits, expected, atol=2e-5, rtol=0
    )
    assert (tiny.load_base(name, "base")(IDS).logits - expected).abs().max() > 0.05


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("gemma2", {}),
        ("qwen3_5", {"use_rslora": True, "lora_alpha": 8}),
        ("llama", {"use_dora": True, "lora_target_modules": ["q_proj", "down_proj"]}),
        ("gpt2", {"use_dora": True}),
        ("llama", {"load_in_4bit": True, "use_dora": True, "lora_target_modules": ["q_proj"]}),
        ("gpt2", {"load_in_4bit": True}),
        ("gemma2", {"lora_r": 0}),
    ],
    ids=["tied", "rslora", "dora", "conv1d", "nf4", "nf4-conv1d", "whole"],
)
def test_merged_logits_equal_base_plus_adapter(name, values, model_folder):
    shutil.copytree(model_folder(name), "base")
    if name == "gpt2":  # As the published checkpoint is.
        rewrite(lambda base: {key.removeprefix("transformer."): t for key, t in base.items()})
    model, saved = train(**values)
    merge(saved)
    assert_same_logits(name, model)
    assert {*load_file("merged/model.safetensors")} == {*load_file("base/model.safetensors")}


@pytest.mark.parametrize("rank", [16, 0])
def test_the_vision_tower_mtp_and_tied_embeddings_of_qwen3_5_survive(rank):
    architecture, values, _ = tiny.MODELS["qwen3_5_whole"]
    model_class = getattr(transformers, architecture)
    config = model_class.config_class(**values, tie_word_embeddings=True)
    model_class(config).save_pretrained("base")
    rewrite(lambda base: {**base, MTP: torch.randn(256, 32)})
    Path("base/preprocessor_config.json").write_text("{}")
    model, saved = train(lora_r=rank)
    merge(saved)
    assert_same_logits("qwen3_5_whole", model)

    base, merged = (load_file(f"{folder}/model.safetensors") for folder in ("base", "merged"))
    assert {*merged} == {*base}
    assert "lm_head.weight" not in merged
    kept = {key for key in base if torch.equal(base[key], merged[key])}
    assert {MTP, *(key for key in base if ".visual." in key)} <= kept
    assert ("model.language_model.embed_tokens.weight" in kept) == bool(rank)
    assert Path("merged/preprocessor_config.json").exists()
    assert transformers.GenerationConfig.from_pretrained("merged").eos_token_id == [2, 0]
    template = transformers.AutoTokenizer.from_pretrained("merged").chat_template
    assert template == tiny.template("smollm2")


def test_a_sharded_bf16_base_stays_bf16_and_a_loss_to_rounding_is_told(model_folder):
    base = tiny.load_base("llama", model_folder("llama")).bfloat16()
    base.save_pretrained("base", max_shard_size="50kB")
    model, saved = train(size=2e-4)
    (said,) = merge(saved)
    assert "--dtype fp32" in said
    assert {t.dtype for t in load_file("merged/model.safetensors").values()} == {torch.bfloat16}

    assert merge(saved, "float32") == []
    cast("merged", "float32")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert {t.dtype for t in load_file("merged/model.safetensors").values()} == {merged.dtype}
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, atol=2e-5, rtol=0)


def test_an_adapter_needs_no_run_and_its_base_may_be_a_pickle(model_folder):
    shutil.copytree(model_folder("llama"), "base")
    torch.save(load_file("base/model.safetensors"), "base/pytorch_model.bin")
    Path("base/model.safetensors").unlink()
    model, saved = train()
    merge(SavedModel(saved.path))
    assert_same_logits("llama", model)


def test_what_cannot_be_merged_exactly_is_refused(model_folder):
    shutil.copytree(model_folder("gemma2"), "base")
    _, saved = train()
    on_the_head = peft.LoraConfig(target_modules=["lm_head"])
    peft.get_peft_model(tiny.load_base("gemma2", "base"), on_the_head).save_pretrained(
        "tied", save_embedding_layers=False
    )
    with pytest.raises(UserError, match="more than the decoder's linear layers"):
        merge(SavedModel(Path("tied")))

    rewrite(lambda base: {key.replace("mlp.up_proj", "mlp.w3"): t for key, t in base.items()})
    with pytest.raises(UserError, match=r"layers\.0\.mlp\.up_proj under a name of their own"):
        merge(saved)

    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps({**config, "intermediate_size": 64}))
    with pytest.raises(UserError, match="does not fit its base model"):
        merge(saved)

    shutil.rmtree("base")
    with pytest.raises(UserError, match="no longer at"):
        merge(SavedModel(saved.path))
