"""Chooses the rows to train on and the rows to hold out, by lots that the seed draws."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit_sft.data import store
from toolkit_sft.data.report import Selection, Share
from toolkit_sft.data.scan import LENGTHS, RATINGS, ROW, ROWS, digest
from toolkit_sft.settings import Data, Kind

SETTINGS = ("seed", "dev_fraction", "max_dev_rows", "max_train_rows")
_MOST_HELD_OUT = 500

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Scanned:
    """A source, and the folder that `Scanner.scan` wrote for it."""

    name: str
    folder: Path
    weight: float | None = None
    kind: Kind = "examples"

    @cached_property
    def rows(self) -> NDArray[Any]:
        return np.fromfile(self.folder / ROWS, ROW)

    def spans(self, chosen: Indices, first_token: int) -> Indices:
        """The samples of the `chosen` rows, as `store` describes them."""
        lengths = np.fromfile(self.folder / LENGTHS, "<i4")
        ends = first_token + np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
        counts = self.rows["sequences"].astype(np.int64)
        firsts, taken = (counts.cumsum() - counts)[chosen], counts[chosen]
        sequences = np.repeat(firsts - (taken.cumsum() - taken), taken) + np.arange(taken.sum())
        columns = [ends[sequences], ends[sequences + 1]]
        if self.kind == "rated":
            columns.append(np.fromfile(self.folder / RATINGS, np.uint8)[sequences])
        spans = np.stack(columns, axis=1)
        return spans.reshape(-1, 4) if self.kind == "pairs" else spans

    def part(self, chosen: Indices, first_token: int) -> store.Part:
        # KTO crosses a step's prompts and answers, so those of one pair must not be neighbours.
        sizes = self.rows["sequences"][chosen] if self.kind == "examples" else None
        return store.Part(self.name, self.weight, self.spans(chosen, first_token), sizes)


def select(
    train: list[Scanned], dev: list[Scanned], settings: Data, folder: Path | None
) -> Selection:
    """With a `folder`, it writes the splits there, over the sources' tokens put end to end."""
    if dev:
        held = _sample_of_dev(dev, settings)
        kept = [np.arange(len(source.rows)) for source in train]
    else:
        held = _hold_out(train, settings)
        kept = [_rest(at, train, held) for at in range(len(train))]
    kept = _sample_of_train(train, kept, settings)
    found = Selection(dev_rows=sum(map(len, held)))
    for at, (source, rows) in enumerate(zip(train, kept, strict=True)):
        sequences = (
            len(rows) if source.kind == "pairs" else int(source.rows["sequences"][rows].sum())
        )
        found.shares.append(Share(weight=source.weight, rows=len(rows), sequences=sequences))
        found.shares[-1].held_out = 0 if dev else len(held[at])
    if dev:
        prompts = [s.rows["prompt"][rows] for s, rows in zip(train, kept, strict=True)]
        asked = np.concatenate([source.rows["prompt"] for source in dev])
        found.overlap = int(np.isin(asked, np.concatenate(prompts)).sum())
    if folder:
        files = [source.folder / store.TOKENS for source in (*train, *dev)]
        starts = [0, *accumulate(map(store.token_count, files))]
        dev_starts = starts[len(train) :] if dev else starts
        splits = _parts(train, kept, starts), _parts(dev or train, held, dev_starts)
        found.fingerprint = store.write_splits(folder, files, *splits)
    return found


def _parts(sources: list[Scanned], chosen: list[Indices], starts: list[int]) -> list[store.Part]:
    return [*map(Scanned.part, sources, chosen, starts)]


