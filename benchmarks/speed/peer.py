"""A stock trainer, in a process of its own: `python -m benchmarks.speed.peer KIND JOB FOLDER`."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

if sys.argv[1:2] == ["unsloth"]:
    import_module("unsloth")  # It patches the others, so it must come first.

import datasets
import torch
import transformers


def main(kind: str, job: dict[str, Any], events: Path) -> None:
    settings = job["settings"]
    trainer = {"trainer": _trainer, "dpo": _dpo_trainer}.get(kind, _sft_trainer)(
        kind, job, events.parent
    )
    size = settings["global_batch_size"] * (2 if kind == "dpo" else 1)

    def write(event: str, **fields: float) -> None:
        with events.open("a") as file:
            print(json.dumps({"event": event, "time": time.time(), **fields}), file=file)

    class Report(transformers.TrainerCallback):
        seen = 0

        def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            if "loss" in given["logs"]:
                rows = job["rows"][(state.global_step - 1) * size : state.global_step * size]
                tokens = sum(len(row["input_ids"]) for row in rows)
                if kind.startswith("packed"):  # Its steps have other examples than ours.
                    total = given["logs"]["num_tokens"]
                    tokens, self.seen = total - self.seen, total
                peak = torch.cuda.max_memory_allocated() if settings["device"] == "cuda" else 0
                write("metrics", loss=given["logs"]["loss"], tokens=tokens, peak_memory_bytes=peak)

    trainer.add_callback(Report())
    trainer.train()
    if job.get("held_out"):
        write("eval", loss=_held_out_loss(trainer.model, job["held_out"]))


def _arguments(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    same = ("max_steps", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "seed")
    return {name: settings[name] for name in same} | {
        "output_dir": str(folder),
        "use_cpu": settings["device"] == "cpu",
        "bf16": settings["precision"] == "bf16",
        "per_device_train_batch_size": settings["micro_batch_size"],
        "gradient_accumulation_steps": settings["global_batch_size"]
        // settings["micro_batch_size"],
        "train_sampling_strategy": "sequential",
        "optim": settings.get("optim", "adamw_torch_fused"),
        "lr_scheduler_type": settings["lr_decay_style"],
        "warmup_steps": settings["lr_warmup_fraction"],
        "max_grad_norm": settings["clip_grad"],
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def _trainer(_: str, job: dict[str, Any], folder: Path) -> Any:
    # Eager is transformers' only attention that soft-caps and has a backward pass on every device.
    kernel = "eager" if job["settings"]["attn_logit_softcapping"] else "sdpa"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["settings"]["load"], dtype=torch.float32, attn_implementation=kernel
    )
    arguments = _arguments(job["settings"], folder)
    arguments["remove_unused_columns"] = False
    rows = datasets.Dataset.from_list(job["rows"])
    return transformers.Trainer(
        model, transformers.TrainingArguments(**arguments), train_dataset=rows
    )


def _adapted(kind: str, settings: dict[str, Any]) -> Any:
    import peft

    name = settings["model_name"]
    narrow = settings["precision"] == "bf16" and kind != "defaults"
    dtype = torch.bfloat16 if narrow else torch.float32
    lora = {"r": settings["lora_r"], "lora_alpha": settings["lora_alpha"]}
    lora |= {"lora_dropout": settings["lora_dropout"], "target_modules": "all-linear"}
    if kind == "unsloth":
        fast = sys.modules["unsloth"].FastModel
        base, _ = fast.from_pretrained(name, dtype=dtype, load_in_4bit=False)
        options = {"use_gradient_checkpointing": False, "random_state": settings["seed"]}
        return fast.get_peft_model(base, **lora, **options)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    torch.manual_seed(settings["seed"])  # As we do, so that the adapters start the same.
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **lora))


def _dpo_trainer(kind: str, job: dict[str, Any], folder: Path) -> Any:
    import trl

    class OnOurTokens(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    def pair(chosen: Any, rejected: Any) -> dict[str, list[int]]:
        start, ids = chosen["completion_mask"].index(True), chosen["input_ids"]
        answers = {"chosen_ids": ids[start:], "rejected_ids": rejected["input_ids"][start:]}
        return {"prompt_ids": ids[:start], **answers}

    settings, rows = job["settings"], job["rows"]
    tuned = {"gradient_checkpointing": False, "max_length": None, "beta": settings["beta"]}
    return OnOurTokens(
        _adapted(kind, settings),
        args=trl.DPOConfig(**_arguments(settings, folder), **tuned),
        train_dataset=datasets.Dataset.from_list([*map(pair, rows[::2], rows[1::2])]),
        processing_class=transformers.AutoTokenizer.from_pretrained(settings["model_name"]),
    )


def _sft_trainer(kind: str, job: dict[str, Any], folder: Path) -> Any:
    import trl

    settings, name = job["settings"], job["settings"]["model_name"]
    arguments = _arguments(settings, folder)
    arguments.update(max_length=None, completion_only_loss=True)
    if kind != "defaults":
        arguments |= {"gradient_checkpointing": False, "use_liger_kernel": kind == "liger"}
        arguments |= {"torch_compile": kind == "compiled"}
    if kind == "unpadded":  # TRL's own `padding_free` is meant for FlashAttention.
        passes = settings["global_batch_size"]
        arguments |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": passes}
    if kind.startswith("packed"):
        tokens = sum(len(row["input_ids"]) for row in job["rows"]) / settings["max_steps"]
        arguments |= {"packing": True, "max_length": (length := int(kind.partition("-")[2]))}
        arguments |= {"gradient_accumulation_steps": round(tokens / length)}
    return trl.SFTTrainer(
        _adapted(kind, settings),
        trl.SFTConfig(**arguments),
        train_dataset=datasets.Dataset.from_list(job["rows"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
    )


@torch.no_grad()
def _held_out_loss(model: Any, rows: list[dict[str, Any]]) -> float:
    """By the token, as ours is. The trainer's own is a mean of batches' means."""
    total = count = 0
    for row in rows:
        ids, learnt = (torch.tensor([row[key]], device=model.device) for key in row)
        loss = model.eval()(input_ids=ids, labels=ids.where(learnt, -100)).loss
        total, count = total + loss * learnt.sum(), count + int(learnt.sum())
    return float(total / count)


if __name__ == "__main__":
    Path(sys.argv[3]).mkdir()
    main(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), Path(sys.argv[3], "events.jsonl"))
