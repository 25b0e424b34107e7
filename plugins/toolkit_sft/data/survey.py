"""Turns the data settings into a `Survey`, reusing whatever the cache holds of the work."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import toolkit.data
from toolkit import Finding, UserError
from toolkit.data import cache_entry, cached_folder, content_digest, file_identity
from toolkit_sft.data import preferences, selection, store
from toolkit_sft.data.encoding import Encoder
from toolkit_sft.data.layouts import Layouts
from toolkit_sft.data.report import FileReport, Selection, Survey
from toolkit_sft.data.scan import FIELDS, Scanner
from toolkit_sft.data.selection import Scanned
from toolkit_sft.data.source import Named, Source, find_source, parse_sources, without_files_of
from toolkit_sft.settings import Data, Kind

_REPORT, _SELECTION = "report.json", "selection.json"
_SHAPES_TOKENS = {*FIELDS, "max_length", "max_prompt_length", "max_completion_length", "truncate"}
_SHAPES_TOKENS |= {"input_separator"}
_LIBRARIES = ("training-toolkit", "transformers", "tokenizers", "jinja2", "pyarrow")


class Reading(NamedTuple):
    may_sample: bool = False
    """For a dry run: read only the start of a large hub dataset."""
    reads_others: bool = False
    """The recipe names the answer's field itself, and may use a row's rating or media."""
    is_for_a_mix: bool = False
    """For an evaluation of a run on several sources: the named fields need not fit this one."""
    kind: Kind = "examples"


IN_FULL = Reading()
_ROWS_TO_TELL = 200


class _Found(NamedTuple):
    source: Source
    weight: float | None
    notes: list[Finding]


def survey(
    settings: Data,
    scratch: Path,
    encoder: Encoder | None = None,
    reading: Reading = IN_FULL,
    progress: Callable[[str], None] = lambda _: None,
) -> Survey:
    """`scratch` takes what cannot be cached. An `encoder`'s tokenizer must be saved in it."""
    fields = {name: getattr(settings, name) for name in FIELDS}
    layouts = Layouts(reads_others=reading.reads_others, kind=reading.kind, **fields)
    layouts = replace(layouts, input_separator=settings.input_separator)
    train = _find("--train-file", settings.train_file, "train", layouts, reading)
    dev = _find("--dev-file", settings.dev_file, "validation", layouts, reading)
    held_out = [each.source for each in dev]
    train = [f._replace(source=without_files_of(f.source, held_out, f.notes.append)) for f in train]
    several = len(train) > 1 or len(dev) > 1
    by_source = (several or reading.is_for_a_mix) and any(fields.values())
    work = _Work(settings, scratch, Scanner(layouts, encoder, by_source, progress))
    reports, scanned = zip(*map(work.scan, (*train, *dev)), strict=True)
    chosen, splits = work.select([*scanned[: len(train)]], [*scanned[len(train) :]])
    of_train, of_dev = [*reports[: len(train)]], [*reports[len(train) :]]
    found = Survey(
        **dict(chosen),
        train=_merged(settings.train_file, of_train),
        dev=_merged(settings.dev_file, of_dev) if settings.dev_file else None,
        train_sources=of_train,
        dev_sources=of_dev,
        parts=[splits, *(each.folder for each in scanned)],
    )
    if any(each.weight for each in dev):
        message = "--dev-file takes no weights, since each source gets a loss of its own."
        found.notes.append(Finding("error", "data", message, "Give only the names."))
    for name in FIELDS if several else ():
        if fields[name] and not any(name in report.named_fields for report in reports):
            message = f'--{name.replace("_", "-")} is "{fields[name]}", which fits no source.'
            fix = "Named fields apply to each source whose first row has them. Check the names."
            found.notes.append(Finding("error", "data", message, fix))
    return found


def kind_of_data(train_file: str) -> Kind:
    """By the first rows of the first source. A survey reports whatever is wrong with those."""
    layouts, rows = Layouts(kind="pairs"), []
    source = _find("--train-file", train_file, "train", layouts, IN_FULL)[0].source
    with suppress(UserError):
        records = islice(source.records(layouts.columns, lambda _: None), _ROWS_TO_TELL)
        rows = [record.value for record in records if not record.problem]
    return preferences.kind_of_rows(rows)