def _hold_out(sources: list[Scanned], settings: Data) -> list[Indices]:
    fraction, sizes = Fraction(str(settings.dev_fraction)), [len(s.rows) for s in sources]
    wanted = [max(0, min(math.ceil(fraction * size), size - 1)) for size in sizes]
    quotas = _shared_evenly(settings.max_dev_rows or _MOST_HELD_OUT, wanted)
    distinct = np.concatenate([np.unique(source.rows["prompt"]) for source in sources])
    prompts, counts = np.unique(distinct, return_counts=True)
    return [
        _groups(source.rows, quota, prompts[counts > 1], settings.seed)
        for source, quota in zip(sources, quotas, strict=True)
    ]


def _rest(at: int, sources: list[Scanned], held: list[Indices]) -> Indices:
    """One source's rows to train on. It may have copies of rows that another holds out."""
    rows = np.delete(np.arange(len(sources[at].rows)), held[at])
    others = [s.rows["whole"][held[n]] for n, s in enumerate(sources) if n != at]
    if not others:
        return rows
    rest = rows[~np.isin(sources[at].rows["whole"][rows], np.concatenate(others))]
    return rest if len(rest) else rows


def _groups(rows: NDArray[Any], wanted: int, elsewhere: NDArray[Any], seed: int) -> Indices:
    """Rows that share a prompt stay together, and in training if it is in another source too.

    If no such group fits, rows are drawn one by one.
    """
    if not wanted:
        return np.arange(0)
    prompts, group, sizes = np.unique(rows["prompt"], return_inverse=True, return_counts=True)
    order, held, room = _by_lot(prompts, seed), [], wanted
    for at in order[~np.isin(prompts, elsewhere)[order]]:
        if sizes[at] <= room:
            held.append(at)
            if not (room := room - sizes[at]):
                break
    if held:
        return np.flatnonzero(np.isin(group, held))
    ends = pairwise([0, *rows["sequences"].cumsum().tolist()])
    return np.sort(_by_lot([range(*pair) for pair in ends], seed)[:wanted])


def _sample_of_dev(sources: list[Scanned], settings: Data) -> list[Indices]:
    sizes = [len(source.rows) for source in sources]
    if not settings.max_dev_rows:
        return [np.arange(size) for size in sizes]
    quotas = _shared_evenly(settings.max_dev_rows, sizes)
    return [
        _by_lot(source.rows["prompt"], settings.seed)[:quota]
        for source, quota in zip(sources, quotas, strict=True)
    ]


def _sample_of_train(sources: list[Scanned], kept: list[Indices], settings: Data) -> list[Indices]:
    """Each source's quota follows its weight, or else its size. Others fill what one cannot."""
    sizes = np.array([*map(len, kept)])
    if not (most := settings.max_train_rows) or sizes.sum() <= most:
        return kept
    weights = np.array([s.weight or len(rows) for s, rows in zip(sources, kept, strict=True)])
    is_whole = np.zeros(len(kept), bool)
    while True:
        shares = (most - sizes[is_whole].sum()) * weights / weights[~is_whole].sum()
        if not (short := ~is_whole & (shares > sizes)).any():
            break
        is_whole |= short
    quotas = np.diff(np.rint(np.where(is_whole, sizes, shares).cumsum()), prepend=0).astype(int)
    return [
        np.sort(rows[_by_lot(s.rows["whole"][rows], settings.seed)[: max(quota, bool(s.weight))]])
        for s, rows, quota in zip(sources, kept, quotas, strict=True)
    ]


def _shared_evenly(total: int, wanted: list[int]) -> list[int]:
    """Equal quotas that add up to `total` at most. What one does not want goes to the others."""
    quotas = [0] * len(wanted)
    for done, at in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        quotas[at] = min(wanted[at], total // (len(wanted) - done))
        total -= quotas[at]
    return quotas


def _by_lot(drawers: NDArray[Any] | list[range], seed: int) -> Indices:
    """An order that depends only on the seed and on each drawer, whatever the others are."""
    values = drawers if isinstance(drawers, list) else map(bytes, drawers)
    lots = np.fromiter((digest((seed, value)) for value in values), "S12", len(drawers))
    return lots.argsort(kind="stable")
