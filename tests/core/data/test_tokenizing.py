import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow
import pytest
import tokenizers
from pyarrow import parquet

from tests.support import thorough, toolkit, wait_until
from toolkit import UserError
from toolkit.data import Text, Tokenizer, cached_tokens, documents, journal, tokenizing
from toolkit.data.indexed import write_tokens
from toolkit.data.tokenizing import tokenize
from toolkit.support import decoding

TEXTS = [f"Statement {number}, é. " * (number % 7) for number in range(600)]
GOING_ON = "Going on where it stopped"


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train([Text.find("builtin:python-reference")], 300)


@pytest.fixture(autouse=True)
def _corpus_in_small_chunks(monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(documents, "CHUNK_CHARS", 1000)
    monkeypatch.setattr(tokenizing, "CHUNK_CHARS", 1000)
    monkeypatch.setattr(tokenizing, "_FEW_TASKS", 9999)
    Path("data").mkdir()
    Path("data/a.jsonl").write_text(jsonl(TEXTS[:200]))
    Path("data/b.jsonl").write_text(jsonl(TEXTS[200:]))


@pytest.fixture
def processes(monkeypatch):
    """Two processes for any input. Gives a function that lists those that are alive."""
    monkeypatch.setattr(tokenizing, "_FEW_TASKS", 0)
    monkeypatch.setattr(tokenizing, "_process_count", lambda tokenizer: 2)
    before = {*psutil.Process().children()}
    return lambda: [*{*psutil.Process().children()} - before]


def content(prefix):
    return [Path(f"{prefix}{end}").read_bytes() for end in (".bin", ".idx")]


def expected(tokenizer, ending=(1,)):
    """One piece after another, with no chunks and no journal."""
    with write_tokens(Path("expected"), tokenizer.vocab_size) as writer:
        for text, first, last in Text.find("data").pieces(print):
            ids = tokenizer.prefix * first + tokenizer.encode([text])[0] + [*ending] * last
            writer.add(ids, last)
    return content("expected")


def run(tokenizer):
    """Checks the result, and returns what was said."""
    said = []
    tokens = cached_tokens(Text.find("data"), tokenizer, said.append, "cache")
    assert content(tokens.prefix) == expected(tokenizer)
    return "\n".join(said)


def partial(kind=""):
    return [*Path().rglob(f".*{kind}.partial")]


def before_adding(patch, number, action):
    add, calls = journal.Journal.add, threading.local()

    def counted(self, chunk):
        calls.count = getattr(calls, "count", 0) + 1
        if calls.count == number:
            action()
        add(self, chunk)

    patch.setattr(journal.Journal, "add", counted)


def interrupt(work):
    """Ctrl+C in the middle of the second file."""
    with pytest.MonkeyPatch.context() as patch:
        before_adding(patch, 30, lambda: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            work()


def test_processes_give_the_bytes_of_one_piece_after_another_in_any_format(tokenizer, processes):
    Path("data/c.txt").write_text("\n".join(TEXTS * 9))  # One document in two pieces.
    Path("data/d.json").write_text(json.dumps([{"text": text} for text in TEXTS], indent=1))
    Path("data/e.txt").write_text("\n")
    Path("data/f.jsonl").write_text(jsonl(["Longer than a chunk. " * 200, "No line end"]).strip())
    parquet.write_table(pyarrow.table({"text": TEXTS}), "data/g.parquet")
    assert "documents: 1,545," in run(tokenizer)
    assert (processes(), partial()) == ([], [])


def test_a_small_input_starts_no_process(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizing, "_FEW_TASKS", 16)
    monkeypatch.delattr(subprocess, "Popen")
    Path("data/b.jsonl").unlink()
    run(tokenizer)


@pytest.mark.parametrize(
    ("rayon", "gib", "count"), [("", 256, 64), ("0", 256, 64), ("8", 256, 8), ("", 4, 10)]
)
def test_only_rayon_and_memory_keep_cores_unused(tokenizer, monkeypatch, rayon, gib, count):
    monkeypatch.setattr(tokenizing, "usable_cores", lambda: 64)
    monkeypatch.setattr(tokenizing, "usable_memory", lambda: gib << 30)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("RAYON_NUM_THREADS", rayon)
    assert tokenizing._process_count(tokenizer) == count


def test_going_on_reads_no_finished_file_and_encodes_only_the_rest(tokenizer, monkeypatch):
    interrupt(lambda: run(tokenizer))
    assert [*Path("cache").rglob("*_text_document*")] == []
    whole, said, read, encoded = expected(tokenizer), [], [], []
    blocks, encode = documents.read_blocks, tokenizer.encode
    monkeypatch.setattr(documents, "read_blocks", lambda p, n: read.append(p.name) or blocks(p, n))
    monkeypatch.setattr(tokenizer, "encode", lambda t: encoded.extend(t := [*t]) or encode(t))
    assert (
        content(cached_tokens(Text.find("data"), tokenizer, said.append, "cache").prefix) == whole
    )
    assert GOING_ON in "".join(said)
    assert (read, partial()) == (["b.jsonl"], [])
    assert TEXTS[302] not in encoded
    assert TEXTS[-4] in encoded


@pytest.mark.parametrize("kind", ["tokens", "journal"])
@pytest.mark.parametrize(
    ("damage", "goes_on"),
    [
        (lambda data: data[:-700], True),
        (lambda data: data[:-700] + b"\xff" * 70 + data[-630:], True),
        (lambda data: data + b"\xff" * 99_999, True),
        (lambda data: data[:8] + b"\x63" + data[9:], False),  # In the journal, its format version.
        (lambda data: bytes(len(data)), False),
    ],
)
def test_only_the_tokens_before_any_damage_are_kept(tokenizer, kind, damage, goes_on):
    interrupt(lambda: run(tokenizer))
    (path,) = partial(kind)
    path.write_bytes(damage(path.read_bytes()))
    assert (GOING_ON if goes_on else "Starting again") in run(tokenizer)


@pytest.mark.parametrize("texts", [[*TEXTS[:199], TEXTS[199].upper()], TEXTS[:99], TEXTS])
def test_only_the_tokens_before_a_change_of_the_text_are_kept(tokenizer, texts):
    interrupt(lambda: run(tokenizer))
    Path("data/a.jsonl").write_text(jsonl(texts))
    assert GOING_ON in run(tokenizer)


def test_the_tokens_of_a_file_that_is_gone_are_dropped(tokenizer):
    interrupt(lambda: tokenize([Text.find("data")], tokenizer, Path("p"), print, True))
    Path("data/b.jsonl").unlink()
    tokenize([Text.find("data")], tokenizer, Path("p"), print, True)
    assert content("p") == expected(tokenizer)


@pytest.mark.parametrize("append_eod", [True, False], ids=["tokenizer", "ending"])
def test_nothing_is_kept_for_another_tokenizer_or_ending(tokenizer, append_eod):
    interrupt(lambda: tokenize([Text.find("data")], tokenizer, Path("p"), print, True))
    other, said = Tokenizer.train([Text.find("data")], 280) if append_eod else tokenizer, []
    tokenize([Text.find("data")], other, Path("p"), said.append, append_eod)
    assert content("p") == expected(other, [1] * append_eod)
    assert "Starting again" in "".join(said)


def test_it_goes_on_once_the_bad_records_are_corrected(tokenizer):
    Path("data/a.jsonl").write_text(jsonl(TEXTS[:150]) + "oops\n" + jsonl(TEXTS[150:]) + "[]\n")
    with pytest.raises(UserError, match=r"line 151: not valid JSON.*\n.*line 602: \[\] is not"):
        run(tokenizer)
    Path("data/a.jsonl").write_text(jsonl(TEXTS))
    assert GOING_ON in run(tokenizer)


def test_a_line_that_is_too_long_is_named_and_hides_no_other(monkeypatch):
    monkeypatch.setattr(documents, "_MAX_RECORD_CHARS", 1500)
    Path("data/a.jsonl").write_text(jsonl(["fine", "long" * 2000, "fine", None]))
    with pytest.raises(UserError, match=r"line 2: the record is over 1,500.*\n.*line 4: "):
        [*Text.find("data").pieces(print)]


def test_it_goes_on_once_a_full_disk_has_room(tokenizer, monkeypatch):
    def pwrite(descriptor, data, start, real=os.pwrite):
        if start >= 20_001:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data[: 20_001 - start], start)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        with pytest.raises(UserError, match=r"Cannot write .*No space left"):
            run(tokenizer)
    assert GOING_ON in run(tokenizer)


def test_an_input_with_no_text_is_refused_and_leaves_nothing(tokenizer):
    Path("blank.txt").write_text("\n")
    with pytest.raises(UserError, match=r"blank\.txt holds no text"):
        cached_tokens(Text.find("blank.txt"), tokenizer, print, "cache")
    assert partial() == []


def test_text_that_the_tokenizer_cannot_encode_is_one_clear_error():
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}))
    poor = Tokenizer({"tokenizer.json": model.to_str(), "tokenizer_config.json": "{}"})
    with pytest.raises(UserError, match=r"^The tokenizer cannot encode the text: .*$"):
        tokenize([Text.find("data")], poor, Path("p"), print, False)


