"""LLaMA-Factory's keys, and its defaults for those that are left out."""

from toolkit_import import trainer
from toolkit_import.configs import llama_factory_data
from toolkit_import.keys import Keys, Reasons
from toolkit_import.trainer import LAYOUT, PLAIN_ADAMW, PLAIN_LORA, PLAIN_LOSS, SPEED

NAME, MARKS, COMMAND = "LLaMA-Factory", {"model_name_or_path"}, ("llamafactory-cli", "train")
ENV: dict[str, str] = {}

_RECIPES = {"sft": "qwen-lora-sft", "dpo": "lora-dpo", "kto": "lora-kto"}
_OTHER_STAGES = {"pt": "pretraining on documents joined end to end", "rm": "a reward model"}
_ADAPTER = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target", "additional_target")
_ADAPTER_KINDS = ("use_rslora", "use_dora")
_NO_EFFECT: Reasons = {
    "flash_attn": "The plan chooses the attention kernel.",
    "preprocessing_* overwrite_cache cache_dir data_shared_file_system streaming buffer_size "
    "enable_liger_kernel use_unsloth* use_v1_kernels use_reentrant_gc upcast_* use_kv_cache "
    "offload_folder quantization_device_map *_fusion moe_grouped_gemm moe_token_dispatcher_type "
    "recompute_* overlap_* use_packed_sequences": SPEED,
    "sequence_parallel use_distributed_optimizer ray_* resources_per_worker placement_strategy "
    "master_* use_mca use_megatron_bridge use_hyper_parallel hyper_parallel_*": LAYOUT,
    "plot_loss print_param_status compute_accuracy predict_with_generate do_predict report_to "
    "enable_torch_profiler profile*": trainer.REPORTING,
    "export_*": trainer.SAVING,
    "do_sample temperature top_p top_k num_beams max_length max_new_tokens *_penalty infer_* "
    "skip_special_tokens vllm_* sglang_*": "It is for generation.",
    "image_* video_* audio_* media_dir freeze_vision_tower freeze_multi_modal_projector": (
        "Only the text model is trained."
    ),
    "use_fast_tokenizer resize_vocab": "The model's own files decide.",
    "galore_* apollo_* badam_* pissa_* asft_alpha eaft_alpha loraplus_lr_embedding kt_* "
    "freeze_* oft_* ppo_* pref_* kto_* simpo_gamma quantization_* double_quantization "
    "create_new_adapter": "It belongs to something that is not done here.",
    **trainer.NO_EFFECT,
}
UNSUPPORTED: Reasons = {
    "train_on_prompt": "the loss covers only the answers.",
    "mask_history": 'every reply is trained on. Give the earlier ones a "weight" of 0.',
    "use_galore use_apollo use_badam use_adam_mini use_muon": PLAIN_ADAMW,
    "use_dft_loss use_asft_loss use_eaft_loss pref_ftx pref_bco_weight ld_alpha": PLAIN_LOSS,
    "pissa_init use_llama_pro": PLAIN_LORA,
    "ref_model ref_model_*": "the reference is the model that the run starts from.",
    "mixture_of_depths shift_attn": "the model runs as its own config.json says.",
    "use_kt": "the experts stay on the GPUs, unquantized and with no adapter.",
    "pure_bf16": "the trained weights and the optimizer's state stay in fp32.",
    "default_system tool_format preserve_thinking": "the model's chat template decides.",
    "split_special_tokens new_special_tokens_config init_special_tokens": (
        "the tokenizer is used as it is, with add_tokens."
    ),
    "adapter_folder": "add the folder to init_adapter.",
    "freeze_language_model": "the text model is trained.",
    "disable_shuffling": "rows are shuffled.",
    **trainer.UNSUPPORTED,
}


def translate(keys: Keys) -> None:
    llama_factory_data.find_index(keys)  # Any job runs from the folder in which it is found.
    _objective(keys)
    trainer.model(keys, "model_name_or_path", "model_revision")
    llama_factory_data.translate(keys)
    trainer.hold_out(keys, "val_size")
    length(keys)
    _adapter(keys)
    _batch(keys)
    trainer.duration(keys, "num_train_epochs", 3.0)
    keys.carry("learning_rate", "learning_rate", float, 5e-5)
    trainer.optimizer(keys, "optim")
    warmup_key = "warmup_steps" if keys.is_on("warmup_steps") else "warmup_ratio"
    trainer.schedule(keys, "lr_scheduler_type", "linear", warmup_key, 0.0)
    _devices(keys)
    trainer.intervals(keys)
    keys.carry("keep_checkpoints", "save_total_limit", int)
    keys.carry("early_stopping_patience", "early_stopping_steps", int)
    trainer.trackers(keys, dict.fromkeys(keys.get("report_to", list, []), "report_to"))
    keys.finish(_NO_EFFECT, UNSUPPORTED)


def length(keys: Keys) -> None:
    trainer.length(keys, "cutoff_len", 2048)
    remark = "A row over cutoff_len is cut at another place here. The plan counts such rows."
    keys.out.remarks.append(remark)


def preference_loss(keys: Keys) -> None:
    loss = keys.choose("pref_loss", ("sigmoid", "ipo", "simpo"), "sigmoid", "another loss")
    keys.set("loss_type", loss, "pref_loss")
    keys.carry("beta", "pref_beta", float, 0.1)
    if loss == "simpo":
        keys.carry("simpo_gamma", "simpo_gamma", float, 0.5)


