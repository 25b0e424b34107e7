"""A tokenizer in transformers' file format, run by `tokenizers` with no ML framework."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from toolkit.data.documents import Text
from toolkit.support import files
from toolkit.support.files import local_path
from toolkit.support.findings import UserError
from toolkit.support.probe import run_probe

_MODEL, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_SPECIALS = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}  # Gemma's 0, 1, 2.
_TRAINING_CHARS = 32 << 20


class Tokenizer:
    SMALLEST_TRAINED = 256 + len(_SPECIALS)
    """The smallest vocabulary for `train`: every byte, plus the special tokens."""

    def __init__(self, saved: Mapping[str, str]) -> None:
        self._saved = dict(saved)
        self._model = tokenizers.Tokenizer.from_str(saved[_MODEL])
        self._model.no_truncation()
        self._model.no_padding()
        self._config = json.loads(saved[_CONFIG])
        self.vocab_size: int = max(self._model.get_vocab().values()) + 1
        # What the tokenizer puts around a text, such as BOS. A long document gets them once.
        marked = self._model.encode("a")
        content = [at for at, sequence in enumerate(marked.sequence_ids) if sequence is not None]
        self.prefix: list[int] = marked.ids[: content[0]] if content else marked.ids
        self.suffix: list[int] = marked.ids[content[-1] + 1 :] if content else []

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, str]]]:
        return type(self), (self._saved,)

    @classmethod
    def load(cls, name: str) -> Self:
        """From a folder or a hub name, in any format that transformers reads."""
        path = local_path(name)
        source, _, revision = name.partition("@")
        if path.exists():
            source, revision = str(path.parent if path.is_file() else path), ""
        fix = "Give a folder that holds a tokenizer, or a hub name. A gated one needs HF_TOKEN."
        if not path.exists() and (name.startswith((".", "/", "~")) or source.count("/") > 1):
            raise UserError(f"The tokenizer {name} does not exist.", fix, code="tokenizer")
        try:
            saved = run_probe(
                "toolkit.data.tokenizer_probe:tokenizer_files", source, revision or None
            )
        except UserError as error:
            message = f"Cannot load the tokenizer {name}: {str(error)[:400]}"
            raise UserError(message, fix, code="tokenizer") from None
        if _MODEL not in saved:
            message = f"The tokenizer {name} has no {_MODEL} form."
            raise UserError(message, "Use one that the tokenizers library runs.", code="tokenizer")
        return cls(saved)

    @staticmethod
    def for_transformers(name: str | Path, **options: Any) -> Any:
        """`AutoTokenizer.from_pretrained`, but true to the published tokenizer.json.

        It imports transformers, so call it only in a worker or a subprocess.
        """
        from toolkit.data.tokenizer_probe import load

        return load(str(name), **options)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Load a folder that `save` wrote."""
        saved = [path for path in folder.iterdir() if not path.name.startswith(".")]
        return cls({path.name: path.read_text(encoding="utf-8") for path in saved})

    @classmethod
    def train(cls, texts: Sequence[Text], vocab_size: int) -> Self:
        """A byte-level BPE of at most `vocab_size` tokens, from the start of each text."""
        model = tokenizers.Tokenizer(models.BPE())
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        model.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=list(_SPECIALS.values()),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        sample = [piece for text in texts for piece in _head(text, _TRAINING_CHARS // len(texts))]
        model.train_from_iterator(sample, trainer)
        model.post_processor = processors.TemplateProcessing(
            single="<bos> $A",
            pair="<bos> $A <bos> $B",
            special_tokens=[("<bos>", model.token_to_id("<bos>"))],
        )
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            **_SPECIALS,
        }
        return cls({_MODEL: model.to_str(), _CONFIG: json.dumps(config, indent=2)})

    def special_id(self, role: str) -> int | None:
        """The id of the "bos", "eos" or "pad" token."""
        token = self._config.get(f"{role}_token")
        token = token["content"] if isinstance(token, dict) else token
        return self._model.token_to_id(token) if token else None

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        """Token ids of each text, without the special tokens in `prefix` and `suffix`."""
        encoded = self._model.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encoded]

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self._saved[_MODEL]}{self.special_id('eos')}".encode()).hexdigest()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self._saved.items():
            files.write_text(folder / name, content)


def _head(text: Text, chars: int) -> Iterator[str]:
    for piece in text.pieces(notify=lambda finding: None):  # Tokenizing reports them.
        yield piece.text
        if (chars := chars - len(piece.text)) <= 0:
            return
