"""Builds the arguments of `pretrain_gpt.py` from our settings, matching MindSpeed's launcher."""

from collections.abc import Iterator
from contextlib import suppress

from toolkit import Run, UserError
from toolkit.data import TokenFile, user_path
from toolkit_megatron.data.corpus import find_sources
from toolkit_megatron.engines.mindspeed import checkout, model
from toolkit_megatron.engines.mindspeed.saves import INDEX_FOLDER, save_folder
from toolkit_megatron.settings import AlwaysSo, NoEffectOnTorch, PretrainSettings
from toolkit_megatron.weights import pretrained
from toolkit_megatron.weights.folder import TOKENIZER_FOLDER
from toolkit_megatron.weights.megatron import Iteration, padded

_OF_MSRUN = {"worker_num", "log_dir", "join", "cluster_time_out", "bind_core"}
_FIRST_START_ONLY = {"no_load_optim", "no_load_rng"}
# Settings that MindSpeed takes under the same flag name.
_SAME = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "sequence_parallel"),
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("kv_channels", "vocab_size", "max_position_embeddings", "interleave_sliding_window"),
    *("query_pre_attn_scalar", "norm_epsilon", "init_method_std", "seq_length", "split"),
    *("micro_batch_size", "global_batch_size", "min_lr", "lr_decay_style", "lr_warmup_fraction"),
    *("weight_decay", "clip_grad", "adam_beta1", "adam_beta2", "eval_iters", "lr_decay_iters"),
    *(n for n in (*AlwaysSo.model_fields, *NoEffectOnTorch.model_fields) if n not in _OF_MSRUN),
)
# The launcher leaves these at Megatron's defaults, so they are passed only if they differ.
_DEFAULTS = {"seed": 1234, "adam_eps": 1e-8, "rotary_base": 10000}


def arguments(run: Run[PretrainSettings]) -> list[str]:
    settings = run.settings
    values = {name: getattr(settings, name) for name in _SAME}
    values |= {n: getattr(settings, n) for n in _DEFAULTS if getattr(settings, n) != _DEFAULTS[n]}
    values |= {
        **model.flags(settings),
        "padded_vocab_size": _padded_vocab_size(run),
        "bf16": True,
        "lr": settings.learning_rate,
        "train_iters": settings.max_steps,
        "log_interval": settings.logging_steps,
        "save_interval": settings.save_steps or settings.max_steps,
        "eval_interval": settings.eval_steps or settings.max_steps,
        "tokenizer_name_or_path": _tokenizer(run),
        "data_path": tuple(_data_path(run)),
        "save": save_folder(run),
        "exit_signal_handler": True,
        # Only rank 0 builds the samples' index, by default beside the data. All ranks read it.
        "data_cache_path": save_folder(run) / INDEX_FOLDER,
        # Slurm sends SIGTERM to every process, and a data loader's death would end the save.
        "num_workers": 0,
    }
    if settings.lr_warmup_iters is not None:  # Megatron refuses a count beside any fraction.
        values |= {"lr_warmup_iters": settings.lr_warmup_iters, "lr_warmup_fraction": None}
    if settings.lr_decay_style == "WSD":
        tenth = max(1, round(0.1 * (settings.lr_decay_iters or settings.max_steps)))
        values["lr_wsd_decay_iters"] = settings.lr_wsd_decay_iters or tenth
        values["lr_wsd_decay_style"] = settings.lr_wsd_decay_style
    if not (checkout.names_its_format(settings) or "ckpt_format" in run.given):
        del values["ckpt_format"]
    if "rotary_base" in values and settings.rotary_base.is_integer():
        values["rotary_base"] = int(settings.rotary_base)  # Megatron parses it as an int.
    if settings.activation_checkpointing:
        values |= {"recompute_granularity": "full", "recompute_method": "uniform"}
        values["recompute_num_layers"] = 1
    if (settings.stop_at_step or 0) > (run.resume.step if run.resume else 0):
        values["exit_interval"] = settings.stop_at_step
    if run.resume:
        values |= {"load": run.resume.path, **dict.fromkeys(_FIRST_START_ONLY)}
        values["override_opt_param_scheduler"] = True  # Else a changed schedule is a crash.
    elif settings.load:
        values |= _first_load(run, settings.load)
    return [*(word for item in values.items() for word in _words(*item)), *run.extra_args]


