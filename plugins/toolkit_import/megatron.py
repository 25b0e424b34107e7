"""The flags of Megatron's and MindSpeed's `pretrain_gpt.py`, and their defaults."""

from typing import Any

from toolkit_import.flags import Flags
from toolkit_import.keys import Reasons
from toolkit_import.result import has_blank
from toolkit_import.trainer import REPORTING, SAVING, SPEED

NAME = "Megatron"
# Settings that have the flag's name, with their type and Megatron's default.
_SAME: dict[str, tuple[type, Any]] = {
    "tensor_model_parallel_size": (int, 1),
    "pipeline_model_parallel_size": (int, 1),
    "context_parallel_size": (int, None),
    "sequence_parallel": (bool, False),
    "max_position_embeddings": (int, None),
    "untie_embeddings_and_output_weights": (bool, False),
    "qk_layernorm": (bool, False),
    "add_qkv_bias": (bool, False),
    "norm_epsilon": (float, 1e-5),
    "init_method_std": (float, 0.02),
    "rotary_base": (float, 10000.0),
    "rope_scaling_factor": (float, None),
    "original_max_position_embeddings": (int, None),
    "low_freq_factor": (float, None),
    "high_freq_factor": (float, None),
    "reset_attention_mask": (bool, None),
    "tokenizer_name_or_path": (str, None),
    "data_cache_path": (str, None),
    "split": (str, "969,30,1"),
    "seed": (int, 1234),
    "min_lr": (float, 0.0),
    "lr_decay_iters": (int, None),
    "lr_wsd_decay_iters": (int, None),
    "lr_wsd_decay_style": (str, None),
    "weight_decay": (float, 0.01),
    "adam_beta1": (float, 0.9),
    "adam_beta2": (float, 0.999),
    "adam_eps": (float, 1e-8),
    "clip_grad": (float, 1.0),
    "eval_iters": (int, 100),
    "make_vocab_size_divisible_by": (int, None),
}
_REQUIRED = ("num_layers", "hidden_size", "num_attention_heads", "seq_length", "micro_batch_size")
_GEMMA = ("gelu_tanh", "add_rmsnorm_offset", "post_norm", "input_embeds_norm")
# What we always do: the flag's value for that, and Megatron's default.
_FIXED: dict[str, tuple[type, Any, Any]] = {
    "normalization": (str, "RMSNorm", "LayerNorm"),
    "disable_bias_linear": (bool, True, False),
    "attention_dropout": (float, 0.0, 0.1),
    "hidden_dropout": (float, 0.0, 0.1),
    "rotary_percent": (float, 1.0, 1.0),
    "optimizer": (str, "adam", "adam"),
    "expert_model_parallel_size": (int, 1, 1),
    "attention_mask_type": (str, "causal", "causal"),
    "handler_name": (str, "GeneralPretrainHandler", "GeneralPretrainHandler"),
}
_SPECS = ("gemma2_spec", "qwen3_spec")
_NO_EFFECT: Reasons = {
    "use_mcore_models use_flash_attn use_fused_* no_*_fusion transformer_impl attention_backend "
    "cross_entropy_loss_fusion cross_entropy_fusion_impl use_ascend_* coc_* no_persist_layer_norm "
    "enable_cuda_graph cuda_graph_*": "The engine chooses its kernels.",
    "use_distributed_optimizer overlap_* tp_comm_overlap reuse_fp32_param swap_attention "
    "manual_gc* tp_2d tp_x "
    "swap_optimizer* recompute_* enable_recompute_layers_per_pp_rank num_workers workers "
    "tp_y num_layers_per_virtual_pipeline_stage num_layer_list context_parallel_algo cp_* "
    "use_cp_send_recv_overlap ulysses_degree_in_cp kv_head_repeat_before_uly_alltoall "
    "no_create_attention_mask_in_dataloader no_mmap_bin_files empty_unused_memory_level "
    "distribute_saved_activations num_dataset_builder_threads": SPEED,
    "distributed_backend distributed_timeout_minutes disable_gloo_group no_shared_storage": (
        "The engine connects its workers."
    ),
    "ai_framework": "--engine chooses. With NPUs and a MindSpeed checkout, it is mindspeed.",
    "attention_softmax_in_fp32 accumulate_allreduce_grads_in_fp32 calculate_per_token_loss": (
        "The recipe always does so."
    ),
    "no_check_for_nan_in_loss_and_grad": "The recipe always checks the loss.",
    "initial_loss_scale min_loss_scale loss_scale_window": "fp16 finds its own loss scale.",
    "tokenizer_padding_side": "Samples are never padded.",
    "tokenizer_not_use_fast": "The tokenizer's own files decide.",
    "no_load_optim no_load_rng finetune enable_hf2mg_convert model_type_hf auto_detect_ckpt_format "
    "exit_on_missing_checkpoint": "load reads the weights alone, and recognises their format.",
    "ckpt_format no_save_optim no_save_rng async_save exit_signal_handler": SAVING,
    "log_* timing_log_* tensorboard_* wandb_* profile*": REPORTING,
}
_UNSUPPORTED: Reasons = {
    "num_experts moe_*": "the recipe trains dense models.",
    "fp8_*": "the recipe computes in 16 or 32 bits.",
}


