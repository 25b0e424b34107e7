"""transformers' models, small, with weights large enough for every feature to matter."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from toolkit_megatron.engines.torch.model import Decoder
from toolkit_megatron.families.config import read_config

SHAPE = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": None,  # Else the pad row gets no gradient.
}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
YARN = {"rope_parameters": {"rope_type": "yarn", **STRETCHED}, "max_position_embeddings": 256}
GEMMA = {"query_pre_attn_scalar": 9, "sliding_window": 7, "final_logit_softcapping": 3.0}
# transformers' own defaults tie Gemma's head and no other.
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, **YARN},
    "qwen3": YARN,
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0},
    "gemma3_text": {
        **GEMMA,
        "sliding_window_pattern": 3,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}


def reference_model(family="gemma2", **changes):
    values = copy.deepcopy({**SHAPE, **FAMILIES.get(family, {}), **changes})
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **values)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def by_our_names(reference):
    return {name.removeprefix("model."): p for name, p in reference.named_parameters()}


def ours_like(reference):
    model = Decoder(read_config(reference.config.to_dict()))
    model.load_state_dict(by_our_names(reference))
    return model
