"""A token file in the making, with a journal from which interrupted tokenizing goes on.

Two hidden files lie beside the output. One holds the tokens, and becomes the .bin. The other is the
journal: a header, and then a record for each chunk of text and for the end of each input file.
A record is a checksum, a `_RECORD`, each piece's token count (int32), and whether each piece ends
a document (one byte). Its checksum covers all the records before it too.

Nothing is synced before the end, since the checksums show what a crash has lost.
"""

import fcntl
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolkit.data import indexed
from toolkit.support.findings import UserError

FORMAT_VERSION = 1
_HEADER = struct.Struct("<8sI32s")  # Magic, version, a digest of the tokenizer and its options.
_CHECKSUM = struct.Struct("<I")
_RECORD = struct.Struct("<32s?II")  # `source`, `ends_file`, pieces, the checksum of the tokens.
_READERS, _RECORDS_PER_READER = 16, 16


class Encoded(NamedTuple):
    """The tokens of one chunk of text, or the end of a file."""

    source: bytes  # A SHA-256 of the chunk, or of the file's identity.
    ends_file: bool = False
    tokens: bytes = b""
    lengths: bytes = b""
    ends_document: bytes = b""


class _Record(NamedTuple):
    source: bytes
    ends_file: bool
    checksum: int
    tokens_checksum: int
    pieces: int  # The total up to and including this record.
    size: int  # Likewise, in bytes of tokens.


class Journal:
    """Go through the text with `skip_file` and `skip_chunk` until one is refused, then `add`."""

    def __init__(self, prefix: Path, vocab_size: int, tokens: "_File", journal: "_File") -> None:
        self._prefix, self._vocab_size = prefix, vocab_size
        self._tokens, self._journal = tokens, journal
        self._itemsize = indexed.token_type(vocab_size).itemsize
        self._records = [_Record(b"", False, 0, 0, 0, 0)]  # The first stands for the header.
        self._at = 0  # The last record that is known to match the text.
        self._lengths, self._ends = bytearray(), bytearray()

    @property
    def token_count(self) -> int:
        return self._records[self._at].size // self._itemsize

    @property
    def is_empty(self) -> bool:
        return not self._tokens.size()

    def load(self, options: bytes) -> None:
        """Take over the intact records that were written with these `options`, a SHA-256."""
        header = _HEADER.pack(b"TKJOURNL", FORMAT_VERSION, options)
        self._records[0] = self._records[0]._replace(checksum=zlib.crc32(header))
        with indexed.writing(self._prefix):
            if self._journal.read(0, len(header)) == header:
                while self._load_record():
                    pass
                del self._records[self._intact_records() :]
            else:
                self._journal.write(0, header)

    def skip_file(self, source: bytes) -> bool:
        """Whether the next records hold the whole of the file with this identity."""
        ahead = range(self._at + 1, len(self._records))
        end = next((at for at in ahead if self._records[at].ends_file), None)
        if end is None or self._records[end].source != source:
            return False
        self._at = end
        return True

    def skip_chunk(self, chunk: Encoded) -> bool:
        """Whether the next record has this chunk's `source`, or like it is the end of a file."""
        if self._at + 1 == len(self._records):
            return False
        record = self._records[self._at + 1]
        is_same = record.ends_file if chunk.ends_file else record.source == chunk.source
        self._at += is_same
        return is_same

    def add(self, chunk: Encoded) -> None:
        self._drop_unmatched()
        fields = chunk.source, chunk.ends_file, len(chunk.ends_document), zlib.crc32(chunk.tokens)
        body = _RECORD.pack(*fields) + chunk.lengths + chunk.ends_document
        last = self._records[-1]
        with indexed.writing(self._prefix):
            self._tokens.write(last.size, chunk.tokens)
            self._journal.write(self._end(), _CHECKSUM.pack(zlib.crc32(body, last.checksum)) + body)
        self._remember(body)
        self._at += 1

    def pieces_by_file(self) -> list[int]:
        totals = [record.pieces for record in self._records[: self._at + 1] if record.ends_file]
        return np.diff([0, *totals]).tolist()

    def publish(self) -> int:
        """Put the .bin and the .idx in place. Returns the number of documents."""
        self._drop_unmatched()
        lengths = np.frombuffer(self._lengths, "<i4")
        ends = np.cumsum(lengths > 0)[np.frombuffer(self._ends, bool)]
        boundaries = np.append(0, ends[np.diff(ends, prepend=0) > 0])
        target = Path(f"{self._prefix}.bin")
        changed = UserError(
            f"{self._tokens.path} was changed or removed while it was being written.",
            "Run the command again, with no other process writing to the same place.",
            code="unwritable",
        )
        with indexed.writing(self._prefix):
            # Where locks do not hold, another process may be writing to this file. With the same
            # text, it writes the same bytes at the same offsets, and either may rename the file.
            if self._intact_records() < len(self._records):
                raise changed
            os.ftruncate(self._tokens.descriptor, self._records[-1].size)
            os.fsync(self._tokens.descriptor)
            index = indexed.index_blocks(self._vocab_size, lengths[lengths > 0], boundaries)
            with indexed.replacing_index(self._prefix, index):
                if self._tokens.is_at(self._tokens.path):
                    with suppress(FileNotFoundError):
                        self._tokens.path.replace(target)
                if not self._tokens.is_at(target):
                    raise changed
        self._journal.remove()
        return len(boundaries) - 1

    def _end(self) -> int:
        """Where the next record goes in the journal."""
        fixed = (_CHECKSUM.size + _RECORD.size) * (len(self._records) - 1)
        return _HEADER.size + fixed + 5 * self._records[-1].pieces

    def _load_record(self) -> bool:
        start = self._end()
        head = self._journal.read(start, _CHECKSUM.size + _RECORD.size)
        if len(head) < _CHECKSUM.size + _RECORD.size:
            return False
        size = _RECORD.size + 5 * _RECORD.unpack_from(head, _CHECKSUM.size)[2]
        body = self._journal.read(start + _CHECKSUM.size, min(size, self._journal.size()))
        if _CHECKSUM.unpack_from(head)[0] != zlib.crc32(body, self._records[-1].checksum):
            return False
        self._remember(body)
        return True

    def _remember(self, body: bytes) -> None:
        source, ends_file, pieces, tokens_checksum = _RECORD.unpack_from(body)
        lengths, last = body[_RECORD.size :][: 4 * pieces], self._records[-1]
        del self._lengths[4 * last.pieces :], self._ends[last.pieces :]
        self._lengths += lengths
        self._ends += body[_RECORD.size + 4 * pieces :]
        size = last.size + int(np.frombuffer(lengths, "<i4").sum()) * self._itemsize
        checksum = zlib.crc32(body, last.checksum)
        self._records.append(
            _Record(source, ends_file, checksum, tokens_checksum, last.pieces + pieces, size)
        )

    def _drop_unmatched(self) -> None:
        pieces = self._records[self._at].pieces
        del self._records[self._at + 1 :], self._lengths[4 * pieces :], self._ends[pieces:]

    def _intact_records(self) -> int:
        """How many records come before the first whose tokens are damaged or missing."""

        def is_intact(at: int) -> bool:
            start, record = self._records[at - 1].size, self._records[at]
            tokens = self._tokens.read(start, record.size - start)
            return zlib.crc32(tokens) == record.tokens_checksum

        rest, step = range(1, len(self._records)), _RECORDS_PER_READER
        with ThreadPoolExecutor(_READERS) as pool:
            checked = pool.map(
                lambda at: [*map(is_intact, rest[at : at + step])], range(0, len(rest), step)
            )
            return 1 + sum(takewhile(bool, chain.from_iterable(checked)))


