"""Small preference tunes, and the same steps as TRL or plain autograd takes them."""

from pathlib import Path
from unittest.mock import patch

import torch

from tests.sft import reference, tiny
from tests.support import toolkit
from toolkit import RunFolder
from toolkit_sft.data.order import Order
from toolkit_sft.data.store import Split
from toolkit_sft.settings import SftSettings

SYSTEM = {"role": "system", "content": "You read service logs, and say what broke."}
PAIRS = [
    {
        "prompt": [SYSTEM, {"role": "user", "content": row["prompt"]}],
        "chosen": [{"role": "assistant", "content": row["completion"]}],
        "rejected": [{"role": "assistant", "content": "the disk " * (n % 3) + "!"}],
    }
    for n, row in enumerate([*tiny.ROWS, {"prompt": "And now?", "completion": "Nothing."}])
]
RATED = [
    {"prompt": pair["prompt"], "completion": pair[key], "label": key == "chosen"}
    for pair, key in zip(PAIRS, ["chosen", "rejected", "chosen", "chosen"] * 2, strict=True)
]
STEPS, BATCH, RATE = 4, 4, 1e-3
# TRL tokenizes a prompt together with its answer, and scores what follows the end of the turn.
# Neither changes a token under this template.
TEMPLATE = (
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content }}"
    "<|eot_id|>{% endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>' "
    "if add_generation_prompt }}"
)


def _tokenizer():
    tokenizer = tiny.tokenizer(None)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def tune(recipe, model, folder, *flags, rows=None, expect=0):
    rows = rows or (RATED if recipe == "lora-kto" else PAIRS)
    given = ["--profile", "local", "--model-name", model, "--output-dir", folder]
    Path("template.jinja").write_text(TEMPLATE)
    given += ["--chat-template", "template.jinja"]
    given += ["--train-file", tiny.write_rows("train.jsonl", rows)]
    given += ["--dev-file", tiny.write_rows("dev.jsonl", rows[:3]), "--optim", "adamw_torch_fused"]
    given += ["--learning-rate", RATE, "--lr-decay-style", "constant", "--lr-warmup-fraction", 0]
    given += ["--precision", "fp32", "--max-steps", STEPS, "--global-batch-size", BATCH]
    return toolkit("recipe", recipe, *given, *flags, expect=expect)


def in_order(folder, rows):
    settings = SftSettings.model_construct(seed=42, global_batch_size=BATCH)
    order = Order(Split(RunFolder(Path(folder)).prepared, "train"), settings)
    return [rows[at] for step in range(STEPS) for at in order.batch(step + 1)]


def fresh_adapter(folder):
    base = tiny.load_base("llama", folder)
    torch.manual_seed(42)
    return reference.with_lora(base)


def by_trl(method, model, rows, **options):
    """Each step's logs."""
    import datasets
    import trl

    options |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_steps": STEPS}
    options |= {"per_device_train_batch_size": BATCH, "train_sampling_strategy": "sequential"}
    options |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    config = getattr(trl, f"{method}Config")(use_cpu=True, bf16=False, **options)
    data = {"train_dataset": datasets.Dataset.from_list(rows)}
    with patch.object(datasets.Dataset, "shuffle", lambda rows, **_: rows):  # KTOTrainer's.
        trainer = getattr(trl, f"{method}Trainer")(
            model, args=config, processing_class=_tokenizer(), **data
        )
    trainer.train()
    return trainer.state.log_history[:STEPS]


def by_formula(model, pairs, formula):
    """Each step's loss. `formula` takes each answer's mean log-probability."""
    tokenizer, losses = _tokenizer(), []
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0)

    def mean(prompt, answer):
        asked = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([tokenizer.apply_chat_template(prompt + answer)["input_ids"]])
        return -model(ids, labels=ids.where(torch.arange(ids.numel()) >= len(asked), -100)).loss

    for at in range(0, len(pairs), BATCH):
        means = [
            [mean(p["prompt"], p[k]) for k in ("chosen", "rejected")]
            for p in pairs[at : at + BATCH]
        ]
        loss = sum(formula(*pair) for pair in means) / BATCH
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
