"""A family's record: configs as they are published, flags, refusals, and a third party's."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)

import toolkit as api
from tests.megatron.reference import FAMILIES, SHAPE, by_our_names, reference_model
from tests.support import errors, plan, series, toolkit
from toolkit.data import Text, Tokenizer
from toolkit.data.indexed import write_tokens
from toolkit_megatron.families.config import read_config, write_config
from toolkit_megatron.settings import PretrainSettings, load_recipe
from toolkit_megatron.weights.folder import config_values
from toolkit_megatron.weights.hugging_face import locate_weights

SIZES = {"hidden_size": 512, "intermediate_size": 64, "num_hidden_layers": 8, "vocab_size": 99}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
# As transformers 4 saved them, with whatever it leaves to a class's defaults.
OLDER = [
    {"model_type": "llama", "num_attention_heads": 4, "rope_scaling": None},
    {"model_type": "llama", **HEADS, "rope_theta": 5e5, "max_position_embeddings": 131072}
    | {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}},
    {"model_type": "mistral", "num_attention_heads": 8},
    {"model_type": "mistral", **HEADS, "sliding_window": None, "head_dim": 64},
    {"model_type": "qwen2", **HEADS, "use_sliding_window": False, "sliding_window": 32768},
    {"model_type": "qwen2", **HEADS, "use_sliding_window": True, "max_window_layers": 5},
    {"model_type": "qwen3", **HEADS, "rope_scaling": {"type": "yarn", "factor": 1.0}},
    {"model_type": "gemma2"},
    {"model_type": "gemma3_text"},
    {"model_type": "gemma3_text", "sliding_window_pattern": 4, "rope_local_base_freq": 7.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 9.0},
]
COMPARED = (
    *("model_type", *SIZES, *HEADS, "rms_norm_eps", "max_position_embeddings", "sliding_window"),
    *("tie_word_embeddings", "layer_types", "query_pre_attn_scalar", "final_logit_softcapping"),
)


def as_transformers_reads(values):
    config = AutoConfig.for_model(**json.loads(json.dumps(values)))
    rope = {key: value for key, value in config.rope_parameters.items() if key != "type"}
    size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    return {"rope": rope, "size": size, **{key: getattr(config, key, None) for key in COMPARED}}


@pytest.mark.parametrize("values", OLDER, ids=lambda values: values["model_type"])
def test_the_config_that_we_write_means_to_transformers_what_the_one_we_read_did(values):
    original = {**SIZES, **values}
    written = write_config(read_config(original))
    assert as_transformers_reads(written) == as_transformers_reads(original)
    del written["rope_parameters"]  # Which transformers 4 does not read.
    assert as_transformers_reads(written) == as_transformers_reads(original)


def test_gemma3_s_text_model_is_found_inside_the_multimodal_one():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    parts = {"text_config": {**SHAPE, "sliding_window": 7}, "vision_config": vision}
    config = AutoConfig.for_model("gemma3", **parts, mm_tokens_per_image=4)
    (whole := AutoModelForImageTextToText.from_config(config)).save_pretrained("model")
    arch = read_config(json.loads(Path("model/config.json").read_text()))
    found = {
        name: load_file(at)[key] for name, (at, key) in locate_weights(Path("model"), arch).items()
    }
    assert (arch.family, arch.window(0)) == ("gemma3_text", 7)
    assert_close(found, dict(whole.model.language_model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "qwen3_moe", "num_experts": 128}, "a qwen3_moe, a mixture of experts"),
        ({"model_type": "gpt2"}, "it is a gpt2."),
        ({"attention_bias": True}, "biases"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "scaling is dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0, "beta_fast": 8}}, "beta_fast 8"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 8}, "only some"),
    ],
)
def test_what_we_do_not_implement_is_refused_with_the_recipe_that_does(change, reason):
    Path("config.json").write_text(json.dumps({"model_type": "llama", **SIZES, **HEADS, **change}))
    with pytest.raises(api.UserError) as refusal:
        config_values(Path("config.json"), "my model")
    (finding,) = refusal.value.findings
    assert reason in finding.message
    assert "toolkit recipe qwen-lora-sft --model-name 'my model'" in finding.fix


@pytest.mark.parametrize(
    "content",
    [[], {}, {"model_type": "gemma3"}, {"model_type": "llama", **SIZES, "num_attention_heads": 0}]
    + [{"model_type": "qwen3", **SIZES, **HEADS, key: "?"} for key in ("rope_scaling", "head_dim")],
)
def test_a_malformed_config_is_named(content):
    Path("config.json").write_text(json.dumps(content))
    with pytest.raises(api.UserError, match=r"config\.json is not a model's config"):
        config_values(Path("config.json"), ".")


def planned(recipe, **settings):
    found = api.plan(recipe, profile="local", **settings).as_json()
    return found["settings"], [f"{error['message']} {error['fix']}" for error in errors(found)]


@pytest.mark.parametrize(
    ("recipe", "flags", "expected"),
    [
        ("pretrain", {"swiglu": True}, {"family": "llama", "post_norm": False}),
        ("pretrain", {"add_qkv_bias": True}, {"family": "qwen2"}),
        ("pretrain", {"qk_layernorm": True}, {"family": "qwen3", "swiglu": True}),
        ("pretrain", {"interleave_sliding_window": 9}, {"family": "mistral"}),
        ("pretrain", {"post_norm": True}, {"family": "gemma2", "output_logit_softcapping": 30}),
        ("pretrain", {"num_attention_heads": 8}, {"kv_channels": 16, "num_query_groups": 8}),
        ("pretrain", {"family": "gemma3_text"}, {"qk_layernorm": True, "rotary_base": 1e6}),
        ("pretrain", {"family": "llama", "num_attention_heads": 8}, {"num_query_groups": 8}),
        ("qwen3-8b", {"family": "mistral"}, {"interleave_sliding_window": None}),
        ("gemma2-9b", {"family": "gemma2"}, {"interleave_sliding_window": 64}),
        ("gemma2-9b", {"family": "qwen3"}, {"attn_logit_softcapping": 0, "post_norm": False}),
        ("llama3-8b", {"context_parallel_size": 2}, {"tensor_model_parallel_size": 1, "nproc": 2}),
    ],
)
def test_a_family_and_megatron_s_flags_imply_each_other(recipe, flags, expected):
    settings, problems = planned(recipe, **flags)
    assert ({name: settings[name] for name in expected}, problems) == (expected, [])


@pytest.mark.parametrize(
    ("recipe", "flags", "problem"),
    [
        ("llama3-8b", {"qk_layernorm": True}, "Pass --family qwen3"),
        ("gemma2-9b", {"post_norm": False}, "Gemma2 cannot have --no-post-norm"),
        ("pretrain", {"qk_layernorm": True, "add_qkv_bias": True}, "cannot have"),
        ("qwen3-8b", {"attn_logit_softcapping": 5}, "cannot have --attn-logit-softcapping"),
        ("qwen3-8b", {"num_experts": 8}, "a mixture of experts"),
        ("llama3-8b", {"reset_position_ids": True}, "only with --reset-attention-mask"),
        ("pretrain", {"family": "falcon"}, "Give one of llama, mistral"),
        ("pretrain", {"rope_scaling_type": "yarn"}, "needs --original-max-position-embeddings"),
        ("llama3-8b", {"context_parallel_size": 2, "seq_length": 126}, "a multiple of 4"),
        ("llama3-8b", {"context_parallel_size": 4, "nproc": 2}, "× context 4 ×"),
        ("qwen3-8b", {"engine": "mindspore"}, "trains only Gemma2"),
        ("gemma2-9b", {"engine": "mindspore", "optimizer": "muon"}, "lacks Muon"),
    ],
)
def test_what_final_could_not_hold_or_the_engine_cannot_do_is_refused(recipe, flags, problem):
    assert problem in " ".join(planned(recipe, **flags)[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_load_brings_the_family_and_the_shape_to_any_recipe(family):
    (model := reference_model(family)).save_pretrained("model")
    expected = read_config(model.config.to_dict())
    for recipe in ("pretrain", "gemma2-9b"):
        with write_tokens(Path("tokens"), 384) as writer:
            writer.add([5] * 9000, ends_document=True)
        settings, problems = planned(recipe, load="model", data_path=["tokens"])
        assert (write_config(type(expected)(**settings)), problems) == (write_config(expected), [])


@pytest.mark.slow
def test_a_run_keeps_its_model_s_stop_tokens_and_resumes_once_that_model_is_gone():
    """As with Gemma3 1B, the tokenizer has one token more than the model."""
    shape = {"vocab_size": 383, "max_position_embeddings": 32, "eos_token_id": [1, 7]}
    reference_model("gemma3_text", **shape).save_pretrained("model")
    Tokenizer.train([Text.find("builtin:python-reference")], 384).save(Path("model"))
    Path("text.txt").write_text(" ".join(map(str, range(900))))
    run = shlex.split(
        "recipe pretrain --profile local --no-train-tokenizer --nproc 1 --max-steps 2"
    )
    run += ["--load", "model", "--data-path", "text.txt", "--output-dir", "run"]
    assert "has 384 tokens, and the model 383" in toolkit(*run, "--stop-at-step", 1).output

    Path("last.txt").write_text(
        tokenizers.Tokenizer.from_file("model/tokenizer.json").decode([383])
    )
    other = ["--data-path", "last.txt", "--output-dir", "other"]
    assert "holds token id 383" in toolkit(*run, *other, expect=2).output

    words = json.loads(Path("model/tokenizer.json").read_text())["model"]["vocab"]
    shutil.rmtree("model")
    toolkit("resume", "run")
    assert GenerationConfig.from_pretrained("run/final").eos_token_id == [1, 7]
    assert json.loads(Path("run/final/tokenizer.json").read_text())["model"]["vocab"] == words


def test_an_extension_s_own_optimizer_setting_does_not_choose_ours():
    class Own(PretrainSettings):
        optimizer: str = "muon"

    values = load_recipe("gemma2-9b").values
    assert PretrainSettings(**values, optimizer="muon").uses_muon
    assert not Own(**values).uses_muon


GEMMA = """
@hookimpl
def register_families():
    defaults = {"head_dim": 256, "tie_word_embeddings": True}
    how = {"gelu": True, "norm_offset": True, "scales_embeddings": True}
    return [Family("gemma", "GemmaForCausalLM", defaults, **how)]
