"""Statistics and problems from a pass over the data, and the findings that report them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from pydantic import BaseModel

from toolkit import Finding
from toolkit_sft.data import plain_text

CUT_PROMPT, CUT_COMPLETION, SPECIAL_TEXT = "cut-prompt", "cut-completion", "special-text"
OMITTED, LOSS_ON_PROMPT, ZERO_LABEL = "template-omits", "loss-on-prompt", "zero-label"
TEMPLATED, SAME_ANSWERS = "templated-text", "same-answers"
REPEATED_PROMPT, KEPT_PROMPT = "repeated-prompt", "kept-prompt"
PRINTED_MESSAGES = "printed-messages"
_WARNINGS = {
    KEPT_PROMPT: (
        "both answers start with the prompt's text, which is scored as part of them",
        "If it is only repeated, remove it from the answers.",
    ),
    REPEATED_PROMPT: (
        "both answers start with the prompt, which is removed from them",
        "To keep it, give the prompt and the answers as lists of messages.",
    ),
    PRINTED_MESSAGES: (
        "the prompt or the answer is a list of messages as Python prints it, and is read as text",
        "If they are messages, save the table as JSONL or Parquet, or put json.dumps in its cells.",
    ),
    SAME_ANSWERS: (
        "the chosen and the rejected answer are the same, or are once they are cut",
        "Such a pair teaches nothing. Remove it, or raise the limits on length.",
    ),
    TEMPLATED: (
        "the raw text spells a special token, as a chat does once its template is applied",
        "All of it is trained on, prompts too. To learn only the answers, give the messages.",
    ),
    ZERO_LABEL: (
        "the label is 0 or -1, and the answer is trained on all the same",
        "If that label rates the answer as bad, remove those rows.",
    ),
    LOSS_ON_PROMPT: (
        "a mask puts a system, user or tool message in the loss, but it is context only",
        "Only the assistant's turns are trained on.",
    ),
    OMITTED: (
        "the model's chat template leaves some text out of the prompt, such as the reasoning of "
        "an untrained reply or a part of a tool's definition",
        "It does so at inference too. To keep the text, choose another --chat-template.",
    ),
    SPECIAL_TEXT: (
        "the text spells a special token, and is read as it",
        "If the rows already carry a chat template, remove it: the model's is applied.",
    ),
    CUT_PROMPT: (
        "the prompt is too long, and loses some content",
        "To keep it, raise --max-prompt-length and --max-length.",
    ),
    CUT_COMPLETION: (
        "the answer is cut, and is not taught to stop",
        "To keep it, raise --max-completion-length and --max-length.",
    ),
}
_MOST_MESSAGES, _MOST_NAMES, _MOST_RANGES = 20, 20, 5


class Problem(BaseModel):
    """A bad row."""

    path: str
    unit: str
    line: int
    problem: str
    fix: str

    @property
    def message(self) -> str:
        return f"{self.path}, {self.unit} {self.line}: {self.problem}."


class FileReport(BaseModel):
    name: str
    layouts: Counter[str] = Counter()
    problems: list[Problem] = []
    notes: list[Finding] = []
    """Findings about the whole file. An error among them means that reading stopped early."""
    unread: Counter[str] = Counter()
    duplicates: int = 0
    lengths: Counter[int] = Counter()
    """Counts of sequence lengths in tokens or, with no tokenizer, row lengths in characters."""
    supervised_tokens: int = 0
    remarks: Counter[str] = Counter()
    """How many rows earn each warning, such as for being cut."""
    example: list[tuple[str, bool]] = []
    """The first row, in runs of text that are supervised or not."""
    bad_example: list[tuple[str, bool]] = []
    """The first answer that is rejected or rated as bad. `example` is then the first good one."""
    ratings: Counter[str] = Counter()
    """How many answers are "good", and how many "bad"."""
    blank: int = 0
    """Rows of raw text with no text, which are passed over."""
    supervised_ids: set[int] = set()
    largest_id: int = 0
    stop_ids: list[int] = []
    """The tokens that have ended a turn, in the order of their first use."""
    named_fields: list[str] = []
    """The settings that name a field, such as `prompt_field`, which apply to these rows."""

    def add(self, other: "FileReport") -> None:
        self.problems += other.problems
        self.notes += [note for note in other.notes if note not in self.notes]
        for counts in ("layouts", "unread", "lengths", "remarks", "ratings"):
            getattr(self, counts).update(getattr(other, counts))
        self.duplicates += other.duplicates
        self.supervised_tokens += other.supervised_tokens
        self.example = self.example or other.example
        self.bad_example = self.bad_example or other.bad_example
        self.blank += other.blank
        self.supervised_ids |= other.supervised_ids
        self.largest_id = max(self.largest_id, other.largest_id)
        self.stop_ids = [*dict.fromkeys(self.stop_ids + other.stop_ids)]

    @property
    def tokens(self) -> int:
        return sum(length * count for length, count in self.lengths.items())

    @property
    def rows(self) -> int:
        return self.layouts.total()

    @property
    def is_whole(self) -> bool:
        return all(note.severity != "error" for note in self.notes)

    @property
    def layout(self) -> str:
        return ", ".join(name for name, _ in self.layouts.most_common()) or "unknown"

    def findings(self, skip_invalid: bool) -> Iterator[Finding]:
        yield from self._bad_rows(skip_invalid)
        yield from self.notes
        if self.is_whole and not self.rows:
            problem = "has no usable row" if self.problems else "holds no rows"
            yield Finding("error", "data", f"{self.name} {problem}.", "Check the file.")
        if self.blank:
            message = f"{self.name}: {self.blank:,} rows have no text, and are passed over."
            yield Finding("info", "blank", message)
        if self.unread:
            names = ", ".join(name for name, _ in self.unread.most_common(_MOST_NAMES))
            if len(self.unread) > _MOST_NAMES:
                names += f" and {len(self.unread) - _MOST_NAMES:,} more"
            yield Finding("info", "unread", f"{self.name}: these fields are not used: {names}.")
        for feature, consequence in plain_text.WARNINGS.items():
            if count := self.remarks[feature]:
                message = f"{self._share(count)}: the model's chat template {consequence}."
                fix = (
                    "Prompt it in that way too, or choose another --model-name or --chat-template."
                )
                yield Finding("warning", f"template-{feature}", message, fix)
        for code, (what, fix) in _WARNINGS.items():
            if count := self.remarks[code]:
                yield Finding("warning", code, f"{self._share(count)}: {what}.", fix)

    def _share(self, count: int) -> str:
        return f"{self.name}, {count:,} of {self.rows:,} rows"

    def _bad_rows(self, skipped: bool) -> Iterator[Finding]:
        """If many rows are bad, or all are, those with the same problem share a message."""
        groups: dict[object, list[Problem]] = defaultdict(list)
        few = self.rows and len(self.problems) <= _MOST_MESSAGES
        for bad in self.problems:
            groups[bad.path, bad.problem, few and bad.line].append(bad)
        listed = list(groups.values())
        for first, *others in listed[:_MOST_MESSAGES]:
            message = first.message
            if others:
                lines = list(dict.fromkeys(bad.line for bad in (first, *others)))
                place = f"s {_ranges(lines)}" if lines[1:] else f" {first.line}"
                place += f" ({1 + len(others):,} rows)" * (len(lines) <= len(others))
                message = f"{first.path}, {first.unit}{place}: {first.problem}."
            if skipped:
                yield Finding("warning", "record", message)
            else:
                advice = ", or pass --skip-invalid." if self.rows else "."
                yield Finding("error", "record", message, first.fix + advice)
        if rest := sum(map(len, listed[_MOST_MESSAGES:])):
            message = f"{self.name}: {rest:,} more rows are invalid."
            fix = "toolkit data check --json lists every one."
            yield Finding("warning" if skipped else "error", "record", message, fix)
        if skipped and self.problems:
            total = self.rows + len(self.problems)
            message = (
                f"{self.name}: {len(self.problems):,} of {total:,} rows are skipped as invalid."
            )
            yield Finding("warning", "skipped", message)


class Share(BaseModel):
    """What one source of the training data gives to the run."""

    weight: float | None = None
    rows: int = 0
    sequences: int = 0
    """A pair's two count as one."""
    held_out: int = 0
    """Rows. Here and in `rows`, each window of a long document counts as one."""


