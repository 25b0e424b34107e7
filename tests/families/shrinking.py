"""Builds a tiny model of any family, from its default config. Nothing here is the product's."""

import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.sft import tiny

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
LAYERS = 4
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers"
# A size, and the fields that get it if their default is an integer.
_SIZES = {
    tiny.VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size
        encoder_hash_byte_group_vocab ngram_vocab_size_base""",
    256: "max_position_embeddings n_positions n_ctx max_seq_len",
    32: """hidden_size d_model n_embd emb_dim embedding_size input_embedding_size
        output_embedding_size hidden_size_global backbone_hidden_size out_hidden_size
        text_hidden_size mamba_d_ssm output_proj_dims mm_embed_dim adapter_in_dim adapter_out_dim
        adapter_input_size projector_input_dim projector_output_dim vision_output_dim image_size
        nemo_conv_channels ext_pw_out_channel depthwise_separable_out_channel output_channels
        pronunciation_embed_dim shape_embed_dim shape_vocab_size""",
    48: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner dff
        dim_ff feed_forward_size mlp_dim intermediate_size_mlp dense_intermediate_size
        first_dense_intermediate_size mlp_only_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim hc_lowrank
        hidden_size_per_layer_input router_hidden_size mamba_head_dim mamba_chunk_size chunk_size
        sliding_window sliding_window_size adapter_rank laurel_rank""",
    8: """head_dim global_head_dim swa_head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim
        kv_channels dim_head attention_head_size linear_head_dim linear_key_head_dim
        linear_value_head_dim mamba_d_state state_size ssm_state_size""",
    4: f"""{_DEPTHS} num_attention_heads n_head n_heads num_heads attention_heads
        decoder_attention_heads encoder_attention_heads num_decoder_attention_heads
        num_encoder_attention_heads swa_num_attention_heads linear_num_heads linear_num_value_heads
        mamba_n_heads mamba_num_heads num_experts num_local_experts n_routed_experts moe_num_experts
        rotary_dim""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k
        moe_topk index_n_heads indexer_n_heads index_num_heads zero_expert_num o_groups
        attn_layer_period n_groups split_ngram_parts heads_per_ngram""",
    1: """depth encoder_layers num_encoder_layers n_group topk_group first_k_dense_replace
        num_dense_layers attn_layer_offset num_global_layers conf_num_hidden_layers""",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# What the rules above leave inconsistent, by `model_type`.
_SPECIAL = {
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 1, 1],
            }
        }
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 16, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {
        "head_dim": 16,
        "per_layer_config": {},
        "layer_types": ["indexed_attention", "sliding_attention"] * 2,
    },
    "emu3": {"vocabulary_map": {"<image>": tiny.VOCABULARY - 1}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 8},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8, "num_experts": 4},
    "kolibri1_1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    # With few heads, ReLU leaves many of the indexer's scores at 0, and padding changes how `topk`
    # breaks those ties.
    "qwen4_exp_text": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "reformer": {"is_decoder": True, "axial_pos_shape": (16, 16), "axial_pos_embds_dim": (16, 16)},
    "zaya": {"num_experts_per_tok": 1},
}
# For a config whose own defaults it refuses.
_TO_BEGIN_WITH = {
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    }
}


def save(family, folder, **changes):
    """Saves the family's model as it is published: with its vision tower, if it has one."""
    name = CAUSAL[family]
    whole = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family, "")
    kind = getattr(transformers, whole if whole.endswith("ForConditionalGeneration") else name)
    config_class = transformers.CONFIG_MAPPING[family]
    if kind.config_class in config_class.sub_configs.values():
        config_class = kind.config_class
    config = _shrunk(config_class, None, changes)
    torch.manual_seed(0)
    model = kind(config)
    for parameter in model.parameters():
        # A constant, such as a gate of zero, would hide a layer or tie a router's choices.
        if parameter.is_floating_point() and parameter.numel():
            parameter.data.nan_to_num_(0, 0, 0)
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny.tokenizer("smollm2").save_pretrained(folder)
    return kind


def _shrunk(kind, default, changes):
    special = _SPECIAL.get(kind.model_type, {})
    default = default or kind(**_TO_BEGIN_WITH.get(kind.model_type, {}))
    depth = getattr(default, "num_hidden_layers", None)
    values = {}
    for field in dataclasses.fields(kind):
        name = field.name
        value = vars(default).get(name, vars(default).get(kind.attribute_map.get(name)))
        # Without a default, the config works a size out from the others.
        derived = field.default is None and name not in ("num_key_value_heads", "head_dim")
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = _shrunk(type(value), value, changes)
        elif name in changes:
            values[name] = changes[name]
        elif name == "output_router_logits":
            values[name] = True
        elif re.search("drop|jitter", name) and isinstance(value, float):
            values[name] = 0.0
        elif re.search("token_(id|index)$", name) and value is not None:
            values[name] = 0 if re.match("pad|bos|eos", name) else tiny.VOCABULARY - 1
        elif isinstance(value, list) and len(value) == depth:
            values[name] = _of_each_kind(value)
        elif name in _SMALL and type(value) is int and not derived:
            values[name] = _SMALL[name] if value > 0 else value
    if "kv_lora_rank" in values:  # Latent attention has a key for each query.
        values["num_key_value_heads"] = _SMALL["num_attention_heads"]
    config = kind(**{**values, **special})
    rope = vars(config).get("rope_parameters") or {}
    for part in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        if "partial_rotary_factor" in part:
            part["partial_rotary_factor"] = max(part["partial_rotary_factor"], 0.5)
    return config


def _of_each_kind(per_layer):
    """A list with an entry for each layer, cut down so that it keeps its different entries."""
    kinds = [entry for at, entry in enumerate(per_layer) if entry not in per_layer[:at]]
    return (kinds * LAYERS)[:LAYERS]