"""


@pytest.mark.slow
def test_a_plugin_s_family_takes_the_steps_of_transformers_with_torch_s_muon_and_adamw(plugin):
    (theirs := reference_model("gemma")).save_pretrained("model")
    ids = torch.randint(384, (33,), generator=torch.Generator().manual_seed(0))
    with write_tokens(Path("tokens"), 384) as writer:
        writer.add(ids.tolist(), ends_document=True)
    run = shlex.split(
        "recipe pretrain --profile local --load model --data-path tokens --split 100 --nproc 1 "
        "--eval-iters 0 --seq-length 32 --global-batch-size 1 --precision fp32 --max-steps 3 "
        "--lr 0.003 --lr-decay-style constant --warmup-steps 0 --clip-grad 0 --optimizer muon"
    )
    assert "it is a gemma." in errors(plan(*run))[0]["message"]
    plugin("first_gemma", GEMMA)
    toolkit(*run, "--output-dir", "run")

    weights, how = by_our_names(theirs), {"lr": 0.003, "weight_decay": 0.1}
    matrices = [p for name, p in weights.items() if "proj" in name]
    norms = {"params": [p for p in weights.values() if p.ndim == 1], "weight_decay": 0}
    optimizers = (
        torch.optim.Muon(matrices, **how, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            [norms, {"params": weights["embed_tokens.weight"]}], **how, betas=(0.9, 0.95)
        ),
    )
    for step in (1, 2, 3):
        (loss := cross_entropy(theirs(ids[None, :-1]).logits[0], ids[1:])).backward()
        assert series("run", "loss")[step] == pytest.approx(loss.item(), abs=1e-3)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert series("run", "loss")[3] < series("run", "loss")[1] - 0.3
    final = AutoModelForCausalLM.from_pretrained("run/final")
    assert type(final) is type(theirs)
    # Muon's iteration is in bf16. A step moves a weight by about 6e-4.
    assert_close(final.state_dict(), theirs.state_dict(), rtol=0, atol=2e-4)
