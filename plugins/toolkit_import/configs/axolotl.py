"""Axolotl's keys, and its defaults for those that are left out."""

from toolkit_import import trainer
from toolkit_import.configs import axolotl_data
from toolkit_import.keys import Keys, Reasons
from toolkit_import.trainer import LAYOUT, PLAIN_ADAMW, PLAIN_LORA, PLAIN_LOSS, SPEED

NAME, MARKS, COMMAND = "Axolotl", {"base_model"}, ("axolotl", "train")
ENV: dict[str, str] = {}

_RECIPES = {None: "qwen-lora-sft", "kto": "lora-kto"}
_RECIPES |= dict.fromkeys(("dpo", "ipo", "simpo"), "lora-dpo")
_OTHER_JOBS = {
    "processor_type": "training on images or audio",
    "reward_model": "a reward model",
    "process_reward_model": "a reward model",
    "pretraining_dataset": "pretraining on a stream of packed documents",
    "reinit_weights": "training from random weights",
    "diffusion": "a diffusion objective",
    "kd_trainer": "distillation",
    "trainer_cls": "a trainer of its own",
}
_SHAPE = ("lora_r", "lora_alpha", "lora_target_modules", "lora_target_linear")
_ADAPTER = (*_SHAPE, "lora_dropout", "lora_modules_to_save", "peft_use_dora", "peft_use_rslora")
_HARMLESS_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab")
_NO_EFFECT: Reasons = {
    "attn_implementation *_attention flash_attn_* flash_optimum flex_attn_* sdpa_varlen "
    "gemma4_hybrid_attn_impl": "The plan chooses the attention kernel.",
    "liger_* *_kernel use_*kernels use_scattermoe use_sonicmoe experts_implementation tiled_mlp* "
    "cut_cross_entropy chunked_cross_entropy* *_offloading selective_checkpointing gc_* "
    "pad_to_* sample_packing_* eval_sample_packing batch_flattening multipack_real_batches "
    "total_*tokens dataset_prepared_path dataset_processes "
    "dataset_num_proc dataset_keep_in_memory skip_prepare_dataset push_dataset_to_hub streaming* "
    "experimental_skip_move_to_device max_memory gpu_memory_limit lora_on_cpu deepcompile "
    "qlora_sharded_model_loading torchdistx_path precompute_ref_log_probs dpo_padding_free "
    "gptq_* base_model_ignore_patterns llama4_linearized_experts dsv4_fp4_grouped_mode "
    "embeddings_skip_upcast": SPEED,
    "dp_*_size sequence_parallel_degree expert_parallel_* heads_k_stride ring_attn_func use_ray "
    "ray_* resources_per_worker world_size device": LAYOUT,
    "wandb_* mlflow_* hf_mlflow_* use_wandb use_mlflow use_tensorboard": (
        "A tracker reads its own environment variables, such as WANDB_PROJECT."
    ),
    "comet_* use_comet otel_* use_otel_metrics profiler_* include_tkps gradio_* generation_* "
    "generate_samples do_*_eval bench_* strict": trainer.REPORTING,
    "saves_per_epoch evals_per_epoch": "The recipe counts steps: set save_steps and eval_steps.",
    "loss_watchdog_*": "The recipe does not stop at a high loss.",
    "model_type type_of_model cls_model_config tokenizer_type tokenizer_use_fast tokenizer_legacy "
    "is_*_derived_model lora_fan_in_fan_out gptq": "The model's own files decide.",
    "hf_use_auth_token": "The hub's client uses HF_TOKEN, or the saved login.",
    "eot_tokens": "The token that ends a turn is found from the chat template.",
    "freeze_mm_modules": "Only the text model is trained.",
    "loraplus_lr_embedding relora_* lisa_* eaft_* qgalore_* dion_* num_labels max_prompt_len "
    "mean_resizing_embeddings merge_*": "It belongs to something that is not done here.",
    **trainer.NO_EFFECT,
}
_UNSUPPORTED: Reasons = {
    "train_on_inputs": "the loss covers only the answers.",
    "load_in_8bit": "the base is not quantized, which needs more memory. See load_in_4bit.",
    "quantize_moe_experts nvfp4_merge_aware": "fused experts are not quantized here.",
    "qat use_onebitllms": "the recipe does no quantization-aware training.",
    "unfrozen_parameters lisa_n_layers": "the recipe freezes no part of the text model.",
    "lora_target_parameters lora_*_pattern lora_exclude_modules peft peft_* relora": PLAIN_LORA,
    "relora_steps": PLAIN_LORA,
    "max_packed_sequence_len": "it is Axolotl's old packing. See tokens_per_worker.",
    "embedding_lr embedding_lr_scale lr_groups": PLAIN_ADAMW,
    "lr_quadratic_warmup cosine_constant_lr_ratio jagged_restart_* lr_div_factor": (
        "the recipe warms up linearly, and decays once."
    ),
    "use_eaft dpo_use_weighting dpo_loss_weights rpo_alpha dpo_norm_loss llmcompressor": PLAIN_LOSS,
    "model_config overrides_of_model_* model_kwargs base_model_config scaling_softmax* "
    "sage_attention s2_attention use_pose": "the model runs as its own config.json says.",
    "tokenizer_config tokenizer_use_mistral_common added_tokens_overrides": (
        "the tokenizer in the model's folder is used as it is."
    ),
    "resize_token_embeddings_to_32x shrink_embeddings": "the embeddings keep their size.",
    "fix_untrained_tokens": "name those tokens in add_tokens instead.",
    "default_system_message chat_template_kwargs": "put it in each row of the data instead.",
    "dataset_exact_deduplication min_sample_len dataset_shard_*": "every row is trained on.",
    "curriculum_sampling sample_packing_sequentially": "rows are shuffled.",
    "accelerator_config": "the recipe does not use accelerate. Check what the options did.",
    **trainer.UNSUPPORTED,
}


