"""The flags of a trainer that is built on transformers' `Trainer`, and their defaults."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from toolkit_import import trainer
from toolkit_import.files import first_rows
from toolkit_import.flags import Flags
from toolkit_import.keys import Reasons
from toolkit_import.result import has_blank

RECIPES = {"sft": "qwen-lora-sft", "dpo": "lora-dpo", "kto": "lora-kto"}


@dataclass(frozen=True)
class Dialect:
    name: str
    spellings: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # Where they are not transformers'.


TRL = Dialect(
    "TRL",
    {"max_seq_length": "max_length", "dataset_text_field": "text_field"},
    {"lora_r": 16, "lora_alpha": 32.0, "lora_dropout": 0.05, "max_length": 1024},
)
SWIFT = Dialect(
    "ms-swift",
    {
        "model": "model_name_or_path",
        "dataset": "train_file",
        "val_dataset": "dev_file",
        "lora_rank": "lora_r",
        "train_type": "tuner_type",
        "target_modules": "lora_target_modules",
        "split_dataset_ratio": "dev_fraction",
        "attn_impl": "attn_implementation",
    },
    {"lora_r": 8, "lora_alpha": 32.0, "lora_dropout": 0.05, "batch": 1, "schedule": "cosine"},
)
OWN = Dialect(
    "Trainer",
    {
        **dict.fromkeys(("model_name", "model", "model_id"), "model_name_or_path"),
        **dict.fromkeys(("data_path", "train_data", "train_path"), "train_file"),
        **dict.fromkeys(("validation_file", "eval_file", "eval_data_path"), "dev_file"),
        **dict.fromkeys(("model_max_length", "max_seq_length", "cutoff_len"), "max_length"),
        "lr": "learning_rate",
        "lora_rank": "lora_r",
        "use_lora": "use_peft",
        "q_lora": "load_in_4bit",
    },
)
_ADAPTER = ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save")
_SAME: dict[str, type] = {
    "max_prompt_length": int,
    "max_completion_length": int,
    "per_device_eval_batch_size": int,
    "gradient_checkpointing": bool,
    "attn_implementation": str,
    "text_field": str,
    "router_aux_loss_coef": float,
    "use_rslora": bool,
    "use_dora": bool,
    "tf32": bool,
}
_NO_EFFECT: Reasons = {
    "dataset_num_proc preprocessing_num_workers lazy_preprocess load_from_cache_file padding_free "
    "use_liger_kernel activation_offloading no_remove_unused_columns precompute_ref_* "
    "dataset_streaming cache_dir": trainer.SPEED,
    "do_train": "A recipe always trains.",
    "dtype torch_dtype": "precision decides how the weights are held.",
    "lora_task_type": "The model is a causal language model.",
    "bnb_4bit_* use_bnb_nested_quant": "It belongs to a 4-bit base.",
    "fsdp": "It is off.",
    **trainer.NO_EFFECT,
}
_UNSUPPORTED: Reasons = {
    "packing": "a step is a number of rows, and not of packed sequences.",
    "*_parallel_size": "every worker takes rows of its own.",
    "load_in_8bit": "load_in_4bit is the only quantization.",
    **trainer.UNSUPPORTED,
}


def translate(flags: Flags, dialect: Dialect) -> None:
    flags.rename(dialect.spellings)
    defaults, is_sft = dialect.defaults, flags.out.extends == RECIPES["sft"]
    trainer.model(flags, "model_name_or_path", "model_revision")
    _data(flags, dialect)
    if "max_length" in defaults or flags.has("max_length"):
        trainer.length(flags, "max_length", defaults.get("max_length", 0))
        if flags.has("max_prompt_length"):  # Such a trainer shortens the prompt, as we do.
            del flags.out.values["truncate"]
    else:
        _unknown_default(flags, "max_length")
    is_full = _adapter(flags, dialect)
    flags.carry("micro_batch_size", "per_device_train_batch_size", int, defaults.get("batch", 8))
    if dialect is SWIFT and not flags.has("gradient_accumulation_steps"):
        flags.set("global_batch_size", 16)
    else:
        flags.carry("gradient_accumulation_steps", "gradient_accumulation_steps", int, 1)
    trainer.duration(flags, "num_train_epochs", 3.0)
    rates = {TRL.name: 2e-5 if is_sft else 1e-6, SWIFT.name: 1e-5 if is_full else 1e-4}
    flags.carry("learning_rate", "learning_rate", float, rates.get(dialect.name, 5e-5))
    trainer.optimizer(flags, "optim")
    if dialect is SWIFT:
        flags.carry("weight_decay", "weight_decay", float, 0.1)
        flags.carry("adam_beta2", "adam_beta2", float, 0.95)
    warmup = "warmup_steps" if flags.is_on("warmup_steps") else "warmup_ratio"
    trainer.schedule(flags, "lr_scheduler_type", defaults.get("schedule", "linear"), warmup, 0.0)
    if not is_sft:
        _preferences(flags)
    if dialect is TRL and flags.out.extends == RECIPES["kto"]:
        flags.out.remark("TRL's KTO takes the rows in order. The recipe shuffles them.")
    _running(flags, dialect)
    for key, kind in _SAME.items():
        flags.carry(key, key, kind)
    if not flags.get("do_train", bool, True) and dialect is OWN:
        flags.reject("do_train", "a recipe always trains.")
    flags.finish(_NO_EFFECT, _UNSUPPORTED)


def _unknown_default(flags: Flags, key: str) -> None:
    flags.blank(key, key, f"No flag gives {key}, and the trainer's default cannot be seen.")


def _data(flags: Flags, dialect: Dialect) -> None:
    if flags.has("dataset_name"):
        name, config = flags.section["dataset_name"], flags.get("dataset_config", str, "")
        splits = {"train_file": ("dataset_train_split", "train")}
        flags.rename({"evaluation_strategy": "eval_strategy"})
        if flags.get("eval_strategy", str, "no") != "no":
            splits["dev_file"] = "dataset_test_split", "test"
        for setting, (key, usual) in splits.items():
            split = flags.get(key, str, usual)
            source = f"{name}:{config}:{split}" if config or split != "train" else name
            flags.set(setting, source, "dataset_name", "dataset_config", key)
            if source != name and (files := _local_files(flags, split)) is not None:
                if files and not config:  # Only a hub dataset's name takes a split.
                    flags.set(setting, files if files[1:] else files[0], "dataset_name", key)
                else:
                    flags.blank(setting, "dataset_name", f"Name the files of the split {split}.")
        flags.ignore("dataset_test_split", "Nothing is evaluated.")
    elif not flags.has("train_file"):
        _unknown_default(flags, "train_file")
    for key in filter(flags.has, ("train_file", "dev_file")):
        words = flags.words(key)
        flags.set(key, words if words[1:] else words[0], key)
        if dialect is SWIFT and any("#" in word for word in words):
            flags.blank(key, key, "ms-swift's NAME#ROWS takes a sample, which max_train_rows does.")
    if "dev_file" not in flags.out.values:
        flags.set("dev_file", None)
        flags.carry("dev_fraction", "dev_fraction", float, 0.0)
    if dialect is TRL and flags.out.extends == RECIPES["sft"]:
        _loss_mask(flags)
    if dialect is SWIFT and not flags.get("use_hf", bool):
        message = "ms-swift looks for a model's or a dataset's name on ModelScope, and the recipe "
        flags.doubt("use_hf", message + "on the Hugging Face hub. Check that they are the same.")
    elif dialect is SWIFT:
        flags.ignore("use_hf", "The recipe does the same.")


def _local_files(flags: Flags, split: str) -> list[str] | None:
    """Those that have the split's name, if --dataset_name is a folder here."""
    name = flags.get("dataset_name", str)
    with suppress(OSError):
        if name and (folder := flags.folder / name).is_dir():
            named = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])")
            inside = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
            return sorted(str(name / path) for path in inside if named.search(str(path)))
    return None


