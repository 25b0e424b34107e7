"""A Megatron checkpoint with no config.json, against the transformers model that it came from."""

import argparse
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.megatron.reference import reference_model
from tests.megatron.test_conversion import export_here, rank_file
from toolkit import UserError
from toolkit_megatron.weights.folder import WeightsFolder

# What Megatron's parser holds for a small Llama, with the defaults that a reader could mistake.
PARSED = {
    "num_layers": 3,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 16,
    "vocab_size": None,
    "padded_vocab_size": 384,
    "max_position_embeddings": 256,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-6,
    "swiglu": True,
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "use_rope_scaling": False,
    "rope_scaling_type": None,
    "rope_scaling_factor": 8.0,
    "untie_embeddings_and_output_weights": True,
    "num_experts": None,
    "train_iters": 9,
}
STRETCHED = {"rope_scaling_factor": 4.0, "rotary_base": 500}
LLAMA3 = {"rope_scaling_type": "llama3", "original_max_position_embeddings": 64.0, **STRETCHED}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_scaling_type": "yarn", "rope_scaling_original_max_position_embeddings": 64}
YARN |= STRETCHED
GEMMA2 = {"swiglu": False, "untie_embeddings_and_output_weights": False}
GEMMA2 |= dict.fromkeys(("gelu_tanh", "post_norm", "add_rmsnorm_offset", "input_embeds_norm"), True)
GEMMA2 |= {"interleave_sliding_window": 7, "query_pre_attn_scalar": 9}
GEMMA2 |= {"output_logit_softcapping": 3.0, "attn_logit_softcapping": None}
LLAMA31 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
LLAMA31 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
WINDOWS = {"window_size": (6, 0), "window_attn_skip_freq": [0, 1, 1]}


def save(arguments, model=None):
    rank_file(0).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": model or {}, "args": argparse.Namespace(**arguments)}, rank_file(0))
    return WeightsFolder.find(rank_file(0).parents[1])


@pytest.mark.parametrize(
    ("family", "changes", "arguments"),
    [
        ("llama", {}, LLAMA3),
        (
            "llama",
            {"num_key_value_heads": 4, "head_dim": 8, "rope_parameters": LLAMA31},
            {"group_query_attention": False, "kv_channels": None, "use_rope_scaling": True},
        ),
        ("mistral", {}, {"sliding_window": 6}),
        ("qwen2", {}, {"add_qkv_bias": True, **YARN, **WINDOWS}),
        ("qwen3", {"vocab_size": 383}, {"qk_layernorm": True, "vocab_size": 383, **YARN}),
        ("gemma2", {"attn_logit_softcapping": 50.0}, GEMMA2),
    ],
)
def test_a_training_run_s_arguments_give_the_model(family, changes, arguments):
    model = reference_model(family, **changes)
    model.save_pretrained("hf")
    export_here("hf", "megatron", "megatron")
    Path("megatron/config.json").unlink()
    save(PARSED | arguments, torch.load(rank_file(0))["model"])
    export_here("megatron", "hf", "back")
    again = AutoModelForCausalLM.from_pretrained("back", attn_implementation="eager")
    assert again.config.model_type == family
    ids = torch.arange(0, 380, 10)[None]
    torch.testing.assert_close(again(ids).logits, model(ids).logits, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"num_experts": 8}, "it has num_experts 8"),
        ({"normalization": "LayerNorm"}, "it has normalization LayerNorm"),
        ({"add_bias_linear": True}, "it has add_bias_linear"),
        ({"rotary_percent": 0.5}, "it has rotary_percent 0.5"),
        ({"rope_scaling_type": "longrope"}, "it has rope_scaling_type longrope"),
        ({**YARN, "beta_fast": 8}, "it has beta_fast 8"),
        ({"swiglu": False}, "its MLP has no gate"),
        ({"apply_layernorm_1p": True}, "closest to llama, but has add_rmsnorm_offset True"),
        ({"add_qkv_bias": True, "qk_layernorm": True}, "closest to qwen2, but has qk_layernorm"),
        (WINDOWS, "closest to mistral, but has sliding_window_pattern GLL"),
        ({"window_size": (6, 6)}, "impossible window_size"),
        ({"rope_scaling_type": "llama3"}, "impossible original_max_position_embeddings"),
        ({"num_attention_heads": 0}, "impossible num_attention_heads"),
        ({"model_type": "llama"}, "converted by MindSpeed"),
        ({"mock_data": True, "train_iters": None}, "converted by MindSpeed"),
    ],
)
def test_arguments_that_give_no_model_of_ours_are_refused_by_name(arguments, named):
    with pytest.raises(UserError, match=named):
        save(PARSED | arguments).architecture()


def test_no_arguments_leave_the_model_to_the_recipe_and_a_converter_s_can_give_gemma2():
    assert save({}).architecture() == {}
    converted = save({"model_type": "gemma2", "swiglu": True, "num_key_value_heads": 16})
    values = converted.architecture()
    assert (values["family"], values["swiglu"], values["num_query_groups"]) == ("gemma2", False, 16)
    assert (values["interleave_sliding_window"], values["output_logit_softcapping"]) == (4096, 30)
