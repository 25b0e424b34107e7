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
_SERVE_MERGED = "Export --format merged, and run that folder with transformers."
_SERVE_GGUF = "Export --format gguf, and serve that file with llama-server."
_NO_CAP = 1e6  # llama.cpp always soft-caps Gemma2's scores and logits. This cap has no effect.


class Family:
    """A plain decoder. Names are llama.cpp's, such as `blk.0.attn_q.weight`."""

    architecture: ClassVar[MODEL_ARCH]
    # Config values that llama.cpp hard-codes.
    fixed: ClassVar[Mapping[str, Any]] = {"hidden_act": "silu"}
    rope_types: ClassVar[tuple[str, ...]] = ("default",)
    # Where Ollama has its own implementation, that one ignores the file's pre-tokenizer.
    ollama_tokenizers: ClassVar[tuple[str, ...] | None] = None

    def __init__(self, whole: Any) -> None:
        self.config = config = whole.get_text_config()
        self.tied = whole.tie_word_embeddings
        self.rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        self.head_size = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self._names = gguf.get_tensor_name_map(self.architecture, config.num_hidden_layers)
        self.context_length: int = config.max_position_embeddings
        self.remarks: list[str] = []  # For the user: where the file differs from the model.
        for key, expected in self.fixed.items():
            if (value := getattr(config, key, None)) not in (None, expected):
                raise self._cannot_run(f"whose {key} is {value}")
        if (kind := self.rope["rope_type"]) not in self.rope_types:
            raise _unsupported(f"a {config.model_type} with {kind} RoPE scaling", _SERVE_MERGED)
        if kind == "yarn":
            original = self.rope["original_max_position_embeddings"]
            self.rope = {
                **self.rope,
                "factor": self.rope["factor"] or self.context_length / original,
            }
            # Qwen's configs keep the unscaled length, and llama-server never exceeds the file's.
            self.context_length = max(self.context_length, int(original * self.rope["factor"]))

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        self._describe_window(writer)
        self._describe_rope_scaling(writer)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(self.context_length)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(self.rope["rope_theta"])
        writer.add_rope_dimension_count(self._rotary_size())

    def check_for_ollama(self, tokenizer: str) -> None:
        """Refuse, or remark on, what llama.cpp runs correctly and Ollama does not."""
        if self.ollama_tokenizers and tokenizer not in self.ollama_tokenizers:
            raise self._not_in_ollama(f"with a {tokenizer} tokenizer")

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

    def _rotary_size(self) -> int:
        if (share := self.rope.get("partial_rotary_factor", 1)) != 1:
            raise self._cannot_run(f"whose partial_rotary_factor is {share}")
        return int(self.head_size)

    def _describe_window(self, writer: gguf.GGUFWriter) -> None:
        """llama.cpp ignores the window of these families. It is exact until the window is full."""
        window = getattr(self.config, "sliding_window", None)
        layers = getattr(self.config, "layer_types", None) or ["sliding_attention"]
        if window and window < self.context_length and "sliding_attention" in layers:
            self.remarks.append(
                f"llama.cpp has no sliding window for {self.config.model_type}, so the file's "
                f"context length is the window's {window:,} tokens instead of "
                f"{self.context_length:,}. For longer texts, use --format merged."
            )
            self.context_length = window

    def _describe_rope_scaling(self, writer: gguf.GGUFWriter) -> None:
        if (kind := self.rope["rope_type"]) != "default":
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(self.rope["factor"])

    def _full_attention_interval(self) -> int:
        interval = [*self.config.layer_types, "full_attention"].index("full_attention") + 1
        if not _has_interval(self.config, interval):
            raise self._cannot_run("whose layer_types are not full_attention at every n-th layer")
        return interval

    def _scaled_rope(self) -> tuple[Tensor, float]:
        """transformers' frequencies, and the factor by which it multiplies queries and keys."""
        frequencies, factor = ROPE_INIT_FUNCTIONS[self.rope["rope_type"]](self.config)
        return frequencies, factor

    def _cannot_run(self, which: str) -> UserError:
        """llama.cpp's own converter is no way out: its file would be wrong, or would not load."""
        message = f"llama.cpp cannot run a {self.config.model_type} {which}."
        return UserError(message, _SERVE_MERGED, code="gguf")

    def _not_in_ollama(self, which: str) -> UserError:
        message = f"Ollama gives wrong results for a {self.config.model_type} {which}."
        return UserError(message, _SERVE_GGUF, code="gguf")


