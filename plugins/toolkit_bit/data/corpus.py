"""Makes each source one file of bytes, for the workers to map into memory.

A single plain file is read in place. Anything else is concatenated into the cache, once.
"""

import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from toolkit import Run, UserError, size_text
from toolkit.data import HubDataset, Text, cache_entry, cached_file, content_digest, file_identity
from toolkit_bit.data.samples import ByteFile, Samples
from toolkit_bit.data.sources import DataSource, File, classify, find_sources, no_text
from toolkit_bit.settings import BitSettings

FORMAT_VERSION = 1  # Raise it when the same files would give other bytes.
_BLOCK_BYTES = 1 << 20
_NAME_THE_BYTES = ("data_path", "json_key", "raw_bytes")

Say = Callable[[str], None]


def prepare_corpus(run: Run[BitSettings], say: Say) -> dict[str, Any]:
    settings, kept = run.settings, first_release_corpus(run)
    with suppress(UserError) if kept else nullcontext():
        corpus = [prepare_source(source, settings, say) for source in find_sources(settings)]
        if run.resume and Samples(corpus, settings).fingerprint() == run.resume.data_fingerprint:
            kept = None
    if kept:
        corpus = kept
        say("The data reads differently than when this run began, so it keeps its own bytes.")
        say("--resume-with-changes trains on the data as it reads today.")
    samples = Samples(corpus, settings)
    say(
        f"{size_text(samples.train_bytes)} to train on (epochs: {samples.epochs:.3g}), "
        f"{size_text(samples.eval_bytes)} held out"
    )
    return {
        "corpus": list(map(asdict, corpus)),
        "keeps_corpus": bool(kept),
        "data_fingerprint": samples.fingerprint(),
        "input_digests": {"data": corpus_digest(corpus, settings)},
    }


def corpus_digest(corpus: Sequence[ByteFile], settings: BitSettings) -> str:
    paths = [Path(path) for file in corpus for path in (file.path, file.held_out_path) if path]
    return content_digest(paths, settings.data_cache_path)


def first_release_corpus(run: Run[BitSettings]) -> list[ByteFile] | None:
    """The cached bytes of a run that the first release began, which read some sources otherwise."""
    if run.resume is None or run.options.resume_with_changes:
        return None
    then, now = run.resume.prepared, run.settings.model_dump(mode="json")
    is_same = all(run.resume.settings.get(name) == now[name] for name in _NAME_THE_BYTES)
    if is_same and ("input_digests" not in then or then.get("keeps_corpus")):
        with suppress(OSError, UserError, KeyError):
            stored = [ByteFile(**entry) for entry in then["corpus"]]
            if Samples(stored, run.settings).fingerprint() == run.resume.data_fingerprint:
                return stored
    return None


def prepare_source(source: DataSource, settings: BitSettings, say: Say) -> ByteFile:
    content, held_out = source.content, None
    gather = partial(_gather, source.name, settings, say)
    if isinstance(content, Text):
        text = b"".join(_documents(content, say))
        path = _cached(text, [text], settings)
    elif isinstance(content, HubDataset):
        say(f"Fetching {source.name}")
        path = gather(_downloaded(content, "train", settings))
        if settings.eval_bytes and not content.split and content.files("validation"):
            held_out = str(gather(_downloaded(content, "validation", settings)))
    else:
        path = gather(content)
    return ByteFile(source.name, source.weight, str(path), held_out)


def _downloaded(dataset: HubDataset, split: str, settings: BitSettings) -> Sequence[File]:
    files = classify(dataset.download(split), settings)
    # Preflight could not see these files, and so gave no warning.
    raw = {file.path.suffix for file in files if file.form == "raw"}
    if not settings.raw_bytes and raw & {".zst", ".zstd"}:
        fix = "Unpack its files, and give their folder."
        raise UserError(f"{dataset.name} is plain text under zstd.", fix, code="format")
    if lacking := [file.path for file in files if file.lacks_text]:
        raise UserError.of([no_text("error", lacking, settings)])
    return files


def _gather(name: str, settings: BitSettings, say: Say, files: Sequence[File]) -> Path:
    if len(files) == 1 and files[0].form == "raw":
        return files[0].path.absolute()

    def blocks() -> Iterator[bytes]:
        say(f"Gathering the bytes of {name}")
        for file in files:
            yield from _read(file, settings, say)

    identity: list[object] = [settings.json_key]
    for file in files:
        path, size, *times = file_identity(file.path)
        identity.append((path, file.form, size, times))
    return _cached(identity, blocks(), settings)


def _read(file: File, settings: BitSettings, say: Say) -> Iterator[bytes]:
    if file.form == "records":
        yield from _documents(Text(str(file.path), (file.path,), settings.json_key), say)
        return
    try:
        with gzip.open(file.path) if file.form == "gzip" else file.path.open("rb") as stream:
            yield from iter(partial(stream.read, _BLOCK_BYTES), b"")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        message = f"{file.path} is a damaged gzip file ({error})."
        raise UserError(message, "Copy it again, or pass --raw-bytes.", code="gzip") from None
    except OSError as error:
        message = f"Cannot read {file.path}: {error.strerror}."
        raise UserError(message, "Check its permissions.", code="unreadable") from None


def _documents(text: Text, say: Say) -> Iterator[bytes]:
    """Each document as UTF-8, ending in a newline."""
    for piece in text.pieces(lambda finding: say(finding.message)):
        yield piece.text.encode()
        if piece.last and not piece.text.endswith("\n"):
            yield b"\n"


def _cached(identity: object, blocks: Iterable[bytes], settings: BitSettings) -> Path:
    entry = cache_entry(f"bytes-v{FORMAT_VERSION}", identity, settings.data_cache_path)
    path = entry.with_suffix(".bin")
    try:
        return cached_file(path, blocks)
    except OSError as error:
        message = f"Cannot write to {path.parent}: {error.strerror}."
        fix = "Free some space, or choose another --data-cache-path."
        raise UserError(message, fix, code="cache") from None
