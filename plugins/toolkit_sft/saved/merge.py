"""Folds an adapter into the base's own tensors, one at a time. The others pass through as they are.

Loading and saving a whole model would lose what transformers does not build, such as `mtp.*`.
"""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from toolkit import Export, SavedModel, UserError
from toolkit.data import user_path
from toolkit.training.torch import read_safetensors, write_safetensors
from toolkit_sft.engine.model import auto_class
from toolkit_sft.engine.vocabulary import plain, trained_rows
from toolkit_sft.planning.base_model import local_folder
from toolkit_sft.planning.init_adapter import changes_its_base
from toolkit_sft.saved.kinds import ADAPTER_CONFIG, base_folder, base_name, is_adapter
from toolkit_sft.saved.loading import final_folder, load_base, trusts_code, with_adapter

_SHARD_BYTES = 2 * 10**9
_FROM_BASE = ("config.json", "*processor_config.json", "*.py", "LICENSE*", "NOTICE*")
_FOR_TEXT = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.*", "generation_config.json"),
)
# Name prefixes that differ between checkpoints and transformers' classes for the same layer.
_WRAPPERS = {"base_model", "model", "language_model", "transformer"}
_NOTABLE_ROUNDING = 0.1
_USE_PEFT = "Use peft's merge_and_unload."


def export_merged(export: Export) -> None:
    saved = export.saved
    assert saved
    with final_folder(saved, export.folder) as final:
        base = base_folder(saved) if is_adapter(saved) else final
        merger = _Merger(saved, base, final, export.dtype) if is_adapter(saved) else None
        write_safetensors(export.folder, merger.tensors() if merger else _read(base), _SHARD_BYTES)
        _copy(base, _FROM_BASE, export.folder)
        if merger and merger.vocabulary:
            _set_vocabulary(export.folder / "config.json", merger.vocabulary)
        _copy(final if any(final.glob("tokenizer*")) else base, _FOR_TEXT, export.folder)
    if merger and merger.rounding > _NOTABLE_ROUNDING:
        export.say(
            f"Rounding the merged weights adds an error {merger.rounding:.0%} the size of what the "
            "adapter changed. --dtype fp32 keeps it all."
        )
    if saved.run or merger:
        (export.folder / "README.md").write_text(_introduction(saved), encoding="utf-8")


def export_adapter(export: Export) -> None:
    """The adapter as peft loads it, with its tokenizer."""
    saved = export.saved
    assert saved
    if not is_adapter(saved):
        raise UserError(
            f"{saved.path} holds a whole model, and no adapter.", "Use --format merged."
        )
    with final_folder(saved, export.folder) as final:
        _copy(final, (ADAPTER_CONFIG, "adapter_model.*", *_FOR_TEXT), export.folder)
    (export.folder / "README.md").write_text(_introduction(saved, merged=False), encoding="utf-8")
    if (base := base_name(SavedModel(export.folder))).startswith("/"):
        export.say(
            f"{ADAPTER_CONFIG} names its base by a path on this machine, {base}. "
            "Before you share it, put the base's hub name there."
        )


class _Merger:
    """peft does each layer's maths, on a model whose other weights stay on the meta device."""

    def __init__(self, saved: SavedModel, base: Path, final: Path, dtype: str | None) -> None:
        self._base, self._dtype = base, dtype and getattr(torch, dtype)
        self._error = self._change = 0.0
        trust = trusts_code(saved)
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust)
        if getattr(config, "quantization_config", None):
            message = f"{base_name(saved)} is quantized, and an adapter cannot be merged into that."
            raise UserError(message, "Serve the adapter beside it.")
        with torch.device("meta"):
            model = auto_class(config).from_config(config, trust_remote_code=trust)
        self._transposed = {_path(n) for n, m in model.named_modules() if isinstance(m, Conv1D)}
        rows = len(model.get_input_embeddings().weight)
        if changes_its_base(vars(peft.PeftConfig.from_pretrained(str(final)))):
            raise UserError("The adapter's way of starting altered its base too.", _USE_PEFT)
        adapted = with_adapter(model, final)
        self._layers, self._others = _lora_layers(adapted), _BesideLora(adapted)
        self.vocabulary = self._others.rows if self._others.rows > rows else None
        """The merged model's count of embeddings, if that is not the base's."""
        self._quantized: dict[str, Any] = {}
        if saved.run and saved.run.settings.load_in_4bit:
            modules = load_base(saved, base, "cpu").named_modules()
            self._quantized = {_path(n): m for n, m in modules if hasattr(m, "quant_state")}

    @property
    def rounding(self) -> float:
        """The norm of the rounding error, relative to the norm of the adapter's update."""
        return math.sqrt(self._error / self._change) if self._change else 0.0

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        pending = {*self._layers, *self._quantized}
        for key, tensor in _read(self._base):
            path = _path(key.removesuffix(".weight"))
            if path in pending:
                pending.remove(path)
                tensor = self._merged(path, tensor)
            elif (trained := self._others.merged(_path(key), tensor)) is not None:
                tensor = self._rounded(path, trained, tensor)
            yield key, tensor
        if pending := pending | self._others.pending():
            message = f"The base's files hold {min(pending)} under a name of their own."
            raise UserError(message, _USE_PEFT)

    def _merged(self, path: str, stored: Tensor) -> Tensor:
        before = stored.float()
        if path in self._quantized:  # The adapter was trained on these values, not the stored ones.
            from bitsandbytes.functional import dequantize_4bit

            packed = self._quantized[path].weight
            before = dequantize_4bit(packed.data, packed.quant_state).float()
            before = before.T if path in self._transposed else before
        after = before
        if layer := self._layers.pop(path, None):
            layer.base_layer.weight = nn.Parameter(before.clone(), requires_grad=False)
            layer.merge()
            after = layer.base_layer.weight.data
            del layer.base_layer.weight
        rounded = self._rounded(path, after, stored)
        if layer:
            self._error += torch.dist(rounded.float(), after).item() ** 2
            self._change += torch.dist(after, before).item() ** 2
        return rounded

    def _rounded(self, path: str, merged: Tensor, stored: Tensor) -> Tensor:
        rounded = merged.to(self._dtype or stored.dtype)
        if not rounded.isfinite().all():
            message = f"Merged, {path} is not finite in {rounded.dtype}."
            raise UserError(message, "Use --dtype fp32.")
        return rounded


