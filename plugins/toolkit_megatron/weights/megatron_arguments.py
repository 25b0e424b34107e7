"""The model that a Megatron checkpoint's saved arguments describe."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from toolkit_megatron.families.architecture import SIZES, STRUCTURE, Architecture
from toolkit_megatron.families.config import (
    SCALINGS,
    Unsupported,
    closest_family,
    family_named,
    features,
    inexpressible,
)

Arguments = Mapping[str, Any]

# Arguments that mean the same as our settings.
_SAME = (
    *(*SIZES, "max_position_embeddings", "untie_embeddings_and_output_weights", "norm_epsilon"),
    *("interleave_sliding_window", "query_pre_attn_scalar", "rotary_base"),
    *("attn_logit_softcapping", "output_logit_softcapping"),
)
# Settings that a converter saves only under their names in Gemma2's config.json.
_IN_CONFIG = {
    "ffn_hidden_size": "intermediate_size",
    "num_query_groups": "num_key_value_heads",
    "interleave_sliding_window": "sliding_window",
    "output_logit_softcapping": "final_logit_softcapping",
}
# What the decoder lacks: each argument, with the one value that turns it off if None or 0 do not.
_LACKING: dict[str, object] = {
    **dict.fromkeys(("num_experts", "multi_latent_attention", "multi_head_latent_attention")),
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    **dict.fromkeys(("add_bias_linear", "add_dense_bias", "add_output_layer_bias")),
    **dict.fromkeys(("geglu", "squared_relu", "apply_residual_connection_post_layernorm")),
    **dict.fromkeys(("rotary_interleaved", "use_glm_rope", "rotary_seq_len_interpolation_factor")),
    **dict.fromkeys(("no_rope_freq", "qk_l2_norm", "attention_output_gate", "no_post_layer_norm")),
    **dict.fromkeys(("scale_emb", "scale_depth", "dim_model_base", "mtp_num_layers")),
    **dict.fromkeys(("noop_layers", "lora_target_modules")),
    **dict.fromkeys(("rotary_percent", "partial_rotary_factor", "dynamic_factor"), 1),
    **dict.fromkeys(("embedding_multiplier_scale", "output_multiplier_scale"), 1),
    "cla_share_factor": 1,
}
_LACKING_IN_YARN = {
    "beta_fast": 32,
    "beta_slow": 1,
    "rope_scaling_mscale": 1,
    "rope_scaling_mscale_all_dim": None,
}


class Impossible(ValueError):
    """The argument that it names is missing, or has a value that no model has."""


class Incomplete(ValueError):
    """One of MindSpeed's converters saved the arguments. Neither records all of the rotary ones."""


def read_arguments(saved: Arguments) -> dict[str, Any]:
    """`Architecture` values. Only Gemma2's may be partial, and no arguments give none."""
    known = {name: value for name, value in saved.items() if value is not None}
    known["vocab_size"] = known.get("vocab_size") or known.get("padded_vocab_size")
    values = _checked({name: known.get(name) for name in _SAME})
    # One converter saves config.json's scalars. The other parses a command for a pretend job.
    if type(known.get("model_type")) is str or (
        known.get("mock_data") and not known.get("train_iters") and not known.get("train_samples")
    ):
        if not (known.get("post_norm") or known.get("model_type") == "gemma2"):
            raise Incomplete
        usual = {n: v for n, v in features(family_named("gemma2")).items() if v is not None}
        values |= _checked({ours: known.get(theirs) for ours, theirs in _IN_CONFIG.items()})
        return {**usual, **values, "family": "gemma2"}
    _refuse(known, _LACKING)
    if "swiglu" not in known and "gelu_tanh" not in known:
        return values
    return _whole_model(known, values).model_dump()