@pytest.mark.parametrize("has_locks", [True, False])
def test_two_that_tokenize_into_one_cache_both_get_the_tokens(tokenizer, monkeypatch, has_locks):
    said, barrier = [], threading.Barrier(2, timeout=60)

    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def tokens(_):
        return content(cached_tokens(Text.find("data"), tokenizer, said.append, "cache").prefix)

    if has_locks:
        before_adding(monkeypatch, 30, lambda: wait_until(lambda: "Waiting" in "".join(said)))
    else:
        monkeypatch.setattr(fcntl, "flock", no_locks)
        before_adding(monkeypatch, 10, barrier.wait)
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(tokens, range(2))] == [expected(tokenizer)] * 2
    assert (said.count("Tokenizing data"), partial()) == (1 if has_locks else 2, [])


def test_tokens_that_change_on_disk_meanwhile_are_not_published(tokenizer, monkeypatch):
    with monkeypatch.context() as patch:
        before_adding(patch, 30, lambda: os.truncate(partial("tokens")[0], 9000))
        with pytest.raises(UserError, match="changed or removed while"):
            run(tokenizer)
    assert GOING_ON in run(tokenizer)


def test_a_killed_process_is_a_clear_error_and_the_others_end(tokenizer, processes, monkeypatch):
    before_adding(monkeypatch, 5, lambda: processes()[0].kill())
    with pytest.raises(UserError, match="A tokenizing process was killed by signal 9"):
        run(tokenizer)
    assert processes() == []