def translate(keys: Keys) -> None:
    _objective(keys)
    trainer.model(keys, "base_model", "revision_of_model")
    axolotl_data.translate(keys)
    trainer.hold_out(keys, "val_set_size")
    _length(keys)
    _adapter(keys)
    _vocabulary(keys)
    _batch(keys)
    _optimization(keys)
    _devices(keys)
    _reporting(keys)
    keys.finish(_NO_EFFECT, _UNSUPPORTED)


def _objective(keys: Keys) -> None:
    for key, job in _OTHER_JOBS.items():
        if keys.is_on(key):
            raise keys.leave(key, job)
    if "Classification" in keys.get("model_type", str, ""):
        raise keys.leave("model_type", "a classifier")
    method = keys.choose("rl", _RECIPES, None, "another objective")
    keys.out.extends = _RECIPES[method]
    keys.explain("rl", f"makes this a {keys.out.extends} recipe.")
    if method is None:
        return
    trl = keys.inner("trl")
    beta = trl if trl.has("beta") else keys
    beta_key = "beta" if beta is trl else "dpo_beta" if keys.has("dpo_beta") else "rl_beta"
    beta.carry("beta", beta_key, float, 0.1)
    trl.finish({}, {})
    if method == "kto":
        keys.carry("desirable_weight", "kto_desirable_weight", float, 1.0)
        keys.carry("undesirable_weight", "kto_undesirable_weight", float, 1.0)
        return
    losses = keys.get("dpo_loss_type", list, ["sigmoid"]) if method == "dpo" else [method]
    if losses not in (["sigmoid"], ["ipo"], ["simpo"]):
        raise keys.leave("dpo_loss_type", "another preference loss")
    keys.set("loss_type", losses[0], "rl", *["dpo_loss_type"] * (method == "dpo"))
    if method == "simpo":
        keys.carry("simpo_gamma", "simpo_gamma", float, 0.5)
        if keys.get("cpo_alpha", float, 1.0):
            keys.reject("cpo_alpha", "unless it is 0, Axolotl adds the chosen answer's own loss.")
        keys.ignore("cpo_alpha", "It is off.")


def _length(keys: Keys) -> None:
    trainer.length(keys, "sequence_len", 512)
    if keys.get("excess_length_strategy", str, "drop") == "truncate":
        keys.explain("excess_length_strategy", "cuts a row's end. Here the prompt is cut first.")
    elif keys.has("excess_length_strategy"):
        keys.reject("excess_length_strategy", "a long row is truncated, and trained on.")
    else:
        message = "Axolotl drops rows over sequence_len. Here they are truncated and trained on, "
        keys.doubt("sequence_len", message + "and the plan says how many there are.")


