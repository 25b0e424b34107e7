"""Adapts a saved run's settings and data for `toolkit eval`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace

from toolkit import Run, SavedModel
from toolkit_bit.data.corpus import corpus_digest, prepare_source
from toolkit_bit.data.samples import ByteFile, Samples
from toolkit_bit.data.sources import find_sources
from toolkit_bit.settings import BitSettings

_ALL = 2**62  # Bytes.


def prepare_evaluation(
    saved: SavedModel, run: Run[BitSettings], data: str | None, say: Callable[[str], None]
) -> Run[BitSettings]:
    prepared = dict(run.prepared)
    if data:
        settings = run.settings.model_copy(update={"data_path": (data,), "eval_bytes": _ALL})
        (file,) = (prepare_source(source, settings, say) for source in find_sources(settings))
        held_out = replace(file, held_out_path=file.held_out_path or file.path)
        prepared = {"corpus": [asdict(held_out)], "data_fingerprint": None}
        run = replace(run, settings=settings)
    elif files := _intact_corpus(run):
        # A run of the first release has no digest, and its plain files are read in place.
        prepared["data_fingerprint"] = Samples(files, run.settings).fingerprint()
    else:
        prepared = {}
    if not run.resume:
        prepared["evaluated_weights"] = str(saved.path)
    return replace(run, prepared=prepared)


def _intact_corpus(run: Run[BitSettings]) -> list[ByteFile] | None:
    with suppress(OSError, KeyError):
        files = [ByteFile(**entry) for entry in run.prepared["corpus"]]
        digest = corpus_digest(files, run.settings)
        if digest == run.prepared.get("input_digests", {}).get("data", digest):
            return files
    return None
