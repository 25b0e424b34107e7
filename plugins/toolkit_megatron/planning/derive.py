"""Settings that follow from others. Core applies each only where the user gave none."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from toolkit import Checkpoint, Machine, Run, UserError
from toolkit.data import TokenFile
from toolkit_megatron.data.corpus import find_sources
from toolkit_megatron.engines import driver_side
from toolkit_megatron.engines.mindspeed import checkout
from toolkit_megatron.families.architecture import Architecture
from toolkit_megatron.families.config import (
    closest_family,
    family_named,
    features,
    inexpressible,
    title,
)
from toolkit_megatron.planning.memory import peak_parts
from toolkit_megatron.settings import MULTI_NODE_PORT, PretrainSettings
from toolkit_megatron.weights import pretrained

Derived = Iterator[tuple[str, Any, str]]

_VOCABULARY_MULTIPLE = 128  # Any usual tensor-parallel size divides it.
_USABLE_MEMORY = 0.85  # The rest is for the runtime, and for the estimate's error.


def derive(run: Run[PretrainSettings], machine: Machine) -> dict[str, tuple[Any, str]]:
    settings, derived = run.settings, {}

    def engine_rule(settings: PretrainSettings, _given: frozenset[str]) -> Derived:
        if engine := driver_side(settings):
            found = engine.derive(replace(run, settings=settings))
            yield from ((name, value, reason) for name, (value, reason) in found.items())

    for rule in (
        partial(_engine, machine),
        _from_load,
        partial(_from_checkpoint, run.resume),
        _family,
        _vocabulary,
        _workers,
        _micro_batch,
        engine_rule,
        partial(_compiling, machine),
        partial(_context, machine),
    ):
        with suppress(UserError):  # Preflight meets the same problem, and reports it.
            for name, value, reason in rule(settings, run.given):
                if name not in run.given:
                    derived[name] = (value, reason)
                    settings = settings.model_copy(update={name: value})
    return derived


def _engine(machine: Machine, settings: PretrainSettings, given: frozenset[str]) -> Derived:
    engine = settings.engine
    has_npus = any(accelerator.kind == "npu" for accelerator in machine.accelerators)
    if "engine" not in given and engine == "torch":
        wants_npus = settings.device == "npu" or (
            settings.device == "cuda" and "device" not in given
        )
        if has_npus and wants_npus and checkout.is_there(settings):
            yield "engine", (engine := "mindspeed"), "for the NPUs and the checkout found here"
    if engine == "mindspeed" or (engine == "mindspore" and settings.device == "cuda"):
        yield "device", "npu", f"for --engine {engine}"


def _from_load(settings: PretrainSettings, given: frozenset[str]) -> Derived:
    if settings.load is None:
        longest = max(settings.max_position_embeddings, settings.seq_length)
        yield "max_position_embeddings", longest, "to cover --seq-length"
        return
    values = pretrained.read_architecture(settings.load)
    if not (values.get("interleave_sliding_window", True) or "interleave_sliding_window" in given):
        values.pop("sliding_window_pattern", None)
    yield from ((name, value, "from --load") for name, value in values.items())
    longest = values.get("max_position_embeddings", settings.max_position_embeddings)
    yield "seq_length", min(settings.seq_length, longest), "from --load"
    if tokenizer := pretrained.find_tokenizer(settings.load):
        yield "tokenizer_name_or_path", tokenizer, "from --load"


def _from_checkpoint(
    resume: Checkpoint | None, settings: PretrainSettings, _given: frozenset[str]
) -> Derived:
    """What --load gave to a run, which can therefore resume without it."""
    if not (
        resume and resume.settings.get("load") and (settings.load or settings.family == "auto")
    ):
        return
    with suppress(UserError):
        if settings.load and pretrained.read_architecture(settings.load):
            return
    names = (name for name in (*Architecture.model_fields, "seq_length") if name in resume.settings)
    yield from ((name, resume.settings[name], "from the checkpoint") for name in names)


def _family(settings: PretrainSettings, given: frozenset[str]) -> Derived:
    """With no model to load, a family and Megatron's switches each imply the other."""
    is_open = settings.family == "auto"
    if is_open:
        family = closest_family(settings.model_dump(), settings.model_dump(include={*given}))
        yield "family", family.model_type, "as the model's settings describe"
    if settings.load or not (is_open or "family" in given):
        return
    heads = settings.num_attention_heads
    if given & {"hidden_size", "num_attention_heads"}:
        yield "kv_channels", settings.hidden_size // heads, "Megatron's default"
    if "num_attention_heads" in given:
        yield "num_query_groups", heads, "Megatron's default"
    if not is_open:
        family = family_named(settings.family)
        if not inexpressible(settings):  # The recipe's model is of that family already.
            return
    usual = features(family)
    if "layer_types" not in family.defaults:  # Only the first Mistral had its default window.
        usual["interleave_sliding_window"] = None
    if not (usual["interleave_sliding_window"] or "interleave_sliding_window" in given):
        del usual["sliding_window_pattern"]
    if base := family.defaults.get("rope_theta"):
        usual["rotary_base"] = base
    yield from ((name, value, f"as in {title(family)}") for name, value in usual.items())