class Llama(Family):
    architecture = MODEL_ARCH.LLAMA
    rope_types = ("default", "linear", "llama3", "yarn")

    def adapt(self, name: str, tensor: Tensor) -> Tensor:
        if not re.search(r"\.attn_[qk]\.", name):
            return tensor
        # llama.cpp's RoPE pairs adjacent channels; transformers pairs channel i with i + D/2.
        return tensor.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)

    def constants(self) -> Iterator[tuple[str, Tensor]]:
        if self.rope["rope_type"] != "default":
            scaled, _ = self._scaled_rope()
            exponents = torch.arange(0, self.head_size, 2) / self.head_size
            yield "rope_freqs.weight", self.rope["rope_theta"] ** -exponents / scaled  # Divisors.

    def _describe_rope_scaling(self, writer: gguf.GGUFWriter) -> None:
        """The frequencies are a tensor, which holds any scaling. YaRN also scales attention."""
        if self.rope["rope_type"] == "yarn":
            writer.add_rope_scaling_attn_factors(self._scaled_rope()[1])


class Qwen(Family):
    """llama.cpp reads no tensor of frequencies for these, and computes YaRN itself."""

    rope_types = ("default", "linear", "yarn")

    def _describe_rope_scaling(self, writer: gguf.GGUFWriter) -> None:
        super()._describe_rope_scaling(writer)
        if self.rope["rope_type"] != "yarn":
            return
        for key, expected in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
            if (value := self.rope.get(key)) not in (None, expected):
                raise self._cannot_run(f"whose YaRN {key} is {value}")
        writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])
        # llama.cpp multiplies the file's factor by YaRN's default one.
        default = 1 + 0.1 * math.log(max(self.rope["factor"], 1))
        writer.add_rope_scaling_attn_factors(self._factor_in_rope() / default)

    def _factor_in_rope(self) -> float:
        """The part of YaRN's attention factor that is not folded into the weights."""
        return self._scaled_rope()[1]


class Qwen2(Qwen):
    architecture = MODEL_ARCH.QWEN2

    def describe(self, writer: gguf.GGUFWriter) -> None:
        if self.head_size * self.config.num_attention_heads != self.config.hidden_size:
            raise self._cannot_run("whose head_dim is not hidden_size / num_attention_heads")
        super().describe(writer)


class Qwen3(Qwen):
    architecture = MODEL_ARCH.QWEN3
    fixed: ClassVar = {**Family.fixed, "attention_bias": False}
    ollama_tokenizers = ("qwen2",)

    def adapt(self, name: str, tensor: Tensor) -> Tensor:
        if self.rope["rope_type"] == "yarn" and name.endswith("attn_q_norm.weight"):
            return tensor * self._scaled_rope()[1] ** 2  # The keys' factor too.
        return tensor

    def _factor_in_rope(self) -> float:
        return 1  # Ollama applies none, whatever the file says, so the query norm holds all of it.


class Gemma(Family):
    fixed: ClassVar = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "use_bidirectional_attention": False,
    }
    interval: ClassVar[int]  # In the published models, every n-th layer has full attention.
    layers_of_27b: ClassVar[int]
    last_on_queries: ClassVar[str]  # The last weight that queries pass through.

    def adapt(self, name: str, tensor: Tensor) -> Tensor:
        config = self.config
        if name.endswith("norm.weight"):
            tensor = tensor + 1
        if name.endswith(self.last_on_queries):
            # llama.cpp hard-codes the attention scale, and detects the 27B by its layer count.
            is_27b = config.num_hidden_layers == self.layers_of_27b
            assumed = config.hidden_size // config.num_attention_heads if is_27b else self.head_size
            return tensor * math.sqrt(assumed / config.query_pre_attn_scalar)
        return tensor

    def check_for_ollama(self, tokenizer: str) -> None:
        super().check_for_ollama(tokenizer)
        if not _has_interval(self.config, self.interval):
            raise self._not_in_ollama(f"unless one layer in {self.interval} has full attention")

    def _describe_window(self, writer: gguf.GGUFWriter) -> None:
        for kind in ("sliding_attention", "full_attention"):
            if kind not in self.config.layer_types:  # llama.cpp aborts on an empty KV cache.
                raise _unsupported(
                    f"a {self.config.model_type} with no {kind} layer", _SERVE_MERGED
                )
        writer.add_sliding_window(self.config.sliding_window)
        if not _has_interval(self.config, self.interval):
            writer.add_sliding_window_pattern(self._full_attention_interval())


