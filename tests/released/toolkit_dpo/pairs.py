"""Preference pairs: rows with the texts `prompt`, `chosen` and `rejected`."""

import hashlib
from dataclasses import dataclass

from toolkit import Finding, UserError
from toolkit.data import Record, read_records, user_path

_FIELDS = ("prompt", "chosen", "rejected")
_FIX = "Give each row the texts prompt, chosen and rejected, and no system prompt."
_MOST_PROBLEMS = 10


@dataclass(frozen=True)
class Pair:
    prompt: str
    chosen: str
    rejected: str
    record: Record


def read_pairs(name: str) -> list[Pair]:
    """From JSONL, JSON, CSV or Parquet. Bad rows are raised together, each with its line."""
    if not user_path(name).is_file():
        raise UserError(f"{name} is not a file of pairs.", _FIX, code="data")
    pairs: list[Pair] = []
    problems: list[Finding] = []
    for record in read_records(user_path(name), lambda finding: None, _FIELDS):
        row = record.value if isinstance(record.value, dict) else {}
        row = {Record.key(key): value for key, value in row.items()}
        lacking = [f for f in _FIELDS if not isinstance(row.get(f), str) or not row[f].strip()]
        if record.problem:
            problems.append(record.error(record.problem, record.fix))
        elif lacking:
            problems.append(record.error(f'"{lacking[0]}" holds no text', _FIX))
        elif row.get("system"):
            problems.append(record.error('"system" would be left out', _FIX))
        else:
            pairs.append(Pair(row["prompt"], row["chosen"], row["rejected"], record))
    if problems:
        raise UserError.of(problems[:_MOST_PROBLEMS])
    return pairs


def fingerprint(pairs: list[Pair]) -> str:
    texts = [(pair.prompt, pair.chosen, pair.rejected) for pair in pairs]
    return hashlib.sha256(ascii(texts).encode()).hexdigest()