def _find(flag: str, text: str | None, split: str, layouts: Layouts, how: Reading) -> list[_Found]:
    """A source that cannot be found has no files, and the error among its notes."""

    def find(named: Named) -> _Found:
        notes: list[Finding] = []
        try:
            source = find_source(named.name, split, notes.append, layouts.columns, how.may_sample)
        except UserError as error:
            return _Found(Source(named.name), named.weight, notes + error.findings)
        return _Found(source, named.weight, notes)

    try:
        return [*map(find, parse_sources(flag, text))] if text else []
    except UserError as error:
        return [_Found(Source(str(text)), None, error.findings)]


class _Work:
    """Each step's result is a folder: a cache entry if it can be one, and else in `scratch`."""

    def __init__(self, settings: Data, scratch: Path, scanner: Scanner) -> None:
        self._settings, self._scratch, self._scanner = settings, scratch, scanner
        self._steps = 0

    def scan(self, found: _Found) -> tuple[FileReport, Scanned]:
        source = found.source
        versions, identity = self._identify(source)

        def build(folder: Path) -> bool:
            report = self._scanner.scan(source, folder)
            if identity and self._identify(source)[0] != versions:
                message = f"{source.name} changed while it was read."
                report.notes.append(Finding("error", "data", message, "Start again."))
            (folder / _REPORT).write_text(json.dumps(report.model_dump(mode="json")))
            return report.is_whole

        folder = self._folder("examples-v1", identity, build)
        report = FileReport(**json.loads((folder / _REPORT).read_bytes()))
        report.notes[:0] = found.notes
        return report, Scanned(source.name, folder, found.weight, self._scanner.layouts.kind)

    def select(self, train: list[Scanned], dev: list[Scanned]) -> tuple[Selection, Path]:
        def build(folder: Path) -> bool:
            splits = folder if self._scanner.encoder else None
            chosen = selection.select(train, dev, self._settings, splits)
            (folder / _SELECTION).write_text(chosen.model_dump_json(), "utf-8")
            return True

        is_cached = not any(each.folder.is_relative_to(self._scratch) for each in (*train, *dev))
        identity = [
            *([(each.folder.name, each.weight) for each in split] for split in (train, dev)),
            self._settings.model_dump(include={*selection.SETTINGS}),
        ]
        folder = self._folder("selections-v1", is_cached and identity, build)
        return Selection.model_validate_json((folder / _SELECTION).read_bytes()), folder

    def _identify(self, source: Source) -> tuple[object, object]:
        """The files' versions, and all that the source's tokens depend on. None if not cached."""
        if not (self._scanner.encoder and source.files):
            return None, None
        try:
            return [*map(file_identity, source.files)], [
                _code(),
                content_digest(sorted((self._scratch / store.TOKENIZER).rglob("*.*"))),
                self._settings.model_dump(include=_SHAPES_TOKENS),
                (self._scanner.layouts.reads_others, self._scanner.is_one_of_several),
                self._scanner.layouts.kind,
                (source.name, *map(str, source.files), content_digest(source.files)),
            ]
        except OSError:  # Reading the file reports it.
            return None, None

    def _folder(self, kind: str, identity: object, build: Callable[[Path], bool]) -> Path:
        self._steps += 1
        spare = self._scratch / f"step-{self._steps}"
        if identity:
            return cached_folder(cache_entry(kind, identity), build, spare)
        spare.mkdir()
        build(spare)
        return spare


@cache
def _code() -> list[str]:
    """An entry is used only by the code that made it, so a correction never meets stale tokens."""
    folders = Path(__file__).parent, Path(toolkit.data.__file__).parent
    sources = (path for folder in folders for path in sorted(folder.glob("*.py")))
    return [content_digest(sources), *map(metadata.version, _LIBRARIES)]


def _merged(name: str, reports: list[FileReport]) -> FileReport:
    if len(reports) == 1:
        return reports[0]
    merged = FileReport(name=name)
    for report in reports:
        merged.add(report)
    return merged
