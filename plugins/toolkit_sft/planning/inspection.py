"""Inspects the model and the data for the plan, once, and caches the result for all hooks."""

import json
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from pydantic import BaseModel

from toolkit import Finding, Run, RunFolder, Settings, UserError, run_probe
from toolkit.data import user_path
from toolkit_sft.data.report import Survey
from toolkit_sft.data.store import TOKENIZER
from toolkit_sft.data.survey import IN_FULL, Reading, survey
from toolkit_sft.planning import base_model
from toolkit_sft.planning.fast_path import keeps_first_masks
from toolkit_sft.planning.init_adapter import adapter_of
from toolkit_sft.planning.stored_tokens import tokens_to_keep
from toolkit_sft.settings import Data, Model, SftSettings, kind_of

PROGRESS, _PROGRESS_SECONDS = "progress.txt", 10
READ_AS = "read_as"  # A key of `prepared`: the kind of data, if it is not the recipe's own.
_RELEVANT = {*Data.model_fields, *Model.model_fields} - {*Settings.model_fields} | {"seed"}


class Sizes(BaseModel):
    """Widths, for the estimate of memory. Where layers differ, a width is their mean."""

    vocabulary: int
    hidden: int
    layers: int
    heads: int
    mixed: int
    """The width of attention's output."""
    keys: int
    recurrent: int
    """The width of linear attention's output."""
    ffn: int
    outputs: float
    """The summed output widths of one decoder layer's linear layers."""
    adapted_inputs: float
    """The summed input widths of one decoder layer's adapters."""
    in_layers: int
    """The parameter count of all the decoder layers."""
    tied: bool
    has_output_norms: bool = False
    state: int = 0
    """The size of linear attention's recurrent state."""


class ModelFacts(BaseModel):
    architecture: str
    attention: str
    total: int
    trainable: int
    quantizable: int
    """Parameters in the linear layers that NF4 would hold."""
    adapted_layers: int
    has_linear_attention: bool
    can_recompute: bool
    trains_head: bool
    caps_scores: bool
    """Whether attention has a soft cap, which sdpa leaves out."""
    plain_because: str | None
    """What keeps the model off the fast path."""
    plain_at_first_because: str | None = None
    unshared_because: str | None = None
    stored_width: int
    """Bytes for a parameter in the model's files."""
    packed_width: float | None
    """Bytes for a weight of a linear layer, if the model was published quantized."""
    router_loss: float | None
    """The weight that the model gives its load-balancing loss. None if it has no such loss."""
    findings: list[Finding]
    """What keeps this run from training the model, and notes on how it is loaded."""
    sizes: Sizes


class TokenRow(BaseModel):
    id: int
    pieces: list[int] = []
    """The tokens that spell it, whose mean it starts from if it is new or untrained."""
    is_new: bool = False


class Vocabulary(BaseModel):
    """What a run does to the model's embedding and head. It is stored in `run.prepared`."""

    size: int = 0
    """The tokenizer's."""
    rows: list[TokenRow] = []
    """The tokens whose rows are trained."""
    added: list[int] = []
    """The tokenizer's special and added tokens."""
    unchecked: dict[int, str] = {}
    """Those of them that are supervised, if the plan had no weights to check their rows in."""

    @classmethod
    def of(cls, prepared: Mapping[str, Any]) -> Self:
        return cls(**prepared.get("vocabulary", {}))

    @classmethod
    def stored_by(cls, run: Run[Any]) -> Self:
        """What the run had when it saved the model that is now resumed or opened."""
        return cls.of((run.resume and run.resume.prepared) or run.prepared)

    @property
    def ids(self) -> list[int]:
        return [row.id for row in self.rows]


class Tokenizing(BaseModel):
    own_template: bool
    end_of_turn: str
    vocabulary: Vocabulary


class Answer(BaseModel):
    """What the probe returns."""

    findings: list[Finding] = []
    model: ModelFacts | None = None
    tokenizing: Tokenizing | None = None
    survey: Survey | None = None


@dataclass(frozen=True)
class Study:
    survey: Survey
    findings: list[Finding]
    """Findings about the model. Those about the data are in `survey`."""
    model: ModelFacts | None
    tokenizing: Tokenizing | None
    scratch: TemporaryDirectory[str]
    """Holds the tokenizer, and any tokens that are not cached, until the command ends."""
    kept: Path | None = None
    """The folder of an earlier release's tokens, if the run goes on with those instead."""


def pinned_model(run: Run[SftSettings]) -> str:
    """`--model-name`, and for a hub model its commit: the checkpoint's, or else the newest."""
    name = run.settings.model_name
    if run.resume and run.resume.settings.get("model_name") == name:
        commit = base_model.commit_of(run.resume.prepared.get("weights", ""))
        if commit and not user_path(name).exists():
            return f"{name.partition('@')[0]}@{commit}"
    return _at_newest_commit(name)


