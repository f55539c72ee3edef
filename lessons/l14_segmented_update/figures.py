"""The diagrams of lesson 14."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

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

_COLORS = (BLUE, ORANGE, PURPLE, GREEN)


def runs_and_segments() -> Picture:
    """Equal runs over unequal clusters, with an atomic at the end of each segment."""
    counts, run = (14, 2, 5, 3), 6
    clusters = np.repeat(range(4), counts)
    order = np.random.default_rng(0).permutation(len(clusters))
    picture, axes = canvas(29.5, 8.4, "24 points, 4 clusters, runs of 6: 7 atomics for a feature")
    label(axes, 2.6, 2, "order", ha="right", family="monospace")
    label(axes, 2.6, 3.5, "total", ha="right", family="monospace")
    label(axes, 2.6, 7.2, "sums", ha="right", family="monospace")
    for k, color in enumerate(_COLORS):
        box(axes, 8.5 + 4.6 * k, 6.7, 4, 1, tint(color, 0.6), f"cluster {k}")
    for number, first in enumerate(range(0, len(order), run)):
        left = 3 + 6.6 * number
        label(axes, left + run / 2, 0.8, f"run {number}", weight="bold")
        for i in range(run):
            color = _COLORS[clusters[first + i]]
            box(axes, left + i, 1.5, 1, 1, tint(color, 0.6), str(order[first + i]))
        for k, places in groupby(clusters[first : first + run]):
            width = len(list(places))
            box(axes, left, 3, width, 1, tint(_COLORS[k]), "+")
            arrow(axes, (left + width / 2, 4), (9.6 + 4.6 * k + 0.6 * number, 6.7), _COLORS[k])
            left += width
    return picture


def limbs() -> Picture:
    """Three floats on one decimal grid, cut into digits that add up column by column."""
    picture, axes = canvas(25, 8.6, "Fixed point in decimal, with limbs of three places")
    rows = {"52,310": (52, 310, 0), "0.004": (0, 0, 4), "-52,299.75": (-52, -300, 250)}
    for i, unit in enumerate(("thousands", "ones", "thousandths")):
        x = 6 + 3.6 * i
        label(axes, x + 1.7, 0.5, f"limb {2 - i}", weight="bold")
        label(axes, x + 1.7, 1.3, unit, color=GRAY)
        for row, digits in enumerate(rows.values()):
            box(axes, x, 2 + 1.2 * row, 3.4, 1.1, tint(BLUE) if digits[i] else PALE, str(digits[i]))
        box(axes, x, 6.2, 3.4, 1.1, tint(GREEN, 0.5), str(sum(d[i] for d in rows.values())))
    for row, value in enumerate(rows):
        label(axes, 5.4, 2.55 + 1.2 * row, value, ha="right")
    axes.plot([6, 16.6], [5.85, 5.85], color=INK, lw=1)
    label(axes, 5.4, 6.75, "10.254", ha="right", weight="bold")
    label(axes, 17.3, 3.7, "a digit may be negative", ha="left", color=GRAY)
    label(axes, 17.3, 6.75, "each column is an integer\nsum, in any order", ha="left", color=GRAY)
    label(axes, 11.3, 8, "with 7 significant places, 52,310 + 0.004 is 52,310", color=TROUBLE)
    return picture


def side_by_side(before: NDArray[np.uint8], after: NDArray[np.uint8]) -> Picture:
    """A photo, and the same in fewer colors."""
    picture, panels = chart(2)
    for axes, image in zip(panels, (before, after), strict=True):
        axes.imshow(image, interpolation="nearest")
        axes.set_title(f"{len(np.unique(image.reshape(-1, 3), axis=0)):,} colors")
        axes.set_axis_off()
    return picture