# `toolkit` with small chunks and two processes. With STALL, it waits after the 30th chunk.
COMMAND = """
import itertools, os, pathlib, time
from toolkit.cli.app import main
from toolkit.data import Tokenizer, journal, tokenizing
from toolkit.support import decoding

decoding._BLOCK_BYTES = tokenizing.CHUNK_CHARS = 1000
Tokenizer.load = lambda name: Tokenizer.read(pathlib.Path(name))
tokenizing._process_count = lambda tokenizer: 2 if "STALL" in os.environ else 1
add, calls = journal.Journal.add, itertools.count()

def stalling(self, chunk):
    if next(calls) == 30 and "STALL" in os.environ:
        pathlib.Path("stalled").touch()
        time.sleep(120)
    add(self, chunk)

journal.Journal.add = stalling
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, *thorough(signal.SIGINT, signal.SIGTERM)])
def test_preprocess_leaves_no_process_at_a_signal_and_goes_on(tokenizer, number):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    tokenizer.save(Path("tokenizer"))
    command = [sys.executable, "-P", "-c", COMMAND, "data", "preprocess", "data"]
    command += ["--tokenizer", "tokenizer", "--output-prefix", "p"]
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"STALL": "1"}, "process_group": 0}
    with subprocess.Popen(command, **options) as driver:
        wait_until(lambda: Path("stalled").exists() or driver.poll() is not None)
        workers = psutil.Process(driver.pid).children()
        os.killpg(driver.pid, number)
        assert b"Traceback" not in driver.communicate()[1]
    assert len(workers) == 2
    wait_until(lambda: all(map(is_gone, workers)))
    assert [*Path().glob("p_*")] == []
    assert GOING_ON in toolkit(command=command).output
    assert (content("p_text_document"), partial()) == (expected(tokenizer, []), [])
