"""From `--data-path` to token files: what it names, and tokenizing what is still text."""

import hashlib
import json
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from toolkit import Run, UserError
from toolkit.data import (
    Text,
    TokenFile,
    Tokenizer,
    cached_tokens,
    content_digest,
    find_blend,
    user_path,
)
from toolkit_megatron.data.samples import Samples, out_of_vocabulary
from toolkit_megatron.settings import PretrainSettings
from toolkit_megatron.weights.folder import TOKENIZER_FOLDER
from toolkit_megatron.weights.pretrained import load_tokenizer

Corpus = list[dict[str, Any]]
Say = Callable[[str], None]

_NAME_THE_TOKENS = ("data_path", "json_key", "tokenizer_name_or_path")


@dataclass(frozen=True)
class DataSource:
    name: str
    weight: float | None  # With none, sources are mixed in proportion to their sizes.
    data: Text | TokenFile


def find_sources(settings: PretrainSettings) -> list[DataSource]:
    """Raises one `UserError` for all the paths that are wrong."""
    if not settings.data_path:
        fix = (
            "Pass --data-path with text, JSONL, Parquet, a folder, a hub dataset or a .bin prefix."
        )
        raise UserError("There is no data to train on.", fix, code="data")
    return [*chain(*find_blend(settings.data_path, partial(_sources_at, settings.json_key)))]


def prepare_corpus(run: Run[PretrainSettings], say: Say) -> dict[str, Any]:
    settings, sources = run.settings, find_sources(run.settings)
    tokenizer = _tokenizer(run, [s.data for s in sources if isinstance(s.data, Text)], say)
    kept = first_release_corpus(run)
    with suppress(UserError) if kept else nullcontext():
        corpus = [_tokenized(source, tokenizer, settings, say) for source in sources]
        kept = kept if kept and _fingerprint(corpus) != _fingerprint(kept) else None
    if kept:
        corpus = kept
        say("The data reads differently than when this run began, so it keeps its own tokens.")
        say("--resume-with-changes trains on the data as it reads today.")
    samples = Samples(corpus, settings)
    epochs = settings.max_steps * settings.global_batch_size / samples.train_count
    say(
        f"{samples.train_count:,} samples to train on (epochs: {epochs:.3g}), "
        f"{samples.eval_count:,} to evaluate on"
    )
    if tokenizer:
        tokenizer.save(run.folder / TOKENIZER_FOLDER)
    if sum(TokenFile(Path(source["prefix"])).tokens.nbytes for source in corpus) > 2**30:
        say("Checking the tokens' digest. A new file is read whole, once.")
    digests = {"data": corpus_digest(corpus, settings)}
    digests |= {"tokenizer_name_or_path": tokenizer.fingerprint()} if tokenizer else {}
    return {
        "corpus": corpus,
        "keeps_corpus": bool(kept),
        "has_tokenizer": bool(tokenizer),
        "end_token": tokenizer.special_id("eos") if tokenizer else None,
        "data_fingerprint": _fingerprint(corpus),
        "input_digests": digests,
    }


def corpus_digest(corpus: Corpus, settings: PretrainSettings) -> str:
    files = (path for source in corpus for path in TokenFile(Path(source["prefix"])).files)
    return content_digest(files, settings.data_cache_path)


def _fingerprint(corpus: Corpus) -> str:
    samples = [(s["weight"], TokenFile(Path(s["prefix"])).fingerprint()) for s in corpus]
    return hashlib.sha256(json.dumps(samples).encode()).hexdigest()


def first_release_corpus(run: Run[PretrainSettings]) -> Corpus | None:
    """The cached tokens of a run that the first release began, which read some text otherwise."""
    if run.resume is None or run.options.resume_with_changes:
        return None
    then, now = run.resume.prepared, run.settings.model_dump(mode="json")
    is_same = all(run.resume.settings.get(name) == now[name] for name in _NAME_THE_TOKENS)
    if is_same and ("input_digests" not in then or then.get("keeps_corpus")):
        with suppress(UserError, KeyError):
            if _fingerprint(then["corpus"]) == run.resume.data_fingerprint:
                return then["corpus"]
    return None


def _tokenized(
    source: DataSource, tokenizer: Tokenizer | None, settings: PretrainSettings, say: Say
) -> dict[str, Any]:
    tokens = source.data
    if isinstance(tokens, Text):
        assert tokenizer, "preflight refuses text with no tokenizer"
        tokens = cached_tokens(tokens, tokenizer, say, settings.data_cache_path)
        may_exceed = tokenizer.vocab_size > settings.vocab_size
        if may_exceed and (largest := int(tokens.tokens.max())) >= settings.vocab_size:
            raise out_of_vocabulary(source.name, largest, settings.vocab_size)
    return {"name": source.name, "weight": source.weight, "prefix": str(tokens.prefix.absolute())}


def own_tokenizer(run: Run[PretrainSettings]) -> Path | None:
    """The run's copy, which a resume reuses even if the original has changed or is gone."""
    if not (run.resume and (stored := run.resume.path.parent.parent / TOKENIZER_FOLDER).is_dir()):
        return None
    name = run.settings.tokenizer_name_or_path
    is_same = run.resume.settings.get("tokenizer_name_or_path") == name
    return stored if not name or (is_same and not run.options.resume_with_changes) else None


def _tokenizer(run: Run[PretrainSettings], texts: list[Text], say: Say) -> Tokenizer | None:
    name = run.settings.tokenizer_name_or_path
    if stored := own_tokenizer(run):
        own = Tokenizer.read(stored)
        with suppress(UserError):
            if name and load_tokenizer(name).fingerprint() != own.fingerprint():
                say(f"The tokenizer {name} differs from the run's own copy, which is used.")
        return own
    if name:
        return load_tokenizer(name)
    if not texts:
        return None
    say("Training a tokenizer")
    return Tokenizer.train(texts, run.settings.vocab_size)


def _sources_at(key: str, name: str, weight: float | None) -> list[DataSource]:
    path = user_path(name)
    if path.is_dir() and (indexes := sorted(filter(Path.is_file, path.glob("*.idx")))):
        files = [TokenFile(index.with_suffix("")) for index in indexes]
        total = sum(len(file.tokens) for file in files)
        return [
            DataSource(str(file.prefix), weight and weight * len(file.tokens) / total, file)
            for file in files
        ]
    prefix = TokenFile.find(path)
    return [DataSource(name, weight, TokenFile(prefix) if prefix else Text.find(name, key))]