def translate(flags: Flags) -> None:
    flags.rename(
        {
            "rope_scaling_original_max_position_embeddings": "original_max_position_embeddings",
            "tokenizer_model": "tokenizer_name_or_path",
        }
    )
    for key in _REQUIRED:
        flags.require(key, key, int)
    _shape(flags)
    _layers(flags)
    for key, (kind, default) in _SAME.items():
        flags.carry(key, key, kind, default)
    for key, (kind, ours, default) in _FIXED.items():
        _expect(flags, key, flags.get(key, kind, default), ours)
    _data(flags)
    _schedule(flags)
    _running(flags)
    flags.finish(_NO_EFFECT, _UNSUPPORTED)


def _expect(flags: Flags, key: str, value: object, *ours: object) -> None:
    """Where the flag is absent, `value` is Megatron's default, which may differ from ours too."""
    flag = "--" + key.replace("_", "-")
    if has_blank(flags.section.get(key)):
        flags.origin(key)  # `finish` keeps the blank.
    elif value in ours:
        flags.ignore(key, "The recipe does the same.")
    elif flags.has(key):
        flags.reject(key, f"the recipe has only {' and '.join(map(str, ours))}.")
    else:
        wanted = flag if ours[0] is True else f"{flag} {ours[0]}"
        flags.out.reject(0, f"Leaving out {flag}", f"the recipe trains as with {wanted}.")


