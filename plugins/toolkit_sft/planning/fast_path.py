"""Decides which models can take the fast path, and warns in the plan about slow paths."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from toolkit import Finding, Run
from toolkit_sft.settings import SftSettings


@dataclass(frozen=True)
class Family:
    """What the names of a layer's modules do not show."""

    gain_offset: float = 0.0
    """RMSNorm's gain is this plus its weight."""
    activation: str = "silu"
    has_one_window: bool = False
    """Whether the config's sliding window is every layer's. Otherwise a layer holds its own."""
    caps_scores: bool = False


FAMILIES = {
    "llama": Family(),
    "mistral": Family(has_one_window=True),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_5_text": Family(gain_offset=1.0),
    "gemma2": Family(gain_offset=1.0, activation="gelu_pytorch_tanh", caps_scores=True),
    "gemma3_text": Family(gain_offset=1.0, activation="gelu_pytorch_tanh"),
    "phi3": Family(has_one_window=True),
    "olmo2": Family(),
}
"""By `model_type`."""
WIDENED_LENGTH = 512  # On a CPU, attention over at most this many tokens is in fp32.
FIRST_MASKS = "first_masks"  # A key of `prepared`.


def why_plain(config: Any) -> str | None:
    """What keeps a text model with this transformers `config` off the fast path."""
    attention = config._attn_implementation
    if not (family := FAMILIES.get(config.model_type)):
        known = "Llama, Mistral, the dense Qwens, Gemma2, Gemma3, Phi3 and OLMo2"
        return f"it knows {known}, and this is a {config.model_type}"
    usual = ("sdpa", "eager") if family.caps_scores else ("sdpa",)
    if attention not in usual and "flash" not in attention:
        return f"it needs {', '.join(usual)} or flash attention, and this run has {attention}"
    if config.attention_dropout or getattr(config, "resid_pdrop", 0):
        return "the model has dropout in its layers"
    if (getattr(config, "hidden_activation", None) or config.hidden_act) != family.activation:
        return f"the model's activation is not {family.activation}"
    return None


def why_unshared(config: Any, max_length: int) -> str | None:
    """What keeps a model on the fast path from sharing prefixes."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    most = rope["original_max_position_embeddings"]
    because = f"LongRoPE rotates a prefix differently in sequences of over {most:,} tokens"
    return because if max_length > most else None


def keeps_first_masks(run: Run[SftSettings]) -> bool:
    """Whether the run began in the first release, and must go on drawing its dropout masks.

    That release's fast path knew fewer models, and left QLoRA's layers to peft.
    """
    then = run.resume
    began_there = then and ("packing" not in then.settings or then.prepared.get(FIRST_MASKS))
    return bool(began_there and run.settings.lora_dropout)


def why_plain_at_first(config: Any, max_length: int) -> str | None:
    has_window = (getattr(config, "sliding_window", None) or max_length) < max_length
    is_new = has_window or config.model_type in ("gemma2", "gemma3_text", "phi3", "olmo2")
    return "this run began without it, and keeps its dropout masks" if is_new else None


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