def _objective(keys: Keys) -> None:
    if not keys.get("do_train", bool, keys.has("dataset")):
        fix = "Import the file that trains. toolkit eval, chat and export do the other jobs."
        raise keys.error("do_train", "is not true, so the file trains nothing", fix)
    job = _OTHER_STAGES.get(keys.get("stage", str), "another objective")
    stage = keys.choose("stage", _RECIPES, "sft", job)
    if keys.get("train_from_scratch", bool):
        raise keys.leave("train_from_scratch", "training from random weights")
    keys.out.extends = _RECIPES[stage]
    keys.explain("stage", f"makes this a {keys.out.extends} recipe.")
    keys.ignore("do_train", "A recipe always trains.")
    keys.ignore("train_from_scratch", "It is off.")
    if stage == "dpo":
        preference_loss(keys)
    elif stage == "kto":
        keys.carry("beta", "pref_beta", float, 0.1)
        keys.carry("desirable_weight", "kto_chosen_weight", float, 1.0)
        keys.carry("undesirable_weight", "kto_rejected_weight", float, 1.0)
    else:
        keys.carry("router_aux_loss_coef", "moe_aux_loss_coef", float)


def _adapter(keys: Keys) -> None:
    method = keys.choose("finetuning_type", ("lora", "full"), "lora", "another way to fine-tune")
    if added := [*keys.get("add_tokens", list, []), *keys.get("add_special_tokens", list, [])]:
        keys.set("add_tokens", added, "add_tokens", "add_special_tokens")
    if method == "full":
        keys.set("lora_r", 0, "finetuning_type")
        for key in (*_ADAPTER, *_ADAPTER_KINDS):
            keys.ignore(key, "There is no adapter.")
        return
    keys.explain("finetuning_type", "trains a LoRA adapter.")
    _quantization(keys)
    starts = keys.get("adapter_name_or_path", list, [])
    if starts[1:] or (starts and keys.get("create_new_adapter", bool)):
        message = "LLaMA-Factory merges adapters into the base first. Merge them yourself."
        keys.blank("model_name", "adapter_name_or_path", message)
    if starts and not keys.get("create_new_adapter", bool):
        trainer.start_from(keys, "adapter_name_or_path", starts[-1], *_ADAPTER, *_ADAPTER_KINDS)
        return
    keys.carry("lora_r", "lora_rank", int, 8)
    if keys.is_on("lora_alpha"):
        keys.carry("lora_alpha", "lora_alpha", float)
    elif isinstance(rank := keys.out.values["lora_r"], int):
        keys.out.set("lora_alpha", 2.0 * rank, "LLaMA-Factory's default: twice the rank")
    else:
        keys.blank("lora_alpha", "lora_rank", "The default alpha is twice a rank that is blank.")
    keys.ignore("lora_alpha", "It is off.")
    trainer.dropout(keys)
    targets = keys.get("lora_target", list, ["all"])
    keys.set(
        "lora_target_modules", ["all-linear"] if targets == ["all"] else targets, "lora_target"
    )
    keys.carry("modules_to_save", "additional_target", list)
    for key in _ADAPTER_KINDS:
        keys.carry(key, key, bool)


def _quantization(keys: Keys) -> None:
    if not keys.has("quantization_bit") or keys.get("quantization_bit", str) == "none":
        return
    is_bnb = keys.get("quantization_method", str, "bnb") in ("bnb", "bitsandbytes")
    if is_bnb and keys.get("quantization_bit", int) == 4:
        trainer.four_bits(keys, "quantization_bit", "quantization_type", "double_quantization")
        keys.set("load_in_4bit", True, "quantization_bit", "quantization_method")
    else:
        keys.reject("quantization_bit", "the base is not quantized. load_in_4bit gives NF4.")


def _batch(keys: Keys) -> None:
    passes = keys.get("gradient_accumulation_steps", int, 1)
    trainer.batch(keys, "per_device_train_batch_size", 8, passes, "gradient_accumulation_steps")
    keys.carry("per_device_eval_batch_size", "per_device_eval_batch_size", int)
    if keys.out.extends == "qwen-lora-sft":
        if keys.get("neat_packing", bool):
            trainer.pack(keys, "neat_packing")
        elif keys.get("packing", bool):
            trainer.pack(keys, "packing")
            keys.reject("packing", "rows never attend to each other, as with neat_packing.")
    for key in ("packing", "neat_packing"):
        keys.ignore(key, "Rows never attend to each other.")
    for key in (
        "tensor_model_parallel_size",
        "pipeline_model_parallel_size",
        "context_parallel_size",
    ):
        if keys.get(key, int, 1) > 1:
            keys.doubt(key, f"The GPUs of {key} share one batch, so divide nproc by it.")


def _devices(keys: Keys) -> None:
    is_bf16 = keys.get("bf16", bool) or keys.get("pure_bf16", bool)
    mixed = keys.get("mixed_precision", str, "")  # Megatron Bridge's, such as bf16_mixed.
    is_fp16 = keys.get("fp16", bool) or mixed == "fp16_mixed"
    precision = "bf16" if is_bf16 or mixed == "bf16_mixed" else "fp16" if is_fp16 else "fp32"
    named = ["mixed_precision"] * (mixed in ("bf16_mixed", "fp16_mixed"))
    keys.set("precision", precision, "bf16", "fp16", *named, *filter(keys.is_on, ["pure_bf16"]))
    if keys.get("pure_bf16", bool):
        keys.reject("pure_bf16", UNSUPPORTED["pure_bf16"])
    keys.carry("tf32", "tf32", bool)
    keys.carry("deterministic", "full_determinism", bool)
    keys.ignore("gradient_checkpointing", "disable_gradient_checkpointing decides.")
    if (is_off := keys.get("disable_gradient_checkpointing", bool)) is not None:
        keys.set("gradient_checkpointing", not is_off, "disable_gradient_checkpointing")
    if keys.is_on("fsdp"):
        trainer.shard(keys, "fsdp")
    keys.ignore("fsdp", "It is off.")
    trainer.deepspeed(keys, "deepspeed")
