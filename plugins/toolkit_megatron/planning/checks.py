"""Preflight: the model, the layout, the weights, the tokenizer and the data."""

import math
import re
from collections.abc import Iterator

from toolkit import Finding, Machine, Run
from toolkit.data import Text, TokenFile, Tokenizer
from toolkit_megatron.data.corpus import find_sources, first_release_corpus, own_tokenizer
from toolkit_megatron.data.samples import check_size, out_of_vocabulary
from toolkit_megatron.engines import driver_side
from toolkit_megatron.families.architecture import SIZES, SWITCHES, Architecture
from toolkit_megatron.families.config import (
    SCALINGS,
    closest_family,
    family_named,
    inexpressible,
    title,
)
from toolkit_megatron.settings import NoEffectOnTorch, PretrainSettings
from toolkit_megatron.weights import pretrained

_SMALLEST_GPU_HEAD = 16  # flex_attention's kernels need it.
_FIRST_RELEASE = {name: Architecture.model_fields[name].default for name in SWITCHES}
_PUBLISHED = {
    "gemma2": "google/gemma-2-9b",
    "llama": "meta-llama/Llama-3.1-8B",
    "qwen3": "Qwen/Qwen3-8B-Base",
}


def check(run: Run[PretrainSettings], machine: Machine) -> list[Finding]:
    rest = (
        _family,
        _rotary,
        _shape,
        _layout,
        _weights,
        _optimizer,
        _tokenizer,
        _data,
        _evaluation,
        _no_effect,
    )
    return Finding.gather(_placeholders(run), _engine(run, machine), *(each(run) for each in rest))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _typed(name: str, value: object) -> str:
    if isinstance(value, bool):
        return _flag(name if value else f"no_{name}")
    return f"{_flag(name)} {'unset' if value is None else value}"


def _must_divide(settings: PretrainSettings, divisor: str, *names: str) -> Iterator[Finding]:
    by = getattr(settings, divisor)
    if uneven := [f"{_flag(n)} {getattr(settings, n)}" for n in names if getattr(settings, n) % by]:
        message = f"{_flag(divisor)} {by} does not divide {', '.join(uneven)}."
        yield Finding("error", "divisibility", message, f"Choose a {_flag(divisor)} that does.")


def _placeholders(run: Run[PretrainSettings]) -> Iterator[Finding]:
    for name in ("data_path", "tokenizer_name_or_path", "load", "output_dir"):
        value = getattr(run.settings, name) or ""
        text = value if isinstance(value, str) else " ".join(value)
        if re.fullmatch(r"your [a-z ]+ path", text):
            message = f'{_flag(name)} is "{text}", the launcher\'s placeholder.'
            yield Finding("error", "placeholder", message, "Put a real path in its place.")


def _engine(run: Run[PretrainSettings], machine: Machine) -> Iterator[Finding]:
    settings = run.settings
    if run.resume and (theirs := run.resume.settings.get("engine")) != settings.engine:
        message = f"The checkpoint is the {theirs} engine's, and this run's is {settings.engine}."
        fix = f"Pass --engine {theirs}. To take only its weights, give it to --load."
        yield Finding("error", "resume", message, fix)
    if engine := driver_side(settings):
        yield from engine.check(run, machine)
    elif settings.device == "npu":
        fix = "Pass --engine mindspeed with --mindspeed-dir, or --engine mindspore."
        yield Finding("error", "engine", "The torch engine does not run on NPUs.", fix)


def _family(run: Run[PretrainSettings]) -> Iterator[Finding]:
    settings = run.settings
    if settings.family == "auto":
        yield Finding("error", "family", "--family auto is a recipe's value.", "Drop the flag.")
        return
    family = family_named(settings.family)
    if settings.num_experts:
        message = "--num-experts makes a mixture of experts, which this engine does not implement."
        fix = "`toolkit recipe qwen-lora-sft --lora-r 0` trains one that transformers has."
        yield Finding("error", "family", message, fix)
    if not (lost := inexpressible(settings)):
        return
    if settings.load and "family" in run.given and not run.given & {*lost}:
        message = f"--load {settings.load} is not a {title(family)}."
        yield Finding("error", "family", message, "Drop --family: it follows the model.")
        return
    ours = " ".join(_typed(name, getattr(settings, name)) for name in lost)
    message = f"transformers' {title(family)} cannot have {ours}, so final/ would be another model."
    other = closest_family({}, settings.model_dump(include={*run.given, *lost}))
    is_better = other != family and not settings.load
    fix = f"Pass --family {other.model_type}, or drop that." if is_better else "Drop that."
    yield Finding("error", "family", message, fix)