def _shape(flags: Flags) -> None:
    """A size that follows from a blank is blank too, whatever stands in for it here."""
    hidden, heads = (max(1, flags.get(key, int, 1)) for key in _REQUIRED[1:3])
    if flags.has("ffn_hidden_size"):
        flags.carry("ffn_hidden_size", "ffn_hidden_size", int)
    else:
        width = int(4 * hidden * 2 / 3 / 64) * 64 if flags.has("swiglu") else 4 * hidden
        flags.set("ffn_hidden_size", width, "hidden_size")
    if flags.has("kv_channels"):
        flags.carry("kv_channels", "kv_channels", int)
    else:
        flags.set("kv_channels", hidden // heads, "hidden_size", "num_attention_heads")
    if flags.has("group_query_attention"):
        groups = flags.get("num_query_groups", int, 1)
        flags.set("num_query_groups", groups, "group_query_attention", "num_query_groups")
    else:
        flags.set("num_query_groups", heads, "num_attention_heads")
        flags.ignore("num_query_groups", "Megatron needs --group-query-attention with it.")
    flags.carry(
        "vocab_size", "padded_vocab_size" if flags.has("padded_vocab_size") else "vocab_size", int
    )
    flags.ignore("vocab_size", "--padded-vocab-size takes its place.")


def _layers(flags: Flags) -> None:
    if flags.out.extends == "gemma2-9b":
        for key in _GEMMA:
            _expect(flags, key, flags.get(key, bool, False), True)
        for key in ("interleave_sliding_window", "query_pre_attn_scalar"):
            flags.set(key, flags.get(key, int), key)
        flags.carry("output_logit_softcapping", "output_logit_softcapping", float, 0.0)
        flags.out.remarks.append(
            "gemma2-9b caps attention scores at 50, like the published model. MindSpeed does not: "
            "to match it on our other engines, set attn_logit_softcapping to 0."
        )
    else:
        _expect(flags, "swiglu", flags.get("swiglu", bool, False), True)
        if flags.has("sliding_window"):  # MindSpeed does not count the query's own position.
            window = flags.get("sliding_window", int, 0) + 1
            flags.set("interleave_sliding_window", window, "sliding_window")
            flags.set("sliding_window_pattern", "L", "sliding_window")
    if "".join(flags.words("spec")[:1]).endswith(_SPECS):
        flags.ignore("spec", "The model's settings choose the layers.")
    is_rotary = flags.get("use_rotary_position_embeddings", bool, False)
    flags.ignore("use_rotary_position_embeddings", "Positions are always rotary.")
    positions = "rope" if is_rotary else flags.get("position_embedding_type", str)
    _expect(flags, "position_embedding_type", positions, "rope")
    if flags.has("use_rope_scaling"):
        flags.set("rope_scaling_type", "llama3", "use_rope_scaling")
        flags.carry("rope_scaling_factor", "rope_scaling_factor", float, 8.0)
        flags.set("original_max_position_embeddings", 8192)
    elif flags.get("rope_scaling_type", str) in ("llama3", "yarn"):
        flags.carry("rope_scaling_type", "rope_scaling_type", str)


def _data(flags: Flags) -> None:
    if flags.has("data_path"):
        flags.set("data_path", flags.words("data_path"), "data_path")
    else:
        flags.require("data_path", "data_path", str)
    kind = flags.get("tokenizer_type", str)
    _expect(flags, "tokenizer_type", kind, "PretrainedFromHF", "HuggingFaceTokenizer")
    flags.carry("load", "load", str)
    flags.carry("output_dir", "save", str)
    if flags.has("load") and not any(map(flags.has, ("no_load_optim", "finetune"))):
        flags.reject("load", "Megatron also loads its optimizer's state. The recipe loads weights.")


def _schedule(flags: Flags) -> None:
    values = flags.out.values
    if flags.has("global_batch_size"):
        flags.carry("global_batch_size", "global_batch_size", int)
    else:
        message = "With no --global-batch-size, it is the micro-batch × the data-parallel size."
        flags.blank("global_batch_size", "global_batch_size", message)
    batch = values["global_batch_size"]
    for setting, steps, samples in (
        ("max_steps", "train_iters", "train_samples"),
        ("lr_decay_iters", "lr_decay_iters", "lr_decay_samples"),
        ("lr_warmup_iters", "lr_warmup_iters", "lr_warmup_samples"),
    ):
        if flags.has(samples) and isinstance(batch, int) and batch > 0:
            flags.set(setting, flags.get(samples, int, 0) // batch, samples)
        else:
            flags.carry(setting, steps, int)
    if "max_steps" not in values:
        flags.require("max_steps", "train_iters", int)
    if "lr_warmup_iters" not in values or flags.has("lr_warmup_fraction"):
        flags.carry("lr_warmup_fraction", "lr_warmup_fraction", float, 0.0)
        if values.get("lr_warmup_iters") == 0:
            del values["lr_warmup_iters"]
    flags.require("learning_rate", "lr", float)
    if flags.get("lr_decay_style", str, "linear") in ("cosine", "linear", "constant", "WSD"):
        flags.carry("lr_decay_style", "lr_decay_style", str, "linear")


def _running(flags: Flags) -> None:
    precision = next((name for name in ("bf16", "fp16") if flags.get(name, bool)), "fp32")
    flags.set("precision", precision, "bf16", "fp16")
    flags.carry("logging_steps", "log_interval", int, 100)
    flags.carry("save_steps", "save_interval", int, 0)
    flags.carry("eval_steps", "eval_interval", int, 1000)
    flags.carry("stop_at_step", "exit_interval", int)
    if flags.get("recompute_granularity", str) == "full":
        flags.set("activation_checkpointing", True, "recompute_granularity")
    asked = {"tensorboard": "tensorboard_dir", "wandb": "wandb_project"}
    if trackers := [name for name, key in asked.items() if flags.has(key)]:
        origin = ", ".join(f"line {flags.line(asked[name])}" for name in trackers)
        flags.out.set("report_to", trackers, origin)
