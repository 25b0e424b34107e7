"""The hooks. qwen-lora-sft checks and loads the model, adds the adapter, and sizes the batches."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from toolkit import Description, Finding, Recipe, Run, Settings, Task, UserError, Worker, hookimpl
from toolkit_dpo.pairs import fingerprint, read_pairs

TOOLKIT_API_VERSION = 1

# Inherited settings that this task has no other way for. Another value is refused, never ignored.
_FIXED = {
    "prompt_field": "prompt",
    "completion_field": "chosen",  # So the base checks and counts the rows as examples.
    "dev_fraction": 0.0,
    "max_dev_rows": None,
    "skip_invalid": False,
    "optim": "adamw_torch_fused",
    "fsdp": False,
    "fast_path": False,
}
_UNUSED = {
    "torch_compile",
    "max_prompt_length",
    "max_completion_length",
    "truncate",
    "per_device_eval_batch_size",
}


class DpoSettings(Settings):
    heading: ClassVar[str] = "Preferences"

    beta: float = Field(0.1, gt=0, description="Higher keeps the model closer to the base.")


@hookimpl
def register_recipes() -> list[Recipe]:
    values = {**_FIXED, "train_file": "data/train_dpo.jsonl", "dev_file": None}
    values |= {"learning_rate": 5e-6, "lora_dropout": 0.0}
    train, dev = (str(Path(__file__).with_name(f"{name}.jsonl")) for name in ("train", "dev"))
    local = {**_FIXED, "train_file": train, "dev_file": dev, "learning_rate": 2e-4}
    local |= {"max_steps": 12, "global_batch_size": 4, "save_steps": 6, "eval_steps": 6}
    recipe = Recipe(
        "qwen-lora-dpo",
        "Tune a LoRA adapter to prefer chosen answers over rejected ones.",
        values=values,
        profiles={"local": local},
        extends="qwen-lora-sft",
        extra_settings=DpoSettings,
    )
    return [recipe]


@hookimpl
def derive_settings(run: Run[Any]) -> dict[str, tuple[Any, str]]:
    if run.settings.output_dir or run.profile == "local":
        return {}
    folder = f"outputs/{Path(run.settings.model_name).name}_dpo"  # The base's ends in _sft.
    return {"output_dir": (folder, "from the model's name")}


@hookimpl
def preflight(run: Run[Any]) -> list[Finding]:
    findings = list(_check_settings(run))
    for name in filter(None, (run.settings.train_file, run.settings.dev_file)):
        try:
            read_pairs(name)
        except UserError as error:
            findings += error.findings
    return findings


@hookimpl(wrapper=True)
def describe(run: Run[Any]) -> Generator[None, Description, Description]:
    base = yield
    rows = {label: text for label, text in base.rows.items() if label != "Tokens"}
    rows["Loss"] = f"DPO with beta {run.settings.beta:g}, against the model without its adapter"
    # The base's memory is for one sequence a sample, and few logits.
    return Description(rows, base.total_parameters, base.trainable_parameters)


@hookimpl
def prepare(run: Run[Any]) -> dict[str, Any]:
    """The base's fingerprint covers the tokenizer, but not the rejected answers."""
    pairs = fingerprint(read_pairs(run.settings.train_file))
    return {"data_fingerprint": f"{run.prepared['data_fingerprint']}-{pairs}"}


@hookimpl
def build_task(run: Run[Any], worker: Worker, model: Any) -> Task:
    from toolkit_dpo.task import DpoTask

    return DpoTask(run, worker, model)


def _check_settings(run: Run[Any]) -> Iterator[Finding]:
    changed = {name for name, value in _FIXED.items() if getattr(run.settings, name) != value}
    for name in sorted(changed | _UNUSED & run.given):
        message = f"{run.recipe} does not take --{name.replace('_', '-')}."
        yield Finding("error", "options", message, "Drop it.")
    if run.settings.lora_r == 0:
        message = "DPO's reference is the model without its adapter, and --lora-r 0 has none."
        yield Finding("error", "options", message, "Give a rank, such as --lora-r 16.")