def _rotary(run: Run[PretrainSettings]) -> Iterator[Finding]:
    settings, kind = run.settings, run.settings.rope_scaling_type
    if idle := [n for n in SCALINGS["llama3"] if n in run.given and n not in SCALINGS[kind]]:
        defaults = PretrainSettings.model_fields
        if idle := [name for name in idle if getattr(settings, name) != defaults[name].default]:
            message = f"--rope-scaling-type {kind} does not use {' or '.join(map(_flag, idle))}."
            yield Finding("warning", "rotary", message, "Pass the type of scaling that you mean.")
    for name in (name for name in SCALINGS[kind] if getattr(settings, name) is None):
        message = f"--rope-scaling-type {kind} needs {_flag(name)}."
        yield Finding("error", "rotary", message, "Give the length that the model was trained at.")
    if kind != "none" and settings.rope_scaling_factor == 1 and "rope_scaling_type" in run.given:
        message = f"--rope-scaling-type {kind} does nothing at a factor of 1."
        yield Finding("warning", "rotary", message, "Pass --rope-scaling-factor.")
    if settings.reset_position_ids and not settings.reset_attention_mask:
        message = "--reset-position-ids is implemented only with --reset-attention-mask."
        yield Finding("error", "rotary", message, "Pass that too, or neither.")
    if kind == "llama3" and settings.low_freq_factor >= settings.high_freq_factor:
        message = "--low-freq-factor must be below --high-freq-factor."
        yield Finding("error", "rotary", message, "Llama 3.1 has 1 and 4.")
    if kind == "yarn" and settings.rotary_base <= 1:
        yield Finding("error", "rotary", "yarn needs a --rotary-base above 1.", "Raise it.")


def _shape(run: Run[PretrainSettings]) -> Iterator[Finding]:
    settings = run.settings
    yield from _must_divide(settings, "num_query_groups", "num_attention_heads")
    # Most of transformers' families require this, and final/ must load in transformers.
    yield from _must_divide(settings, "num_attention_heads", "hidden_size")
    if settings.seq_length > settings.max_position_embeddings:
        message = (
            f"--seq-length {settings.seq_length} is above --max-position-embeddings "
            f"{settings.max_position_embeddings}."
        )
        yield Finding("error", "shape", message, "Lower the first, or raise the second.")
    if settings.device == "cuda" and settings.kv_channels < _SMALLEST_GPU_HEAD:
        message = f"On a GPU, --kv-channels must be at least {_SMALLEST_GPU_HEAD}."
        yield Finding("error", "shape", message, "Raise it, or pass --device cpu.")


def _layout(run: Run[PretrainSettings]) -> Iterator[Finding]:
    settings, stages = run.settings, run.settings.pipeline_model_parallel_size
    tensor, parts = settings.tensor_model_parallel_size, settings.context_parallel_size
    if settings.world_size % (needed := settings.model_parallel_size * parts):
        message = (
            f"Tensor parallel {tensor}{f' × context {parts}' * (parts > 1)} × pipeline {stages} "
            f"needs a multiple of {needed} workers, not {settings.world_size}."
        )
        yield Finding("error", "layout", message, "Change --nproc, or one of those sizes.")
    if parts > 1 and settings.seq_length % (unit := parts * math.lcm(2, tensor)):
        message = (
            f"--context-parallel-size {parts} cannot split --seq-length {settings.seq_length}."
        )
        yield Finding("error", "divisibility", message, f"Make the length a multiple of {unit}.")
    if (tensor - 1) * math.ceil(settings.vocab_size / tensor) >= settings.vocab_size:
        message = f"--vocab-size {settings.vocab_size} is too small to split {tensor} ways."
        yield Finding("error", "divisibility", message, "Lower --tensor-model-parallel-size.")
    split = ["num_attention_heads", "num_query_groups", "ffn_hidden_size"]
    split += ["seq_length"] if settings.sequence_parallel else []
    yield from _must_divide(settings, "tensor_model_parallel_size", *split)
    if stages > settings.num_layers:
        message = f"{stages} pipeline stages cannot share {settings.num_layers} layers."
        yield Finding("error", "layout", message, "Lower --pipeline-model-parallel-size.")
    if stages > 1 and settings.micro_batches < stages:
        message = (
            f"{stages} stages need as many micro-batches; a step has {settings.micro_batches}."
        )
        fix = "Raise --global-batch-size, or lower --micro-batch-size."
        yield Finding("error", "layout", message, fix)
    if settings.worker_num not in (None, settings.world_size):
        message = f"--worker_num is {settings.worker_num}; the plan has {settings.world_size}."
        yield Finding("error", "layout", message, "Set --nproc and --nnodes to match it.")


def _weights(run: Run[PretrainSettings]) -> Iterator[Finding]:
    settings = run.settings
    if run.resume:
        origin, theirs = "The checkpoint", {**_FIRST_RELEASE, **run.resume.settings}
    elif settings.load:
        origin, theirs = f"--load {settings.load}", pretrained.read_architecture(settings.load)
    else:
        if run.profile is None and not settings.resume_from_checkpoint:
            fix = f"To go on from a published model, pass --load {_published(settings)}."
            yield Finding("warning", "random-weights", "Training starts from random weights.", fix)
        return
    ours = settings.model_dump()
    if differing := [n for n in (*SIZES, *SWITCHES) if theirs.get(n, ours[n]) != ours[n]]:
        sizes = ", ".join(
            _typed(name, theirs[name]) + f" (not {ours[name]})" * (name in SIZES)
            for name in differing
        )
        fix = "Give the profile and the flags that it was made with."
        yield Finding("error", "shape", f"{origin} has {sizes}.", fix)
    elif not run.resume and settings.load:
        source = pretrained.local_source(settings.load)
        if source and source.checkpoint and (damage := source.checkpoint.damage()):
            message = f"--load {settings.load}: the checkpoint {source.home} is damaged: {damage}."
            yield Finding("error", "damaged", message, "Copy it again, or name another.")
        elif source and source.kind != "torch":
            source.open(settings)


