"""MindSpeed's flags for the model: its layers, its rotary positions and its attention masks."""

from typing import Literal

from toolkit_megatron.engines.mindspeed import checkout
from toolkit_megatron.families.architecture import STRUCTURE
from toolkit_megatron.families.config import SCALINGS
from toolkit_megatron.settings import PretrainSettings

GEMMA2_SPEC = ("mindspeed_llm.tasks.models.spec.gemma2_spec", "layer_spec")
QWEN3_SPEC = ("mindspeed_llm.tasks.models.spec.qwen3_spec", "layer_spec")
_USUAL_REACH = 65536  # The default of --pre-tockens: flash attention looks no further back.


def spec(settings: PretrainSettings) -> tuple[str, ...]:
    """MindSpeed's default layer has two norms, and ignores --qk-layernorm."""
    return GEMMA2_SPEC if settings.post_norm else QWEN3_SPEC if settings.qk_layernorm else ()


def windowed_layers(settings: PretrainSettings) -> Literal["none", "all", "alternate", "other"]:
    """The layers whose window is shorter than a sample."""
    length, layers = settings.seq_length, range(settings.num_layers)
    has = [(settings.window(layer) or length) < length for layer in layers]
    if not any(has):
        return "none"
    if settings.post_norm and has == [layer % 2 == 0 for layer in layers]:
        return "alternate"  # Only the layer with four norms can, and it starts with the window.
    return "all" if all(has) else "other"


def flags(settings: PretrainSettings) -> dict[str, object]:
    """By their names in Megatron's arguments. None and False are not passed."""
    values: dict[str, object] = {name: getattr(settings, name) for name in STRUCTURE}
    values |= {
        "untie_embeddings_and_output_weights": not settings.is_tied,
        "spec": settings.spec or None,
        "use_fused_swiglu": settings.swiglu,
        "output_logit_softcapping": settings.output_logit_softcapping or None,
    }
    return {**values, **_rotary(settings), **_attention(settings)}


def _rotary(settings: PretrainSettings) -> dict[str, object]:
    kind = settings.rope_scaling_type
    values: dict[str, object] = {"rope_scaling_type": None if kind == "none" else kind}
    for name in SCALINGS[kind]:
        is_renamed = kind == "yarn" and name == "original_max_position_embeddings"
        values[f"rope_scaling_{name}" if is_renamed else name] = getattr(settings, name)
    return values


def _attention(settings: PretrainSettings) -> dict[str, object]:
    windowed, is_split = windowed_layers(settings), settings.context_parallel_size > 1
    values: dict[str, object] = {}
    # Left padding makes the data loader build a whole mask, into which Gemma2's layer cuts its
    # window. The other masks need flash attention's compressed one.
    if not settings.post_norm or windowed == "all" or is_split or settings.reset_attention_mask:
        values |= {"tokenizer_padding_side": None, "interleave_sliding_window": None}
        values["transformer_impl"] = "local"  # Transformer Engine's names are not our converter's.
    elif windowed == "none" and (settings.interleave_sliding_window or 0) < settings.seq_length:
        values["interleave_sliding_window"] = None  # The pattern gives it to no layer.
    if windowed == "all":  # MindSpeed counts the tokens before the query, and we count it too.
        values["sliding_window"] = (settings.interleave_sliding_window or 0) - 1
    if settings.seq_length > _USUAL_REACH:
        values["pre_tockens"] = settings.seq_length
    if is_split:
        values["context_parallel_size"] = settings.context_parallel_size
        values["context_parallel_algo"] = "megatron_cp_algo"  # A ring: any number of heads will do.
    if settings.reset_attention_mask:
        values["reset_position_ids" if checkout.is_v2_2(settings) else "reset_attention_mask"] = (
            True
        )
    return values
