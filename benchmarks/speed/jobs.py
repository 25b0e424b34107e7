"""Turns one of our finished runs into a peer's job: the same settings, tokens and order."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

from toolkit import RunFolder
from toolkit_megatron.data.samples import Samples
from toolkit_megatron.settings import PretrainSettings
from toolkit_sft.data.order import Order
from toolkit_sft.data.store import Split
from toolkit_sft.engine.model import build_on_meta, linear_layers
from toolkit_sft.settings import SETTINGS

Job = dict[str, Any]


def job_of(run: Path) -> Job:
    stored = json.loads((run / "run.json").read_text())
    job = _fine_tune(run, stored) if stored["plugin"] == "sft" else _pretraining(stored)
    return {"settings": stored["settings"], **job}


def _fine_tune(run: Path, stored: Job) -> Job:
    """A pair is two rows."""
    train, dev = (Split(RunFolder(run).prepared, name) for name in ("train", "dev"))
    settings = SETTINGS[train.kind](**stored["settings"])
    batches = map(Order(train, settings).batch, range(1, settings.max_steps + 1))
    rows, held_out = (
        [
            {"input_ids": ids.tolist(), "completion_mask": learnt.tolist()}
            for sample in samples
            for ids, learnt in split.answers(sample)
        ]
        for split, samples in ((train, chain(*batches)), (dev, range(len(dev))))
    )
    base = build_on_meta(settings)
    last, config = {*base.get_decoder().layers[-1].modules()}, base.config
    # Forward and backward, a frozen weight takes two products and an adapter's three.
    everywhere, where_scored = 0, 4 * base.get_output_embeddings().weight.numel()
    for name, layer in linear_layers(base).items():
        cost = 4 * layer.weight.numel() + 6 * settings.lora_r * sum(layer.weight.shape)
        if layer in last and not name.endswith(("k_proj", "v_proj")):
            where_scored += cost
        else:
            everywhere += cost
    attending = sum(hasattr(layer, "self_attn") for layer in base.get_decoder().layers) - 1
    per_key = _attention(config.num_attention_heads * config.head_dim, attending)
    lengths = [len(row["input_ids"]) for row in rows]
    scored = sum(sum(row["completion_mask"]) for row in rows)
    flops = sum(n * (everywhere + per_key * n) for n in lengths) + scored * where_scored
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    flops *= sum(event.get("computed_tokens", 0) for event in events) / sum(lengths)
    flops *= 1.5 if train.kind == "pairs" else 1  # The reference's forward pass.
    return {"rows": rows, "held_out": held_out, "flops_per_token": flops / sum(lengths)}


def _pretraining(stored: Job) -> Job:
    settings = PretrainSettings(**stored["settings"])
    samples = Samples(stored["prepared"]["corpus"], settings)
    inputs, labels = samples.batch(range(settings.max_steps * settings.global_batch_size), True)
    rows = [
        {"input_ids": ids, "labels": ids, "shift_labels": following}
        for ids, following in zip(inputs.tolist(), labels.tolist(), strict=True)
    ]
    looked_up = (not settings.is_tied) * settings.vocab_size * settings.hidden_size
    weights = settings.parameter_count - looked_up
    per_key = _attention(settings.num_attention_heads * settings.kv_channels, settings.num_layers)
    return {"rows": rows, "flops_per_token": 6 * weights + per_key * settings.seq_length}


def _attention(width: int, layers: int) -> int:
    """Two products forward and four backward, over the half of the keys that a query sees."""
    return 6 * width * layers
