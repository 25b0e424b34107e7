"""Which runs take the fast path, and which of those are compiled. The plan says both."""

import os
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from toolkit import Finding
from toolkit_sft.settings import SftSettings

FAMILIES = {"llama": 0.0, "mistral": 0.0, "qwen2": 0.0, "qwen3": 0.0, "qwen3_5_text": 1.0}
"""By `model_type`, what each adds to a norm's weight to make its gain."""

# Tokens × parameters on one worker. It is about half an hour on two CPU cores, or on a recent GPU.
_REPAYS_COMPILING = {"cpu": 5e13, "cuda": 5e16}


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


def repays_compiling(settings: SftSettings, parameters: int, tokens_per_sequence: float) -> bool:
    tokens = settings.max_steps * settings.global_batch_size * tokens_per_sequence
    return tokens * parameters / settings.world_size >= _REPAYS_COMPILING[settings.device]


def missing_compiler(device: str) -> str | None:
    if device == "cpu":
        names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
        return None if any(map(shutil.which, names)) else "a C++ compiler, such as g++"
    if not any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
        return "a C compiler, such as gcc"
    return None if find_spec("triton") else "triton"


def slow_paths(
    settings: SftSettings, plain_because: str | None, has_linear_attention: bool
) -> Iterator[Finding]:
    on_gpu = settings.device == "cuda"
    if settings.fast_path and plain_because:
        message = f"The fast path steps aside: {plain_because}."
        fix = "transformers' own forward pass gives the same result, more slowly."
        yield Finding("warning" if on_gpu else "info", "plain-path", message, fix)
    if settings.torch_compile and (plain_because or not settings.fast_path):
        yield Finding("info", "compile", "--torch-compile has no effect off the fast path.")
    elif settings.torch_compile and (needed := missing_compiler(settings.device)):
        message = f"--torch-compile needs {needed}, and this machine has none."
        yield Finding("error", "compile", message, "Install it, or drop the flag.")
    packages = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}
    missing = [name for module, name in packages.items() if not find_spec(module)]
    if on_gpu and has_linear_attention and missing:
        message = "This model's linear attention will take a slow path."
        yield Finding("warning", "slow", message, f"pip install {' '.join(missing)}")
    if on_gpu and settings.precision == "fp32":
        message = "In fp32 a GPU uses neither its tensor cores nor FlashAttention."
        yield Finding("warning", "slow", message, "--precision bf16 keeps fp32 master weights.")
