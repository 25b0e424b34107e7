"""The models and the data of the benchmarks. All the data is generated here, from a seed."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from toolkit_sft.data import builtin

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Its tokenizer also serves the random models.
Rows = Iterator[dict[str, Any]]
_WORDS = " ".join(topics.values()).split()


def qwen3_5(layers: int) -> Any:
    """Qwen3.5-2B's text model, which has 24 layers."""
    sizes: dict[str, Any] = {
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "tie_word_embeddings": True,
    }
    return transformers.Qwen3_5TextConfig(**sizes)


def small_gemma2() -> Any:
    return transformers.Gemma2Config(
        vocab_size=256_000,
        hidden_size=512,
        intermediate_size=2048,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=64,
        query_pre_attn_scalar=64,
    )


def small_llama3() -> Any:
    """Llama 3.2 1B at a quarter of its width and depth."""
    return transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=512,
        intermediate_size=2048,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )


def write_model(config: Any, folder: Path) -> Path:
    """Random weights, in bf16 as models are published."""
    if not folder.exists():
        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


def write_rows(rows: Iterable[dict[str, Any]], count: int, path: Path) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in islice(rows, count)))
    return path


def long_logs(lines: int) -> Rows:
    """The local profile's logs, made longer, each with its short verdict. A line is 15 tokens."""
    rows = list(builtin.rows())
    routine = cycle(line for row in rows for line in row["prompt"].splitlines() if "INFO" in line)
    for row in cycle(rows):
        own = row["prompt"].splitlines()
        yield {**row, "prompt": "\n".join([*islice(routine, lines - len(own)), *own])}


def long_answers() -> Rows:
    """Prose cut to GSM8K's lengths: questions of about 60 tokens and answers of about 120."""
    return _prose((40, 80), spread=0.45)


def short_examples() -> Rows:
    """As in Alpaca, most have under 100 tokens, and a few have several hundred."""
    return _prose((12, 30), spread=0.9)


def under_one_system_prompt() -> Rows:
    """1,000 tokens that all rows share, and then a question and an answer of 150 in all."""
    passage = _passages()
    system = passage(995)
    while True:
        yield {"system": system, "prompt": passage(100), "completion": passage(40)}


def chats(turns: int) -> Rows:
    """Questions of 40 tokens and replies of 80, each after a short thought."""
    passage = _passages()

    def turn() -> list[dict[str, str]]:
        reply = {"role": "assistant", "reasoning_content": passage(20), "content": passage(60)}
        return [{"role": "user", "content": passage(40)}, reply]

    while True:
        yield {"messages": [message for _ in range(turns) for message in turn()]}


def pairs() -> Rows:
    """Prompts of 1,000 tokens with the template's, and answers of 100."""
    passage = _passages()
    while True:
        yield {"system": passage(20), "prompt": passage(965)} | {
            key: passage(99) for key in ("chosen", "rejected")
        }


def unrelated() -> Rows:
    """Raw text, so that not even a template's first tokens are shared."""
    passage, draw = _passages(), random.Random(0)
    while True:
        yield {"text": passage(draw.randint(100, 400))}


def _passages() -> Callable[[int], str]:
    """A function that gives the next so many tokens of some prose."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    ids = cycle(tokenizer.backend_tokenizer.encode(" ".join(_WORDS)).ids)
    return lambda count: str(tokenizer.decode([*islice(ids, count)])).strip()


def _prose(mean_words: tuple[int, int], spread: float) -> Rows:
    words, draw = cycle(_WORDS), random.Random(0)
    while True:
        counts = (mean * draw.lognormvariate(-(spread**2) / 2, spread) for mean in mean_words)
        prompt, completion = (" ".join(islice(words, max(1, round(n)))) for n in counts)
        yield {"prompt": prompt, "completion": completion}
