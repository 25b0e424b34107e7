"""Tokenizes text in a stream, into Megatron's format, and keeps the result for the next run.

The driver reads the text in chunks, an `Encoder` on each core turns them into tokens, and the
driver adds those to a `Journal`, in order.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, dropwhile, islice
from pathlib import Path

from toolkit.data import documents
from toolkit.data.cache import cache_entry, file_identity, is_intact, seal
from toolkit.data.documents import CHUNK_CHARS, MOST_PROBLEMS, Chunk, Text
from toolkit.data.encoder import Encoder, Task, chunk_digest
from toolkit.data.indexed import SUFFIX, TokenFile
from toolkit.data.journal import Encoded, Journal, open_journal
from toolkit.data.pool import map_in_processes, map_in_threads
from toolkit.data.tokenizer import Tokenizer
from toolkit.machine.detection import usable_cores, usable_memory
from toolkit.support.findings import Finding, UserError, unreadable

FORMAT_VERSION = 1  # Raise it when the same text and tokenizer would give other tokens.
_FEW_TASKS = 16  # These take less time than processes would save.
_FEW_THREADS = 4  # The tokenizers library has threads of its own.
_TASK_CHUNKS = 1024
_PROCESS_BYTES, _BYTES_PER_TOKEN = 200 << 20, 2000  # A process's memory grows with the vocabulary.
_REPORT_SECONDS = 10

Say = Callable[[str], None]


def cached_tokens(
    text: Text, tokenizer: Tokenizer, say: Say, cache: str | Path | None = None
) -> TokenFile:
    """`text` as tokens, each document ending in EOS. Only new or changed text is tokenized."""
    text, kind = text.fetched(say), f"tokens-v{FORMAT_VERSION}"
    entry = cache_entry(kind, _identity(text, tokenizer), cache)
    prefix = entry.with_name(entry.name + SUFFIX)
    if tokens := _stored(prefix):
        return tokens
    encoder = Encoder.of(tokenizer, append_eod=True)
    # Unlike the entry's name, the journal's stays the same when a bad record is corrected.
    first = [str(path.resolve()) for path in text.files[:1]]
    name = cache_entry(kind, [tokenizer.fingerprint(), text.key, first, len(text.files) > 1]).name
    with open_journal(prefix, name, tokenizer.vocab_size, say) as journal:
        if tokens := _stored(prefix):  # Another process has made it meanwhile.
            return tokens
        say(f"Tokenizing {text.name}")
        try:
            tokens = _write([text], encoder, journal, prefix, say)
        except UserError:
            if tokens := _stored(prefix):  # Likewise, on a file system with no locks.
                return tokens
            raise
        seal(tokens.files)
    return tokens


def tokenize(
    texts: Sequence[Text], tokenizer: Tokenizer, prefix: Path, say: Say, append_eod: bool
) -> TokenFile:
    encoder = Encoder.of(tokenizer, append_eod)
    fetched = [text.fetched(say) for text in texts]
    with open_journal(prefix, prefix.name, tokenizer.vocab_size, say) as journal:
        return _write(fetched, encoder, journal, prefix, say)


def _write(
    texts: Sequence[Text], encoder: Encoder, journal: Journal, prefix: Path, say: Say
) -> TokenFile:
    if was_interrupted := not journal.is_empty:
        say("  Checking the tokens of an interrupted attempt against the text")
    journal.load(_digest([FORMAT_VERSION, encoder.tokenizer.fingerprint(), encoder.ending]))
    chunks = _remaining(texts, journal, say)
    first = [*islice(chunks, 1)]
    if journal.token_count:
        say(f"  Going on where it stopped, after {journal.token_count:,} tokens")
    elif was_interrupted:
        say("  Starting again: they are damaged, or the text or the tokenizer has changed")
    try:
        _encode_all(chain(first, chunks), encoder, journal, say)
        pieces = iter(journal.pieces_by_file())
        for text in texts:
            if not sum(islice(pieces, len(text.files) or 1)):
                raise documents.no_text(text)
        count = journal.publish()
    except BaseException:
        if journal.token_count:
            say(f"  The next attempt goes on from here, after {journal.token_count:,} tokens")
        raise
    say(f"  documents: {count:,}, tokens: {journal.token_count:,}")
    return TokenFile(prefix)


def _remaining(texts: Sequence[Text], journal: Journal, say: Say) -> Iterator[Chunk | Encoded]:
    """The chunks and the ends of files, from the first that the journal does not hold."""
    is_skipping = True

    def is_done(chunk: Chunk | Encoded) -> bool:
        nonlocal is_skipping
        is_skipping = is_skipping and journal.skip_chunk(
            chunk if isinstance(chunk, Encoded) else Encoded(chunk_digest(chunk))
        )
        return is_skipping

    for text in texts:
        for path in text.files or [None]:
            identity = [path.name, *_file_identity(path)] if path else [sys.version]
            end = Encoded(_digest([text.key, *identity]), ends_file=True)
            if not (is_skipping and journal.skip_file(end.source)):
                chunks = documents.chunks(text, path, lambda finding: say(finding.message))
                yield from dropwhile(is_done, chain[Chunk | Encoded](chunks, [end]))


def _encode_all(
    chunks: Iterable[Chunk | Encoded], encoder: Encoder, journal: Journal, say: Say
) -> None:
    """After a bad record, the text is only searched for more of them."""
    problems: list[Finding] = []
    tasks = (Task(group, only_check=bool(problems)) for group in _groups(chunks))
    reported = time.monotonic()
    with closing(_on_all_cores(encoder, tasks)) as results:
        for done, found in results:
            for chunk in () if problems else done:
                journal.add(chunk)
            problems += found
            if len(problems) >= MOST_PROBLEMS or any(p.code == "tokenizer" for p in found):
                break
            if time.monotonic() - reported > _REPORT_SECONDS:
                searching = f"  {problems[0].message} Looking for more problems" if problems else ""
                say(searching or f"  {journal.token_count:,} tokens so far")
                reported = time.monotonic()
    if problems:
        raise documents.refusal(problems)


def _groups(chunks: Iterable[Chunk | Encoded]) -> Iterator[list[Chunk | Encoded]]:
    """Small files share a task."""
    group, chars = [], 0
    for chunk in chunks:
        group.append(chunk)
        chars += 0 if isinstance(chunk, Encoded) else documents.char_count(chunk)
        if chars >= CHUNK_CHARS // 2 or len(group) == _TASK_CHUNKS:
            yield group
            group, chars = [], 0
    yield group


def _on_all_cores(
    encoder: Encoder, tasks: Iterator[Task]
) -> Generator[tuple[list[Encoded], list[Finding]], None, None]:
    first, count = [*islice(tasks, _FEW_TASKS + 1)], _process_count(encoder.tokenizer)
    if count == 1 or len(first) <= _FEW_TASKS:
        return map_in_threads(encoder, chain(first, tasks), min(count, _FEW_THREADS))
    return map_in_processes(encoder, chain(first, tasks), count)


def _process_count(tokenizer: Tokenizer) -> int:
    # Not TOKENIZERS_PARALLELISM or OMP_NUM_THREADS: those are set for the sake of training.
    asked = os.environ.get("RAYON_NUM_THREADS", "")
    fitting = usable_memory() // 2 // (_PROCESS_BYTES + _BYTES_PER_TOKEN * tokenizer.vocab_size)
    return max(1, min(usable_cores(), fitting, (asked.isdecimal() and int(asked)) or fitting))


def _stored(prefix: Path) -> TokenFile | None:
    with suppress(UserError):  # Absent or damaged: make it again.
        tokens = TokenFile(prefix)
        intact = is_intact(tokens.files)
        if intact is None and not _has_a_hole(tokens):  # The first release sealed no entry.
            seal(tokens.files)
            return tokens
        if intact:
            return tokens
    return None


def _has_a_hole(file: TokenFile) -> bool:
    """Whether a whole block of the disk reads as zeros, which no text gives."""
    size = min(4096 // file.tokens.itemsize, len(file.tokens))
    blocks = file.tokens[: len(file.tokens) // size * size].reshape(-1, size)
    return not blocks.max(axis=1).all()


def _identity(text: Text, tokenizer: Tokenizer) -> list[object]:
    identity: list[object] = [tokenizer.fingerprint(), text.key]
    if not text.files:  # The built-in text, which changes with the version of Python.
        identity += [piece.text for piece in text.pieces(lambda finding: None)]
    return [*identity, *map(_file_identity, text.files)]


def _file_identity(path: Path) -> tuple[str, int, int, int]:
    try:
        return file_identity(path)
    except OSError as error:
        raise unreadable(error) from None


def _digest(values: list[object]) -> bytes:
    return hashlib.sha256(json.dumps(values).encode()).digest()
