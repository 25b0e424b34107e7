"""The families that ship with the toolkit. Each has a parity test against transformers."""

from toolkit import Family

_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}

FAMILIES = [
    Family("llama", "LlamaForCausalLM"),
    Family(
        "mistral",
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    Family("qwen2", "Qwen2ForCausalLM", _QWEN, qkv_biases=True),
    Family("qwen3", "Qwen3ForCausalLM", {**_QWEN, "head_dim": 128}, qk_norms=True),
    Family(
        "gemma2",
        "Gemma2ForCausalLM",
        {
            **_GEMMA,
            "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        gelu=True,
        norm_offset=True,
        post_norms=True,
        scales_embeddings=True,
        window_pattern="LG",
    ),
    Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        {
            **_GEMMA,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "final_logit_softcapping": None,
        },
        gelu=True,
        norm_offset=True,
        post_norms=True,
        qk_norms=True,
        scales_embeddings=True,
        window_pattern="LLLLLG",
        text_model_of="gemma3",
    ),
]
