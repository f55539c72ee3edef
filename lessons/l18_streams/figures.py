"""The timelines of lesson 18."""

from collections.abc import Mapping, Sequence

from lessons.l18_streams.lesson import LESSON
from lessons.l18_streams.machine import ENGINES, Span, busy, duration
from lessons.lab import bench
from lessons.lab.device import has_gpu
from lessons.lab.drawing import BLUE, GRAY, INK, ORANGE, Picture, tint
from lessons.lab.results import Results, table

_ROWS = ("host: fill", "link: upload", "GPU: kernel")


def timelines(runs: Mapping[str, Sequence[Span]], unit: str = "time in the model") -> Picture:
    """Pipelines on one time axis, a row for each engine. Even chunks are blue, odd ones orange."""
    picture = Picture(figsize=(9, 0.5 + 1.6 * len(runs)), layout="constrained")
    longest = max(map(duration, runs.values())) or 1
    for panel, (title, spans) in enumerate(runs.items(), 1):
        axes = picture.add_subplot(len(runs), 1, panel)
        for row, engine in enumerate(ENGINES):
            for i, (_, start, end) in enumerate(s for s in spans if s.engine == engine):
                color = tint(ORANGE if i % 2 else BLUE, 0.55)
                axes.barh(row, end - start, 0.8, start, color=color, edgecolor="white")
                if end - start > longest / 70:
                    middle = (start + end) / 2
                    axes.text(middle, row, str(i), ha="center", va="center", color=INK, size=9)
            share = busy(spans, engine) / (duration(spans) or 1)
            axes.text(1.01 * longest, row, f"{share:.0%} busy", va="center", color=GRAY, size=9)
        axes.set_yticks(range(len(ENGINES)), _ROWS)
        axes.set(xlim=(0, 1.1 * longest), ylim=(2.6, -0.6))
        axes.set_title(title, loc="left", weight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(unit)
    return picture


def measured(results: Results | None = None) -> Picture | None:
    """Print the experiment's totals and draw its timeline: from the GPU here, or the record."""
    jobs = [bench.Job(LESSON.number, "overlap")]
    if results is None:
        results = bench.time_jobs(jobs, "measured()") if has_gpu() else bench.recorded_for(jobs)
    if results is None or not results.timings[0].numbers:
        print(results or "There is no GPU here, and no timeline has been recorded yet.")
        return None
    timing = results.timings[0]
    spans = [Span(engine, *step) for engine, steps in timing.timeline.items() for step in steps]
    rows = [[name, f"{value:,.1f}"] for name, value in timing.totals.items()]
    print(f"{results.provenance}.\n\n{table(['8 chunks of 64 MB, D=32', ''], rows)}")
    return timelines(
        {f"Overlapped, at the larger K, on {results.card.name}": spans}, "milliseconds"
    )
