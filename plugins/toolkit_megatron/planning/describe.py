"""The pretraining recipes' part of the plan."""

from contextlib import suppress

from toolkit import Description, Run, UserError
from toolkit.data import Text
from toolkit_megatron.data.corpus import DataSource, find_sources
from toolkit_megatron.families.config import family_named, title
from toolkit_megatron.planning.memory import hidden_state_bytes, optimizer_elements, peak_parts
from toolkit_megatron.settings import PretrainSettings
from toolkit_megatron.weights import pretrained

_FP32 = 4
_SHOWN_SOURCES = 8


def describe_run(run: Run[PretrainSettings]) -> Description:
    settings = run.settings
    sources: list[DataSource] = []
    with suppress(UserError):  # Preflight reports it.
        sources = find_sources(settings)
    trains_one = settings.train_tokenizer and any(isinstance(s.data, Text) for s in sources)
    tokenizer = settings.tokenizer_name_or_path or ("trained on the text" if trains_one else None)
    rows = {"Data": _data(settings, sources), "Tokenizer": tokenizer or "none"}
    rows["Layout"] = _layout(settings)
    if settings.uses_muon:
        rows["Optimizer"] = "Muon for the layers' matrices, and AdamW for the rest"
    try:
        if settings.load and not run.resume:
            pretrained.read_architecture(settings.load)
        name = title(family_named(settings.family))
    except UserError:
        why = f": {settings.load} cannot be read" * bool(settings.load)
        return Description({"Model": f"unknown{why}", **rows})

    total, state = settings.parameter_count, optimizer_elements(settings)
    shards = settings.model_parallel_size * settings.fsdp_size
    generate = ["toolkit", "generate", str(run.folder), "--prompt", "The "]
    stage_size = settings.tensor_model_parallel_size * settings.fsdp_size
    return Description(
        {"Model": f"{name}: {_model(run)}", **rows},
        total_parameters=total,
        trainable_parameters=total,
        # Weights, gradients and the optimizer's state. Activations come on top.
        memory_per_device_bytes=_FP32 * (2 * total + state) // shards,
        checkpoint_bytes=_FP32 * (total + state),
        final_bytes=_FP32 * total,
        next_command=generate if tokenizer else (),
        peak_memory_parts=peak_parts(settings) if settings.engine == "torch" else {},
        hidden_state_bytes=hidden_state_bytes(settings),
        rehearsal_stand_ins="toolkit_megatron.engines.torch.rehearsal:stand_in",
        rehearsal_ranks=range(0, settings.world_size, stage_size),
    )


def _model(run: Run[PretrainSettings]) -> str:
    s = run.settings
    weights = "the checkpoint's" if run.resume else f"from {s.load}" if s.load else "random"
    scaling = f"; {s.rope_scaling_type} rotary scaling × {s.rope_scaling_factor:g}"
    return (
        f"{s.num_layers} layers, hidden {s.hidden_size}, feed-forward {s.ffn_hidden_size}, "
        f"heads {s.num_attention_heads}/{s.num_query_groups} × {s.kv_channels}, "
        f"vocabulary {s.vocab_size:,}{', untied' * (not s.is_tied)}"
        f"{scaling * (s.rope_scaling_type != 'none')}; weights: {weights}"
    )


def _layout(s: PretrainSettings) -> str:
    data = "data (FSDP2)" if s.engine == "torch" else "data"
    sequence = s.sequence_parallel and s.tensor_model_parallel_size > 1
    reshards = s.reshard_each_pass and s.engine == "torch"
    return (
        f"tensor {s.tensor_model_parallel_size}{' with sequence parallel' if sequence else ''} × "
        f"{f'context {s.context_parallel_size} × ' * (s.context_parallel_size > 1)}"
        f"{data} {s.data_parallel_size} × pipeline {s.pipeline_model_parallel_size}"
        f"{'; activation checkpointing' if s.activation_checkpointing else ''}"
        f"{'; weights gathered in each pass' if reshards else ''}"
    )


def _data(settings: PretrainSettings, sources: list[DataSource]) -> str:
    lines = []
    for source in sources[:_SHOWN_SOURCES]:
        if isinstance(source.data, Text):
            count = len(source.data.files)
            size = f"{count:,} files of text" if count > 1 else "text"
            size += " from the hub" * bool(source.data.hub)
        else:
            size = f"{len(source.data.tokens):,} tokens"
        weight = f", weight {source.weight:g}" if source.weight else ""
        lines.append(f"{source.name} ({size}{weight})")
    if sources[_SHOWN_SOURCES:]:
        lines.append(f"and {len(sources) - _SHOWN_SOURCES} more")
    per_step = settings.seq_length * settings.global_batch_size
    sizes = f"split {settings.split}; {settings.seq_length:,} tokens a sample, {per_step:,} a step"
    masks = ["no attention across documents"] * settings.reset_attention_mask
    return "\n".join([*(lines or ["none found"]), sizes, *masks])
