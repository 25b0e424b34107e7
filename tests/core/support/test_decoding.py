import gzip
from pathlib import Path

import pyarrow
import pytest

from toolkit import UserError
from toolkit.support.decoding import read_blocks, split_lines

TEXT = "Café déjà vu, naïve “quotes”\nand a second line\n"


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def read(data):
    Path("file").write_bytes(data)
    notes = []
    return "".join(read_blocks(Path("file"), notes.append)), notes


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline, pack):
    text, notes = read(pack(TEXT.replace("\n", newline).encode(encoding)))
    assert text == TEXT
    assert len(notes) == (encoding == "cp1252")  # A guess is never silent.


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("lead", [2**20 - 1, 2**20 + 5])
def test_the_first_accent_may_straddle_a_block_or_come_late(encoding, lead):
    text = "a" * lead + "é and so on\n"
    assert read(text.encode(encoding))[0] == text


@pytest.mark.parametrize("text", ['{"q":"½ of €4","a":"€2"}\n', "Ã©tÃ© ░▒▓\n", "中\n"])
def test_valid_utf_8_is_never_taken_for_another_encoding(text):
    assert read(text.encode()) == (text, [])


@pytest.mark.parametrize("line", ["a1,€1", "5°C,±5µm", "Hyvää päivää, älä määrää"])
def test_windows_1252_may_be_dense_with_symbols_and_accents(line):
    assert read(f"{line}\n".encode("cp1252") * 40)[0] == f"{line}\n" * 40


def test_a_character_of_utf_16_may_straddle_a_block():
    text = "a line\n" * 74898 + "🙂 and so on\n"
    assert text.encode("utf-16").index("🙂".encode("utf-16-le")) == 2**20 - 2
    assert read(text.encode("utf-16"))[0] == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"fine\n" + "пишущий".encode("cp1251"), "line 2: byte 0xef is not UTF-8"),
        ("é\né\n".encode() + b"bad \xff here", "line 3: byte 0xff is not UTF-8"),
        (b"one\ntwo\0three", "line 2: a NUL byte"),
        (b"plain text\n" * 300 + "Zürich\n".encode() + b"caf\xe9\n", "line 302: byte 0xe9"),
        (b"\xef\xbb\xbfplain text\ncaf\xe9\n", "line 2: byte 0xe9"),
        ('{"a": "こんにちは", "b": "元気です"}\n'.encode("shift_jis"), "line 1: byte 0x82"),
        ('{"q": "Translate", "a": "你好世界"}\n'.encode("gbk") * 30, "line 1: byte 0x"),
        (b"one\ntwo\0three!", "line 2: a NUL byte"),
        (("Größe und Text.\n" * 3000).encode() + b"\xff", "line 3001: byte 0xff is not UTF-8"),
        (gzip.compress(b"text " * 999, mtime=0)[:-9], "damaged gzip"),
        (zstd(bytes(range(1, 128)) * 99)[:-9], "damaged zstd"),
        (b"PK\x03\x04rest", "zip archive"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        read(data)


def test_a_stray_byte_is_an_error_even_if_utf_8_first_appears_a_block_later():
    data = b"one\ncaf\xe9\n" + b"plain\n" * 2**18 + "Größe\n".encode()
    with pytest.raises(UserError, match="line 2: byte 0xe9 is not UTF-8"):
        read(data)
    text = "café\n" * 99 + "plain\n" * 2**18 + "„groß“\n"  # ß“ is well-formed UTF-8 too.
    assert read(text.encode("cp1252"))[0] == text


def test_lines_end_at_newlines_only_and_span_blocks():
    lines = list(split_lines(["a\u2028b", "c\n\nd", "e"], max_chars=9))
    assert lines == [(1, "a\u2028bc"), (2, ""), (3, "de")]
