"""Turns either tool's datasets into `train_file`, `dev_file` and the fields to read."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from toolkit import blank
from toolkit.data import Record
from toolkit_import.files import first_rows
from toolkit_import.keys import Keys
from toolkit_import.placeholders import is_unfilled

# The names that the fine-tune finds by itself. A test holds them to its code.
PROMPTS = ("prompt", "instruction", "question", "query", "problem")
ANSWERS = ("completion", "output", "answer", "response", "solution")
CONVERSATIONS = ("messages", "conversations", "conversation")
COLUMNS = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "chosen": ("chosen", "chosen_response", "response_j"),
    "rejected": ("rejected", "rejected_response", "response_k"),
    "label": ("label", "kto_tag"),
}
IN_A_MESSAGE = {
    "role": ("role", "from"),
    "content": ("content", "value", "text"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "mask": ("weight", "train", "training", "trainable", "loss", "loss_weight"),
}
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("tool", "observation", "function", "ipython", "function_response", "tool_response"),
    "call": ("function_call", "tool_call"),
}
_SPLIT = re.compile(r"([\w.-]+)(\[(-?\d+%?)?:(-?\d+%?)?\])?")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Unknowable(Exception):
    """The recipe cannot be told which rows these are. The message says why, and what to do."""


@dataclass
class Source:
    line: int
    label: str
    names: list[str] = field(default_factory=list)  # As `train_file` takes them.
    fields: dict[str, str] = field(default_factory=dict)  # Such as prompt_field.
    is_detected: bool = True  # Whether it is read rightly without `fields`.
    joins_input: bool = False  # Only a prompt that is not named gets the row's "input".
    columns: set[str] = field(default_factory=set)  # Of `COLUMNS`, those that the other tool reads.
    files: list[Path] = field(default_factory=list)
    problem: str = ""

    def on_hub(self, repository: str, config: str | None, split: str) -> None:
        if not _REPOSITORY.fullmatch(repository):
            raise Unknowable("is no file here, and no OWNER/NAME on the Hugging Face hub")
        for name, rows in _splits(split):
            self.names.append(f"hf:{repository}:{config or ''}:{name}{rows}")

    def on_disk(self, keys: Keys, name: str, split: str = "train") -> None:
        if is_unfilled(name):
            raise Unknowable("is a placeholder")
        if "://" in name:
            raise Unknowable("is at a URL. Download it")
        if any(sign in name for sign in "*?"):
            raise Unknowable("names files by a pattern. List them, or give their folder")
        path = keys.locate(name)
        self.files += [path] if path else []
        for part, rows in _splits(split):
            if part != "train":
                raise Unknowable(f"takes the split {part} of local data. Name that split's files")
            self.names.append(f"{path or name}{rows}")

    def keep_first(self, count: int) -> None:
        if self.names[1:] or self.names[0].endswith("]"):
            raise Unknowable("limits the rows of a sliced or joined split. Work out the slice")
        self.names = [f"{self.names[0]}[:{count}]"]

    def prompt_and_answer(self, prompt: str, answer: str | None, extra: str | None = None) -> None:
        """`extra` is a second part of the prompt. Pairs have no `answer`."""
        self.is_detected = prompt in PROMPTS and answer in (*ANSWERS, None)
        self.joins_input = bool(extra)
        if extra and not (extra == "input" and self.is_detected):
            problem = f'has a prompt in two columns, "{prompt}" and "{extra}". Rename them to '
            raise Unknowable(problem + '"instruction" and "input", and the answer to "output"')
        if not extra:
            self.fields = {"prompt_field": prompt} | (
                {"completion_field": answer} if answer else {}
            )

    def conversation(self, column: str) -> None:
        self.fields, self.is_detected = {"prompt_field": column}, column in CONVERSATIONS

    def text(self, column: str) -> None:
        self.fields, self.is_detected = {"text_field": column}, column == "text"

    def column(self, meaning: str, name: str | None) -> None:
        if name:
            self.columns.add(meaning)
            expect(name, COLUMNS[meaning], f"the {meaning} column")


def expect(name: str | None, known: Collection[str], what: str) -> None:
    if name and Record.key(name) not in known:
        raise Unknowable(f'calls {what} "{name}". Rename it to "{next(iter(known))}"')


def write(keys: Keys, train: list[Source], dev: list[Source], origins: Mapping[str, str]) -> None:
    """`origins` has the comment for each of the two settings."""
    out, everything = keys.out, [*train, *dev]
    named = _common_fields([source for source in everything if not source.problem])
    for setting, sources in (("train_file", train), ("dev_file", dev)):
        names: list[str] = []
        for source in sources:
            if not source.problem and set(source.names) & set(names):
                source.problem = "is listed twice, and the recipe reads a source once. Drop one"
            if source.problem:
                message = f"The dataset {source.label} {source.problem}, and fill in {setting}."
                out.report(source.line, message)
            what = "the dataset's file" if "://" in source.label else source.label
            names += [blank(what)] if source.problem else source.names
        value = names if names[1:] else next(iter(names), None)
        out.set(setting, value, origins[setting] or "not in the file")
    if not train:
        out.leave_blank("train_file", 0, "the data", "No dataset is named. Fill in train_file.")
    for setting, column in named.items():
        out.set(setting, column, origins["train_file"])
    out.set("skip_invalid", True, f"{keys.tool} does not stop at a bad row. The plan counts them")
    for source in everything:
        for column in _unread(source, bool(named)):
            reason = f'the recipe reads its column "{column}", and {keys.tool} does not. Remove it.'
            out.reject(source.line, f"The dataset {source.label}", reason)


def _common_fields(sources: list[Source]) -> dict[str, str]:
    """The recipe has one set of named fields, for every source whose rows have them."""
    if sources and all(source.fields == sources[0].fields for source in sources):
        return sources[0].fields
    named = next((source.fields for source in sources if not source.is_detected), {})
    for source in sources:
        if not source.is_detected and source.fields != named:
            theirs, first = (" and ".join(each.values()) for each in (source.fields, named))
            source.problem = f"has its text in {theirs}, and another has it in {first}. Rename one"
    return named


def _unread(source: Source, is_named: bool) -> Iterator[str]:
    """The columns of a local file's first rows that would change the prompt only here."""
    if source.problem or "text_field" in source.fields:
        return
    extras = [
        COLUMNS[name] for name in ("system", "tools", "history") if name not in source.columns
    ]
    if not (is_named and source.fields) and not {*source.fields.values()} & {*CONVERSATIONS}:
        extras.append(("context",) if source.joins_input else ("context", "input"))
    filled = {Record.key(name) for row in first_rows(source.files) for name in row if row[name]}
    yield from sorted(filled & {name for names in extras for name in names})


def _splits(expression: str) -> Iterator[tuple[str, str]]:
    """Each split's name and slice, in `datasets`' notation: train[:10%]+test."""
    for part in expression.replace(" ", "").split("+"):
        if not (match := _SPLIT.fullmatch(part)):
            raise Unknowable(f"has the split {expression}. Write it like train or train[:10%]")
        yield match[1], match[2] or ""
