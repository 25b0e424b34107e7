"""One pass over one source: check each row and tokenize it, on all cores."""

import hashlib
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from toolkit import Finding, UserError
from toolkit.data import Record
from toolkit_sft.data import preferences, store
from toolkit_sft.data.conversation import BadRow, Conversation, Document
from toolkit_sft.data.encoding import Encoded, Encoder, Sequence
from toolkit_sft.data.layouts import Layouts
from toolkit_sft.data.report import SAME_ANSWERS, FileReport, Problem
from toolkit_sft.data.source import Source

ROWS, LENGTHS, RATINGS = "rows.bin", "lengths.bin", "ratings.bin"
ROW = np.dtype([("prompt", "V12"), ("whole", "V12"), ("sequences", "<i4")])
"""Digests of a row's prompt and of all of it, and how many sequences it has."""
FIELDS = ("prompt_field", "completion_field", "text_field")
_BATCH_CHARS, _BATCH_ROWS = 1 << 17, 512
_FEW_BATCHES, _MOST_PROCESSES = 4, 64


def digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).digest()


@dataclass
class _Batch:
    report: FileReport
    rows: list[tuple[bytes, bytes, int]] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    ratings: list[bool] = field(default_factory=list)
    tokens: bytearray = field(default_factory=bytearray)


@dataclass(frozen=True)
class Scanner:
    """With no `encoder`, each row counts as one sequence, and no tokens are written."""

    layouts: Layouts
    encoder: Encoder | None = None
    is_one_of_several: bool = False
    progress: Callable[[str], None] = lambda _: None

    def scan(self, source: Source, folder: Path) -> FileReport:
        """Writes the source's rows, and its sequences' lengths, ratings and tokens to `folder`."""
        report, notes = FileReport(name=source.name), dict[Finding, None]()
        records = self._records(source, notes.setdefault)
        first = [*islice(records, _BATCH_ROWS if self.is_one_of_several else 0)]
        layouts = self.layouts
        if readable := [record.value for record in first if not record.problem]:
            layouts = layouts.suited_to(readable[0])
        with ExitStack() as stack:
            files = (folder / name for name in (ROWS, LENGTHS, RATINGS, store.TOKENS))
            rows, lengths, ratings, tokens = (stack.enter_context(f.open("wb")) for f in files)
            for batch in _read_all(_Reader(layouts, self.encoder), _batches(chain(first, records))):
                report.add(batch.report)
                rows.write(np.array(batch.rows, ROW).tobytes())
                lengths.write(np.array(batch.lengths, "<i4").tobytes())
                ratings.write(bytes(batch.ratings))
                tokens.write(batch.tokens)
                self.progress(f"{source.name}: {report.rows:,} rows, {report.tokens:,} tokens")
        wholes = np.fromfile(folder / ROWS, ROW)["whole"]
        report.duplicates = len(wholes) - len(np.unique(wholes))
        report.notes = [*notes]
        report.named_fields = [name for name in FIELDS if getattr(layouts, name)]
        return report

    def _records(self, source: Source, note: Callable[[Finding], None]) -> Iterator[Record]:
        try:
            yield from source.records(self.layouts.columns, note)
        except UserError as error:
            name_them = " --prompt-field and --completion-field add others."
            for f in error.findings:
                note(replace(f, fix=f.fix + name_them) if f.code == "header" else f)


