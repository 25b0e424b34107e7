"""Loads the base model as the class that its checkpoint was saved from, and adds the adapter."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from torch import nn
from torch.distributed.checkpoint import FileSystemReader
from transformers.pytorch_utils import Conv1D

from toolkit import Finding, UserError
from toolkit.training.torch import dtype_of
from toolkit_sft.engine.linear_attention import leave_fla_out
from toolkit_sft.engine.quantized import Quantized
from toolkit_sft.planning.base_model import location
from toolkit_sft.settings import Model, SftSettings

_NOT_CAUSAL = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForPreTraining")
_BIDIRECTIONAL = {
    "is_decoder": (False,),
    "is_causal": (False,),
    "causal": (False,),
    "attn_type": ("bi",),
    "use_bidirectional_attention": (True, "all"),
}


def load_model(
    settings: SftSettings,
    folder: str,
    device: str,
    read: Callable[..., Any] | None = None,
    saved: Path | None = None,
) -> nn.Module:
    """`read` stands in for `from_pretrained`, and is given the auto class first."""
    config = _config(settings, folder)
    if quantized := Quantized.of(config, settings):
        config.quantization_config = quantized.values_to_load_with()
    # Full fine-tuning needs fp32 master weights. A frozen base does not.
    dtype = dtype_of(settings.precision) if settings.lora_r else torch.float32
    options: dict[str, Any] = {}
    if settings.load_in_4bit:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    transformers.logging.disable_progress_bar()
    auto = auto_class(config)
    base, loaded = (partial(read, auto) if read else auto.from_pretrained)(
        folder,
        config=config,
        dtype=dtype,
        # FSDP moves a layer at a time to the GPU, and keeps only its shard there.
        device_map={"": "cpu" if settings.fsdp else device},
        attn_implementation=settings.attn_implementation,
        trust_remote_code=settings.trust_remote_code,
        output_loading_info=True,
        use_kernels=False,  # On a GPU, transformers would download code from the hub.
        **options,
    )
    if missing := sorted(loaded["missing_keys"]):
        raise UserError(
            f"{settings.model_name} lacks {len(missing)} of its tensors, such as {missing[0]}.",
            "They would start at random. Give a whole causal language model.",
        )
    for layer in base.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # Else the first evaluation on a CPU irreversibly repacks NF4 weights for inference.
            layer.support_avx512bf16_for_cpu = False
    base.name_or_path = location(settings.model_name)  # The adapter records it.
    if settings.gradient_checkpointing:
        renamed = getattr(base, "activation_checkpointing_enable", None)  # Not in 5.17.
        (renamed or base.gradient_checkpointing_enable)({"use_reentrant": False})
    if device == "cpu":
        leave_fla_out(base)
    torch.manual_seed(settings.seed)  # Every worker draws the same adapter.
    return make_trainable(base, settings, saved)


def build_on_meta(settings: Model) -> Any:
    config = _config(settings, location(settings.model_name))
    with torch.device("meta"):
        return auto_class(config).from_config(
            config,
            attn_implementation=settings.attn_implementation or None,
            trust_remote_code=settings.trust_remote_code,
        )


def auto_class(config: Any) -> Any:
    """A checkpoint with a vision tower is loaded whole, though only its text model is trained.

    As a causal LM its keys would change, and the adapter would fit nothing that serves the base.
    """
    whole = _architecture(config).endswith("ForConditionalGeneration")
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def causality_findings(base: Any, settings: Model) -> Iterator[Finding]:
    """Such a model's loss falls quickly, as it learns to copy the next token from its input."""
    config = base.config.get_text_config()
    # GPT-NeoX's config has `is_decoder: false` too, but none of its layers reads that.
    heeded = any(vars(module).get("is_decoder") is False for module in base.modules())
    causes = [
        f"its config has {name}: {json.dumps(vars(config)[name])}"
        for name, values in _BIDIRECTIONAL.items()
        if vars(config).get(name) in values and (heeded or name != "is_decoder")
    ]
    if config.model_type == "cpmant":
        causes.append("transformers gives CPM-Ant no causal mask")
    if causes:
        message = f"{settings.model_name} lets each token see later tokens: {causes[0]}."
        yield Finding("error", "not-causal", message, "Give a causal language model.")


