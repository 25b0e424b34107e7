"""Loads a tokenizer with transformers. The driver calls it in a subprocess, with `run_probe`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import transformers
from transformers.utils.hub import cached_file

_MODEL_OPTIONS = (
    *("byte_fallback", "ignore_merges", "fuse_unk", "unk_token"),
    *("continuing_subword_prefix", "end_of_word_suffix"),
)


class PreTrainedTokenizerFast(transformers.PreTrainedTokenizerFast):
    """Runs tokenizer.json as it is. It is saved under this name, which every version can load."""

    can_save_slow_tokenizer = False  # Else the saved name loses its "Fast".


def load(name: str, **options: Any) -> Any:
    """transformers' class for a model builds its own pipeline, and ignores tokenizer.json's.

    SmolLM2 would lose its splitting of digits. Where the two differ, the file's is used.
    """
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **options)
    kind = type(tokenizer)
    is_rebuilt = (
        isinstance(tokenizer, transformers.PreTrainedTokenizerFast)
        and kind is not transformers.PreTrainedTokenizerFast
        and kind.__module__.startswith("transformers.")  # A model's own code is its publisher's.
    )
    if not is_rebuilt:
        return tokenizer
    try:
        path = cached_file(name, "tokenizer.json", revision=options.get("revision"))
    except OSError:
        path = None
    backend = tokenizer.backend_tokenizer
    if not path or _steps(tokenizers.Tokenizer.from_file(path)) == _steps(backend):
        return tokenizer
    # The class may have supplied these, where tokenizer_config.json is silent.
    defaults = {key: getattr(tokenizer, key) for key in ("padding_side", "model_input_names")}
    defaults |= tokenizer.special_tokens_map
    return PreTrainedTokenizerFast.from_pretrained(name, **defaults, **options)


def tokenizer_files(name: str, revision: str | None) -> dict[str, str]:
    """A tokenizer in any format that transformers reads, as transformers saves it."""
    tokenizer = load(name, revision=revision, trust_remote_code=False)
    # Given a model's config.json and no vocabulary, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no vocabulary")
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        saved = [path for path in Path(folder).iterdir() if path.suffix in (".json", ".jinja")]
        return {path.name: path.read_text(encoding="utf-8") for path in saved}


def _steps(tokenizer: tokenizers.Tokenizer) -> list[Any]:
    """What decides the ids of a text, besides the vocabulary."""

    def without_offsets(step: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in step.items() if key != "trim_offsets"}

    steps = (tokenizer.normalizer, tokenizer.pre_tokenizer)
    return [
        *(s and json.loads(s.__getstate__(), object_hook=without_offsets) for s in steps),
        type(tokenizer.model),
        *(getattr(tokenizer.model, option, None) or None for option in _MODEL_OPTIONS),
    ]
