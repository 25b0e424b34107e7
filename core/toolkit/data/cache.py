"""Tokenizes text in a stream, into Megatron's format, and keeps the result for the next run."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from toolkit.data.documents import Piece, Text
from toolkit.data.indexed import SUFFIX, TokenFile, write_tokens
from toolkit.data.tokenizer import Tokenizer
from toolkit.support.files import default_cache, user_path
from toolkit.support.findings import UserError

FORMAT_VERSION = 1  # Raise it when the same text and tokenizer would give other tokens.
_BATCH_CHARS, _BATCH_PIECES = 1 << 21, 4096
_REPORT_SECONDS = 10

Say = Callable[[str], None]


def cache_entry(kind: str, identity: object, cache: str | Path | None = None) -> Path:
    """The cache path for data derived from `identity`, which is bytes or JSON values.

    `kind` names a folder, and should carry a format version. `cache` replaces `default_cache()`.
    """
    known = identity if isinstance(identity, bytes) else json.dumps(identity).encode()
    root = user_path(cache) if cache else default_cache()
    return root.absolute() / kind / hashlib.sha256(known).hexdigest()[:32]


def file_identity(path: Path) -> tuple[str, int, int, int]:
    """For `cache_entry`: a file's real path, its size, its mtime and its ctime."""
    status = path.stat()  # ctime, since `cp -p` and `rsync -t` change the content and keep mtime.
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached_tokens(
    text: Text, tokenizer: Tokenizer, say: Say, cache: str | Path | None = None
) -> TokenFile:
    """`text` as tokens, each document ending in EOS. Only new or changed text is tokenized."""
    entry = cache_entry(f"tokens-v{FORMAT_VERSION}", _identity(text, tokenizer), cache)
    prefix = entry.with_name(entry.name + SUFFIX)
    with suppress(UserError):  # Absent or damaged: make it again.
        return TokenFile(prefix)
    say(f"Tokenizing {text.name}")
    return tokenize([text], tokenizer, prefix, say, append_eod=True)


def tokenize(
    texts: Sequence[Text], tokenizer: Tokenizer, prefix: Path, say: Say, append_eod: bool
) -> TokenFile:
    ending, eos = tokenizer.suffix, tokenizer.special_id("eos")
    if append_eod and eos is None:
        fix = "Set eos_token in its tokenizer_config.json."
        raise UserError("The tokenizer has no token to end documents with.", fix, code="tokenizer")
    if append_eod and eos is not None and eos not in ending:
        ending = [*ending, eos]
    pieces = (piece for text in texts for piece in text.pieces(lambda found: say(found.message)))
    reported = time.monotonic()
    with write_tokens(prefix, tokenizer.vocab_size) as writer:
        for batch in _batches(pieces):
            for piece, ids in zip(batch, tokenizer.encode(p.text for p in batch), strict=True):
                before, after = tokenizer.prefix * piece.first, ending * piece.last
                writer.add(before + ids + after, ends_document=piece.last)
            if time.monotonic() - reported > _REPORT_SECONDS:
                say(f"  {writer.token_count:,} tokens so far")
                reported = time.monotonic()
    say(f"  documents: {writer.document_count:,}, tokens: {writer.token_count:,}")
    return TokenFile(prefix)


def _identity(text: Text, tokenizer: Tokenizer) -> list[object]:
    identity: list[object] = [tokenizer.fingerprint(), text.key]
    if not text.files:  # The built-in text, which changes with the version of Python.
        identity += [piece.text for piece in text.pieces(lambda finding: None)]
    return [*identity, *map(file_identity, text.files)]


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, chars = [], 0
    for piece in pieces:
        batch.append(piece)
        chars += len(piece.text)
        if chars >= _BATCH_CHARS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, chars = [], 0
    yield batch
