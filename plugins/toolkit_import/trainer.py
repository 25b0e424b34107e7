"""What other trainers leave to transformers' Trainer, peft and DeepSpeed."""

from collections.abc import Mapping
from typing import Any

from toolkit_import.files import read_json
from toolkit_import.keys import Keys, Reasons

SPEED = "It affects only speed or memory."
REPORTING = "It affects only what is logged."
LAYOUT = "It divides the work among devices. Here --nproc and --fsdp do."
SAVING = "Checkpoints and exports follow the recipe's own settings."
PLAIN_ADAMW = "the recipe trains with AdamW, at one learning rate."
PLAIN_LOSS = "the recipe trains with the plain loss."
PLAIN_LORA = "the recipe trains a plain LoRA adapter, on whole linear layers."
NO_EFFECT: Reasons = {
    "dataloader_* ddp ddp_* torch_compile* torch_empty_cache_steps low_cpu_mem_usage "
    "gradient_checkpointing_kwargs remove_unused_columns device_map auto_find_batch_size": SPEED,
    "fp8_*": "It belongs to fp8.",
    "local_rank fsdp_* *_parallel_size": LAYOUT,
    "run_name logging_* log_level* disable_tqdm include_*tokens* swanlab_* use_swanlab debug "
    "trackio_* use_trackio": REPORTING,
    "save_* overwrite_output_dir": SAVING,
    "push_to_hub hub_*": "Upload the result with toolkit export --push-to-hub.",
    "eval_* evaluation_strategy greater_is_better do_eval": "Evaluation gives the held-out loss.",
}
UNSUPPORTED: Reasons = {
    "neftune_noise_alpha": "the recipe adds no noise to the embeddings.",
    "loraplus_lr_ratio optim_args optim_target_modules": PLAIN_ADAMW,
    "label_smoothing_factor dpo_label_smoothing": PLAIN_LOSS,
    "group_by_length": "a step's rows are drawn at random, whatever their lengths.",
    "dataloader_drop_last": "an epoch's last, short batch is trained on.",
    "fp8": "the recipe computes in 16 or 32 bits.",
    "rope_scaling": "the model's own config decides. Edit its config.json.",
    "resume_from_checkpoint": "the run starts afresh. --init-adapter can take an adapter.",
}
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit")
_OPTIMIZERS_PAGED = ("paged_adamw_8bit", "paged_adamw_32bit")
_DECAYS = {"cosine": "cosine", "linear": "linear", "constant": "constant"}
_DECAYS |= {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}
_TRACKERS = ("tensorboard", "wandb", "mlflow")
_TRAINER_S_ADAMW = {
    "type": "AdamW",
    "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
}
_NO_LIMIT = 10**9


def model(keys: Keys, key: str, revision_key: str) -> None:
    if not keys.has(key):
        keys.require("model_name", key, str)
    elif not keys.awaits("model_name", key):
        name, revision = keys.get(key, str), keys.get(revision_key, str, "main")
        hub_name = name if revision == "main" else f"{name}@{revision}"
        keys.set("model_name", str(keys.locate(name) or hub_name), key, revision_key)
    keys.carry("trust_remote_code", "trust_remote_code", bool)
    keys.carry("output_dir", "output_dir", str)


def start_from(keys: Keys, key: str, name: str, *overruled: str) -> None:
    if not keys.awaits("init_adapter", key):
        keys.set("init_adapter", str(keys.locate(name) or name), key)
    for other in overruled:
        keys.ignore(other, "The adapter that the run starts from decides.")
    if keys.out.extends != "qwen-lora-sft" and keys.out.values.get("loss_type") != "simpo":
        message = f"The reference model includes the adapter of {key} here. In {keys.tool} "
        keys.doubt(key, message + "it may be the base model alone.")


def dropout(keys: Keys) -> None:
    if keys.out.extends == "qwen-lora-sft":
        keys.carry("lora_dropout", "lora_dropout", float, 0.0)
    else:
        keys.set("lora_dropout", 0.0)
        keys.ignore("lora_dropout", f"{keys.tool} turns dropout off for preferences.")


