"""One pass over the training and dev data: check each row, tokenize it, and choose the split."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import groupby
from typing import Any, NamedTuple

from toolkit import Finding, UserError
from toolkit.data import Record
from toolkit_sft.data.conversation import BadRow, Conversation
from toolkit_sft.data.encoding import Encoder, Sequence
from toolkit_sft.data.layouts import Layouts
from toolkit_sft.data.report import FileReport, Problem, Survey
from toolkit_sft.data.source import read_source
from toolkit_sft.data.store import StoreWriter
from toolkit_sft.settings import Data

_MOST_HELD_OUT = 500


class Reading(NamedTuple):
    may_sample: bool = False
    """For a dry run: read only the start of a large hub dataset."""
    reads_others: bool = False
    """The recipe names the answer's field itself, and may use a row's rating or media."""


IN_FULL = Reading()


@dataclass(frozen=True, slots=True)
class _Row:
    prompt: bytes  # A digest.
    sequences: range


def survey(
    settings: Data,
    encoder: Encoder | None = None,
    store: StoreWriter | None = None,
    reading: Reading = IN_FULL,
) -> Survey:
    """With no `encoder`, each row counts as one sequence."""
    reader = _Reader(settings, encoder, store, reading)
    report, train = reader.read(settings.train_file, "train")
    found = Survey(train=report)
    if settings.dev_file:
        found.dev, dev = reader.read(settings.dev_file, "validation")
        prompts = {row.prompt for row in train}
        found.overlap = sum(row.prompt in prompts for row in dev)
        if settings.max_dev_rows:
            dev = sorted(dev, key=lambda row: _lot(row.prompt, settings))[: settings.max_dev_rows]
    else:
        held = _hold_out(train, settings)
        dev = [row for row in train if row in held]
        train = [row for row in train if row not in held]
    found.dev_rows, found.train_sequences = len(dev), sum(len(row.sequences) for row in train)
    if store is not None:
        found.fingerprint = store.finish(
            train=(index for row in train for index in row.sequences),
            dev=(index for row in dev for index in row.sequences),
        )
    return found


def _hold_out(rows: list[_Row], settings: Data) -> set[_Row]:
    """Picks dev rows. Rows that share a prompt stay together, unless no such group fits."""
    wanted = math.ceil(Fraction(str(settings.dev_fraction)) * len(rows))
    wanted = min(wanted, settings.max_dev_rows or _MOST_HELD_OUT, len(rows) - 1)
    groups: dict[bytes, list[_Row]] = defaultdict(list)
    for row in rows:
        groups[row.prompt].append(row)
    held: set[_Row] = set()
    for prompt in sorted(groups, key=lambda prompt: _lot(prompt, settings)):
        if len(held) + len(groups[prompt]) <= wanted:
            held.update(groups[prompt])
    return held or set(sorted(rows, key=lambda row: _lot(row.sequences, settings))[:wanted])


def _lot(drawer: object, settings: Data) -> bytes:
    return _digest((settings.seed, drawer))


def _digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).digest()


class _Reader:
    def __init__(
        self, settings: Data, encoder: Encoder | None, store: StoreWriter | None, reading: Reading
    ) -> None:
        self._layouts = Layouts(
            settings.prompt_field, settings.completion_field, reading.reads_others
        )
        self._encoder, self._store, self._count = encoder, store, 0
        self._may_sample = reading.may_sample

    def read(self, name: str, split: str) -> tuple[FileReport, list[_Row]]:
        report, rows, distinct = FileReport(name=name), list[_Row](), set[bytes]()

        def note(finding: Finding) -> None:
            if finding not in report.notes:
                report.notes.append(finding)

        try:
            for record in read_source(name, split, self._layouts.columns, note, self._may_sample):
                try:
                    conversation, sequences = self._take(record, report)
                except BadRow as bad:
                    place: dict[str, Any] = {
                        "path": str(record.path),
                        "unit": record.unit,
                        "line": record.line,
                    }
                    report.problems.append(Problem(**place, problem=bad.problem, fix=bad.fix))
                    continue
                said = [
                    (m.role, m.content, m.reasoning, [(c.name, c.arguments) for c in m.tool_calls])
                    for m in conversation.messages
                ]
                prompt = _digest((conversation.tools, said[:-1]))
                distinct.add(_digest((prompt, said[-1])))
                rows.append(_Row(prompt, range(self._count, self._count + sequences)))
                self._count += sequences
        except UserError as error:
            name_them = " --prompt-field and --completion-field add others."
            report.notes += [
                replace(f, fix=f.fix + name_them) if f.code == "header" else f
                for f in error.findings
            ]
        report.duplicates = len(rows) - len(distinct)
        return report, rows

    def _take(self, record: Record, report: FileReport) -> tuple[Conversation, int]:
        if record.problem:
            raise BadRow(record.problem, record.fix.rstrip("."))
        row = self._layouts.read(record.value)
        messages = row.conversation.messages
        encoded = self._encoder.encode(row.conversation) if self._encoder else None
        report.layouts[row.layout] += 1
        report.unread.update(row.unread)
        report.remarks.update(row.remarks)
        if self._encoder is None or encoded is None:
            report.lengths[sum(len(m.content) + len(m.reasoning) for m in messages)] += 1
            report.example = report.example or _as_text(row.conversation)
            return row.conversation, 1
        report.remarks.update(encoded.remarks)
        report.example = report.example or _as_runs(encoded.sequences[0], self._encoder.tokenizer)
        for sequence in encoded.sequences:
            report.lengths[len(sequence.ids)] += 1
            report.supervised_tokens += sum(sequence.supervised)
            if self._store is not None:
                self._store.add(sequence.ids, sequence.supervised)
        return row.conversation, len(encoded.sequences)


def _as_text(conversation: Conversation) -> list[tuple[str, bool]]:
    runs = []
    for message in conversation.messages:
        calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
        text = "\n".join(filter(None, (message.reasoning, message.content, *calls)))
        supervised = message.role == "assistant" and message.trained
        runs += [(f"{message.role}: ", False), (text, supervised), ("\n", False)]
    return runs[:-1]


def _as_runs(sequence: Sequence, tokenizer: Any) -> list[tuple[str, bool]]:
    runs = groupby(zip(sequence.ids, sequence.supervised, strict=True), lambda pair: pair[1])
    return [(tokenizer.decode([token for token, _ in run]), learnt) for learnt, run in runs]