def linear_layers(base: Any) -> dict[str, Any]:
    """The text model's linear layers that an adapter can wrap, excluding the head."""
    inside = {*base.get_decoder().modules()} - {base.get_output_embeddings()}
    # Mamba's kernels read `out_proj.weight` and never call the layer. A router returns a tuple.
    inside -= {getattr(m, "out_proj", None) for m in inside if "Mixer" in type(m).__name__}
    inside -= {module for module in inside if "Router" in type(module).__name__}
    packed = getattr(base, "is_quantized", False)  # GPTQ's layers, for one, are no nn.Linear.
    return {
        name: module
        for name, module in base.named_modules()
        if module in inside
        and (isinstance(module, nn.Linear | Conv1D) or (packed and hasattr(module, "in_features")))
    }


def make_trainable(base: Any, settings: Model, saved: Path | None = None) -> nn.Module:
    """`saved` is the checkpoint or the adapter's folder whose weights will be loaded, if any."""
    whole = auto_class(base.config) is not transformers.AutoModelForCausalLM
    if settings.lora_r == 0:
        if whole:
            base.requires_grad_(False)
            base.get_decoder().requires_grad_(True)
            base.get_output_embeddings().requires_grad_(True)
        return base
    layers = _chosen(linear_layers(base), settings.lora_target_modules)
    # With fused experts, peft applies a short name or a regex to the experts' tensors too. Only
    # full paths avoid that. An adapter that has more than `layers` was made in that way.
    fused = any(p.ndim == 3 and "expert" in name for name, p in base.named_parameters())
    in_full = fused and not (saved and _adapted_in(saved) - {*layers})
    config = LoraConfig(
        r=settings.lora_r,
        lora_alpha=_whole_if_it_is(settings.lora_alpha),
        lora_dropout=settings.lora_dropout,
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
        target_modules=list(layers) if in_full else _pattern(base, list(layers), exactly=whole),
        fan_in_fan_out=all(isinstance(layer, Conv1D) for layer in layers.values()),
        # With no task, peft records the base's class, and AutoPeftModel loads that one.
        task_type=None if whole else "CAUSAL_LM",
    )
    model: Any = get_peft_model(base, config)
    if in_full:  # peft shortens a long list, and would save the short names.
        model.active_peft_config.target_modules = {*layers}
    return model


def _adapted_in(saved: Path) -> set[str]:
    """The modules that have an adapter in a checkpoint or in an adapter's folder."""
    keys: Any = ()
    with suppress(Exception):  # A plugin's own format, or damage that loading will report.
        if (path := saved / "adapter_model.safetensors").exists():
            with safe_open(path, framework="pt") as file:
                keys = file.keys()
        else:
            keys = FileSystemReader(saved).read_metadata().state_dict_metadata
    matches = (re.search(r"base_model\.model\.(.+)\.lora_A\.", key) for key in keys)
    return {match[1] for match in matches if match}


def _config(settings: Model, place: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(
        place, trust_remote_code=settings.trust_remote_code
    )
    name = _architecture(config) or config.model_type
    if config.is_encoder_decoder or name.endswith(_NOT_CAUSAL):
        message = f"{settings.model_name} is a {name}, which is not a causal language model."
        raise UserError(message, "Give a decoder-only model.", code="model")
    return config


def _architecture(config: Any) -> str:
    return (config.architectures or [""])[0]


def _chosen(layers: dict[str, Any], wanted: tuple[str, ...]) -> dict[str, Any]:
    names = [name for item in wanted for name in item.replace(",", " ").split()]
    if names in ([], ["all-linear"]):
        return layers
    known = sorted({name.rpartition(".")[2] for name in layers})
    for name in names:
        if not any(f".{layer}".endswith(f".{name}") for layer in layers):
            close = get_close_matches(name, known, n=1, cutoff=0.8)
            fix = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(known)}."
            message = f"--lora-target-modules: the model's layers have no linear {name}."
            raise UserError(message, fix, code="model")
    endings = tuple(f".{name}" for name in names)
    return {name: layer for name, layer in layers.items() if f".{name}".endswith(endings)}


def _pattern(base: nn.Module, layers: list[str], exactly: bool) -> list[str] | str:
    """peft's `target_modules`: short names if they suffice, else a regex of full paths. On a class
    with other paths the regex raises an error, where short names would quietly load nothing.
    """
    short = sorted({name.rpartition(".")[2] for name in layers})
    matched = [name for name, _ in base.named_modules() if name.rpartition(".")[2] in short]
    if matched == layers and not exactly:
        return short
    general = "|".join(sorted({re.sub(r"\\\.\d+\b", r"\\.\\d+", re.escape(n)) for n in layers}))
    matched = [name for name, _ in base.named_modules() if re.fullmatch(general, name)]
    return general if matched == layers else "|".join(map(re.escape, layers))


def _whole_if_it_is(number: float) -> Any:
    return int(number) if number.is_integer() else number
