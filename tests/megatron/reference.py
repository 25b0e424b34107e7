"""transformers' Gemma2, small, and with weights large enough for both soft-caps to matter."""

import torch
from transformers import Gemma2Config, Gemma2ForCausalLM

from toolkit_megatron.engines.torch.model import Gemma2
from toolkit_megatron.weights.architecture import Architecture, values_from_config


def reference_model(**changes):
    config = {
        "vocab_size": 384,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "query_pre_attn_scalar": 9,
        "sliding_window": 7,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "initializer_range": 0.2,
        "pad_token_id": None,  # Else the pad row gets no gradient.
        "attn_implementation": "eager",
    }
    torch.manual_seed(0)
    model = Gemma2ForCausalLM(Gemma2Config(**{**config, **changes}))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(std=0.2)
    return model


def ours_like(reference):
    model = Gemma2(Architecture(**values_from_config(reference.config.to_dict())))
    model.load_state_dict(reference.model.state_dict())
    return model
