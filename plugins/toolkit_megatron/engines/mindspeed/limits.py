"""What MindSpeed cannot run, or would run with other maths than the settings describe."""

import shlex
from collections.abc import Iterator
from contextlib import suppress

from toolkit import Finding, Run, UserError
from toolkit.data import TokenFile
from toolkit_megatron.data.corpus import find_sources
from toolkit_megatron.engines.mindspeed import checkout, command, model
from toolkit_megatron.settings import PretrainSettings
from toolkit_megatron.weights import pretrained
from toolkit_megatron.weights.megatron import MegatronWeights

# Whether it applies, what follows "MindSpeed", and the flags to pass.
Limit = tuple[object, str, str]

_TORCH = "--engine torch"
_SAMPLED_TOKENS = 1 << 20


def check(run: Run[PretrainSettings]) -> Iterator[Finding]:
    s = run.settings
    for applies, problem, flags in (*_job(s), *_schedule(s), *_model(s), *_attention(s)):
        if applies:
            yield Finding("error", "mindspeed", f"MindSpeed {problem}.", f"Pass {flags}.")
    for applies, problem, flags in _departures(run):
        if applies:
            yield Finding("warning", "mindspeed", f"MindSpeed {problem}.", f"Pass {flags}.")
    with suppress(UserError):  # The recipe's own checks report unreadable weights and data.
        yield from _weights(run)
    with suppress(UserError):
        yield from _document_ends(s)


def _job(s: PretrainSettings) -> list[Limit]:
    stages = s.pipeline_model_parallel_size
    return [
        (s.device != "npu", f"runs only on NPUs, not on --device {s.device}", _on_other_devices(s)),
        (s.precision != "bf16", "needs bf16 for its flash attention", "--precision bf16"),
        (s.uses_muon, "does not have torch's --optimizer muon", _TORCH),
        (
            s.num_layers % stages,
            f"cannot share {s.num_layers} layers among {stages} stages",
            "a --pipeline-model-parallel-size that divides them",
        ),
        (
            not s.tokenizer_name_or_path and not s.train_tokenizer,
            "needs a tokenizer, even for data that is tokenized",
            "--tokenizer-name-or-path",
        ),
    ]


def _on_other_devices(s: PretrainSettings) -> str:
    return "--engine mindspore" if s.family == "gemma2" else _TORCH


def _schedule(s: PretrainSettings) -> list[Limit]:
    return [
        (
            s.lr_decay_style not in ("cosine", "linear", "constant", "WSD"),
            f"cannot run an add-on's schedule, {s.lr_decay_style}",
            "--lr-decay-style cosine",
        ),
        (
            s.lr_decay_style == "WSD" and s.lr_wsd_decay_style == "minus_sqrt",
            "has no --lr-wsd-decay-style minus_sqrt",
            f"exponential, linear or cosine, or {_TORCH}",
        ),
        (
            (s.lr_warmup_iters or 0) >= (s.lr_decay_iters or s.max_steps),
            f"needs a warm-up that ends before the {'decay' if s.lr_decay_iters else 'run'} does",
            "a lower --warmup-steps",
        ),
    ]


def _model(s: PretrainSettings) -> list[Limit]:
    local_base, kind = s.rope_local_base_freq, s.rope_scaling_type
    head = s.hidden_size // s.num_attention_heads
    return [
        (s.attn_logit_softcapping, "cannot cap attention scores", "--attn-logit-softcapping 0"),
        (
            local_base and (local_base != s.rotary_base or kind != "none"),
            f"has one rotary base for all layers, and {s.family} has --rope-local-base-freq",
            _TORCH,
        ),
        (kind == "linear", "has no --rope-scaling-type linear", _TORCH),
        (
            kind == "yarn" and s.kv_channels != head and checkout.is_v2_2(s),
            f"v2.2.0 computes YaRN for heads of {head}, not of --kv-channels {s.kv_channels}",
            f"a later release as --mindspeed-dir, or {_TORCH}",
        ),
        (not s.rotary_base.is_integer(), "takes only a whole --rotary-base", _TORCH),
        (
            s.spec in (model.GEMMA2_SPEC, model.QWEN3_SPEC)
            and (s.spec == model.GEMMA2_SPEC) != s.post_norm,
            f"would build other norms than {s.family}'s from --spec {' '.join(s.spec)}",
            "no --spec",
        ),
    ]


