"""Tokenizes text in a stream, into Megatron's format, and keeps the result for the next run."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from toolkit.data.cache import cache_entry, file_identity, is_intact, seal
from toolkit.data.documents import Piece, Text
from toolkit.data.indexed import SUFFIX, TokenFile, write_tokens
from toolkit.data.tokenizer import Tokenizer
from toolkit.support.findings import UserError

FORMAT_VERSION = 1  # Raise it when the same text and tokenizer would give other tokens.
_BATCH_CHARS, _BATCH_PIECES = 1 << 21, 4096
_REPORT_SECONDS = 10

Say = Callable[[str], None]


def cached_tokens(
    text: Text, tokenizer: Tokenizer, say: Say, cache: str | Path | None = None
) -> TokenFile:
    """`text` as tokens, each document ending in EOS. Only new or changed text is tokenized."""
    text = text.fetched(say)
    entry = cache_entry(f"tokens-v{FORMAT_VERSION}", _identity(text, tokenizer), cache)
    prefix = entry.with_name(entry.name + SUFFIX)
    with suppress(UserError):  # Absent or damaged: make it again.
        tokens = TokenFile(prefix)
        intact = is_intact(tokens.files)
        if intact is None and not _has_a_hole(tokens):  # The first release sealed no entry.
            seal(tokens.files)
            return tokens
        if intact:
            return tokens
    say(f"Tokenizing {text.name}")
    tokens = tokenize([text], tokenizer, prefix, say, append_eod=True)
    seal(tokens.files)
    return tokens


def tokenize(
    texts: Sequence[Text], tokenizer: Tokenizer, prefix: Path, say: Say, append_eod: bool
) -> TokenFile:
    ending, eos = tokenizer.suffix, tokenizer.special_id("eos")
    if append_eod and eos is None:
        fix = "Set eos_token in its tokenizer_config.json."
        raise UserError("The tokenizer has no token to end documents with.", fix, code="tokenizer")
    if append_eod and eos is not None and eos not in ending:
        ending = [*ending, eos]
    fetched = [text.fetched(say) for text in texts]
    pieces = (piece for text in fetched for piece in text.pieces(lambda found: say(found.message)))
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


def _has_a_hole(file: TokenFile) -> bool:
    """Whether a whole block of the disk reads as zeros, which no text gives."""
    size = min(4096 // file.tokens.itemsize, len(file.tokens))
    blocks = file.tokens[: len(file.tokens) // size * size].reshape(-1, size)
    return not blocks.max(axis=1).all()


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