def _vocabulary(settings: PretrainSettings, _given: frozenset[str]) -> Derived:
    if settings.load:
        return
    if settings.tokenizer_name_or_path:
        needed = pretrained.load_tokenizer(settings.tokenizer_name_or_path).vocab_size
    elif settings.train_tokenizer:  # A toy run, with no particular vocabulary to keep to.
        files = [s.data for s in find_sources(settings) if isinstance(s.data, TokenFile)]
        needed = max((file.largest_id() + 1 for file in files), default=0)
    else:
        return
    if needed > settings.vocab_size:
        rounded = math.ceil(needed / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        yield "vocab_size", rounded, "to cover the tokens"


def _workers(settings: PretrainSettings, given: frozenset[str]) -> Derived:
    if settings.nnodes > 1 and settings.master_port is None:
        yield "master_port", MULTI_NODE_PORT, "for several nodes"
    tensor, stages = settings.tensor_model_parallel_size, settings.pipeline_model_parallel_size
    stages *= settings.context_parallel_size  # Both take workers from data parallelism.
    if "tensor_model_parallel_size" not in given:
        tensor = math.gcd(tensor, max(1, settings.world_size // stages), settings.num_query_groups)
        yield "tensor_model_parallel_size", tensor, "to fit the workers and the heads"
    if settings.world_size % (tensor * stages) and tensor * stages % settings.nnodes == 0:
        yield "nproc", tensor * stages // settings.nnodes, "to fit the layout"


def _compiling(machine: Machine, settings: PretrainSettings, _given: frozenset[str]) -> Derived:
    if settings.engine == "torch" and settings.device != "npu":
        found = settings.derive_compiling(machine, settings.parameter_count, settings.seq_length)
        yield from ((name, *entry) for name, entry in found.items())


def _context(machine: Machine, settings: PretrainSettings, given: frozenset[str]) -> Derived:
    """Splits sequences that are too long for one GPU, even with every other saving."""
    memory = min((gpu.memory_bytes for gpu in machine.accelerators[: settings.nproc]), default=0)
    if (
        settings.engine != "torch"
        or settings.device != "cuda"
        or settings.context_parallel_size > 1
    ):
        return
    frugal = {"micro_batch_size": 1, "activation_checkpointing": True, "reshard_each_pass": True}
    frugal = {n: value for n, value in frugal.items() if n == "micro_batch_size" or n not in given}
    sizes = (2**power for power in range(settings.data_parallel_size.bit_length()))
    for parts in (size for size in sizes if settings.data_parallel_size % size == 0):
        split = settings.model_copy(update={**frugal, "context_parallel_size": parts})
        if parts > 1 and settings.seq_length % (2 * parts * settings.tensor_model_parallel_size):
            return
        if sum(peak_parts(split).values()) <= _USABLE_MEMORY * memory:
            yield "context_parallel_size", parts, "to fit in memory"
            return


def _micro_batch(settings: PretrainSettings, _given: frozenset[str]) -> Derived:
    stages = settings.pipeline_model_parallel_size
    share = settings.global_batch_size // settings.data_parallel_size
    if stages > 1 and share >= stages:
        sizes = range(min(settings.micro_batch_size, share // stages), 0, -1)
        yield "micro_batch_size", next(s for s in sizes if share % s == 0), "to fill the pipeline"
