"""An `Architecture` to and from transformers' `config.json`, by its family's record."""

from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

from toolkit import Family, UserError, installed_families
from toolkit_megatron.families.architecture import STRUCTURE, Architecture

Config = Mapping[str, Any]

# Our names, and transformers'. Every family has the first group.
_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
}
_OPTIONAL_KEYS = {
    "query_pre_attn_scalar": "query_pre_attn_scalar",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "output_logit_softcapping": "final_logit_softcapping",
}
_SCALING_KEYS = {
    "rope_scaling_factor": "factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
}
# The settings that each kind of rotary scaling reads.
SCALINGS = {
    "none": (),
    "linear": ("rope_scaling_factor",),
    "yarn": ("rope_scaling_factor", "original_max_position_embeddings"),
    "llama3": tuple(_SCALING_KEYS),
}
_LLAMA_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
# Keys that turn on something that the decoder lacks.
_LACKING = {
    "attention_bias": "its attention has biases on every projection",
    "mlp_bias": "its MLP has biases",
    "use_bidirectional_attention": "its attention is bidirectional",
    "quantization_config": "its weights are quantized",
}
_ONLY_ROTARY_VALUES = {
    "partial_rotary_factor": 1,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    **dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim")),
}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_LAYER_TYPES = {"L": "sliding_attention", "G": "full_attention"}


class Unsupported(ValueError):
    """A valid config, of a model that the decoder does not implement."""


def family_named(name: str) -> Family:
    if family := installed_families().get(name):
        return family
    fix = f"Give one of {', '.join(installed_families())}, or install the plugin that adds it."
    raise UserError(f"--family {name} is not installed.", fix, code="family")


def title(family: Family) -> str:
    return family.architecture.removesuffix("ForCausalLM")


def structure(family: Family) -> dict[str, bool]:
    switches = (
        *(not family.gelu, family.gelu, family.norm_offset, family.post_norms, family.qk_norms),
        *(family.qkv_biases, family.scales_embeddings),
    )
    return dict(zip(STRUCTURE, switches, strict=True))


def features(family: Family, config: Config | None = None) -> dict[str, Any]:
    """The settings that only some families have: the config's, or else the family's usual ones."""
    own = {key: (config or {}).get(key, usual) for key, usual in family.defaults.items()}
    window = own.get("sliding_window") if own.get("use_sliding_window", True) else None
    return {
        **structure(family),
        "interleave_sliding_window": window,
        "sliding_window_pattern": family.window_pattern,
        "query_pre_attn_scalar": own.get("query_pre_attn_scalar") if config else None,
        "attn_logit_softcapping": own.get("attn_logit_softcapping") or 0.0,
        "output_logit_softcapping": own.get("final_logit_softcapping") or 0.0,
        "rope_local_base_freq": own.get("rope_local_base_freq"),
    }


def closest_family(values: Mapping[str, Any], wanted: Mapping[str, Any]) -> Family:
    """The family that best agrees with the `wanted` settings, and then with the other `values`."""

    def distance(family: Family) -> tuple[int, int]:
        own = structure(family)
        has = {"interleave_sliding_window": "sliding_window", **_OPTIONAL_KEYS}
        lacks = sum(bool(wanted.get(n)) and key not in family.defaults for n, key in has.items())
        misses = [sum(some.get(n, own[n]) != own[n] for n in own) for some in (wanted, values)]
        return lacks + misses[0], misses[1]

    return min(installed_families().values(), key=distance)


def read_config(config: Config) -> Architecture:
    """Raises `Unsupported`, or another `ValueError` if the config is malformed."""
    family = _family_of(config)
    if config["model_type"] != family.model_type:
        outer = {key: config[key] for key in ("tie_word_embeddings", *_LACKING) if key in config}
        config = {**config["text_config"], **outer}
    whole = {**_LLAMA_DEFAULTS, **family.defaults, **config}
    for key, problem in _LACKING.items():
        if whole.get(key):
            raise Unsupported(problem)
    ((key, expected),) = _activation(family).items()
    if whole.get(key, expected) != expected:
        raise Unsupported(f"its {key} is {whole[key]!r}, not {expected!r}")
    if missing := [key for key in _KEYS.values() if key not in whole]:
        raise ValueError(f"it has no {missing[0]}")
    values = {ours: whole[theirs] for ours, theirs in _KEYS.items()}
    sizes = Architecture.model_validate({**values, "num_query_groups": 1, "kv_channels": 2})
    values["num_query_groups"] = values["num_query_groups"] or sizes.num_attention_heads
    values["kv_channels"] = values["kv_channels"] or sizes.hidden_size // sizes.num_attention_heads
    values |= {**features(family, whole), **_read_rotary(family, whole)}
    if values["interleave_sliding_window"] and "layer_types" in family.defaults:
        values["sliding_window_pattern"] = _read_pattern(family, whole, sizes.num_layers)
    elif values["interleave_sliding_window"] and "full_attention" in (
        whole.get("layer_types") or ()
    ):
        raise Unsupported("only some of its layers have the window")
    values["untie_embeddings_and_output_weights"] = not whole["tie_word_embeddings"]
    return Architecture.model_validate({**values, "family": family.model_type})


