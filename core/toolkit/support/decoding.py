"""Users' files as text: gzip, zstd, UTF-16, Windows-1252 and CRLF, in a stream."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from toolkit.support.findings import Finding, UserError, unreadable

Notify = Callable[[Finding], None]

_BLOCK_BYTES = 1 << 20
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"\xfd7zXZ": "xz",
    b"BZh91AY": "bzip2",
}
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # pzstd starts with the second.
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")
_CONVERT = "Save it as UTF-8, for example with: iconv -f ITS_ENCODING -t utf-8"


def read_blocks(path: Path, notify: Notify) -> Iterator[str]:
    """The file's text, a block at a time, with every line ending as `\\n`."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder: codecs.IncrementalDecoder = codecs.getincrementaldecoder("utf-8-sig")()
    line, undecided = 1, True
    stray: UserError | None = None  # While it is read as Windows-1252: why it is not UTF-8.
    accents = 0
    for block in _read_bytes(path):
        # ASCII reads the same in UTF-8 and Windows-1252, so the choice waits for another byte.
        if undecided and (0 in block or not block.isascii()):
            undecided = False
            if encoding := _other_encoding(path, block, notify):
                decoder = codecs.getincrementaldecoder(encoding)()
            if encoding == "cp1252":
                try:
                    block.decode()
                except UnicodeDecodeError as error:
                    stray = _undecodable(path, line, error)
        if stray:  # UTF-8 further on shows that the guess was wrong.
            runs = len(_NOT_ASCII.findall(block))
            accents += runs
            if _well_formed(block) > max(runs / 2, accents / 50):
                raise stray
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            raise _undecodable(path, line, error) from None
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


def read_text(path: Path, max_chars: int, notify: Notify = lambda _: None) -> str:
    """A small file's text, in any encoding that data files may have, with `\\n` ending each line.

    Raises `UserError` if it cannot be read, or is longer. `notify` is told of a guessed encoding.
    """
    text = ""
    for block in read_blocks(path, notify):
        text += block
        if len(text) > max_chars:
            message = f"{path} has over {max_chars:,} characters."
            raise UserError(message, "Check that this is the right file.", code="format")
    return text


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


def _undecodable(path: Path, line: int, error: UnicodeDecodeError) -> UserError:
    line += error.object[: error.start].count(b"\n")
    encoding = "Windows-1252" if error.encoding == "charmap" else error.encoding.upper()
    message = f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not {encoding}."
    return UserError(message, _CONVERT, code="encoding")


def _well_formed(block: bytes) -> int:
    """The count of UTF-8 characters that are not ASCII."""
    return len(block.decode(errors="ignore")) - len(block.decode("ascii", "ignore"))


def _open_zstd(raw: io.BufferedReader) -> tuple[Any, type[Exception]]:
    """The stream, and the error that it raises. A MindSpore worker's Python may lack the module."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    window = zstd.DecompressionParameter.window_log_max  # By default, --long=31 is refused.
    return zstd.ZstdFile(raw, options={window: window.bounds()[1]}), zstd.ZstdError


def _read_bytes(path: Path) -> Iterator[bytes]:
    """Blocks of the file, unpacked if it is gzip or zstd, and then one empty block."""
    packing, code = "gzip", "gzip"
    damage: type[Exception] = gzip.BadGzipFile
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if _ZSTD.match(raw.peek(4)):
                (stream, damage), packing, code = _open_zstd(raw), "zstd", "format"
            head = stream.peek(8)
            if kind := next((k for magic, k in _ARCHIVES.items() if head.startswith(magic)), None):
                fix = "Unpack it, or compress it with gzip."
                raise UserError(f"{path} is a {kind} archive.", fix, code="format")
            while block := stream.read(_BLOCK_BYTES):
                # Extend the block past a multi-byte character, for encoding detection.
                for _ in range(8):
                    block += b"" if block[-2:].isascii() else stream.read(4)
                yield block
    except (EOFError, zlib.error, damage) as error:
        message = f"{path} is a damaged {packing} file ({error})."
        raise UserError(message, "Copy or download it again.", code=code) from None
    except OSError as error:
        error.filename = path
        raise unreadable(error) from None
    yield b""


def _other_encoding(path: Path, block: bytes, notify: Notify) -> str | None:
    """Detect the encoding. None for UTF-8, or if none fits: UTF-8 then reports the bad line."""
    if block.count(0) > len(block) // 4 or block[:2] in (codecs.BOM_LE, codecs.BOM_BE):
        from charset_normalizer import from_bytes

        match = from_bytes(block, cp_isolation=_WIDE).best()
        return match.encoding if match else None
    # That library is not asked about Windows-1252. It takes damaged UTF-8 and short Chinese values
    # for it, and refuses Finnish and price lists. Western text has lone accents among ASCII.
    runs = [len(run) for run in _NOT_ASCII.findall(block)]
    in_words = len(re.findall(rb"(?<=[A-Za-z])[\xc0-\xff]{2}(?![\x80-\xff])", block))  # Größe
    is_western = runs.count(1) + in_words >= 0.7 * len(runs)
    if 0 in block or _well_formed(block) > len(runs) / 50 or not is_western:
        return None
    message = f"{path} is not UTF-8, and is read as Windows-1252."
    notify(Finding("warning", "encoding", message, "If that is wrong, save it as UTF-8."))
    return "cp1252"