class _BesideLora:
    """An adapter's whole modules and token rows, by the paths of the base's tensors."""

    def __init__(self, model: Any) -> None:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        self.rows = len(plain(ends[0]).weight)
        self._tables: set[str] = set()
        self._whole: dict[str, Tensor] = {}
        self._trained_rows: dict[str, tuple[Tensor, Tensor]] = {}
        for name, module in model.named_modules():
            if module in ends:
                self._tables |= {_path(f"{name}.weight"), _path(f"{name}.bias")}
            if rows := trained_rows(module):
                self._trained_rows[_path(f"{name}.weight")] = rows
            elif isinstance(module, ModulesToSaveWrapper):
                tensors = plain(module).state_dict().items()
                self._whole |= {_path(f"{name}.{key}"): tensor for key, tensor in tensors}
        self._unseen = {*self._whole, *self._trained_rows}
        self._is_tied = model.config.get_text_config().tie_word_embeddings
        if self._is_tied and self._tables & {*self._whole}:
            tables = [self._whole[path] for path in self._tables & {*self._whole}]
            if len(tables) != 2 or not torch.equal(*tables):
                raise UserError("The adapter unties the head from the embedding.", _USE_PEFT)

    def merged(self, path: str, stored: Tensor) -> Tensor | None:
        """None if the tensor stays as it is."""
        is_table = path in self._tables
        self._unseen -= self._tables if is_table and self._is_tied else {path}
        if path in self._whole:
            return self._whole[path].detach()
        if not is_table or (len(stored) == self.rows and path not in self._trained_rows):
            return None
        mean = stored.mean(dim=0, keepdim=True, dtype=torch.float32)
        table = torch.cat([stored.float(), mean.expand(self.rows - len(stored), *mean.shape[1:])])
        if rows := self._trained_rows.get(path):
            table[rows[0]] = rows[1].detach().float()
        return table

    def pending(self) -> set[str]:
        return self._unseen


def _set_vocabulary(path: Path, size: int) -> None:
    config = json.loads(path.read_bytes())
    for part in (config, config.get("text_config") or {}):
        if "vocab_size" in part or part is config.get("text_config", config):
            part["vocab_size"] = size
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _lora_layers(model: Any) -> dict[str, Any]:
    """They must be linear layers that share their weight with no other."""
    config = model.active_peft_config
    head = model.get_output_embeddings()
    layers = {_path(n): m for n, m in model.named_modules() if isinstance(m, lora.LoraLayer)}
    if (
        not isinstance(config, peft.LoraConfig)
        or config.lora_bias
        or config.bias != "none"
        or any(type(layer) is not lora.Linear or layer is head for layer in layers.values())
    ):
        raise UserError("The adapter changes more than the decoder's linear layers.", _USE_PEFT)
    return layers


def _path(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _read(folder: Path) -> Iterator[tuple[str, Tensor]]:
    pickles = sorted(folder.glob("pytorch_model*.bin"))
    if any(folder.glob("model*.safetensors")) or not pickles:
        yield from read_safetensors(folder)
    else:
        for path in pickles:
            yield from torch.load(path, map_location="cpu", weights_only=True).items()


def _copy(source: Path, patterns: tuple[str, ...], target: Path) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        if path.is_file():
            shutil.copyfile(path, target / path.name)


def _introduction(saved: SavedModel, merged: bool = True) -> str:
    """The start of the model card. `base_model` is set only if the base is a hub name."""
    name = base_name(saved)
    name = name if user_path(name).exists() else name.partition("@")[0]
    on_hub = (
        name.count("/") == 1 and not name.startswith((".", "/", "~")) and not local_folder(name)
    )
    fields = {
        "library_name": "transformers" if merged else "peft",
        "pipeline_tag": "text-generation",
    }
    fields |= {"base_model": name} if on_hub else {}
    how = "with its LoRA adapter merged in" if is_adapter(saved) else "in all its weights"
    how = how if merged else "as a LoRA adapter"
    if saved.run and saved.run.settings.load_in_4bit:
        how += ", on the base's values as NF4 held them in training"
    front = "".join(f"{key}: {json.dumps(value)}\n" for key, value in fields.items())
    return f"---\n{front}---\n\nA fine-tune of `{name if on_hub else Path(name).name}`, {how}.\n"