def _attention(s: PretrainSettings) -> list[Limit]:
    windowed, is_split = model.windowed_layers(s), s.context_parallel_size > 1
    resets = s.reset_attention_mask
    or_shorter = f"{_TORCH}, or a --seq-length of at most {s.interleave_sliding_window}"
    return [
        (
            windowed == "other",
            f"cannot give {s.family} the --sliding-window-pattern {s.sliding_window_pattern}",
            or_shorter,
        ),
        (
            is_split and windowed != "none",
            "has no sliding window under --context-parallel-size",
            or_shorter,
        ),
        (
            resets and windowed == "alternate",
            "drops the window of alternate layers under --reset-attention-mask",
            or_shorter,
        ),
        (
            resets and is_split,
            "has no pretraining launcher for --reset-attention-mask with --context-parallel-size",
            _TORCH,
        ),
        (
            resets and s.micro_batch_size > 1 and checkout.interleaves_samples(s),
            "before v26.0.0 mixes a micro-batch's samples under --reset-attention-mask",
            "--micro-batch-size 1",
        ),
    ]


def _departures(run: Run[PretrainSettings]) -> list[Limit]:
    """Only warnings: Megatron always pads so, and stored Gemma2 runs must still resume."""
    s, padding = run.settings, command.embedding_rows(run) - run.settings.vocab_size
    alternates = model.windowed_layers(s) == "alternate"
    return [
        (
            padding > 0,
            f"pads the vocabulary by {padding:,}, and counts those logits in its softmax",
            f"{_TORCH} to leave them out",
        ),
        (
            alternates and s.pipeline_model_parallel_size > 2,
            "applies the sliding window only in the first and last pipeline stages",
            f"a --pipeline-model-parallel-size of at most 2, or {_TORCH}",
        ),
        (
            alternates and s.tokenizer_padding_side != "left",
            "applies no sliding window under --tokenizer-padding-side right",
            "--tokenizer-padding-side left",
        ),
    ]


def _weights(run: Run[PretrainSettings]) -> Iterator[Finding]:
    s = run.settings
    if run.resume and run.resume.settings.get("engine") == "mindspeed":
        names = ("tensor_model_parallel_size", "pipeline_model_parallel_size")
        if (then := tuple(run.resume.settings[name] for name in names)) != command.layout(s):
            message = f"MindSpeed resumes only as it saved: tensor {then[0]} × pipeline {then[1]}."
            yield Finding("error", "resume", message, "To take only the weights, use --load.")
    elif not run.resume and (saved := command.loaded_as_it_is(run)):
        weights = MegatronWeights(saved, s)
        if weights.has_fused_norms or weights.has_uneven_stages:
            has = "Transformer Engine's names" if weights.has_fused_norms else "uneven stages"
            export = shlex.join(["toolkit", "export", str(s.load), "--format", "hf"])
            fix = f"Give --load the output of:\n{export} --output FOLDER"
            yield Finding("error", "load", f"MindSpeed cannot load {s.load}: it has {has}.", fix)


def _document_ends(s: PretrainSettings) -> Iterator[Finding]:
    """MindSpeed finds them by the end token alone. The torch engine also reads the index."""
    if not (s.reset_attention_mask and s.tokenizer_name_or_path):
        return
    end = pretrained.load_tokenizer(s.tokenizer_name_or_path).special_id("eos")
    for source in find_sources(s):
        if isinstance(file := source.data, TokenFile):
            starts = file.document_starts(1, _SAMPLED_TOKENS)
            if len(starts) and not (file.tokens[starts - 1] == end).any():
                message = (
                    "MindSpeed's --reset-attention-mask needs the tokenizer's end token after "
                    f"each document, and {source.name} lacks it."
                )
                fix = f"Preprocess the text with --append-eod, or pass {_TORCH}."
                yield Finding("error", "mindspeed", message, fix)
