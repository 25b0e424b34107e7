"""Imported configs train a tiny model, on the rows and prompts that their own tool would use."""

import json
from itertools import product
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from tests.sft import tiny
from tests.support import events, series, toolkit
from toolkit_import.command import import_file
from toolkit_sft.data import store

pytestmark = pytest.mark.slow

ALPACA = [
    {"instruction": f"Why {n}?", "input": "disk full" * (n % 2), "output": f"The cache {n}."}
    for n in range(12)
]
PAIRS = [{"question": f"Why {n}?", "chosen": "The cache.", "rejected": "No."} for n in range(12)]
RATED = [{"prompt": f"Why {n}?", "completion": "The cache.", "label": n < 6} for n in range(12)]
ROWS = {"dpo": PAIRS, "kto": RATED}
INDEX = {
    "dpo": {
        "ranking": True,
        "columns": {"prompt": "question", "chosen": "chosen", "rejected": "rejected"},
    },
    "kto": {"columns": {"prompt": "prompt", "response": "completion", "kto_tag": "label"}},
}
RECIPES = {"dpo": "lora-dpo", "kto": "lora-kto"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model("llama", tmp_path_factory.mktemp("llama"))


def axolotl(kind):
    types = {"dpo": "chatml.intel", "kto": "llama3.ultra"}
    entry = {"path": "data/rows.jsonl", "type": types.get(kind, "alpaca"), "split": "train[:8]"}
    config = {"datasets": [entry], "micro_batch_size": 2, "gradient_accumulation_steps": 2}
    config |= {"num_epochs": 3, "bf16": False, "rl": kind if kind in RECIPES else None}
    if kind != "full":
        config |= {"adapter": "qlora" if kind == "qlora" else "lora", "lora_r": 4, "lora_alpha": 8}
        config |= {"load_in_4bit": kind == "qlora", "lora_target_modules": r".*\.(q|up)_proj"}
    return config | ({"fsdp": ["full_shard"]} if kind == "full" else {})


def llama_factory(kind):
    index = {"rows": {"file_name": "rows.jsonl", **INDEX.get(kind, {})}}
    Path("data/dataset_info.json").write_text(json.dumps(index))
    config = {"do_train": True, "dataset": "rows", "max_samples": 8, "template": "llama3"}
    config |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    config |= {"stage": kind if kind in RECIPES else "sft"}
    config |= {"finetuning_type": "full" if kind == "full" else "lora"}
    return config | ({"quantization_bit": 4} if kind == "qlora" else {})


def imported(tool, kind, model, **changes):
    tiny.write_rows("data/rows.jsonl", ROWS.get(kind, ALPACA))
    config = {"base_model" if tool is axolotl else "model_name_or_path": str(model), **tool(kind)}
    config |= {"learning_rate": "3e-3", "logging_steps": 1, "output_dir": "run", **changes}
    Path("theirs.yaml").write_text(yaml.safe_dump(config))
    import_file("theirs.yaml", "ours.yaml")
    recipe = yaml.safe_load(Path("ours.yaml").read_text("utf-8"))
    assert recipe["extends"] == RECIPES.get(kind, "qwen-lora-sft")


def trained_texts():
    tokenizer = AutoTokenizer.from_pretrained("run/final")
    return {tokenizer.decode(ids) for ids, _ in store.Split(Path("run/prepared"), "train")}


CASES = [*product((axolotl, llama_factory), ("lora", "qlora", "full", "dpo", "kto"))]


@pytest.mark.parametrize(
    ("tool", "kind"),
    [CASES[0], *(pytest.param(*case, marks=pytest.mark.thorough) for case in CASES[1:])],
)
def test_an_imported_config_trains(tool, kind, model):
    imported(tool, kind, model)
    toolkit("recipe", "./ours.yaml")
    losses = series("run", "loss")
    assert [*losses] == [1, 2, 3, 4, 5, 6]  # 3 epochs of the first 8 rows, 4 at a time.
    assert losses[5] + losses[6] < losses[1] + losses[2]
    assert not events("run", "eval")
    if kind in RECIPES:
        return
    texts = trained_texts()
    assert len(texts) == 8
    if tool is llama_factory:
        assert any("Why 7?\ndisk full<|eot_id|>" in text for text in texts)
        return
    task, write = "Below is an instruction that describes a task", "Write a response that "
    ask = f"{write}appropriately completes the request.\n\n### Instruction:\n"
    assert texts >= {
        f"{task}. {ask}Why 0?\n\n### Response:\nThe cache 0.<|endoftext|>",
        f"{task}, paired with an input that provides further context. {ask}Why 7?"
        "\n\n### Input:\ndisk full\n\n### Response:\nThe cache 7.<|endoftext|>",
    }


@pytest.mark.thorough
def test_a_packed_batch_has_as_many_tokens_as_axolotl_s(model):
    imported(axolotl, "lora", model, sample_packing=True, sequence_len=256, micro_batch_size=1)
    toolkit("recipe", "./ours.yaml")
    tokens = sum(len(ids) for ids, _ in store.Split(Path("run/prepared"), "train"))
    rows = json.loads(Path("run/run.json").read_text())["settings"]["global_batch_size"]
    assert rows == round(2 * 256 / (tokens / 8)) > 2
