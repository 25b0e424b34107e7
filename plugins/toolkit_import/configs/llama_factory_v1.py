"""The files of LLaMA-Factory's v1 trainer, which has other keys and other defaults."""

from toolkit import read_mapping
from toolkit_import import trainer
from toolkit_import.configs import llama_factory, sources
from toolkit_import.configs.sources import Source, Unknowable
from toolkit_import.files import first_rows
from toolkit_import.keys import Keys, OtherJob, Reasons
from toolkit_import.placeholders import is_unfilled
from toolkit_import.trainer import LAYOUT, SPEED

NAME, MARKS, COMMAND = "LLaMA-Factory", {"train_dataset"}, ("llamafactory-cli", "sft")
ENV = {"USE_V1": "1"}

_NO_EFFECT: Reasons = {
    "kernel_config init_config flash_attn batching_workers": SPEED,
    "dp_size cp_size cp_mode mp_*_size dist_timeout": LAYOUT,
    "save_*": trainer.SAVING,
    "sample_backend max_new_tokens": "It is for generation.",
    "model_class": "The model is a causal language model.",
    "pref_* simpo_gamma": "It belongs to another loss.",
}
_UNSUPPORTED: Reasons = {
    "optim_config": trainer.PLAIN_ADAMW,
    "lr_scheduler_config": "the learning rate stays constant. Set lr_decay_style.",
    "custom_chat_template": "save the template as a file, and set chat_template.",
    **llama_factory.UNSUPPORTED,
}
_PLACE = ("path", "source", "split")
_ADAPTER = ("r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save")


def translate(keys: Keys) -> None:
    if keys.get("model_class", str, "llm") != "llm":
        raise keys.leave("model_class", "a reward model", ("llamafactory-cli", "rm"))
    trainer.model(keys, "model", "")
    _data(keys)
    try:
        if keys.out.extends == "lora-dpo":
            llama_factory.preference_loss(keys)
        _adapter(keys)
    except OtherJob as job:
        job.command = ("llamafactory-cli", "dpo") if keys.out.extends == "lora-dpo" else ()
        raise
    llama_factory.length(keys)
    _batch(keys)
    trainer.duration(keys, "num_train_epochs", 3.0)
    keys.carry("learning_rate", "learning_rate", float, 1e-4)
    keys.carry("clip_grad", "max_grad_norm", float, 1.0)
    # It builds torch's AdamW with torch's defaults, and has no schedule.
    defaults = {"optim": "adamw_torch", "weight_decay": 0.01, "lr_decay_style": "constant"}
    for setting, value in (defaults | {"lr_warmup_fraction": 0.0}).items():
        keys.set(setting, value)
    keys.set("precision", "bf16" if keys.get("bf16", bool, True) else "fp32", "bf16")
    keys.carry("gradient_checkpointing", "enable_activation_checkpointing", bool)
    keys.carry("deterministic", "full_determinism", bool)
    keys.carry("keep_checkpoints", "save_total_limit", int)
    trainer.intervals(keys)
    _sharding(keys)
    keys.finish(_NO_EFFECT, _UNSUPPORTED)


def _data(keys: Keys) -> None:
    kinds: set[str] = set()
    train, dev = (_sources(keys, key, kinds) for key in ("train_dataset", "eval_dataset"))
    origins = {"train_file": keys.origin("train_dataset"), "dev_file": keys.origin("eval_dataset")}
    if "pair" in kinds or keys.has("pref_loss") or keys.has("pref_beta"):
        keys.out.extends = "lora-dpo"
        keys.out.remarks.append("The file does not name its objective. It has pairs, so it is DPO.")
    sources.write(keys, train, dev, origins)
    trainer.hold_out(keys, "")
    if "alpaca" in kinds:
        keys.set("input_separator", "")
    remark = "LLaMA-Factory makes a sample of each reply. A conversation may be one sample here."
    keys.out.remarks.append(remark)


def _sources(keys: Keys, key: str, kinds: set[str]) -> list[Source]:
    """The key names a YAML list of datasets, or one dataset. `kinds` gathers their converters."""
    if not (name := keys.get(key, str)):
        return []
    path, source = keys.locate(name), Source(keys.line(key), name, columns={"system", "tools"})
    if path and path.is_file() and name.endswith(".yaml"):
        listed = keys.beside(read_mapping(path, depth=2), "")
        return [_entry(keys, key, listed.inner(label), label, kinds) for label in listed.section]
    try:
        if name.endswith(".yaml"):
            raise Unknowable("is a list of datasets that is not here. Look up their files")
        if path or is_unfilled(name) or "." in name.rpartition("/")[2]:
            source.on_disk(keys, name)
        else:
            source.on_hub(name, None, "train")
    except Unknowable as problem:
        source.problem = str(problem)
    _check_text(keys, key, source)
    return [source]


