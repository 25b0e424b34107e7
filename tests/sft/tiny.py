"""Tiny models of real architectures, with real chat templates, saved as users would have them."""

import json
from functools import cache
from importlib.metadata import distribution
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from toolkit_sft.data import builtin, store

SPECIAL = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<bos>", "<start_of_turn>", "<end_of_turn>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
]
VOCABULARY = 640
ROWS = [
    {
        "prompt": "disk " * (3 * n % 11) + f"What broke on day {n}?",
        "completion": "the cache " * n + ".",
    }
    for n in range(1, 8)
]
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 256,  # At rank 16, large enough for the 8-bit optimizer to be 8-bit.
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "bos_token_id": 3,
    "eos_token_id": 0,
    "pad_token_id": None,
}
QWEN3_5 = {
    **_SIZES,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "tie_word_embeddings": True,
}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_LONGROPE |= {"short_factor": [1.0, 1.5], "long_factor": [3.0, 4.0]}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
# The model's class, its config's values, and its template.
MODELS = {
    "qwen3_5": ("Qwen3_5ForCausalLM", QWEN3_5, "qwen3_5_nothink"),
    "qwen3": ("Qwen3ForCausalLM", _SIZES, "qwen3"),
    "qwen3_5_recurrent_last": (
        "Qwen3_5ForCausalLM",
        {**QWEN3_5, "layer_types": QWEN3_5["layer_types"][::-1], "linear_num_value_heads": 4},
        "qwen3_5_nothink",
    ),
    "qwen2": ("Qwen2ForCausalLM", _SIZES, "smollm2"),  # Its projections have biases.
    "mistral": ("MistralForCausalLM", _SIZES, "smollm2"),
    "llama": ("LlamaForCausalLM", _SIZES, "llama3"),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**_SIZES, "final_logit_softcapping": 1.5, "sliding_window": 16}
        | {"attn_logit_softcapping": 0.5},
        "gemma",
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        {**_SIZES, "sliding_window": 16, "layer_types": ["full_attention", "sliding_attention"]},
        "gemma",
    ),
    # As Phi-4-mini: part of each head is rotated, and more slowly in a long sequence.
    "phi3": (
        "Phi3ForCausalLM",
        {**_SIZES, "head_dim": 8, "sliding_window": 40, "original_max_position_embeddings": 90}
        | {"rope_parameters": _LONGROPE, "max_position_embeddings": 4096},
        "smollm2",
    ),
    "olmo2": ("Olmo2ForCausalLM", _SIZES, "smollm2"),
    "mistral_windowed": ("MistralForCausalLM", {**_SIZES, "sliding_window": 16}, "smollm2"),
    "qwen2_windowed": (
        "Qwen2ForCausalLM",
        {**_SIZES, "sliding_window": 16, "use_sliding_window": True, "max_window_layers": 1},
        "smollm2",
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}
        | {
            "attn_pdrop": 0,
            "embd_pdrop": 0,
            "resid_pdrop": 0,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
        None,
    ),
    "granite": ("GraniteForCausalLM", {**_SIZES, "logits_scaling": 3.0}, "smollm2"),
    "phi": ("PhiForCausalLM", _SIZES, "smollm2"),  # Its head has a bias.
    "phimoe": ("PhimoeForCausalLM", {**_SIZES, "num_local_experts": 2}, "smollm2"),
    # It has a dense layer, shared experts and fused experts, and each of them has a `down_proj`.
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        {**_SIZES, "num_hidden_layers": 3, "mlp_only_layers": [0], "num_experts": 4}
        | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
        | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5},
        "smollm2",
    ),
    "mamba": ("MambaForCausalLM", _SIZES, "smollm2"),
    "qwen3_5_whole": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": QWEN3_5, "vision_config": {**_VISION, "out_hidden_size": 32}},
        "qwen3_5_nothink",
    ),
}


def template(name):
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text()


@cache
def _trained_bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    texts = [text for row in builtin.rows() for text in row.values()][:80]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([*texts, *["a\n\n\n"] * 99, "system user assistant " * 9], trainer)
    return bpe.to_str()


def tokenizer(template_name):
    """As in Qwen, EOS is not what ends a turn. As in GPT-2, it is the padding too."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_bpe()),
        bos_token="<bos>",
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        chat_template=template_name and template(template_name),
    )


def save_model(name, folder):
    architecture, values, template_name = MODELS[name]
    model_class = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**values))
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    model.save_pretrained(folder)
    tokenizer(template_name).save_pretrained(folder)
    return Path(folder)


def load_base(name, folder):
    options = {"attn_implementation": "eager"} if name == "gemma2" else {}  # sdpa has no soft cap.
    return getattr(transformers, MODELS[name][0]).from_pretrained(
        folder, dtype=torch.float32, **options
    )


def write_tokens(folder, train, dev):
    """A run's `prepared/`, from examples that are each ids and which of them are supervised."""
    (folder / store.TOKENS).write_bytes(
        b"".join(store.pack(*example) for example in (*train, *dev))
    )
    bounds = accumulate((len(ids) for ids, _ in (*train, *dev)), initial=0)
    spans = np.array([*pairwise(bounds)])
    parts = ([store.Part("", None, part)] for part in (spans[: len(train)], spans[len(train) :]))
    store.write_splits(folder, [], *parts)


def write_rows(path, rows=ROWS):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