def _loss_mask(flags: Flags) -> None:
    """TRL trains on all of a chat. Its completion_only_loss needs a prompt and a completion."""
    is_masked = flags.get("assistant_only_loss", bool)
    for key in ("assistant_only_loss", "completion_only_loss"):
        if flags.get(key, bool):
            flags.ignore(key, "The loss always covers only the answers.")
    rows = [*first_rows(flags.folder / name for name in (_local_files(flags, "train") or [])[:1])]
    reason = "TRL's loss covers the user's turns too. Ours covers only the assistant's."
    if not is_masked and any(row.keys() & {"messages", "conversations"} for row in rows):
        flags.out.reject(flags.line("dataset_name"), "chats without --assistant_only_loss", reason)
    elif not (is_masked or rows):
        flags.doubt("dataset_name", f"If the rows are chats, {reason}")


def _adapter(flags: Flags, dialect: Dialect) -> bool:
    """Returns whether the whole model is trained."""
    switch = "tuner_type" if dialect is SWIFT else "use_peft"
    if dialect is SWIFT:
        if (method := flags.get(switch, str, "lora")) not in ("lora", "full"):
            flags.reject(switch, "the recipe trains a LoRA adapter, or the whole model.")
        is_full = method == "full"
    else:
        is_full = not flags.get(switch, bool, dialect is not TRL)
    if is_full:
        flags.set("lora_r", 0, switch)
        for key in ("dtype", "torch_dtype"):
            if flags.get(key, str) in ("bfloat16", "float16"):
                flags.reject(key, "the trained weights and the optimizer's state stay in fp32.")
        for key in _ADAPTER:
            flags.ignore(key, "There is no adapter.")
        return True
    flags.explain(switch, "trains a LoRA adapter.")
    for key, kind in (("lora_r", int), ("lora_alpha", float), ("lora_dropout", float)):
        if key == "lora_dropout" and dialect is TRL and flags.out.extends != RECIPES["sft"]:
            trainer.dropout(flags)
        elif flags.has(key) or key in dialect.defaults:
            flags.carry(key, key, kind, dialect.defaults.get(key))
        else:
            _unknown_default(flags, key)
    if flags.has("lora_target_modules"):
        flags.carry("lora_target_modules", "lora_target_modules", list)
    elif dialect is TRL:
        message = "With no --lora_target_modules, peft chooses by the model: q_proj and v_proj "
        flags.blank("lora_target_modules", "lora_target_modules", message + "for Llama and Qwen.")
    elif dialect is OWN:
        message = "No flag names the adapter's layers. The recipe adapts every linear one."
        flags.doubt("lora_target_modules", message)
    flags.carry("modules_to_save", "lora_modules_to_save", list)
    if flags.get("load_in_4bit", bool):
        if dialect is TRL and not flags.has("use_bnb_nested_quant"):
            reason = "the recipe quantizes the quantization constants too."
            flags.out.reject(flags.line("load_in_4bit"), "--load_in_4bit alone", reason)
        trainer.four_bits(flags, "load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
    elif not has_blank(flags.section.get("load_in_4bit")):
        flags.ignore("load_in_4bit", "It is off.")
    return False


def _preferences(flags: Flags) -> None:
    flags.carry("beta", "beta", float, 0.1)
    is_dpo = flags.out.extends == RECIPES["dpo"]
    if flags.get("rlhf_type", str) == ("dpo" if is_dpo else "kto"):
        flags.explain("rlhf_type", f"makes this a {flags.out.extends} recipe.")
    if flags.section.get("loss_type") in (("sigmoid", "ipo") if is_dpo else ("kto",)):
        flags.carry("loss_type", "loss_type", str)
    for key in () if is_dpo else ("desirable_weight", "undesirable_weight"):
        flags.carry(key, key, float, 1.0)


def _running(flags: Flags, dialect: Dialect) -> None:
    if dialect is SWIFT:  # With no flag, it follows the model's config.
        names = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
        flags.set("precision", names.get(flags.get("torch_dtype", str), "auto"), "torch_dtype")
    else:
        is_fp16 = flags.get("fp16", bool)
        is_bf16 = flags.get("bf16", bool, dialect is TRL and not is_fp16)
        flags.set("precision", "bf16" if is_bf16 else "fp16" if is_fp16 else "fp32", "bf16", "fp16")
    if dialect is not OWN:
        flags.set("device", "auto")
    flags.carry("deterministic", "full_determinism", bool)
    if flags.is_on("fsdp"):
        trainer.shard(flags, "fsdp")
    trainer.deepspeed(flags, "deepspeed")
    trainer.intervals(flags)
    flags.carry("keep_checkpoints", "save_total_limit", int)
    if not has_blank(flags.section.get("report_to")):
        trainer.trackers(flags, dict.fromkeys(flags.get("report_to", list, []), "report_to"))
    flags.ignore("report_to", "The recipe sends its metrics to no tracker.")
