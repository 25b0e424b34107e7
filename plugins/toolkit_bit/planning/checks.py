"""Preflight for the BitTransformer: the shape, the launcher's flags, the token and the data."""

import os
from collections.abc import Iterator
from pathlib import Path

from toolkit import Finding, Run
from toolkit.data import HubDataset, Text, find_files, parse_blend
from toolkit_bit.data.corpus import first_release_corpus
from toolkit_bit.data.samples import check_size
from toolkit_bit.data.sources import File, find_sources, listed, no_text
from toolkit_bit.settings import WIKITEXT, BitSettings

_PLACEHOLDER_TOKEN = "your-token-here"
_WEIGHT_SHAPES = ("num_layers", "d_model", "num_heads", "dim_feedforward")
_COMPRESSED = (".zip", ".zst", ".zstd", ".xz", ".bz2", ".7z")


def check(run: Run[BitSettings]) -> list[Finding]:
    checks = _shape, _arithmetic, _gate, _evaluation, _token, _data
    return Finding.gather(*(each(run) for each in checks))


def _shape(run: Run[BitSettings]) -> Iterator[Finding]:
    settings = run.settings
    if settings.d_model % (2 * settings.num_heads):
        message = (
            f"--d-model {settings.d_model} does not divide into --num-heads {settings.num_heads} "
            "of an even size, which rotary positions need."
        )
        yield Finding("error", "shape", message, "Make --d-model a multiple of twice --num-heads.")
    ours, theirs = settings.model_dump(), run.resume.settings if run.resume else {}
    if differing := [n for n in _WEIGHT_SHAPES if theirs.get(n, ours[n]) != ours[n]]:
        sizes = ", ".join(f"--{n.replace('_', '-')} {theirs[n]} (not {ours[n]})" for n in differing)
        fix = "Give the profile and the flags that it was made with."
        yield Finding("error", "shape", f"The checkpoint has {sizes}.", fix)


def _arithmetic(run: Run[BitSettings]) -> Iterator[Finding]:
    s = run.settings
    if s.workers not in (None, s.world_size):
        message = f"--world-size {s.workers} is not --nproc {s.nproc} × --nnodes {s.nnodes}."
        yield Finding("error", "layout", message, "Make them agree, or drop --world-size.")
    passes = s.gradient_accumulation_steps
    if passes and passes * s.micro_batch_size * s.world_size != s.global_batch_size:
        message = (
            f"--global-batch-size {s.global_batch_size} is not --gradient-accumulation-steps "
            f"{passes} × --micro-batch-size {s.micro_batch_size} × {s.world_size} (the workers)."
        )
        yield Finding("error", "batch", message, "Give only one of the first two.")


def _gate(run: Run[BitSettings]) -> Iterator[Finding]:
    s = run.settings
    if s.gate == "stop" and s.gate_burn_in >= s.max_steps:
        message = f"--gate-burn-in {s.gate_burn_in} covers the whole run, so the gate cannot trip."
        yield Finding("warning", "gate", message, "Lower it below --max-steps.")


def _evaluation(run: Run[BitSettings]) -> Iterator[Finding]:
    selects = run.options.early_stopping_patience or run.options.load_best_model_at_end
    if selects and not run.settings.eval_bytes:
        message = "Early stopping and the best model need held-out data, and --eval-bytes is 0."
        yield Finding("error", "best", message, "Pass --eval-bytes 65536, for example.")


def _token(run: Run[BitSettings]) -> Iterator[Finding]:
    if os.environ.get("HF_TOKEN", "").strip() == _PLACEHOLDER_TOKEN:
        names = [name for _, name in parse_blend(run.settings.data_path)]
        sent = any(HubDataset.parse(name) for name in names)
        message = "HF_TOKEN holds the launcher's placeholder, which is not a token."
        fix = "Unset it, or set a real one. Public datasets need none."
        yield Finding("error" if sent else "warning", "hf-token", message, fix)


def _data(run: Run[BitSettings]) -> Iterator[Finding]:
    if "data_path" not in run.given and run.settings.data_path == (WIKITEXT,):
        fix = f"To add your own corpus: --data-path {WIKITEXT} PATH"
        yield Finding("info", "default-data", "The data is WikiText-103 alone.", fix)
    for source in () if first_release_corpus(run) else find_sources(run.settings):
        if isinstance(source.content, tuple):
            yield from _files(source.name, source.content, run)
        elif isinstance(source.content, HubDataset):
            yield source.content.origin()


def _files(name: str, files: tuple[File, ...], run: Run[BitSettings]) -> Iterator[Finding]:
    if records := tuple(file.path for file in files if file.form == "records"):
        yield from Text(name, records, run.settings.json_key).check()
    if lacking := [file.path for file in files if file.lacks_text]:
        yield no_text("error" if "json_key" in run.given else "warning", lacking, run.settings)
    pipes: list[Path] = []
    find_files(name, pipes.append)
    if pipes:
        yield Finding("warning", "skipped", f"In {name}, pipes are not read: {listed(pipes)}.")
    raw = [file.path for file in files if file.form == "raw"]
    packed = [path for path in raw if path.suffix.lower() in _COMPRESSED]
    if packed and not run.settings.raw_bytes:
        message = f"Compressed bytes are close to noise: {listed(packed)}."
        yield Finding("warning", "compressed", message, "Unpack them, or use gzip.")
    if all(file.form == "raw" for file in files):
        check_size(name, sum(file.path.stat().st_size for file in files), run.settings)
