"""Loads the base model as the class that its checkpoint was saved from, and adds the adapter."""

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import (
    LoraConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from safetensors import safe_open
from torch import nn
from torch.distributed.checkpoint import FileSystemReader
from transformers.pytorch_utils import Conv1D

from toolkit import UserError
from toolkit.training.torch import dtype_of
from toolkit_sft.engine.linear_attention import leave_fla_out
from toolkit_sft.engine.quantized import Quantized
from toolkit_sft.planning.base_model import location, revision
from toolkit_sft.settings import Model, SftSettings

_NOT_CAUSAL = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForPreTraining")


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
    keep_weights_unscaled(config)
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
    if device == "cpu":
        leave_fla_out(base)
    torch.manual_seed(settings.seed)  # Every worker draws the same adapter.
    model = make_trainable(base, settings, saved)
    if settings.gradient_checkpointing:
        renamed = getattr(base, "activation_checkpointing_enable", None)  # Not in 5.17.
        (renamed or base.gradient_checkpointing_enable)({"use_reentrant": False})
        # Only reentrant checkpointing, which a model's own code may use, needs the embeddings to
        # require a gradient. That breaks the families that add to them in place.
        if type(base).__module__.startswith("transformers."):
            base.disable_input_require_grads()
    return model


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
    causal, with_images = (
        transformers.AutoModelForCausalLM,
        transformers.AutoModelForImageTextToText,
    )
    if not _is_whole(config):
        return causal
    own: Any = causal._model_mapping.get(type(config), None)
    only_causal = _loads(causal, config) and not _loads(with_images, config)
    keeps_keys = own is None or own.__name__ == _architecture(config)
    return causal if only_causal and keeps_keys else with_images


def decoder_of(model: Any) -> Any:
    """The text model without its head. ModernBERT's `get_decoder` returns the head itself."""
    base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    decoder = base.get_decoder()
    return base.base_model if decoder is base.get_output_embeddings() else decoder


def keep_weights_unscaled(config: Any) -> None:
    """For inference, RWKV divides some of its weights, but not their adapters."""
    if config.model_type == "rwkv":
        config.rescale_every = 0


def linear_layers(base: Any) -> dict[str, Any]:
    """The text model's linear layers that an adapter can wrap, excluding the head."""
    inside = {*decoder_of(base).modules()} - {base.get_output_embeddings()}
    # Mamba's kernels read `out_proj.weight` and never call the layer. A router returns a tuple, and
    # a grouped layer is block-diagonal.
    inside -= {getattr(m, "out_proj", None) for m in inside if "Mixer" in type(m).__name__}
    inside -= {module for module in inside if re.search("Router|Grouped", type(module).__name__)}
    packed = getattr(base, "is_quantized", False)  # GPTQ's layers, for one, are no nn.Linear.
    return {
        name: module
        for name, module in base.named_modules()
        if module in inside
        and (isinstance(module, nn.Linear | Conv1D) or (packed and hasattr(module, "in_features")))
    }


def make_trainable(base: Any, settings: Model, saved: Path | None = None) -> nn.Module:
    """`saved` is the checkpoint or the adapter's folder whose weights will be loaded, if any."""
    if settings.lora_r == 0:
        if _is_whole(base.config):
            base.requires_grad_(False)
            base.get_decoder().requires_grad_(True)
            base.get_output_embeddings().requires_grad_(True)
        return base
    layers, stored = linear_layers(base), _adapted(_saved_keys(saved) if saved else ())
    # An earlier release may have adapted other layers for the same settings, or fused experts.
    if stored - layers.keys():
        layers = chosen_layers(layers, settings.lora_target_modules)
        return _with_adapter(base, settings, layers, spares_experts=False)
    if kept := {name: layer for name, layer in layers.items() if name in stored}:
        return _with_adapter(base, settings, kept)
    layers = chosen_layers(layers, settings.lora_target_modules)
    model = _with_adapter(base, settings, layers)
    if lost := _lost_on_loading(model):
        layers = {name: layer for name, layer in layers.items() if name not in lost}
        if not layers:
            message = f"peft cannot load an adapter of {min(lost)} once it is saved."
            raise UserError(message, "Give other --lora-target-modules.", code="model")
        model = _with_adapter(model.unload(), settings, layers)
    return model


def _with_adapter(
    base: Any, settings: Model, layers: dict[str, Any], spares_experts: bool = True
) -> Any:
    whole = _is_whole(base.config)
    # With fused experts, peft cuts a regex down to short names, and applies short names to the
    # experts' tensors too. Only full paths avoid that.
    in_full = spares_experts and any(
        p.ndim == 3 and "expert" in name for name, p in base.named_parameters()
    )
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


def _lost_on_loading(model: Any) -> set[str]:
    """peft renames an adapter's keys like the base's own, and skips those that then fit nothing."""
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    with warnings.catch_warnings(action="ignore"):  # On the meta device, that nothing is copied.
        result: Any = set_peft_model_state_dict(model, weights)
    return _adapted(result.missing_keys)


def _saved_keys(saved: Path) -> Iterable[str]:
    with suppress(Exception):  # A plugin's own format, or damage that loading will report.
        if not (path := saved / "adapter_model.safetensors").exists():
            return FileSystemReader(saved).read_metadata().state_dict_metadata
        with safe_open(path, framework="pt") as file:
            return file.keys()
    return ()


def _adapted(keys: Iterable[str]) -> set[str]:
    """The modules that these tensors are an adapter of."""
    pattern = r"base_model\.model\.(.+)\.lora_A\.(default\.)?weight"
    matches = (re.search(pattern, key) for key in keys)
    return {match[1] for match in matches if match}


def _config(settings: Model, place: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(
        place, revision=revision(settings.model_name), trust_remote_code=settings.trust_remote_code
    )
    name = _architecture(config) or config.model_type
    unknown = not _loads(auto_class(config), config)
    if config.is_encoder_decoder or name.endswith(_NOT_CAUSAL) or unknown:
        message = f"{settings.model_name} is a {name}, which is not a causal language model"
        message += " of text that transformers can load." if unknown else "."
        raise UserError(message, "Give a decoder-only model.", code="model")
    return config


def _loads(auto: Any, config: Any) -> bool:
    own_code = getattr(config, "auto_map", None) or ()
    return type(config) in auto._model_mapping or auto.__name__ in own_code


def _is_whole(config: Any) -> bool:
    return _architecture(config).endswith("ForConditionalGeneration")


def _architecture(config: Any) -> str:
    return (config.architectures or [""])[0]


def chosen_layers(layers: dict[str, Any], wanted: tuple[str, ...]) -> dict[str, Any]:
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