def _entry(keys: Keys, key: str, entry: Keys, label: str, kinds: set[str]) -> Source:
    source = Source(keys.line(key), label, columns={"system", "tools"})
    converter = entry.get("converter", str, "")
    if converter not in ("", "alpaca", "sharegpt", "pair"):
        raise keys.leave(key, f"a reader of its own for {label}")
    kinds.add(converter)
    source.joins_input = converter == "alpaca"
    if not (path := entry.get("path", str)):
        raise entry.error("path", "is missing", "Give the dataset's file, or its name on the hub.")
    try:
        if entry.get("source", str, "hf_hub") == "hf_hub":
            source.on_hub(path, None, entry.get("split", str, "train"))
        else:
            source.on_disk(keys, path, entry.get("split", str, "train"))
        if size := entry.get("size", int):
            source.keep_first(size)
    except Unknowable as problem:
        source.problem = str(problem)
    _check_text(keys, key, source)
    for other in sorted(entry.section.keys() - {*_PLACE, "converter", "streaming"}):
        reason = "rows are read in order, with no random draw and no repeats."
        keys.out.reject(source.line, f"{other} of {label}", reason)
    return source


def _check_text(keys: Keys, key: str, source: Source) -> None:
    """Only the rows say whether they have media."""
    for row in first_rows(source.files):
        messages = row.get("messages")
        contents = [m.get("content") for m in _objects(messages)]
        parts = [str(part.get("type")) for content in contents for part in _objects(content)]
        if any(word.startswith(("image", "video", "audio")) for word in (*parts, *row)):
            raise keys.leave(key, "training on images, video or audio")


def _objects(value: object) -> list[dict[str, object]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _adapter(keys: Keys) -> None:
    if not keys.has("peft_config"):
        keys.set("lora_r", 0)
        return
    peft = keys.inner("peft_config")
    peft.choose("name", ("lora",), None, "another way to fine-tune")
    peft.explain("name", "trains a LoRA adapter.")
    if starts := peft.get("adapter_name_or_path", list):
        trainer.start_from(peft, "adapter_name_or_path", starts[0], *_ADAPTER)
        if starts[1:]:
            peft.reject("adapter_name_or_path", "the run starts from the first adapter only.")
    else:
        peft.carry("lora_r", "r", int, 8)
        peft.carry("lora_alpha", "lora_alpha", float, 16.0)
        peft.carry("lora_dropout", "lora_dropout", float, 0.05)
        names = peft.get("target_modules", list, ["all"])
        peft.set(
            "lora_target_modules", ["all-linear"] if names == ["all"] else names, "target_modules"
        )
        peft.carry("modules_to_save", "modules_to_save", list)
    for key in ("use_rslora", "use_dora"):
        peft.carry(key, key, bool)
    peft.finish({"export_* infer_dtype": trainer.SAVING}, {})
    quantization = keys.inner("quant_config")
    if quantization.get("quantization_bit", int) == 4:
        trainer.four_bits(
            quantization, "quantization_bit", "quantization_type", "double_quantization"
        )
    quantization.finish(
        {"name compute_dtype quantization_type double_quantization": "The recipe's own is used."},
        {"quantization_bit": "the base is not quantized. load_in_4bit gives NF4."},
    )


def _batch(keys: Keys) -> None:
    if keys.has("global_batch_size"):
        keys.carry("micro_batch_size", "micro_batch_size", int, 1)
        keys.carry("global_batch_size", "global_batch_size", int)
        keys.set("device", "auto")
        keys.out.set("nproc", 1, "not in the file. The global batch does not depend on it")
    else:
        trainer.batch(keys, "micro_batch_size", 1, 1)
    if keys.get("batching_strategy", str, "normal") in ("normal", "padding_free"):
        keys.ignore("batching_strategy", SPEED)
    else:
        keys.reject("batching_strategy", "a batch counts rows. tokens_per_worker counts tokens.")
    if keys.get("cp_size", int, 1) > 1:
        keys.doubt("cp_size", "The GPUs of cp_size share one batch, so divide nproc by it.")


def _sharding(keys: Keys) -> None:
    layout = keys.inner("dist_config")
    if layout.get("name", str, "").startswith("fsdp"):
        trainer.shard(layout, "name")
    trainer.deepspeed(layout, "config_file")
    layout.finish({"*": LAYOUT}, {"dcp_path": "the weights come from model_name."})