def layout(settings: PretrainSettings) -> tuple[int, int]:
    return settings.tensor_model_parallel_size, settings.pipeline_model_parallel_size


def loaded_as_it_is(run: Run[PretrainSettings]) -> Iteration | None:
    """The checkpoint that MindSpeed reads with no conversion, if there is one."""
    with suppress(UserError):  # Preflight reports it.
        if run.resume:
            return Iteration.find(run.resume.path)
        source = pretrained.local_source(run.settings.load) if run.settings.load else None
        if source and pretrained.is_in_layout(source, layout(run.settings)):
            return Iteration.find(source.folder)
    return None


def embedding_rows(run: Run[PretrainSettings]) -> int:
    """The vocabulary with its padding. Weights that MindSpeed loads must have exactly this many."""
    settings = run.settings
    with suppress(UserError):
        if (saved := loaded_as_it_is(run)) and (rows := saved.embedding_rows()):
            return rows
    multiple = 1 if settings.load else settings.make_vocab_size_divisible_by
    return padded(settings.vocab_size, multiple * settings.tensor_model_parallel_size)


def _first_load(run: Run[PretrainSettings], name: str) -> dict[str, object]:
    try:
        source = pretrained.local_source(name)
        if source is None or not pretrained.is_in_layout(source, layout(run.settings)):
            return {"load": pretrained.converted_folder(run)}
        # Without --finetune it would resume at that iteration with no optimizer, or take no step.
        trained = source.checkpoint or Iteration.find(source.folder).step > 1
        return {"load": source.folder, "finetune": trained}
    except UserError:  # Preflight reports it, and the plan still shows the command.
        return {"load": name}


def _padded_vocab_size(run: Run[PretrainSettings]) -> int | None:
    """None where MindSpeed arrives at the same number by itself."""
    settings, rows = run.settings, embedding_rows(run)
    multiple = settings.make_vocab_size_divisible_by * settings.tensor_model_parallel_size
    agrees = rows == padded(settings.vocab_size, multiple) and _tokenizer_fills_the_table(settings)
    return None if agrees else rows


def _tokenizer_fills_the_table(settings: PretrainSettings) -> bool:
    """MindSpeed sizes the embedding by the tokenizer, whatever --vocab-size says."""
    if not (name := settings.tokenizer_name_or_path):
        return not settings.train_tokenizer
    try:
        return pretrained.load_tokenizer(name).vocab_size == settings.vocab_size
    except UserError:
        return True


def _tokenizer(run: Run[PretrainSettings]) -> object:
    """Absolute, like every path here, since the command runs in the checkout."""
    name = run.settings.tokenizer_name_or_path
    if name and user_path(name).is_dir():
        return user_path(name).absolute()
    return run.folder / TOKENIZER_FOLDER


def _data_path(run: Run[PretrainSettings]) -> Iterator[object]:
    try:
        corpus = run.prepared.get("corpus") or [
            {
                "weight": source.weight,
                "prefix": source.data.prefix.absolute()
                if isinstance(source.data, TokenFile)
                else f"<the tokens of {source.name}>",
            }
            for source in find_sources(run.settings)
        ]
    except UserError:
        corpus = [{"weight": None, "prefix": word} for word in run.settings.data_path]
    for source in corpus:
        yield from filter(None, (source["weight"], source["prefix"]))


def _words(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-").replace("opt-param", "opt_param")  # As Megatron spells it.
    if isinstance(value, bool | None):
        return [flag] if value else []
    return [flag, *map(str, value if isinstance(value, tuple) else [value])]
