"""How each family's config and weights differ between transformers and llama.cpp."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import gguf
import torch
import transformers
from gguf import MODEL_ARCH
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from toolkit.support.findings import UserError

OTHERWISE = "Export --format merged, and give that folder to llama.cpp's convert_hf_to_gguf.py."
_NO_CAP = 1e6  # llama.cpp always soft-caps Gemma2's scores and logits. This cap has no effect.


class Family:
    """A plain decoder. Names are llama.cpp's, such as `blk.0.attn_q.weight`."""

    architecture: ClassVar[MODEL_ARCH]
    # Config values that llama.cpp hard-codes.
    fixed: ClassVar[Mapping[str, Any]] = {"hidden_act": "silu", "sliding_window": None}
    rope_types: ClassVar[tuple[str, ...]] = ("default",)

    def __init__(self, whole: Any) -> None:
        self.config = config = whole.get_text_config()
        self.tied = whole.tie_word_embeddings
        self.rope = config.rope_parameters
        self.head_size = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self._names = gguf.get_tensor_name_map(self.architecture, config.num_hidden_layers)
        for key, expected in self.fixed.items():
            if (value := getattr(config, key, expected)) != expected:
                raise _unsupported(f"a {config.model_type} whose {key} is {value}")
        if self.rope["rope_type"] not in self.rope_types:
            raise _unsupported(f"a {config.model_type} with {self.rope['rope_type']} positions")

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(self.rope["rope_theta"])
        share = self.rope.get("partial_rotary_factor", 1)
        writer.add_rope_dimension_count(int(self.head_size * share))

    def name_of(self, key: str) -> str | None:
        """llama.cpp's name for a tensor, or None if the text model does not use it."""
        if key.endswith("rotary_emb.inv_freq") or (self.tied and key == "lm_head.weight"):
            return None
        if name := self._names.get_name(key, try_suffixes=(".weight", ".bias")):
            return name
        raise _unsupported(f"a {self.config.model_type} with the tensor {key}")

    def adapt(self, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def constants(self) -> Iterator[tuple[str, Tensor]]:
        """Tensors that llama.cpp reads and transformers computes."""
        yield from ()


class Llama(Family):
    architecture = MODEL_ARCH.LLAMA
    rope_types = ("default", "linear", "llama3")

    def adapt(self, name: str, tensor: Tensor) -> Tensor:
        if not re.search(r"\.attn_[qk]\.", name):
            return tensor
        # llama.cpp's RoPE pairs adjacent channels; transformers pairs channel i with i + D/2.
        return tensor.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)

    def constants(self) -> Iterator[tuple[str, Tensor]]:
        if self.rope["rope_type"] != "default":
            scaled, _ = ROPE_INIT_FUNCTIONS[self.rope["rope_type"]](self.config)
            exponents = torch.arange(0, self.head_size, 2) / self.head_size
            yield "rope_freqs.weight", self.rope["rope_theta"] ** -exponents / scaled  # Divisors.


class Qwen2(Family):
    architecture = MODEL_ARCH.QWEN2


class Qwen3(Family):
    architecture = MODEL_ARCH.QWEN3


class Gemma2(Family):
    architecture = MODEL_ARCH.GEMMA2
    fixed: ClassVar = {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        _require_pattern(self.config, 2)
        writer.add_sliding_window(self.config.sliding_window)
        writer.add_attn_logit_softcapping(self.config.attn_logit_softcapping or _NO_CAP)
        writer.add_final_logit_softcapping(self.config.final_logit_softcapping or _NO_CAP)

    def adapt(self, name: str, tensor: Tensor) -> Tensor:
        config = self.config
        if name.endswith("norm.weight"):
            return tensor + 1
        if name.endswith("attn_q.weight"):
            # llama.cpp hard-codes the attention scale, and detects the 27B by its layer count.
            is_27b = config.num_hidden_layers == 46
            assumed = config.hidden_size // config.num_attention_heads if is_27b else self.head_size
            return tensor * math.sqrt(assumed / config.query_pre_attn_scalar)
        return tensor


class Qwen35(Family):
    """The text model alone: a vision tower would be a file of its own."""

    architecture = MODEL_ARCH.QWEN35

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        config, layers = self.config, self.config.layer_types
        interval = [*layers, "full_attention"].index("full_attention") + 1
        _require_pattern(config, interval)
        if config.linear_key_head_dim != config.linear_value_head_dim:
            raise _unsupported("a Qwen3.5 whose linear keys and values differ in size")
        writer.add_full_attention_interval(interval)
        writer.add_rope_dimension_sections([*self.rope.get("mrope_section", (11, 11, 10)), 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    def name_of(self, key: str) -> str | None:
        if key.startswith(("mtp.", "model.visual.")):
            return None
        return super().name_of(
            key.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        )

    def adapt(self, name: str, tensor: Tensor) -> Tensor:
        keys = 2 * self.config.linear_num_key_heads * self.config.linear_key_head_dim
        match re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name):
            case "ssm_a":
                return self._tiled(-tensor.exp())
            case "ssm_dt" | "ssm_alpha" | "ssm_beta" | "attn_gate":
                return self._tiled(tensor)
            case "attn_qkv" | "ssm_conv1d":
                return torch.cat([tensor[:keys], self._tiled(tensor[keys:])]).flatten(1)
            case "ssm_out":
                return self._tiled(tensor.T).T
            case part:
                return tensor + 1 if part.endswith("norm") and part != "ssm_norm" else tensor

    def _tiled(self, rows: Tensor) -> Tensor:
        """Reorder value heads: transformers groups them by key head, llama.cpp interleaves."""
        keys, values = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        return rows.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)


_FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "gemma2": Gemma2,
}


def family_of(values: Mapping[str, Any], folder: Path) -> Family:
    if (kind := values.get("model_type")) not in _FAMILIES:
        message = f"GGUF is written for the model types {', '.join(_FAMILIES)}; this is {kind}."
        raise UserError(message, OTHERWISE, code="gguf")
    if values.get("quantization_config"):
        raise _unsupported("weights that are quantized already")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return _FAMILIES[kind](config)


def _require_pattern(config: Any, interval: int) -> None:
    full = [kind == "full_attention" for kind in config.layer_types]
    if full != [(at + 1) % interval == 0 for at in range(len(full))]:
        raise _unsupported(f"a {config.model_type} with these layer_types")


def _unsupported(what: str) -> UserError:
    return UserError(f"GGUF is not written for {what}.", OTHERWISE, code="gguf")