def _whole_model(known: Arguments, values: dict[str, Any]) -> Architecture:
    """From the arguments of a training run, where what is absent has Megatron's default."""
    values |= _checked({name: known.get(name, False) for name in STRUCTURE})
    values["add_rmsnorm_offset"] |= bool(known.get("apply_layernorm_1p"))
    if not (values["swiglu"] or values["gelu_tanh"]):
        raise Unsupported("its MLP has no gate: it has neither swiglu nor gelu_tanh")
    heads = values.get("num_attention_heads") or 1
    if not known.get("group_query_attention"):  # Megatron then ignores num_query_groups, 1.
        values["num_query_groups"] = heads
    values.setdefault("kv_channels", values.get("hidden_size", 0) // heads)
    values.setdefault("norm_epsilon", 1e-5)
    values |= _checked({**_window(known), **_scaling(known)})
    family = closest_family(values, values)
    # MindSpeed has no cap on scores to record, so a Gemma2 keeps the published one.
    values.setdefault("attn_logit_softcapping", features(family)["attn_logit_softcapping"])
    values.setdefault("sliding_window_pattern", family.window_pattern)
    try:
        model = Architecture.model_validate({**values, "family": family.model_type})
    except ValidationError as error:
        raise Impossible(error.errors()[0]["loc"][0]) from None
    if lost := inexpressible(model):
        odd = " and ".join(f"{name} {getattr(model, name)}" for name in lost)
        raise Unsupported(f"it is closest to {family.model_type}, but has {odd}")
    return model


def _window(known: Arguments) -> dict[str, Any]:
    """`sliding_window` and `window_size` count the tokens before the query. We count it too."""
    name = next((name for name in ("sliding_window", "window_size") if name in known), None)
    if name is None:
        # MindSpeed applies this window only in its layer with four norms.
        if "interleave_sliding_window" in known and not known.get("post_norm"):
            raise Unsupported("it has interleave_sliding_window without post_norm")
        return {"sliding_window_pattern": "LG"} if "interleave_sliding_window" in known else {}
    if "interleave_sliding_window" in known:
        raise Unsupported(f"it has both interleave_sliding_window and {name}")
    match known[name]:
        case int(before) | [int(before), 0]:
            pass
        case _:
            raise Impossible(name)
    match known.get("window_attn_skip_freq"):
        case None:
            pattern = "L"
        case int(period) if 0 < period <= 4096:
            pattern = "L" * (period - 1) + "G"
        case list(layers):
            pattern = "".join("L" if has_window else "G" for has_window in layers)
        case _:
            raise Impossible("window_attn_skip_freq")
    return {"interleave_sliding_window": before + 1, "sliding_window_pattern": pattern}


def _scaling(known: Arguments) -> dict[str, Any]:
    kind = known.get("rope_scaling_type")
    if known.get("use_rope_scaling"):  # Megatron's own flag for Llama 3.1's values.
        if kind:
            raise Unsupported("it has both use_rope_scaling and rope_scaling_type")
        kind = "llama3"
        known = {
            "rope_scaling_factor": known.get("rope_scaling_factor", 8.0),
            "original_max_position_embeddings": 8192,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        }
    if kind != "yarn":
        _refuse({"rope_scaling_type": kind}, {"rope_scaling_type": "llama3"})
    else:
        _refuse(known, _LACKING_IN_YARN)
        original = known.get("rope_scaling_original_max_position_embeddings")
        known = {**known, "original_max_position_embeddings": original}
    values = {name: known.get(name) for name in SCALINGS[kind or "none"]}
    if missing := [name for name, value in values.items() if value is None]:
        raise Impossible(missing[0])
    return {**values, "rope_scaling_type": kind or "none"}


def _refuse(saved: Arguments, lacking: Mapping[str, object]) -> None:
    for name, off in lacking.items():
        if (value := saved.get(name)) and value != off:
            is_short = type(value) in (str, float) or (type(value) is int and abs(value) < 1e9)
            raise Unsupported(f"it has {name} {str(value)[:40]}" if is_short else f"it has {name}")


def _checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not None, each as its setting's type."""
    checked = {}
    for name, value in values.items():
        if value is not None:
            try:
                kind = Architecture.__annotations__[name]
                checked[name] = TypeAdapter(kind).validate_python(value)
            except ValidationError:
                raise Impossible(name) from None
    return checked
