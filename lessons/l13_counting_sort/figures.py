"""The diagrams of lesson 13."""

from itertools import pairwise

import numpy as np

from lessons.lab.drawing import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    PALE,
    PURPLE,
    Picture,
    arrow,
    box,
    canvas,
    label,
    tint,
)

_COLORS = (BLUE, ORANGE, PURPLE, GREEN)


def three_steps() -> Picture:
    """A counting sort of ten labels, one of whose clusters is empty."""
    labels = np.array([1, 0, 3, 0, 1, 0, 3, 0, 0, 1])
    ranks = [int((labels[:point] == k).sum()) for point, k in enumerate(labels)]
    counts = np.bincount(labels)
    offsets = np.concatenate([[0], counts.cumsum()])
    picture, axes = canvas(25, 10.6, "A counting sort, for N = 10 and K = 4")
    for name, y in ("point", 0.3), ("labels", 1.3), ("ranks", 2.5), ("order", 7.5):
        label(axes, 2.7, y + 0.5, name, ha="right", family="monospace")
    for point, (k, rank) in enumerate(zip(labels, ranks, strict=True)):
        x, place, color = 3 + point, offsets[k] + rank, _COLORS[k]
        label(axes, x + 0.5, 0.8, str(point), color=GRAY)
        box(axes, x, 1.3, 1, 1, tint(color, 0.6), str(k))
        box(axes, x, 2.5, 1, 1, tint(color), str(rank))
        arrow(axes, (x + 0.5, 3.5), (3.5 + place, 7.5), color)
        box(axes, 3 + place, 7.5, 1, 1, tint(color, 0.6), str(point))
    for k, (start, end) in enumerate(pairwise(offsets)):
        if end > start:
            label(axes, 3 + (start + end) / 2, 9, f"cluster {k}", color=_COLORS[k], size=9)
    for offset in set(offsets):
        axes.plot([3 + offset] * 2, [7.5, 9.5], color=GRAY, lw=1)
        label(axes, 3 + offset, 9.9, str(offset), color=GRAY)

    for y, title, name, values in (
        (1.3, "1. count, and keep each rank", "counts", counts),
        (4.7, "2. scan the counts", "offsets", offsets),
    ):
        label(axes, 15, y - 0.6, title, ha="left", weight="bold")
        label(axes, 15, y + 0.5, name, ha="left", family="monospace")
        for k, value in enumerate(values):
            box(axes, 17.6 + k, y, 1, 1, tint(_COLORS[k]) if k < 4 else PALE, str(value))
    label(axes, 15, 7.5, "3. place each point", ha="left", weight="bold")
    label(axes, 15, 8.5, "at offsets[label] + rank", ha="left", family="monospace")
    return picture


def scan() -> Picture:
    """An inclusive scan by `shfl_up_sync`, in a warp of eight lanes."""
    picture, axes = canvas(25, 9.4, "A scan in three steps, if a warp had 8 lanes")
    values = [3, 1, 4, 1, 5, 9, 2, 6]
    for level in range(4):
        y, hop = 0.4 + 2.5 * level, 1 << level
        for lane, value in enumerate(values):
            box(axes, 4 + 1.4 * lane, y, 1.4, 1, tint(GREEN if lane < hop else BLUE), str(value))
            if level < 3 and lane >= hop:
                arrow(axes, (4.7 + 1.4 * (lane - hop), y + 1), (4.7 + 1.4 * lane, y + 2.5), BLUE)
        note = f"sums of the last {hop} values" if level else "the values; green is finished"
        label(axes, 15.8, y + 0.5, note, ha="left", color=GRAY)
        if level < 3:
            label(axes, 3.5, y + 1.75, f"hop {hop}", ha="right", color=GRAY)
        values = [v + (values[lane - hop] if lane >= hop else 0) for lane, v in enumerate(values)]
    return picture