def batch(keys: Keys, micro_key: str, micro: int, passes: int, *passes_keys: str) -> None:
    """The global batch is left to follow from the workers, as it does in both tools."""
    keys.carry("micro_batch_size", micro_key, int, micro)
    keys.set("gradient_accumulation_steps", passes, *passes_keys)
    workers(keys, micro_key)


def workers(keys: Keys, batch_key: str) -> None:
    keys.set("device", "auto")
    if keys.has("ray_num_workers"):
        keys.carry("nproc", "ray_num_workers", int)
        return
    keys.out.set("nproc", 1, "not in the file")
    keys.out.report(
        keys.line(batch_key),
        f"{keys.tool} uses every visible GPU, and the file does not say how many. The recipe uses "
        "one. Set nproc to the number that you used, since it multiplies the batch.",
    )


def pack(keys: Keys, key: str) -> None:
    """Their batch counts full sequences of packed rows, and ours counts rows."""
    names = "micro_batch_size", "gradient_accumulation_steps", "max_length"
    micro, passes, length = sizes = [keys.out.values[name] for name in names]
    if not all(isinstance(size, int) for size in sizes):
        keys.blank("tokens_per_worker", key, "The size of a packed batch depends on a blank.")
        return
    del keys.out.values["gradient_accumulation_steps"]
    parts = [keys.origin(key), keys.out.origins.pop("gradient_accumulation_steps")]
    origin = f"{', '.join(parts)}; {micro} × {passes} packs of {length} tokens"
    keys.out.set("tokens_per_worker", micro * passes * length, origin)


def length(keys: Keys, key: str, default: int) -> None:
    """Neither tool has a limit of its own for the prompt or the answer."""
    for setting in ("max_length", "max_prompt_length", "max_completion_length"):
        keys.carry(setting, key, int, default)
    keys.set("truncate", "tail")


def duration(keys: Keys, epochs_key: str, epochs: float) -> None:
    if keys.awaits("max_steps", "max_steps") or keys.get("max_steps", int, 0) > 0:
        keys.carry("max_steps", "max_steps", int)
        keys.ignore(epochs_key, "max_steps takes its place.")
    else:
        keys.carry("num_train_epochs", epochs_key, float, epochs)
        keys.ignore("max_steps", "It is off.")
    keys.carry("seed", "seed", int, 42)


def optimizer(keys: Keys, key: str) -> None:
    name = keys.get(key, str, "adamw_torch_fused")
    if name in (*_OPTIMIZERS, *_OPTIMIZERS_PAGED):
        keys.set("optim", name, key)
    else:
        nearest = "adamw_8bit" if name.endswith(("8bit", "4bit", "fp8")) else "adamw_torch"
        keys.set("optim", nearest, key)
        keys.reject(key, f"the recipe trains with {nearest} instead.")
    keys.carry("weight_decay", "weight_decay", float, 0.0)
    keys.carry("adam_beta1", "adam_beta1", float, 0.9)
    keys.carry("adam_beta2", "adam_beta2", float, 0.999)
    keys.carry("adam_eps", "adam_epsilon", float, 1e-8)
    keys.carry("clip_grad", "max_grad_norm", float, 1.0)


def schedule(keys: Keys, key: str, default: str, warmup_key: str, warmup: float) -> None:
    """A warm-up below 1 is a share of the run, under either key."""
    name = keys.get(key, str, default)
    keys.set("lr_decay_style", _DECAYS.get(name, default), key)
    if name not in _DECAYS:
        keys.reject(key, f"the recipe decays the learning rate by a {default} schedule instead.")
    if name == "constant":
        keys.out.set("lr_warmup_fraction", 0.0, "transformers' constant schedule has no warm-up")
    elif (warmup := keys.get(warmup_key, float, warmup)) < 1:
        keys.set("lr_warmup_fraction", warmup, warmup_key)
    else:
        keys.set("lr_warmup_iters", int(warmup), warmup_key)
    for unused in ("warmup_steps", "warmup_ratio"):
        reason = "The schedule has no warm-up." if name == "constant" else f"{warmup_key} is used."
        if keys.has(unused):
            keys.ignore(unused, reason)
    options = keys.inner("lr_scheduler_kwargs")
    if name == "cosine_with_min_lr":
        options.carry("min_lr", "min_lr", float)
        least_rate(options, "min_lr_rate")
    options.finish({}, {"*": "the recipe's schedule has no such option."})