def _optimizer(run: Run[PretrainSettings]) -> Iterator[Finding]:
    if run.resume is None:
        return
    theirs = run.resume.settings.get("optimizer", "adam")
    if theirs != run.settings.optimizer and "muon" in (theirs, run.settings.optimizer):
        message = f"The checkpoint has the state of --optimizer {theirs}."
        fix = "Keep that optimizer. To take only the weights, give the checkpoint to --load."
        yield Finding("error", "resume", message, fix)


def _published(settings: PretrainSettings) -> str:
    return _PUBLISHED.get(settings.family, "OWNER/MODEL")


def _tokenizer(run: Run[PretrainSettings]) -> Iterator[Finding]:
    settings = run.settings
    if own_tokenizer(run):
        return
    if name := settings.tokenizer_name_or_path:
        needed = pretrained.load_tokenizer(name).vocab_size
        message = f"The tokenizer has {needed:,} tokens, and the model {settings.vocab_size:,}."
        # Gemma3's smaller models share the tokenizer, and lack its token for images.
        if needed > settings.vocab_size and "tokenizer_name_or_path" not in run.given:
            yield Finding("warning", "vocabulary", message, "Text with the others will be refused.")
        elif needed > settings.vocab_size:
            yield Finding("error", "vocabulary", message, "Use its own, or raise --vocab-size.")
        return
    if settings.load:
        pretrained.read_architecture(settings.load)  # If it can't be read, that is the problem.
    kinds = {type(source.data) for source in find_sources(settings)}
    name_it = f"Pass --tokenizer-name-or-path, such as {_published(settings)}."
    if Text not in kinds:
        yield Finding("warning", "tokenizer", "final/ will have no tokenizer.", name_it)
    elif not settings.train_tokenizer or TokenFile in kinds:
        yield Finding("error", "tokenizer", "The text needs a tokenizer.", name_it)
    elif settings.vocab_size < Tokenizer.SMALLEST_TRAINED:
        message = f"A trained tokenizer has at least {Tokenizer.SMALLEST_TRAINED} tokens."
        yield Finding("error", "vocabulary", message, "Raise --vocab-size.")
    elif settings.load:
        message = f"--load {settings.load} has no tokenizer, and a new one will not match it."
        yield Finding("warning", "tokenizer", message, name_it)


def _data(run: Run[PretrainSettings]) -> Iterator[Finding]:
    for source in () if first_release_corpus(run) else find_sources(run.settings):
        if isinstance(source.data, Text):
            yield from source.data.check()
        elif (largest := source.data.largest_id()) >= run.settings.vocab_size:
            yield from out_of_vocabulary(source.name, largest, run.settings.vocab_size).findings
        else:
            check_size(source.name, source.data, run.settings)


def _evaluation(run: Run[PretrainSettings]) -> Iterator[Finding]:
    settings, held_out = run.settings, run.settings.split_shares[1] > 0
    selects = run.options.early_stopping_patience or run.options.load_best_model_at_end
    if selects and not (held_out and settings.eval_iters):
        message = "Early stopping and the best model need held-out data, and this run reads none."
        fix = "Pass --split 99,1,0 --eval-iters 10, for example."
        yield Finding("error", "best", message, fix)
        return
    if held_out and not settings.eval_iters:
        message = f"--split {settings.split} holds data out, but --eval-iters 0 never reads it."
        yield Finding("warning", "evaluation", message, "Pass --eval-iters 10, for example.")
    if not held_out and settings.eval_iters:
        message = f"--split {settings.split} holds nothing out, so there is no evaluation."
        yield Finding("warning", "evaluation", message, "Pass --split 99,1,0, for example.")


def _no_effect(run: Run[PretrainSettings]) -> Iterator[Finding]:
    engine, mindspeed_s = run.settings.engine, [*NoEffectOnTorch.model_fields, "mindspeed_dir"]
    torch_s = ["torch_compile", "reshard_each_pass", "tf32", "deterministic"]
    idle = {
        "torch": [*mindspeed_s, "engine_python"],
        "mindspore": [*(name for name in mindspeed_s if name != "cluster_time_out"), *torch_s],
        "mindspeed": ["join", "log_dir", *torch_s],
    }
    if given := [_flag(name) for name in idle[engine] if name in run.given]:
        yield Finding("info", "no-effect", f"No effect on the {engine} engine: {' '.join(given)}")