@dataclass(frozen=True)
class _Reader:
    layouts: Layouts
    encoder: Encoder | None

    def __call__(self, records: list[Record]) -> _Batch:
        batch = _Batch(FileReport(name=""))
        for record in records:
            try:
                self._take(record, batch)
            except BadRow as bad:
                place: dict[str, Any] = {"path": str(record.path), "unit": record.unit}
                problem = Problem(**place, line=record.line, problem=bad.problem, fix=bad.fix)
                batch.report.problems.append(problem)
        ids, supervised = store.unpack(np.frombuffer(batch.tokens, np.uint32))
        batch.report.supervised_ids = {*np.unique(ids[supervised]).tolist()}
        batch.report.supervised_tokens = int(supervised.sum())
        batch.report.largest_id = int(ids.max(initial=0))
        return batch

    def _take(self, record: Record, batch: _Batch) -> None:
        if record.problem:
            raise BadRow(record.problem, record.fix.rstrip("."))
        if self.layouts.kind != "examples":
            return self._take_preference(preferences.read(self.layouts, record.value), batch)
        row, report = self.layouts.read(record.value), batch.report
        if isinstance(example := row.example, Document):
            if not self._take_text(example, batch):
                report.blank += not example.before
                return
        else:
            self._take_conversation(example, batch)
        if not (isinstance(example, Document) and example.before):
            report.layouts[row.layout] += 1
        report.unread.update(row.unread)
        report.remarks.update(row.remarks)

    def _take_conversation(self, conversation: Conversation, batch: _Batch) -> None:
        said, report = _said(conversation), batch.report
        if self.encoder:
            encoded = self.encoder.encode(conversation)
            self._add(encoded, batch)
        else:
            report.lengths[_characters(conversation)] += 1
            report.example = report.example or _as_text(conversation)
        prompt = digest((conversation.tools, said[:-1]))
        sequences = len(encoded.sequences) if self.encoder else 1
        batch.rows.append((prompt, digest((prompt, said[-1])), sequences))

    def _take_preference(self, row: preferences.Preference, batch: _Batch) -> None:
        report, said = batch.report, [*map(_said, row.answers)]
        is_same = said[1:] == said[:1]
        if self.encoder:
            encoded = self.encoder.encode_answers(row.answers)
            self._add(encoded, batch)
            is_same = encoded.sequences[1:] == encoded.sequences[:1]
        else:
            report.lengths.update(map(_characters, row.answers))
        for at, is_good in enumerate(row.ratings):
            if not (runs := report.example if is_good else report.bad_example):
                encoder, answer = self.encoder, row.answers[at]
                runs += _as_runs(encoded.sequences[at], encoder) if encoder else _as_text(answer)
        start = [m.role == "assistant" and m.trained for m in row.answers[0].messages].index(True)
        prompt = digest((row.answers[0].tools, said[0][:start]))
        batch.rows.append((prompt, digest((prompt, said, row.ratings)), len(said)))
        batch.ratings += row.ratings
        report.ratings.update("good" if is_good else "bad" for is_good in row.ratings)
        report.layouts[row.layout] += 1
        report.unread.update(row.unread)
        report.remarks.update(row.remarks | {SAME_ANSWERS} if is_same else row.remarks)

    def _take_text(self, document: Document, batch: _Batch) -> bool:
        """Each window is a row, so that some of one long text can be held out."""
        if not (document.before or document.text.strip()):
            return False
        whole = digest(document.text)
        if not self.encoder:
            batch.report.lengths[len(document.text)] += 1
            batch.report.example = batch.report.example or [(document.text, True)]
            batch.rows.append((whole, whole, 1))
            return True
        encoded = self.encoder.encode_text(document)
        self._add(replace(encoded, remarks=set()) if document.before else encoded, batch)
        # A part of a long file is no document, and need not be held out as one.
        is_part = document.before or not document.is_last
        for at in range(len(encoded.sequences)):
            window = digest((whole, at))
            batch.rows.append((window if is_part else whole, window, 1))
        return bool(encoded.sequences)

    def _add(self, encoded: Encoded, batch: _Batch) -> None:
        assert self.encoder
        batch.report.remarks.update(encoded.remarks)
        batch.report.stop_ids = [*dict.fromkeys(batch.report.stop_ids + encoded.stop_ids)]
        for sequence in encoded.sequences:
            if self.layouts.kind == "examples" and not batch.report.example:
                batch.report.example = _as_runs(sequence, self.encoder)
            batch.report.lengths[len(sequence.ids)] += 1
            batch.lengths.append(len(sequence.ids))
            batch.tokens += store.pack(sequence.ids, sequence.supervised)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, chars = [], 0
    for record in records:
        batch.append(record)
        chars += len(str(record.value))
        if chars >= _BATCH_CHARS or len(batch) == _BATCH_ROWS:
            yield batch
            batch, chars = [], 0
    yield batch


def _read_all(reader: _Reader, batches: Iterator[list[Record]]) -> Iterator[_Batch]:
    """In order. Only a few batches for each process are in memory at a time."""
    first = [*islice(batches, _FEW_BATCHES + 1)]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if not reader.encoder or cores == 1 or len(first) <= _FEW_BATCHES:
        yield from map(reader, chain(first, batches))
        return
    # A forked process has the tokenizer and transformers already.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    cores = min(cores, _MOST_PROCESSES)
    with ProcessPoolExecutor(cores, context, _enlist, (reader,)) as pool:
        pending: deque[Future[_Batch]] = deque()
        for records in chain(first, batches):
            pending.append(pool.submit(_read, records))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


_reader: _Reader


def _enlist(reader: _Reader) -> None:
    def leave_with_the_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    global _reader
    _reader = reader
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_the_parent, daemon=True).start()


def _read(records: list[Record]) -> _Batch:
    return _reader(records)


def _said(conversation: Conversation) -> list[tuple[Any, ...]]:
    return [
        (m.role, m.content, m.reasoning, [(c.name, c.arguments) for c in m.tool_calls])
        for m in conversation.messages
    ]


def _characters(conversation: Conversation) -> int:
    return sum(len(m.content) + len(m.reasoning) for m in conversation.messages)


def _as_text(conversation: Conversation) -> list[tuple[str, bool]]:
    runs = []
    for message in conversation.messages:
        calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
        text = "\n".join(filter(None, (message.reasoning, message.content, *calls)))
        supervised = message.role == "assistant" and message.trained
        runs += [(f"{message.role}: ", False), (text, supervised), ("\n", False)]
    return runs[:-1]


def _as_runs(sequence: Sequence, encoder: Encoder) -> list[tuple[str, bool]]:
    runs = groupby(zip(sequence.ids, sequence.supervised, strict=True), lambda pair: pair[1])
    return [(encoder.tokenizer.decode([token for token, _ in run]), on) for on, run in runs]
