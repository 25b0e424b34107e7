"""Users' files as text: gzip, byte-order marks, UTF-16, Windows-1252 and CRLF, in a stream."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from toolkit.findings import Finding, UserError

Notify = Callable[[Finding], None]

_BLOCK_BYTES = 1 << 20
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh91AY": "bzip2",
}
_UTF8_CHARACTER = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"
)
_CONVERT = "Save it as UTF-8, for example with: iconv -f ITS_ENCODING -t utf-8"


def read_blocks(path: Path, notify: Notify) -> Iterator[str]:
    """The file's text, a block at a time, with every line ending as `\\n`."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder: codecs.IncrementalDecoder | None = None
    line = 1
    for index, block in enumerate(_read_bytes(path)):
        if index == 0 and (declared := _declared_encoding(path, block)):
            decoder = codecs.getincrementaldecoder(declared)()
        # ASCII reads the same in both candidates, so the choice waits for the first other byte.
        if decoder is None and not block.isascii():
            decoder = codecs.getincrementaldecoder(_guess_encoding(path, block, notify))()
        try:
            text = decoder.decode(block, final=not block) if decoder else block.decode("ascii")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            encoding = "Windows-1252" if error.encoding == "charmap" else error.encoding.upper()
            raise UserError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not {encoding}.",
                _CONVERT,
                code="encoding",
            ) from None
        text = newlines.decode(text, final=not block)
        if "\0" in text:
            line += text[: text.index("\0")].count("\n")
            raise UserError(
                f"{path}, line {line}: a NUL byte, so this is not a text file.",
                "Name a text file instead, or remove the NUL bytes.",
                code="encoding",
            )
        line += text.count("\n")
        if text:
            yield text


def split_lines(blocks: Iterable[str], max_chars: int) -> Iterator[tuple[int, str | None]]:
    """Numbered lines, with None for one that is too long.

    Only `\\n` ends a line: U+2028 and its kin are legal inside JSON strings.
    """
    number, pending, chars = 1, list[str](), 0
    for block in blocks:
        *complete, rest = block.split("\n")
        for line in complete:
            yield number, "".join([*pending, line]) if chars + len(line) <= max_chars else None
            number, pending, chars = number + 1, [], 0
        chars += len(rest)
        pending = [*pending, rest] if chars <= max_chars else []
    if chars:
        yield number, "".join(pending) if chars <= max_chars else None


def _read_bytes(path: Path) -> Iterator[bytes]:
    """Blocks of the file, unpacked if it is gzip, and then one empty block."""
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            while block := stream.read(_BLOCK_BYTES):
                # Up to the next ASCII byte, so that a lone accent at the end can be told from the
                # start of a UTF-8 character.
                for _ in range(3):
                    block += stream.read(1) if block[-1] > 0x7F else b""
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{path} is a damaged gzip file ({error}).", "Copy or download it again.", code="gzip"
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}.",
            "Check the path and its permissions.",
            code="unreadable",
        ) from None
    yield b""


def _declared_encoding(path: Path, head: bytes) -> str | None:
    for magic, kind in _ARCHIVES.items():
        if head.startswith(magic):
            raise UserError(
                f"{path} is a {kind} archive.",
                "Unpack it, or compress it with gzip.",
                code="format",
            )
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: Latin text has a zero in every other byte.
    even, odd = head[0:4096:2], head[1:4096:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.6 * len(zeros) and _is_printable(letters):
            return encoding
    return None


def _is_printable(letters: bytes) -> bool:
    return sum(32 <= byte < 127 or byte in b"\t\r\n" for byte in letters) > 0.85 * len(letters)


def _guess_encoding(path: Path, block: bytes, notify: Notify) -> str:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(block)
    except UnicodeDecodeError:
        # Western text has lone accents among ASCII letters. Runs of high bytes are another script,
        # and well-formed UTF-8 beside bad bytes is damage; guessing would misread either one.
        runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", block)]
        in_words = len(re.findall(rb"(?<=[A-Za-z])[\xc0-\xff]{2}(?![\x80-\xff])", block))  # Größe
        lone = runs.count(1) + in_words >= 0.7 * len(runs)
        if lone and len(_UTF8_CHARACTER.findall(block)) <= 0.02 * len(runs) and 0 not in block:
            message = f"{path} is not UTF-8, and is read as Windows-1252."
            notify(Finding("warning", "encoding", message, "If that is wrong, save it as UTF-8."))
            return "cp1252"
    return "utf-8"