class Gemma2(Gemma):
    architecture = MODEL_ARCH.GEMMA2
    fixed: ClassVar = {**Gemma.fixed, "tie_word_embeddings": True}
    interval, layers_of_27b, last_on_queries = 2, 46, "attn_q.weight"

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_attn_logit_softcapping(self.config.attn_logit_softcapping or _NO_CAP)
        writer.add_final_logit_softcapping(self.config.final_logit_softcapping or _NO_CAP)


class Gemma3(Gemma):
    """The text model alone. `rope` is the full layers': llama.cpp scales only those."""

    architecture = MODEL_ARCH.GEMMA3
    rope_types = ("default", "linear")
    ollama_tokenizers = ("sentencepiece", "gpt-2")
    interval, layers_of_27b, last_on_queries = 6, 62, "attn_q_norm.weight"

    def __init__(self, whole: Any) -> None:
        super().__init__(whole)
        # transformers never caps Gemma3's scores, and caps logits only in the text-only model.
        self.cap = self.config.final_logit_softcapping if whole is self.config else None

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        local = self.config.rope_parameters["sliding_attention"]
        if local["rope_type"] != "default":
            raise self._cannot_run(f"with {local['rope_type']} RoPE scaling in its sliding layers")
        writer.add_rope_freq_base_swa(local["rope_theta"])
        writer.add_float32("gemma3.rope.local.freq_base", local["rope_theta"])  # Ollama's name.
        if self.cap:
            writer.add_final_logit_softcapping(self.cap)

    def check_for_ollama(self, tokenizer: str) -> None:
        super().check_for_ollama(tokenizer)
        if (window := self.config.sliding_window) >= self.context_length:
            return
        self.remarks.append(
            f"Ollama 0.24 gives Gemma3's sliding layers {window + 1:,} tokens instead of "
            f"{window:,}, so its logits differ in longer texts. llama.cpp has the exact window."
        )
        # Ollama takes these layer counts for the published models, and imposes their values.
        layers = self.config.num_hidden_layers
        if layers in (34, 48, 62) and self.rope.get("factor") != 8:
            raise self._not_in_ollama(f"of {layers} layers whose RoPE scaling factor is not 8")
        if layers == 26 and self.cap:
            raise self._not_in_ollama(f"of {layers} layers with final_logit_softcapping")

    def name_of(self, key: str) -> str | None:
        if key.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector.")):
            return None
        return super().name_of(key.replace("language_model.", ""))


class Qwen35(Family):
    """The text model alone: a vision tower would be a file of its own."""

    architecture = MODEL_ARCH.QWEN35

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        config = self.config
        if config.linear_key_head_dim != config.linear_value_head_dim:
            raise _unsupported("a Qwen3.5 whose linear keys and values differ in size")
        writer.add_full_attention_interval(self._full_attention_interval())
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

    def _rotary_size(self) -> int:
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1))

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
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
}


def family_of(values: Mapping[str, Any], folder: Path) -> Family:
    if (kind := values.get("model_type")) not in _FAMILIES:
        message = f"GGUF is written for the model types {', '.join(_FAMILIES)}; this is {kind}."
        raise UserError(message, OTHERWISE, code="gguf")
    if values.get("quantization_config"):
        raise _unsupported("weights that are quantized already")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return _FAMILIES[kind](config)


def _has_interval(config: Any, interval: int) -> bool:
    full = [kind == "full_attention" for kind in config.layer_types]
    return full == [(at + 1) % interval == 0 for at in range(len(full))]


def _unsupported(what: str, fix: str = OTHERWISE) -> UserError:
    return UserError(f"GGUF is not written for {what}.", fix, code="gguf")
