"""Pictures of what the emulator saw, and of the bench's results."""

from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from lessons.lab import drawing
from lessons.lab.drawing import BLUE, GRAY, GREEN, ORANGE, PALE, TROUBLE, Picture, box, label, tint
from lessons.lab.emulator import Report, Request
from lessons.lab.emulator.report import BANK_BYTES, N_BANKS, SECTOR_BYTES
from lessons.lab.results import Results, Timing
from lessons.lab.tasks import ASSIGN, UPDATE, Case

HEADLINES = {
    (ASSIGN.ladder, ASSIGN.bench_cases[0]): ("Assign", BLUE),
    (UPDATE.ladder, UPDATE.bench_cases[-1]): ("Update, under contention", GREEN),
}


def _lanes(axes: Axes, request: Request, targets: dict[int, float], y: float) -> None:
    """The warp's lanes in a row, each with a line down to the x of its target."""
    label(axes, 0.5, 0.4, request.line.text[:110], ha="left", family="monospace", size=9)
    label(axes, 2.7, 1.7, "lane", ha="right", color=GRAY)
    for lane in range(32):
        box(axes, 3 + lane, 1.2, 1, 1, tint(BLUE) if lane in targets else PALE, str(lane))
    for lane, x in targets.items():
        axes.plot([3.5 + lane, x], [2.2, y], color=BLUE, lw=0.8, alpha=0.6)


def sectors(request: Request) -> Picture:
    """The 32-byte sectors that one global request touches, and how much of each it uses."""
    touched = sorted(request.sectors)
    used = {at + i for at in request.addresses.values() for i in range(request.width)}
    title = (
        f"One {request.kind} of {request.array}: {len(touched)} sector{'s' * (len(touched) > 1)}, "
        f"{len(used)} of {len(touched) * SECTOR_BYTES} bytes used"
    )
    picture, axes = drawing.canvas(35.5, 7.6, title)
    width = min(8.0, 32 / len(touched))
    left = {sector: 3 + i * width for i, sector in enumerate(touched)}

    def x_of(address: float) -> float:
        sector, offset = divmod(address, SECTOR_BYTES)
        return left[int(sector)] + 0.88 * width * offset / SECTOR_BYTES

    middles = {lane: x_of(at + request.width / 2) for lane, at in request.addresses.items()}
    _lanes(axes, request, middles, 5)
    label(axes, 2.7, 5.6, "sector", ha="right", color=GRAY)
    for sector, x in left.items():
        box(axes, x, 5, 0.88 * width, 1.2, tint(TROUBLE))
        size = 8 if sector - touched[0] < 1000 else 6
        label(axes, x + 0.44 * width, 6.7, str(sector - touched[0]), color=GRAY, size=size)
    for at in set(request.addresses.values()):
        span = 0.88 * width * request.width / SECTOR_BYTES
        axes.fill_between([x_of(at), x_of(at) + span], 5.05, 6.15, color=GREEN, lw=0, zorder=2)
    return picture


def banks(request: Request) -> Picture:
    """The words that one shared request asks of each bank; a stack is served one word a pass.

    A wide access is served in phases, and the first is drawn.
    """
    lanes = request.phases[0]
    words: dict[int, set[int]] = defaultdict(set)
    for lane in lanes:
        first = request.addresses[lane] // BANK_BYTES
        for word in range(first, first + max(1, request.width // BANK_BYTES)):
            words[word % N_BANKS].add(word)
    depth = max(map(len, words.values()))
    verdict = f"{depth}-way bank conflict" if depth > 1 else "no bank conflict"
    step = min(1.0, 8 / depth)
    title = f"One {request.kind} of {request.array}: {verdict}"
    picture, axes = drawing.canvas(35.5, 6.6 + depth * step, title)
    targets = {lane: 3.5 + request.addresses[lane] // BANK_BYTES % N_BANKS for lane in lanes}
    _lanes(axes, request, targets, 5)
    label(axes, 2.7, 5.5, "bank", ha="right", color=GRAY)
    label(axes, 2.7, 6.6, "words", ha="right", color=GRAY)
    for bank in range(N_BANKS):
        box(axes, 3 + bank, 5, 1, 1, PALE, str(bank))
        for level in range(len(words[bank])):
            box(axes, 3 + bank, 6.1 + level * step, 1, step, TROUBLE if level else GREEN)
    return picture


def pileups(report: Report, array: str) -> Picture:
    """How many global atomics land on each element of an array. They are served in turn."""
    hits = {offset: n for (name, offset), n in report.pileups.items() if name == array}
    width = report.worst_request("global", "atomic", array).width
    picture, (axes,) = drawing.chart(height=2.8)
    heights = [hits.get(offset, 0) for offset in range(0, max(hits) + 1, width)]
    axes.stairs(heights, fill=True, color=TROUBLE)
    axes.set(xlabel=f"element of {array}, in memory order", ylabel="atomics")
    title = f"{sum(heights):,} atomics on {array}; the longest queue is {max(heights):,}"
    axes.set_title(title, loc="left", weight="bold")
    return picture


def _bars(axes: Axes, timings: Sequence[Timing], title: str, color: str = BLUE) -> None:
    """Each time as a bar, with its speed-up over the first."""
    times = [timing.ms or 0.0 for timing in timings]
    colors = [ORANGE if timing.yours else color for timing in timings]
    bars = axes.barh([timing.label for timing in timings], times, 0.7, color=colors, log=True)
    axes.bar_label(bars, [f"{ms:,.3g} ms   {times[0] / ms:,.1f}x" for ms in times], padding=4)
    low, high = min(times) / 3, max(times)
    axes.set(xlim=(low, high * (high / low) ** 0.45), xlabel="milliseconds (log scale)")
    # Matplotlib labels the minor ticks of a short log axis, and those labels run into each other.
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left", weight="bold", size=11)


def _timed(results: Results) -> dict[tuple[str, Case], list[Timing]]:
    return {
        key: timed
        for key, timings in results.ladders().items()
        if (timed := [timing for timing in timings if timing.ms])
    }


def ladder(results: Results) -> Picture:
    """Every ladder of these results, one below the other."""
    groups = _timed(results)
    heights = [len(timed) + 1 for timed in groups.values()]
    picture = Picture(figsize=(9, 0.3 * sum(heights) + 0.6 * len(groups) + 0.7))
    picture.set_layout_engine("constrained")
    picture.supxlabel(results.provenance, size=9, color=GRAY, wrap=True)
    grid = picture.add_gridspec(len(groups), height_ratios=heights)
    for i, ((name, case), timed) in enumerate(groups.items()):
        _bars(picture.add_subplot(grid[i]), timed, f"{name}, {case}")
    return picture


def headline(results: Results) -> Picture:
    """The assign ladder and the contended update ladder, side by side."""
    groups = _timed(results)
    picture = Picture(figsize=(11, 3.6), layout="constrained")
    caption = "Each bar is a lesson's stage, with its speed-up over the first"
    picture.supxlabel(f"{caption}. {results.provenance}.", size=9, color=GRAY)
    panels = picture.subplots(1, len(HEADLINES))
    for axes, ((name, case), (title, color)) in zip(panels, HEADLINES.items(), strict=True):
        _bars(axes, groups[name, case], f"{title}\n{case}", color)
    return picture
