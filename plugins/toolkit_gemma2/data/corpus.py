"""From `--data-path` to token files: what it names, and tokenizing what is still text."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from toolkit import Run, UserError
from toolkit.data import Text, TokenFile, Tokenizer, cached_tokens, find_blend, user_path
from toolkit_gemma2.data.samples import Samples
from toolkit_gemma2.settings import Gemma2Settings
from toolkit_gemma2.weights.folder import TOKENIZER_FOLDER
from toolkit_gemma2.weights.pretrained import load_tokenizer


@dataclass(frozen=True)
class DataSource:
    name: str
    weight: float | None  # With none, sources are mixed in proportion to their sizes.
    data: Text | TokenFile


def find_sources(settings: Gemma2Settings) -> list[DataSource]:
    """Raises one `UserError` for all the paths that are wrong."""
    if not settings.data_path:
        fix = "Pass --data-path with text, JSONL, Parquet, a folder, or a .bin/.idx prefix."
        raise UserError("There is no data to train on.", fix, code="data")
    return [*chain(*find_blend(settings.data_path, partial(_sources_at, settings.json_key)))]


def prepare_corpus(run: Run[Gemma2Settings], say: Callable[[str], None]) -> dict[str, Any]:
    settings, sources = run.settings, find_sources(run.settings)
    tokenizer = _tokenizer(run, [s.data for s in sources if isinstance(s.data, Text)], say)
    corpus, fingerprints = [], []
    for source in sources:
        tokens = source.data
        if isinstance(tokens, Text):
            assert tokenizer, "preflight refuses text with no tokenizer"
            tokens = cached_tokens(tokens, tokenizer, say, settings.data_cache_path)
        prefix = str(tokens.prefix.absolute())
        corpus.append({"name": source.name, "weight": source.weight, "prefix": prefix})
        fingerprints.append((source.weight, tokens.fingerprint()))
    samples = Samples(corpus, settings)
    epochs = settings.max_steps * settings.global_batch_size / samples.train_count
    say(
        f"{samples.train_count:,} samples to train on (epochs: {epochs:.3g}), "
        f"{samples.eval_count:,} to evaluate on"
    )
    if tokenizer:
        tokenizer.save(run.folder / TOKENIZER_FOLDER)
    fingerprint = hashlib.sha256(json.dumps(fingerprints).encode()).hexdigest()
    return {"corpus": corpus, "has_tokenizer": bool(tokenizer), "data_fingerprint": fingerprint}


def _tokenizer(
    run: Run[Gemma2Settings], texts: list[Text], say: Callable[[str], None]
) -> Tokenizer | None:
    if run.settings.tokenizer_name_or_path:
        return load_tokenizer(run.settings.tokenizer_name_or_path)
    # A resume must reuse the run's tokenizer, even if the text has changed.
    if run.resume and (stored := run.resume.path.parent.parent / TOKENIZER_FOLDER).is_dir():
        return Tokenizer.read(stored)
    if not texts:
        return None
    say("Training a tokenizer")
    return Tokenizer.train(texts, run.settings.vocab_size)


def _sources_at(key: str, name: str, weight: float | None) -> list[DataSource]:
    path = user_path(name)
    if path.is_dir() and (indexes := sorted(path.glob("*.idx"))):
        files = [TokenFile(index.with_suffix("")) for index in indexes]
        total = sum(len(file.tokens) for file in files)
        return [
            DataSource(str(file.prefix), weight and weight * len(file.tokens) / total, file)
            for file in files
        ]
    prefix = TokenFile.find(path)
    return [DataSource(name, weight, TokenFile(prefix) if prefix else Text.find(name, key))]