@contextmanager
def open_journal(
    prefix: Path, name: str, vocab_size: int, say: Callable[[str], None]
) -> Iterator[Journal]:
    """The journal called `name` beside `prefix`, as soon as no other process is using it."""
    stem = f".{name}.{os.getuid()}"  # Another user's files may not be writable.
    with ExitStack() as stack:
        with indexed.writing(prefix):
            prefix.parent.mkdir(parents=True, exist_ok=True)
            while True:  # Whoever held the lock may have removed the file.
                log = _File(prefix.with_name(f"{stem}.journal.partial"), stack)
                log.lock(lambda: say("Waiting for another process that is making the same tokens"))
                if log.is_at(log.path):
                    break
            tokens = _File(prefix.with_name(f"{stem}.tokens.partial"), stack)
        try:
            yield Journal(prefix, vocab_size, tokens, log)
        finally:
            with suppress(OSError):
                if not tokens.size():
                    tokens.remove()
                    log.remove()


class _File:
    """A file that is read and written at given offsets, and is open until `stack` closes."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        stack.callback(os.close, self.descriptor)

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, start)

    def write(self, start: int, content: bytes) -> None:
        done = 0
        while done < len(content):
            done += os.pwrite(self.descriptor, content[done:], start + done)

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def lock(self, before_waiting: Callable[[], None]) -> None:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            before_waiting()
            fcntl.flock(self.descriptor, fcntl.LOCK_EX)
        except OSError:
            pass  # A file system with no locks. See `Journal.publish`.

    def is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(self.descriptor), path.stat())
        except OSError:
            return False

    def remove(self) -> None:
        if self.is_at(self.path):
            self.path.unlink(missing_ok=True)
