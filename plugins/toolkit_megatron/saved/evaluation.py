"""`toolkit eval`: a run of any engine and layout, as one worker of the torch engine."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit import Run, SavedModel, UserError
from toolkit.data import Text, Tokenizer, cached_tokens
from toolkit_megatron.data.corpus import corpus_digest, find_sources, prepare_corpus
from toolkit_megatron.settings import PretrainSettings
from toolkit_megatron.weights.conversion import convert
from toolkit_megatron.weights.folder import TOKENIZER_FOLDER, WeightsFolder
from toolkit_megatron.weights.hugging_face import locate_weights

Say = Callable[[str], None]

_ONE_WORKER = {
    "engine": "torch",
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "context_parallel_size": 1,
    "sequence_parallel": False,
    "load": None,
}
_ALL = 10**12  # Batches.


def prepare_evaluation(
    saved: SavedModel, run: Run[PretrainSettings], data: str | None, say: Say
) -> Run[PretrainSettings]:
    source = WeightsFolder.find(saved.path)
    if source is None:
        raise UserError(f"{saved.path} has no config.json.", "Name a checkpoint.", code="damaged")
    if (engine := run.settings.engine) != "torch":
        say(f"Trained by the {engine} engine, and evaluated by the torch engine.")
    changes: dict[str, Any] = {**_ONE_WORKER}
    assert saved.run
    # Prefer the run's own copy of the tokenizer: the original may have changed.
    kept = saved.run.folder / TOKENIZER_FOLDER
    if tokenizer := kept if kept.is_dir() else source.tokenizer:
        found_by_resume = tokenizer == kept and run.resume
        changes["tokenizer_name_or_path"] = None if found_by_resume else str(tokenizer)
    if data:
        changes |= {"data_path": (data,), "eval_iters": _ALL}
    run = replace(run, settings=run.settings.model_copy(update=changes))

    prepared = {key: value for key, value in run.prepared.items() if key != "weights"}
    prepared["evaluates_only"] = True
    if data:
        prepared |= {"corpus": _held_out(run.settings, tokenizer, say), "data_fingerprint": None}
    elif not _is_intact(prepared, run.settings):
        prepared |= prepare_corpus(run, say)
    if engine != "torch" or not run.resume:
        run, folder = replace(run, resume=None), source.folder
        if source.kind != "hf":
            convert(source, run.settings, folder := run.folder / "weights", None)
        prepared["weights"] = locate_weights(folder, run.settings)
    return replace(run, prepared=prepared)


def _is_intact(prepared: dict[str, Any], settings: PretrainSettings) -> bool:
    """Whether the token files that the run read are still as they were."""
    with suppress(UserError, KeyError):
        digest = corpus_digest(prepared["corpus"], settings)
        return digest == prepared.get("input_digests", {}).get("data", digest)
    return False


def _held_out(settings: PretrainSettings, folder: Path | None, say: Say) -> list[dict[str, Any]]:
    corpus = []
    for source in find_sources(settings):
        tokens = source.data
        if isinstance(tokens, Text):
            if folder is None:
                fix = "Give a .bin/.idx prefix, as `toolkit data preprocess` writes."
                raise UserError(f"{source.name} is text, and the run has no tokenizer.", fix)
            is_ours = folder.match(str(TOKENIZER_FOLDER))  # The run's copy needs no framework.
            tokenizer = Tokenizer.read(folder) if is_ours else Tokenizer.load(str(folder))
            tokens = cached_tokens(tokens, tokenizer, say, settings.data_cache_path)
        prefix = str(tokens.prefix.absolute())
        corpus.append({"name": source.name, "weight": 1, "prefix": prefix, "all_held_out": True})
    return corpus
