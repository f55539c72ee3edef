"""The diagrams of lesson 4."""

import numpy as np

from lessons.lab.drawing import (
    BLUE,
    GRAY,
    GREEN,
    INK,
    ORANGE,
    PALE,
    PURPLE,
    TROUBLE,
    Picture,
    arrow,
    box,
    canvas,
    chart,
    label,
    tint,
)
from lessons.lab.results import Results
from lessons.lab.tasks import ASSIGN, UPDATE

H100_BYTES_PER_S, H100_FLOPS = 3.35e12, 67e12  # nominal, for the SXM card


def two_clocks() -> Picture:
    """The host runs ahead of the GPU, and each stopwatch sees a different span."""
    picture, axes = canvas(25, 8.6, "A launch only puts the kernel in a queue")
    for y, name in (2.6, "host"), (5.3, "GPU"):
        label(axes, 1.9, y, name, ha="right", weight="bold")
    box(axes, 2.3, 2, 5, 1.2, tint(ORANGE, 0.5), "compile (first call only)")
    box(axes, 7.3, 2, 2.2, 1.2, tint(BLUE, 0.5), "launch")
    box(axes, 9.5, 2, 3.5, 1.2, tint(BLUE, 0.2), "more Python")
    box(axes, 13, 2, 9.6, 1.2, PALE, "synchronize(): waits for the GPU")
    box(axes, 10.2, 4.7, 11.8, 1.2, tint(GREEN, 0.5), "the kernel runs")
    arrow(axes, (9.3, 3.2), (10.2, 4.7))
    arrow(axes, (22, 4.7), (22.6, 3.2))
    spans = [
        (7.3, 9.5, 1.5, 0.8, "what the host's clock sees, if you do not wait", TROUBLE),
        (10.2, 22, 6.5, 7.3, "what two events see", PURPLE),
    ]
    for left, right, y, text_y, text, color in spans:
        axes.plot([left, right], [y, y], color=color, lw=2, marker="|", ms=10, mew=2)
        label(axes, (left + right) / 2, text_y, text, color=color, weight="bold")
    label(axes, 24.6, 8, "time →", ha="right", color=GRAY)
    return picture


def roofline(record: Results | None = None) -> Picture:
    """The roof over our two jobs; with a record, its card's, and where lessons 2 and 3 stand."""
    bandwidth, peak, name = H100_BYTES_PER_S, H100_FLOPS, "an H100"
    if record:
        bandwidth, peak, name = record.card.bytes_per_s, record.card.float32_flops, record.card.name
    picture, (axes,) = chart(height=3.8)
    intensity = np.array([0.05, peak / bandwidth, 5000])
    axes.loglog(intensity, np.minimum(peak, intensity * bandwidth) / 1e12, color=INK, lw=2)
    axes.text(2.6, 2.6 * bandwidth / 1.5e12, "memory is the limit", color=GRAY, va="top")
    axes.text(40, peak / 0.85e12, "arithmetic is the limit", color=GRAY)
    for task, color in (UPDATE, ORANGE), (ASSIGN, BLUE):
        x = task.flops(task.bench_cases[0]) / task.traffic(task.bench_cases[0])
        y = min(peak, x * bandwidth) / 1e12
        axes.plot(x, y, "o", color=color, ms=9)
        text = f"{task.ladder}, at best"
        axes.annotate(text, (x, y), (8, -14), textcoords="offset points", color=color)
    for timing in record.timings if record else ():
        if timing.lesson in (2, 3) and timing.ms and timing.case:
            at = timing.flops / timing.traffic, timing.flops / timing.ms / 1e9
            axes.plot(*at, "X", color=TROUBLE, ms=8)
            text = f"lesson {timing.lesson}, K={timing.case.n_clusters:,}"
            axes.annotate(text, at, (8, -4), textcoords="offset points", color=TROUBLE)
    axes.set(xlabel="intensity: flops for each byte that the job must move", ylabel="TFLOP/s")
    axes.set_ylim(top=peak / 0.4e12)
    axes.set_title(f"The float32 roofline of {name}", loc="left", weight="bold")
    return picture
