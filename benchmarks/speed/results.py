"""The results as Markdown tables and as a plot."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.speed.contest import OURS, Contest
from benchmarks.speed.machine import Hardware
from benchmarks.speed.start_up import PEER
from benchmarks.speed.works import PEERS, WORKS


def table(contests: dict[str, Contest], hardware: Hardware) -> Iterator[str]:
    yield (
        "| work | trainer | tokens/s | our speed | peak GiB | our memory | first step, s "
        "| loss, first and last | of the limit | TFLOP/s |"
    )
    yield "| --- " * 10 + "|"
    for name, contest in contests.items():
        for side, turns in contest.sides.items():
            speed, peak = _speed(contest, side), _peak(contest, side)
            ours, speeds = side == OURS, [turn.tokens_per_second for turn in turns]
            cells = (
                WORKS[name].title * ours,
                PEERS.get(side, side),
                f"{speed:,.0f}" + f" ({min(speeds):,.0f} to {max(speeds):,.0f})" * (len(turns) > 1),
                "" if ours else f"{_speed(contest, OURS) / speed:.2f}×",
                f"{peak / 2**30:.2f}",
                "" if ours else f"{_peak(contest, OURS) / peak:.0%}",
                f"{median(turn.first_step_seconds for turn in turns):.0f}",
                f"{turns[0].losses[0]:.4f}, {turns[0].losses[-1]:.4f}",
                f"{speed * contest.flops_per_token / hardware.limit:.0%}",
                f"{speed * contest.flops_per_token / 1e12:.3g}",
            )
            yield f"| {' | '.join(cells)} |"


def start_up_table(seconds: dict[str, float]) -> Iterator[str]:
    yield "| command | seconds | our speed |"
    yield "| --- | --- | --- |"
    for name, taken in seconds.items():
        ratio = "" if name == PEER else f"{seconds[PEER] / taken:.1f}×"
        yield f"| `{name}` | {taken:.2f} | {ratio} |"


def plot(contests: dict[str, Contest], hardware: Hardware, path: Path) -> None:
    from matplotlib.figure import Figure

    pairs = [
        (f"{WORKS[name].title}\nbeside {PEERS[side]}", contest, side)
        for name, contest in contests.items()
        for side in contest.sides
        if side not in (OURS, "bare")
    ][::-1]
    figure = Figure((9, 1.2 + 0.6 * len(pairs)), layout="constrained")
    figure.suptitle(f"{hardware.name}, {hardware.precision}. The dashed line is the peer.")
    panels = (("Our speed", _speed, "{:.1f}×"), ("Our peak memory", _peak, "{:.0%}"))
    for axes, (title, of, shown) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        ratios = [of(contest, OURS) / of(contest, side) for _, contest, side in pairs]
        bars = axes.barh([label for label, _, _ in pairs], ratios, height=0.6, color="#2a6fb0")
        axes.bar_label(bars, [shown.format(ratio) for ratio in ratios], padding=3)
        axes.axvline(1, color="#999999", linestyle="--")
        axes.set(title=title, xticks=[], xlim=(0, 1.15 * max(1, *ratios)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _speed(contest: Contest, side: str) -> float:
    return median(turn.tokens_per_second for turn in contest.sides[side])


def _peak(contest: Contest, side: str) -> float:
    return median(turn.peak_bytes for turn in contest.sides[side])
