"""Loads the base model as the class that its checkpoint was saved from, and adds the adapter."""

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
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

from toolkit import Run, UserError
from toolkit.training.torch import dtype_of
from toolkit_sft.engine.init_weights import load_init_adapter
from toolkit_sft.engine.linear_attention import leave_fla_out
from toolkit_sft.engine.quantized import Quantized
from toolkit_sft.engine.vocabulary import grow, initialise, tables, without_table_copies
from toolkit_sft.planning.base_model import location, revision
from toolkit_sft.planning.inspection import Vocabulary
from toolkit_sft.settings import Model, SftSettings

_NOT_CAUSAL = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForPreTraining")


def model_of(run: Run[SftSettings], device: str) -> nn.Module:
    """The model that a run starts from. The caller loads a checkpoint's or a result's weights."""
    prepared, resume = run.prepared, run.resume and run.resume.path
    is_new = not (resume or "evaluated_tokenizer" in prepared)
    start = is_new and prepared.get("init_adapter")
    saved = prepared.get("evaluated_adapter") or resume or start
    model = load_model(
        run.settings,
        prepared["weights"],
        device,
        prepared.get("stand_ins", {}).get("read"),
        Path(saved) if saved else None,
        Vocabulary.of(prepared),
        is_new,
    )
    if start:
        load_init_adapter(model, Path(start))
    return model


def load_model(
    settings: SftSettings,
    folder: str,
    device: str,
    read: Callable[..., Any] | None = None,
    saved: Path | None = None,
    vocabulary: Vocabulary | None = None,
    is_new: bool = False,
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
    model = make_trainable(base, settings, saved, vocabulary, is_new)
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


def caps_scores(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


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


def make_trainable(
    base: Any,
    settings: Model,
    saved: Path | None = None,
    vocabulary: Vocabulary | None = None,
    is_new: bool = False,
) -> nn.Module:
    """`saved` is the checkpoint or the adapter's folder whose weights will be loaded, if any.

    The rows of `vocabulary` get their first values only if the run `is_new`.
    """
    ids = vocabulary.ids if vocabulary else []
    has_whole_table = {*_whole_modules(base, settings)} & {*_table_layers(base)}
    if vocabulary and (ids or has_whole_table):  # That may hold tokens which no setting names.
        ids = [*dict.fromkeys([*ids, *grow(base, vocabulary.size)])]
        if is_new:
            initialise(base, vocabulary)
    if settings.lora_r == 0:
        if _is_whole(base.config):
            base.requires_grad_(False)
            base.get_decoder().requires_grad_(True)
            base.get_output_embeddings().requires_grad_(True)
        return base
    model = _with_lora(base, settings, saved, _beside_lora(base, settings, ids))
    without_table_copies(model)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()  # peft copies a whole module in its own dtype.
    return model


def _beside_lora(base: Any, settings: Model, ids: list[int]) -> dict[str, Any]:
    """peft's options for the modules that are trained whole, and for the rows of `ids`."""
    whole, own_tables = _whole_modules(base, settings), tables(base)
    options: dict[str, Any] = {"modules_to_save": _names(settings.modules_to_save) or None}
    if len(own_tables) == 1 and {*_table_layers(base)} & {*whole}:
        return options | {"ensure_weight_tying": True}
    indices = {name: ids for name, table in own_tables.items() if ids and table not in whole}
    return options | {"trainable_token_indices": indices or None}


def _table_layers(base: Any) -> tuple[nn.Module, nn.Module]:
    return base.get_input_embeddings(), base.get_output_embeddings()


def _whole_modules(base: Any, settings: Model) -> list[nn.Module]:
    """As in peft, a name matches every module whose own name ends with it."""
    named, found = dict(base.named_modules()), list[nn.Module]()
    for wanted in _names(settings.modules_to_save):
        if not (matched := [module for name, module in named.items() if name.endswith(wanted)]):
            owners = (name for name, module in named.items() if [*module.parameters(False)])
            known = sorted({name.rpartition(".")[2] for name in owners})
            message = f"--modules-to-save: the model has no module {wanted}."
            raise UserError(message, f"It has: {', '.join(known)}.", code="model")
        found += [inner for module in matched for inner in module.modules()]
    is_packed = settings.load_in_4bit or getattr(base.config, "quantization_config", None)
    if is_packed and {*found} & {*linear_layers(base).values()}:
        message = "--modules-to-save cannot train the linear layers of a quantized model."
        raise UserError(message, "Leave those to the adapter.", code="model")
    return found


def _with_lora(base: Any, settings: Model, saved: Path | None, beside: dict[str, Any]) -> Any:
    whole, stored = {*_whole_modules(base, settings)}, _adapted(_saved_keys(saved) if saved else ())
    layers = {name: layer for name, layer in linear_layers(base).items() if layer not in whole}
    adapt = partial(_with_adapter, settings=settings, beside=beside)
    # An earlier release may have adapted other layers for the same settings, or fused experts.
    if stored - layers.keys():
        layers = chosen_layers(layers, settings.lora_target_modules)
        return adapt(base, layers, spares_experts=False)
    if kept := {name: layer for name, layer in layers.items() if name in stored}:
        return adapt(base, kept)
    layers = chosen_layers(layers, settings.lora_target_modules)
    model = adapt(base, layers)
    if lost := _lost_on_loading(model):
        layers = {name: layer for name, layer in layers.items() if name not in lost}
        if not layers:
            message = f"peft cannot load an adapter of {min(lost)} once it is saved."
            raise UserError(message, "Give other --lora-target-modules.", code="model")
        model = adapt(model.unload(), layers)
    return model


def _with_adapter(
    base: Any,
    layers: dict[str, Any],
    settings: Model,
    beside: dict[str, Any],
    spares_experts: bool = True,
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
        **deepcopy(beside),  # peft edits the lists.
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
    if len(wanted) == 1 and re.search(r"[*+|(\[\\]", wanted[0]):
        return _matching(layers, wanted[0])
    names = _names(wanted)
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


def _matching(layers: dict[str, Any], pattern: str) -> dict[str, Any]:
    """As in peft, a regular expression must match a layer's whole path."""
    fix = f"The paths look like {next(iter(layers), 'model.layers.0.mlp.up_proj')}."
    try:
        chosen = {name: layer for name, layer in layers.items() if re.fullmatch(pattern, name)}
    except re.error as error:
        message = f"--lora-target-modules {pattern} is not a regular expression: {error}."
        raise UserError(message, fix, code="model") from None
    if not chosen:
        message = f"--lora-target-modules {pattern} matches the whole path of no linear layer."
        raise UserError(message, fix, code="model")
    return chosen


def _names(words: tuple[str, ...]) -> list[str]:
    return [name for word in words for name in word.replace(",", " ").split()]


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
