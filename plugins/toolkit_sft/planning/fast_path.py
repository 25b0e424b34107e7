"""Decides which models can take the fast path, and warns in the plan about slow paths."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from toolkit import Finding
from toolkit_sft.settings import SftSettings

FAMILIES = {"llama": 0.0, "mistral": 0.0, "qwen2": 0.0, "qwen3": 0.0, "qwen3_5_text": 1.0}
"""The supported `model_type`s, each with its RMSNorm offset: gain = offset + weight."""


def why_plain(config: Any, max_length: int) -> str | None:
    """What keeps a text model with this transformers `config` off the fast path."""
    attention = config._attn_implementation
    if config.model_type not in FAMILIES:
        return f"it knows Llama, Mistral and the dense Qwens, and this is a {config.model_type}"
    if attention != "sdpa" and "flash" not in attention:
        return f"it needs sdpa or flash attention, and this run has {attention}"
    if (getattr(config, "sliding_window", None) or max_length) < max_length:
        return f"the model's sliding window is shorter than --max-length {max_length}"
    if config.attention_dropout or config.hidden_act != "silu":
        return "the model has attention dropout, or an activation other than SiLU"
    return None


def slow_paths(
    settings: SftSettings, plain_because: str | None, has_linear_attention: bool
) -> Iterator[Finding]:
    on_gpu = settings.device == "cuda"
    if settings.fast_path and plain_because:
        message = f"The fast path steps aside: {plain_because}."
        fix = "transformers' own forward pass gives the same result, more slowly."
        yield Finding("warning" if on_gpu else "info", "plain-path", message, fix)
    if settings.torch_compile and (plain_because or not settings.fast_path):
        yield Finding("info", "compile", "Off the fast path, --torch-compile fuses only the loss.")
    if on_gpu and has_linear_attention and not find_spec("fla"):
        message = "This model's linear attention will take a slow path."
        yield Finding("warning", "slow", message, "pip install flash-linear-attention")
