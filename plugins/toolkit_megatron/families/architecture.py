"""The settings that define a model, under Megatron's names, and the weights that they imply."""

import math
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from toolkit import Role

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
SIZES = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("kv_channels", "vocab_size"),
)
# The switches that a family fixes.
STRUCTURE = (
    *("swiglu", "gelu_tanh", "add_rmsnorm_offset", "post_norm", "qk_layernorm", "add_qkv_bias"),
    "input_embeds_norm",
)
SWITCHES = (*STRUCTURE, "untie_embeddings_and_output_weights")


class Architecture(BaseModel):
    """The defaults are Gemma2's, since its first stored runs have none of these settings."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    heading: ClassVar[str] = "Model"

    family: str = Field(
        "gemma2", description="transformers' model type. 'auto' follows --load, or the flags below."
    )
    num_layers: int = Field(ge=1, le=4096, description="Decoder layers.")
    hidden_size: int = Field(ge=1, description="The width of the residual stream.")
    ffn_hidden_size: int = Field(ge=1, description="The width of the feed-forward layer.")
    num_attention_heads: int = Field(ge=1, description="Query heads.")
    num_query_groups: int = Field(ge=1, description="Key and value heads.")
    kv_channels: int = Field(ge=2, multiple_of=2, description="The size of one head.")
    vocab_size: int = Field(ge=1, description="Rows of the embedding.")
    max_position_embeddings: int = Field(ge=1, description="The longest sequence.")
    untie_embeddings_and_output_weights: bool = Field(
        False, description="The output layer has a weight of its own."
    )
    norm_epsilon: float = Field(gt=0, description="RMSNorm's epsilon.")

    swiglu: bool = Field(False, description="The MLP's gate is SiLU.")
    gelu_tanh: bool = Field(True, description="The MLP's gate is GELU, approximated by tanh.")
    add_rmsnorm_offset: bool = Field(True, description="A norm's gain is 1 + w.")
    post_norm: bool = Field(True, description="A norm after attention and the MLP too.")
    qk_layernorm: bool = Field(False, description="A norm on each head's queries and keys.")
    add_qkv_bias: bool = Field(False, description="Queries, keys and values have biases.")
    input_embeds_norm: bool = Field(True, description="Embeddings scale with the width.")

    interleave_sliding_window: int | None = Field(
        None, ge=1, description="The attention window of the layers that have one."
    )
    sliding_window_pattern: Annotated[str, Role.ADDED] = Field(
        "LG", pattern="^[LG]+$", description="L for a layer with the window, G without. It repeats."
    )
    query_pre_attn_scalar: int | None = Field(
        None, ge=1, description="Scores are divided by its square root. Default: --kv-channels."
    )
    attn_logit_softcapping: float = Field(0.0, ge=0, description="The cap on scores; 0 is none.")
    output_logit_softcapping: float = Field(0.0, ge=0, description="The cap on logits; 0 is none.")

    rotary_base: float = Field(10000.0, gt=0, description="The base of the rotary positions.")
    rope_local_base_freq: float | None = Field(
        None, gt=0, description="Another base for the L layers, whose positions are never scaled."
    )
    rope_scaling_type: Annotated[Literal["none", "linear", "llama3", "yarn"], Role.ADDED] = Field(
        "none", description="How rotary positions are stretched to a longer context."
    )
    rope_scaling_factor: float = Field(1.0, ge=1, description="By how much.")
    original_max_position_embeddings: int | None = Field(
        None, ge=1, description="For llama3 and yarn: the context before stretching."
    )
    low_freq_factor: float = Field(
        1.0, gt=0, description="For llama3: channels with fewer turns in that context are slowed."
    )
    high_freq_factor: float = Field(
        4.0, gt=0, description="For llama3: channels with more turns in it are left alone."
    )

    @property
    def is_tied(self) -> bool:
        return not self.untie_embeddings_and_output_weights

    @property
    def attention_scale(self) -> float:
        return (self.query_pre_attn_scalar or self.kv_channels) ** -0.5

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.weight_shapes().values())

    @property
    def layer_norms(self) -> tuple[str, ...]:
        """Without `post_norm`, transformers' "post_attention_layernorm" is the MLP's input norm."""
        more = ("pre_feedforward_layernorm", "post_feedforward_layernorm") * self.post_norm
        return "input_layernorm", "post_attention_layernorm", *more

    def window(self, layer: int) -> int | None:
        pattern = self.sliding_window_pattern
        return self.interleave_sliding_window if pattern[layer % len(pattern)] == "L" else None

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, ffn = self.hidden_size, self.ffn_hidden_size
        queries = self.num_attention_heads * self.kv_channels
        keys = self.num_query_groups * self.kv_channels
        shapes: dict[str, tuple[int, ...]] = {}
        for name, rows in {"q": queries, "k": keys, "v": keys}.items():
            shapes[f"self_attn.{name}_proj.weight"] = (rows, hidden)
            if self.add_qkv_bias:
                shapes[f"self_attn.{name}_proj.bias"] = (rows,)
        shapes["self_attn.o_proj.weight"] = (hidden, queries)
        for name in "qk" * self.qk_layernorm:
            shapes[f"self_attn.{name}_norm.weight"] = (self.kv_channels,)
        return {
            **shapes,
            "mlp.gate_proj.weight": (ffn, hidden),
            "mlp.up_proj.weight": (ffn, hidden),
            "mlp.down_proj.weight": (hidden, ffn),
            **{f"{name}.weight": (hidden,) for name in self.layer_norms},
        }

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight, by its name in transformers less the prefix `model.`."""
        table, layer = (self.vocab_size, self.hidden_size), self.layer_shapes()
        return {
            EMBEDDING: table,
            **{
                f"layers.{index}.{name}": shape
                for index in range(self.num_layers)
                for name, shape in layer.items()
            },
            "norm.weight": (self.hidden_size,),
            **({} if self.is_tied else {HEAD: table}),
        }


def transformers_name(name: str) -> str:
    return name if name == HEAD else f"model.{name}"