def _adapter(keys: Keys) -> None:
    if not keys.choose("adapter", (None, "lora", "qlora"), None, "another kind of adapter"):
        keys.set("lora_r", 0, "adapter")
        for key in (*_ADAPTER, "lora_model_dir", "load_in_4bit"):
            keys.ignore(key, "There is no adapter.")
        return
    keys.explain("adapter", "trains a LoRA adapter.")
    if keys.get("load_in_4bit", bool):
        options = keys.inner("bnb_config_kwargs")
        trainer.four_bits(options, "", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
        options.finish({"bnb_4bit_quant_storage bnb_4bit_compute_dtype": SPEED}, {})
        keys.set("load_in_4bit", True, "load_in_4bit")
    keys.ignore("load_in_4bit", "It is off.")
    if start := keys.get("lora_model_dir", str):
        trainer.start_from(keys, "lora_model_dir", start, *_ADAPTER)
        return
    keys.require("lora_r", "lora_r", int)
    keys.require("lora_alpha", "lora_alpha", float)
    trainer.dropout(keys)
    keys.carry("modules_to_save", "lora_modules_to_save", list)
    keys.carry("use_dora", "peft_use_dora", bool)
    keys.carry("use_rslora", "peft_use_rslora", bool)
    _targets(keys)


def _targets(keys: Keys) -> None:
    key = "lora_target_modules"
    is_pattern = isinstance(keys.section.get(key), str)
    names = [keys.get(key, str)] if is_pattern and keys.has(key) else keys.get(key, list, [])
    tables = [name for name in names if name in ("embed_tokens", "lm_head")]
    if keys.get("lora_target_linear", bool):
        keys.set(key, ["all-linear"], "lora_target_linear", key)
    elif layers := [name for name in names if name not in tables]:
        keys.set(key, layers, key, "lora_target_linear")
    else:
        keys.blank(key, key, "No linear layer is named for the adapter.")
        keys.ignore("lora_target_linear", "It is off.")
    if tables:
        keys.reject(key, f"{' and '.join(tables)} get no adapter. modules_to_save trains them.")


def _vocabulary(keys: Keys) -> None:
    special = keys.inner("special_tokens")
    added = special.get("additional_special_tokens", list, [])
    origins = [special.origin("additional_special_tokens")]
    if isinstance(keys.section.get("tokens"), dict):  # Axolotl takes only a list.
        keys.reject("tokens", "it must be a list. Special tokens go under special_tokens.")
    else:
        added = [*keys.get("tokens", list, []), *added]
        origins.insert(0, keys.origin("tokens"))
    if added:
        keys.out.set("add_tokens", added, ", ".join(filter(None, origins)))
        keys.awaits("add_tokens", "tokens")
        special.awaits("add_tokens", "additional_special_tokens")
    for key in filter(special.has, ("bos_token", "eos_token")):
        message = f"The tokenizer keeps its own {key}, and the chat template decides how a turn "
        special.doubt(key, message + f"ends. Check that it is {special.get(key, str)}.")
    special.finish({"pad_token unk_token": "It is never trained on."}, {})
    if keys.get("model_quantization_config", str) == "Mxfp4Config":
        for key in ("model_quantization_config", "model_quantization_config_kwargs"):
            keys.ignore(key, "The plan says whether the model is dequantized.")


def _batch(keys: Keys) -> None:
    micro = keys.get("micro_batch_size", int, 1)
    if keys.has("batch_size") and not keys.has("gradient_accumulation_steps"):
        passes = max(1, keys.get("batch_size", int, 1) // max(1, micro))
        trainer.batch(keys, "micro_batch_size", 1, passes, "batch_size")
    else:
        passes = keys.get("gradient_accumulation_steps", int, 1)
        trainer.batch(keys, "micro_batch_size", 1, passes, "gradient_accumulation_steps")
        if keys.has("batch_size"):
            keys.reject("batch_size", "Axolotl takes it or gradient_accumulation_steps, not both.")
    keys.carry("per_device_eval_batch_size", "eval_batch_size", int)
    if keys.out.extends == "qwen-lora-sft" and keys.get("sample_packing", bool):
        trainer.pack(keys, "sample_packing")
    keys.ignore("sample_packing", "A batch counts rows.")
    for key in ("context_parallel_size", "sequence_parallel_degree", "tensor_parallel_size"):
        if keys.get(key, int, 1) > 1:
            keys.doubt(key, f"The GPUs of {key} share one batch, so divide nproc by it.")


def _optimization(keys: Keys) -> None:
    trainer.duration(keys, "num_epochs", 1.0)
    keys.require("learning_rate", "learning_rate", float)
    trainer.optimizer(keys, "optimizer")
    warmup_key = "warmup_steps" if keys.has("warmup_steps") else "warmup_ratio"
    trainer.schedule(keys, "lr_scheduler", "cosine", warmup_key, 0.03)
    values = keys.out.values
    if values.get("lr_warmup_iters") == 1:
        keys.out.set("lr_warmup_iters", 2, f"{keys.origin(warmup_key)}, which Axolotl raises to 2")
    if values.get("lr_warmup_fraction") and not keys.has(warmup_key):
        keys.out.remarks.append("Axolotl's default warm-up is 3% of the steps, but at most 100.")
    if values["lr_decay_style"] == "cosine":
        trainer.least_rate(keys, "cosine_min_lr_ratio")
    keys.ignore("cosine_min_lr_ratio", "The schedule is not a cosine.")
    if keys.get("shuffle_merged_datasets", bool, True):
        keys.ignore("shuffle_merged_datasets", "Rows are always shuffled.")
    else:
        keys.doubt("shuffle_merged_datasets", "Rows are always shuffled here.")
    if keys.section.get("model_config") == {"output_router_logits": True}:
        message = "The load-balancing loss needs its weight, which is in the model's config.json."
        keys.blank("router_aux_loss_coef", "model_config", message)


def _devices(keys: Keys) -> None:
    named = "bf16", "bfloat16", "fp16", "float16", "float32"
    is_auto = keys.get("bf16", str, "auto") == "auto"
    if keys.is_on("bfloat16") or (not is_auto and keys.is_on("bf16")):
        precision = "bf16"
    elif keys.is_on("fp16") or keys.is_on("float16"):
        precision = "fp16"
    else:
        precision = "auto" if is_auto and not keys.is_on("float32") else "fp32"
    keys.set("precision", precision, *named)
    keys.set("tf32", not keys.has("tf32") or keys.is_on("tf32"), "tf32")
    if keys.has("gradient_checkpointing"):
        is_on = keys.is_on("gradient_checkpointing")
        keys.set("gradient_checkpointing", is_on, "gradient_checkpointing")
    if sharded := [*filter(keys.is_on, ("fsdp", "fsdp_config"))]:
        trainer.shard(keys, *sharded)
    keys.ignore("fsdp", "It is off.")
    trainer.deepspeed(keys, "deepspeed")
    plugins = keys.get("plugins", list, [])
    harmless = tuple(f"axolotl.integrations.{name}." for name in _HARMLESS_PLUGINS)
    if others := [name for name in plugins if not name.startswith(harmless)]:
        keys.reject("plugins", f"the recipe does not run {', '.join(others)}.")
    keys.ignore("plugins", "They affect only speed, memory or logging.")


def _reporting(keys: Keys) -> None:
    trainer.intervals(keys)
    keys.carry("keep_checkpoints", "save_total_limit", int, 4)
    keys.carry("early_stopping_patience", "early_stopping_patience", int)
    saves, evaluations = (keys.get(key, float) for key in ("save_steps", "eval_steps"))
    if keys.is_on("early_stopping_patience") and saves and evaluations and not saves % evaluations:
        keys.set("load_best_model_at_end", True, "early_stopping_patience")
    if keys.get("auto_resume_from_checkpoints", bool):
        keys.set("resume_from_checkpoint", "auto", "auto_resume_from_checkpoints")
    keys.ignore("auto_resume_from_checkpoints", "It is off.")
    switches = {"wandb_project": "wandb", "use_wandb": "wandb", "use_tensorboard": "tensorboard"}
    switches |= {"mlflow_tracking_uri": "mlflow", "use_mlflow": "mlflow"}
    trainer.trackers(keys, {name: key for key, name in switches.items() if keys.is_on(key)})
    for key in filter(keys.has, ("wandb_project", "mlflow_tracking_uri")):
        keys.out.remarks.append(
            f"Set {key.upper()} in the environment, as on line {keys.line(key)}."
        )