@cache
def _at_newest_commit(name: str) -> str:
    if isinstance(context_length(name), UserError) or base_model.local_folder(name):
        return name
    return f"{base_model.location(name)}@{base_model.newest_commit(name)}"


def study_run(run: Run[SftSettings]) -> Study:
    settings = run.settings.model_copy(update={"model_name": pinned_model(run)})
    # The recipe's default dev file is optional, but one that the user names must exist.
    default = settings.dev_file and "dev_file" not in run.given and user_path(settings.dev_file)
    if default and default.suffix and not default.exists():
        settings = settings.model_copy(update={"dev_file": None})
    if "attn_implementation" not in run.given and settings.attn_implementation in ("sdpa", "eager"):
        settings = settings.model_copy(update={"attn_implementation": ""})  # Let the model say.
    reads_others = bool(settings.completion_field) and "completion_field" not in run.given
    adapter, kind = adapter_of(run), run.prepared.get(READ_AS) or kind_of(settings)
    settings = settings.model_copy(update={"init_adapter": adapter and str(adapter.path)})
    ids = adapter.token_ids if adapter else Vocabulary.stored_by(run).ids
    if tokenizer := run.prepared.get("evaluated_tokenizer"):
        reading = Reading(False, reads_others, run.prepared.get("evaluated_mix", False), kind)
        return study(settings, True, tokenizer, reading, ids)
    home = adapter.tokenizer if adapter else None
    if run.resume and run.settings.init_adapter:  # The earlier run may be gone by now.
        home = RunFolder(run.resume.path.parent.parent).prepared / TOKENIZER
    reading = Reading(run.dry_run and not run.resume, reads_others, kind=kind)
    fresh = study(settings, True, str(home) if home else None, reading, ids)
    if (facts := fresh.model) and keeps_first_masks(run):
        because = facts.plain_because or facts.plain_at_first_because
        fresh = replace(fresh, model=facts.model_copy(update={"plain_because": because}))
    if kept := tokens_to_keep(run, fresh.survey, Path(fresh.scratch.name)):
        return replace(fresh, kept=kept[0], survey=kept[1])
    return fresh


def study(
    settings: SftSettings,
    with_model: bool = True,
    tokenizer: str | None = None,
    reading: Reading = IN_FULL,
    trained_ids: Sequence[int] = (),
) -> Study:
    """`tokenizer` is a folder to use in place of the model's own, and `trained_ids` go with it."""
    values = settings.model_dump(mode="json", include=_RELEVANT)
    values["gradient_checkpointing"] = False  # The plan tries both, and must not tokenize twice.
    return _study(json.dumps(values), with_model, tokenizer, reading, tuple(trained_ids))


@cache
def context_length(model_name: str) -> int | UserError | None:
    """Returns the error, so that it is cached too: an unreachable hub is slow to time out."""
    try:
        return base_model.context_length(model_name)
    except UserError as error:
        return error


@cache
def _study(
    as_json: str, with_model: bool, tokenizer: str | None, reading: Reading, ids: tuple[int, ...]
) -> Study:
    values: dict[str, Any] = json.loads(as_json)
    scratch = TemporaryDirectory(prefix="toolkit-")
    try:
        if isinstance(refusal := context_length(values["model_name"]), UserError):
            raise refusal
        probe = "toolkit_sft.engine.probe:study"
        with _showing_progress(Path(scratch.name, PROGRESS)):
            found = run_probe(probe, values, scratch.name, with_model, tokenizer, reading, ids)
        answer = Answer(**found)
    except UserError as error:
        answer = Answer(findings=error.findings)
    # With no tokenizer the rows can still be checked, so that every problem is reported at once.
    data = Data(**{k: v for k, v in values.items() if k in Data.model_fields})
    surveyed = answer.survey or untokenized(data, reading)
    return Study(surveyed, answer.findings, answer.model, answer.tokenizing, scratch)


def untokenized(settings: Data, reading: Reading = IN_FULL) -> Survey:
    with TemporaryDirectory(prefix="toolkit-") as scratch:
        return survey(settings, Path(scratch), reading=reading)


@contextmanager
def _showing_progress(path: Path) -> Iterator[None]:
    """The probe's own output is not shown, so it keeps its latest line in a file."""

    def show() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            with suppress(OSError):
                if line := path.read_text("utf-8", "replace"):
                    print(f"Tokenizing {line}", file=sys.stderr, flush=True)

    done = threading.Event()
    threading.Thread(target=show, daemon=True).start()
    try:
        yield
    finally:
        done.set()
