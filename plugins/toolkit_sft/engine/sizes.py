"""The widths that decide how much memory a pass takes, read off a model on the meta device."""

from typing import Any

from torch import nn

from toolkit_sft.study import Sizes


def measure_sizes(base: Any, linears: list[Any]) -> Sizes:
    """`linears` are the decoder's, found before the adapter was put on them."""
    config, (vocabulary, hidden) = base.config.get_text_config(), _embedding(base).shape
    stacks = [m for m in base.get_decoder().modules() if type(m) is nn.ModuleList]
    blocks = max(stacks, key=lambda stack: len([*stack.parameters()]), default=[base])
    adapters = (m.base_layer for m in base.modules() if hasattr(m, "lora_A"))
    heads = _size(config, "num_attention_heads")
    # Experts are no linear layers, and a token passes through a few of them.
    experts = _size(config, "num_experts_per_tok")
    ffn = experts and _size(config, "moe_intermediate_size")
    ffn = (ffn or _size(config, "intermediate_size") or 4 * hidden) * (experts or 1)
    return Sizes(
        vocabulary=vocabulary,
        hidden=hidden,
        layers=len(blocks),
        heads=heads,
        mixed=heads * (_size(config, "head_dim") or hidden // (heads or 1)),
        recurrent=_size(config, "linear_num_value_heads") * _size(config, "linear_value_head_dim"),
        ffn=ffn,
        outputs=sum(_widths(layer)[1] for layer in linears) / len(blocks) + 2 * ffn * bool(experts),
        adapted_inputs=sum(_widths(layer)[0] for layer in adapters) / len(blocks),
        in_layers=sum(parameter.numel() for block in blocks for parameter in block.parameters()),
        tied=base.get_output_embeddings().weight is _embedding(base),
    )


def _size(config: Any, name: str) -> int:
    """0 where a family has no such size, or one for each layer."""
    return value if isinstance(value := getattr(config, name, None), int) else 0


def _embedding(base: Any) -> Any:
    return base.get_input_embeddings().weight


def _widths(layer: Any) -> tuple[int, int]:
    """In and out. GPT-2's Conv1D holds its weight the other way round."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)
