"""Counts how a checkout's YAML examples import, for `make import-corpus`. It runs none.

Which examples count is decided here from their own keys, and not by the importer.
"""

import json
from collections import Counter
from pathlib import Path

import yaml

from toolkit import UserError
from toolkit_import import configs
from toolkit_sft.settings import RECIPES, load_recipe

_MODEL_KEYS = {"base_model", "model_name_or_path", "model"}
_NOT_SUPERVISED = ("reward_model", "process_reward_model", "pretraining_dataset")


def kind_of(path):
    """LoRA, QLoRA, full, DPO or KTO for a text-only example of that kind, and else None."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        return None
    if not isinstance(config, dict) or not config.keys() & _MODEL_KEYS:
        return None
    if "base_model" in config:
        is_other = config.get("processor_type") or any(map(config.get, _NOT_SUPERVISED))
        stage, method = config.get("rl") or "sft", config.get("adapter") or "full"
        is_quantized = config.get("load_in_4bit")
    elif "train_dataset" in config:
        is_other = "multimodal" in str(config["train_dataset"])
        stage = "dpo" if "dpo" in str(config["train_dataset"]) else "sft"
        method = (config.get("peft_config") or {"name": "full"})["name"]
        is_quantized = config.get("quant_config")
    else:
        is_other = not config.get("do_train") or _has_media(config, path)
        stage, method = config.get("stage", "sft"), config.get("finetuning_type", "lora")
        is_quantized = config.get("quantization_bit") or path.parent.name == "train_qlora"
    if is_other or stage not in ("sft", "dpo", "kto") or method not in ("lora", "qlora", "full"):
        return None
    if stage != "sft":
        return stage.upper()
    return "full" if method == "full" else "QLoRA" if is_quantized else "LoRA"


def _has_media(config, path):
    indexes = (folder / "data/dataset_info.json" for folder in path.absolute().parents)
    index = next((json.loads(each.read_bytes()) for each in indexes if each.exists()), {})
    entries = (index.get(name.strip(), {}) for name in config.get("dataset", "").split(","))
    return any({"images", "videos", "audios"} & {*entry.get("columns", ())} for entry in entries)


def check_values(imported):
    """Raises if the recipe's settings class refuses the values."""
    recipe = load_recipe(next(kind for kind in RECIPES if RECIPES[kind] == imported.extends))
    values = {**load_recipe().values, **recipe.values, **imported.values}
    values.pop("unresolved", None)
    for name in ("train_file", "dev_file"):
        values[name] = " ".join(values[name]) if isinstance(values[name], list) else values[name]
    recipe.settings(**values)


def report(folder):
    """The lines to print: none if no example counts. Only `examples/` is read, if there is one."""
    folder = examples if (examples := Path(folder, "examples")).is_dir() else folder
    paths = sorted(path for path in Path(folder).rglob("*.y*ml") if path.is_file())
    counts, kinds, keys, misses = Counter(), Counter(), Counter(), []
    for path in paths:
        try:
            imported = configs.read(path)
        except UserError as error:
            imported, why = None, str(error)
        counts["refused" if not imported else "script" if imported.extends == "script" else ""] += 1
        if not (kind := kind_of(path)):
            continue
        kinds[kind] += 1
        if not imported or imported.extends == "script":
            misses.append(f"    {path}: {imported.problems[0].message if imported else why}")
            continue
        has_blank = imported.has_blanks
        if not has_blank:
            check_values(imported)
        counts["extend one of our recipes"] += 1
        counts["with no blank"] += not has_blank
        counts["with no blank and no unsupported key"] += not (has_blank or imported.unsupported)
        keys.update({note.name.partition(":")[0] for note in imported.unsupported})
    if not kinds:
        return []
    total = kinds.total()
    lines = [
        f"{folder}: {len(paths)} YAML files. {counts['']} extend our recipes, "
        f"{counts['script']} extend script, and {counts['refused']} are refused",
        f"  {total} text-only examples: {_listed(kinds)}",
    ]
    shares = "extend one of our recipes", "with no blank", "with no blank and no unsupported key"
    lines += [f"  {counts[name]} ({counts[name] / max(1, total):.0%}) {name}" for name in shares]
    lines += [f"  unsupported: {_listed(keys)}"] if keys else []
    return lines + (["  not one of our recipes:", *misses] if misses else [])


def _listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())
