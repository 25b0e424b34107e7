"""The shape of a Gemma2 model, and its other form: transformers' `config.json`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

# Our names are Megatron's flags. First the ones that fix the shapes of the weights.
SHAPE_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "vocab_size": "vocab_size",
}
_CONFIG_KEYS = {
    **SHAPE_KEYS,
    "max_position_embeddings": "max_position_embeddings",
    "interleave_sliding_window": "sliding_window",
    "query_pre_attn_scalar": "query_pre_attn_scalar",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "output_logit_softcapping": "final_logit_softcapping",
    "norm_epsilon": "rms_norm_eps",
}
_CAPS = ("attn_logit_softcapping", "output_logit_softcapping")  # "Off" is 0 for us, null for HF.
# Config keys for which our model supports only one value.
_FIXED = {
    "model_type": "gemma2",
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
}
NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)
    heading: ClassVar[str] = "Model"

    num_layers: int = Field(ge=1, le=4096, description="Decoder layers.")
    hidden_size: int = Field(ge=1, description="The width of the residual stream.")
    ffn_hidden_size: int = Field(ge=1, description="The width of the feed-forward layer.")
    num_attention_heads: int = Field(ge=1, description="Query heads.")
    num_query_groups: int = Field(ge=1, description="Key and value heads.")
    kv_channels: int = Field(ge=2, multiple_of=2, description="The size of one head.")
    vocab_size: int = Field(ge=1, description="Rows of the tied embedding.")
    max_position_embeddings: int = Field(ge=1, description="The longest sequence.")
    interleave_sliding_window: int = Field(ge=1, description="The window of layers 0, 2, 4, ...")
    query_pre_attn_scalar: int = Field(ge=1, description="Scores are divided by its square root.")
    attn_logit_softcapping: float = Field(ge=0, description="The cap on scores; 0 turns it off.")
    output_logit_softcapping: float = Field(ge=0, description="The cap on logits; 0 turns it off.")
    norm_epsilon: float = Field(gt=0, description="RMSNorm's epsilon.")
    rotary_base: float = Field(10000.0, gt=0, description="The base of the rotary positions.")

    def window(self, layer: int) -> int | None:
        return self.interleave_sliding_window if layer % 2 == 0 else None

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight, by its name in transformers less the prefix `model.`."""
        hidden, ffn = self.hidden_size, self.ffn_hidden_size
        queries = self.num_attention_heads * self.kv_channels
        keys = self.num_query_groups * self.kv_channels
        layer: dict[str, tuple[int, ...]] = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (ffn, hidden),
            "mlp.up_proj": (ffn, hidden),
            "mlp.down_proj": (hidden, ffn),
            **dict.fromkeys(NORMS, (hidden,)),
        }
        return {
            "embed_tokens.weight": (self.vocab_size, hidden),
            **{
                f"layers.{index}.{name}.weight": shape
                for index in range(self.num_layers)
                for name, shape in layer.items()
            },
            "norm.weight": (hidden,),
        }

    def to_config(self) -> dict[str, Any]:
        return {
            "architectures": ["Gemma2ForCausalLM"],
            **_FIXED,
            **{theirs: getattr(self, ours) or None for ours, theirs in _CONFIG_KEYS.items()},
            "layer_types": _layer_types(self.num_layers),
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rotary_base},
            "rope_theta": self.rotary_base,  # Where transformers 4 and most servers look.
        }


def values_from_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Our settings for a `config.json`. Raises `ValueError` if we do not implement that model."""
    for key, expected in _FIXED.items():
        if config.get(key, expected) != expected:
            raise ValueError(f"its {key} is {config[key]!r}, not {expected!r}")
    if missing := [key for key in _CONFIG_KEYS.values() if key not in config]:
        raise ValueError(f"it has no {missing[0]}")
    values = {ours: config[theirs] for ours, theirs in _CONFIG_KEYS.items()}
    values |= {cap: values[cap] or 0.0 for cap in _CAPS}
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ValueError("it scales its rotary positions")
    values["rotary_base"] = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    layers = Architecture.model_validate(values).num_layers
    if config.get("layer_types") not in (None, _layer_types(layers)):
        raise ValueError("its layer_types do not alternate from sliding_attention")
    if config.get("use_bidirectional_attention"):
        raise ValueError("its attention is bidirectional")
    return values


def _layer_types(layers: int) -> list[str]:
    return ["full_attention" if index % 2 else "sliding_attention" for index in range(layers)]