def write_config(arch: Architecture) -> dict[str, Any]:
    """It omits what the family lacks. `inexpressible` says whether that loses anything."""
    family = family_named(arch.family)
    slides = ["L" if arch.window(layer) else "G" for layer in range(arch.num_layers)]
    window = arch.interleave_sliding_window
    if "layer_types" in family.defaults and "use_sliding_window" not in family.defaults:
        window = window or family.defaults["sliding_window"]  # transformers needs one regardless.
    optional = {
        **{theirs: getattr(arch, ours) or None for ours, theirs in _OPTIONAL_KEYS.items()},
        "query_pre_attn_scalar": arch.query_pre_attn_scalar or arch.kv_channels,
        "sliding_window": window,
        "use_sliding_window": bool(window),
        "max_window_layers": [*slides, "L"].index("L"),
        "layer_types": [_LAYER_TYPES[kind] for kind in slides],
    }
    return {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        **_activation(family),
        "tie_word_embeddings": arch.is_tied,
        "attention_bias": False,
        **{theirs: getattr(arch, ours) for ours, theirs in _KEYS.items()},
        **{key: value for key, value in optional.items() if key in family.defaults},
        **_write_rotary(family, arch),
    }


def inexpressible(arch: Architecture) -> dict[str, Any]:
    """The settings that its family's config cannot hold, each with what transformers would use."""

    def effects(model: Architecture) -> dict[str, Any]:
        windows = [model.window(layer) for layer in range(model.num_layers)]
        names = (*STRUCTURE, *_OPTIONAL_KEYS, "rope_local_base_freq")
        return {
            **{name: getattr(model, name) for name in names},
            "query_pre_attn_scalar": model.attention_scale,
            "interleave_sliding_window": max(window or 0 for window in windows),
            "sliding_window_pattern": windows,
        }

    theirs = read_config(write_config(arch.model_copy(update={"rope_scaling_type": "none"})))
    ours, kept = effects(arch), effects(theirs)
    lost = {name: getattr(theirs, name) for name in ours if ours[name] != kept[name]}
    if "interleave_sliding_window" in lost:
        del lost["sliding_window_pattern"]
    return lost


def _family_of(config: Config) -> Family:
    if not isinstance(kind := config.get("model_type"), str):
        raise ValueError("it has no model_type")
    for family in installed_families().values():
        if kind in (family.model_type, family.text_model_of):
            return family
    text = config.get("text_config") or config
    experts = ", a mixture of experts" * any(map(text.get, _EXPERTS))
    raise Unsupported(f"it is a {kind}{experts}")


def _activation(family: Family) -> dict[str, str]:
    key = "hidden_activation" if "hidden_activation" in family.defaults else "hidden_act"
    return {key: "gelu_pytorch_tanh" if family.gelu else "silu"}


def _read_pattern(family: Family, config: Config, layers: int) -> str:
    letters = {kind: letter for letter, kind in _LAYER_TYPES.items()}
    if kinds := config["layer_types"]:
        if len(kinds) != layers or not {*kinds} <= {*letters}:
            raise ValueError(f"its layer_types are not {layers} of {' or '.join(letters)}")
        each = "".join(letters[kind] for kind in kinds)
    elif "max_window_layers" in family.defaults:
        each = "".join("GL"[at >= config["max_window_layers"]] for at in range(layers))
    elif period := config.get("sliding_window_pattern"):  # Gemma3's first configs.
        each = "".join("L" if (at + 1) % period else "G" for at in range(layers))
    else:
        return family.window_pattern
    candidates = family.window_pattern, *(each[:length] for length in range(1, layers + 1))
    return next(short for short in candidates if "".join(islice(cycle(short), layers)) == each)


def _read_rotary(family: Family, config: Config) -> dict[str, Any]:
    """transformers 4 has `rope_theta` and `rope_scaling`. 5 has `rope_parameters`."""
    rope, values = config.get("rope_parameters") or {}, {}
    if "rope_local_base_freq" in family.defaults:
        local, rope = (rope.get(kind) or {} for kind in _LAYER_TYPES.values())
        if local.get("rope_type", "default") != "default":
            raise Unsupported("it scales the rotary positions of its sliding layers")
        values["rope_local_base_freq"] = local.get("rope_theta", config["rope_local_base_freq"])
    rope = {
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **rope,
        **(config.get("rope_scaling") or {}),
    }
    kind = rope.get("rope_type", rope.get("type", "default"))
    if (kind := "none" if kind == "default" else kind) not in SCALINGS:
        raise Unsupported(f"its rotary scaling is {kind}")
    for key, only in _ONLY_ROTARY_VALUES.items():
        if rope.get(key) not in (None, only):
            raise Unsupported(f"its rotary positions have {key} {rope[key]}")
    scaling = {name: rope.get(_SCALING_KEYS[name]) for name in SCALINGS[kind]}
    return {**values, **scaling, "rope_scaling_type": kind, "rotary_base": rope["rope_theta"]}


def _write_rotary(family: Family, arch: Architecture) -> dict[str, Any]:
    """Both forms, since transformers 4 and most servers read only the older."""
    kind, older = arch.rope_scaling_type, dict[str, Any](rope_theta=arch.rotary_base)
    rope: dict[str, Any] = {"rope_type": "default" if kind == "none" else kind}
    rope |= {_SCALING_KEYS[name]: getattr(arch, name) for name in SCALINGS[kind]}
    if kind != "none":
        older["rope_scaling"] = dict(rope)
    rope["rope_theta"] = arch.rotary_base
    if "rope_local_base_freq" in family.defaults:
        base = arch.rope_local_base_freq or family.defaults["rope_local_base_freq"]
        local = {"rope_type": "default", "rope_theta": base}
        rope = dict(zip(_LAYER_TYPES.values(), (local, rope), strict=True))
        older["rope_local_base_freq"] = base
    return {"rope_parameters": rope, **older}