def least_rate(keys: Keys, key: str) -> None:
    if (share := keys.get(key, float)) is None:
        return
    if isinstance(peak := keys.out.values["learning_rate"], float):
        keys.set("min_lr", min(peak, float(f"{peak * share:.12g}")), key)
    else:
        keys.blank("min_lr", key, f"{key} is a share of a learning rate that is blank.")


def intervals(keys: Keys) -> None:
    for key in ("logging_steps", "save_steps", "eval_steps"):
        if (steps := keys.get(key, float, 0)) >= 1:
            keys.set(key, int(steps), key)
        elif keys.has(key):
            keys.ignore(key, f"The recipe counts whole steps: set {key}.")
    keys.carry("load_best_model_at_end", "load_best_model_at_end", bool)
    if keys.get("metric_for_best_model", str, "loss") in ("loss", "eval_loss"):
        keys.ignore("metric_for_best_model", "The best model has the lowest held-out loss.")
    else:
        keys.reject("metric_for_best_model", "the best model has the lowest held-out loss.")


def trackers(keys: Keys, wanted: Mapping[str, str]) -> None:
    """From each tracker's name to the key that asks for it."""
    if ours := {name: key for name, key in wanted.items() if name in _TRACKERS}:
        keys.out.set("report_to", [*ours], keys.origin(*dict.fromkeys(ours.values())))
    for name in sorted(wanted.keys() - {*_TRACKERS, "none"}):
        keys.doubt(wanted[name], f"Nothing is sent to {name}. Choose from {', '.join(_TRACKERS)}.")


def hold_out(keys: Keys, key: str) -> None:
    """A size below 1 is a share, and any other counts rows."""
    size = keys.get(key, float, 0)
    if keys.out.values["dev_file"] is not None:
        keys.ignore(key, "The evaluation has data of its own.")
    elif size <= 0:
        keys.set("dev_fraction", 0.0, key)
    else:
        keys.set("dev_fraction", size if size < 1 else 0.99, key)
        keys.set("max_dev_rows", _NO_LIMIT if size < 1 else int(size), key)
        keys.out.remarks.append(f"As many rows are held out as in {keys.tool}, but other ones.")


def shard(keys: Keys, *named: str) -> None:
    if keys.out.values.get("load_in_4bit"):
        for key in named:
            keys.ignore(key, "Each worker holds the whole 4-bit model, which needs more memory.")
    else:
        keys.set("fsdp", True, *named)


def deepspeed(keys: Keys, key: str) -> None:
    """ZeRO changes only memory, but DeepSpeed's file may also bring an optimizer."""
    if not keys.has(key):
        return
    config: Any = keys.section[key]
    if isinstance(config, str):
        try:
            config = read_json(path) if (path := keys.locate(config)) else None
        except (OSError, ValueError, RecursionError):
            config = None
    if not isinstance(config, dict):
        message = f"DeepSpeed's file, {keys.section[key]}, cannot be read as JSON. If it sets an "
        keys.doubt(key, message + "optimizer or a schedule, set those. For ZeRO-3, set fsdp.")
        return
    own = [name for name in ("optimizer", "scheduler") if config.get(name)]
    if config.get("optimizer") == _TRAINER_S_ADAMW:
        own.remove("optimizer")
    sizes = "train_batch_size", "gradient_accumulation_steps", "gradient_clipping"
    own += [name for name in sizes if config.get(name, "auto") != "auto"]
    if isinstance(zero := config.get("zero_optimization"), dict) and zero.get("stage") == 3:
        shard(keys, key)
    if own:
        keys.reject(key, f"the recipe does not read DeepSpeed's own {' and '.join(own)}.")
    keys.ignore(key, "ZeRO affects only memory. If that is short, pass --fsdp.")


def four_bits(keys: Keys, bits_key: str, type_key: str, double_key: str) -> None:
    """bitsandbytes' options, under the names that the caller's tool has for them."""
    keys.set("load_in_4bit", True, bits_key)
    for key, kind, ours in ((type_key, str, "nf4"), (double_key, bool, True)):
        if keys.get(key, kind, ours) == ours:
            keys.ignore(key, "The recipe does the same.")
        else:
            keys.reject(key, "the recipe holds the base in NF4, with double quantization.")
