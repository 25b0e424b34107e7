"""Writes a Hugging Face folder as one GGUF file, holding one tensor in memory at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from gguf import LlamaFileType
from torch import Tensor

from toolkit.saved.casting import narrowed
from toolkit.saved.gguf.families import Family, family_of
from toolkit.saved.gguf.vocabulary import write_vocabulary
from toolkit.support.findings import UserError
from toolkit.training.torch.weights import read_safetensors

_TYPES = {
    "fp32": (Kind.F32, LlamaFileType.ALL_F32),
    "fp16": (Kind.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (Kind.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_OWN_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def convert(
    source: str, target: str, name: str, dtype: str | None, bare: bool = False
) -> list[str]:
    """Returns remarks for the user. `bare` is for Ollama: see `write_vocabulary`."""
    folder = Path(source)
    family = family_of(transformers.PretrainedConfig.get_config_dict(source)[0], folder)
    # The header comes first, and lists every tensor. The meta device gives their shapes for free.
    shapes = dict(_tensors(family, folder, "meta"))
    if "token_embd.weight" not in shapes:
        raise UserError(f"{folder} has no embedding among its weights.", "Give a whole model.")
    if dtype is None:
        stored = max((tensor for _, tensor in read_safetensors(folder)), key=Tensor.numel).dtype
        dtype = _OWN_TYPES.get(stored, "fp32")
    wanted, file_type = _TYPES[dtype]

    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[family.architecture])
    writer.add_name(name.encode(errors="replace").decode())
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    family.describe(writer)
    tokenizer = write_vocabulary(writer, folder, len(shapes["token_embd.weight"]), bare)
    if bare:
        family.check_for_ollama(tokenizer)
    for key, tensor in shapes.items():
        kind = _kind(key, tensor, wanted)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = tensor.numel() // block * block_bytes
        writer.add_tensor_info(key, tuple(tensor.shape), np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for key, tensor in _tensors(family, folder, "cpu"):
        writer.write_tensor_data(_encoded(key, tensor, _kind(key, tensor, wanted)))
    writer.close()
    return family.remarks


def _tensors(family: Family, folder: Path, device: str) -> Iterator[tuple[str, Tensor]]:
    yield from family.constants()
    for key, tensor in read_safetensors(folder):
        if name := family.name_of(key):
            yield name, family.adapt(name, tensor.to(device, torch.float32)).contiguous()


def _kind(name: str, tensor: Tensor, wanted: Kind) -> Kind:
    """llama.cpp computes with norms, biases and convolutions in fp32 alone."""
    if tensor.ndim == 1 or "conv1d" in name:
        return Kind.F32
    return Kind.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(name: str, tensor: Tensor, kind: Kind) -> Any:
    if kind == Kind.F16:
        return narrowed(name, tensor, torch.float16).numpy()
    return gguf.quantize(tensor.numpy(), kind)