class Selection(BaseModel):
    """The rows that are trained on, and those that are held out."""

    shares: list[Share] = []
    dev_rows: int = 0
    overlap: int = 0
    """Rows of the dev file whose prompt is in the training data too."""
    fingerprint: str | None = None

    @property
    def train_sequences(self) -> int:
        return sum(share.sequences for share in self.shares)


class Survey(Selection):
    train: FileReport
    """All of the training data. With one source, this is its report."""
    dev: FileReport | None = None
    train_sources: list[FileReport] = []
    """In the order of `shares`."""
    dev_sources: list[FileReport] = []
    notes: list[Finding] = []
    """Findings that are about no one source."""
    parts: list[Path] = []
    """The folders that `store.assemble` makes a run's `prepared/` from."""

    @property
    def files(self) -> list[FileReport]:
        return [*(self.train_sources or [self.train]), *(self.dev_sources if self.dev else ())]

    def findings(self, skip_invalid: bool) -> Iterator[Finding]:
        yield from self.notes
        for report in self.files:
            yield from report.findings(skip_invalid)
        if self.dev and self.overlap:
            message = (
                f"{self.overlap:,} of the {self.dev.rows:,} rows of {self.dev.name} have a prompt "
                f"that is in {self.train.name} too."
            )
            yield Finding("warning", "overlap", message, "The held-out loss will look too good.")


def _ranges(lines: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(lines), lambda p: p[1] - p[0])]
    named = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_RANGES])
    rest = sum(map(len, runs[_MOST_RANGES:]))
    return ", ".join(named) + f" and {rest:,} more" * bool(rest)
