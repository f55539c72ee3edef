"""The diagrams of lesson 5."""

import numpy as np

from lessons.lab.drawing import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    TROUBLE,
    Picture,
    arrow,
    box,
    canvas,
    label,
    tint,
)


def float_line() -> Picture:
    """The fields of a float32, and the values of a float with a fraction of three bits."""
    picture, axes = canvas(
        34, 9.6, "A float has a fixed number of digits, so its gaps grow with it"
    )
    fields = (
        (1, 1, GRAY, "±"),
        (2, 8, ORANGE, "exponent: 8 bits"),
        (10, 23, BLUE, "fraction: 23 bits"),
    )
    for x, width, color, text in fields:
        box(axes, x, 0.6, width, 1.4, tint(color, 0.45), text)
    label(axes, 6, 2.8, "which power of two", color=GRAY)
    label(axes, 21.5, 2.8, "which of 8,388,608 equal steps toward the next power", color=GRAY)
    axes.plot([1, 33], [6, 6], color=GRAY, lw=1)
    for power in 1, 2, 4, 8:
        for value in power * (1 + np.arange(8) / 8):
            axes.plot([1 + 2 * value] * 2, [5.6, 6.4], color=BLUE, lw=1.3)
    for power in 1, 2, 4, 8, 16:
        axes.plot([1 + 2 * power] * 2, [5.2, 6.8], color=ORANGE, lw=2.5)
        label(axes, 1 + 2 * power, 7.5, str(power))
    label(axes, 17, 8.8, "drawn with 8 steps between one power and the next", color=GRAY)
    return picture


def widening() -> Picture:
    """How one literal spreads through a loop."""
    picture, axes = canvas(26, 7.6, "One literal decides the type of the whole sum")
    rows = [
        (0.9, "total = 0.0", ("float32", "convert", "float64 add", "convert", "float32")),
        (4.4, "total = float32(0)", ("float32", "", "float32 add", "", "float32")),
    ]
    for y, code, steps in rows:
        label(axes, 0.5, y - 0.3, code, ha="left", family="monospace", weight="bold")
        shown = [(0.5 + 5.2 * i, text) for i, text in enumerate(steps) if text]
        for i, (x, text) in enumerate(shown):
            color = GREEN if text.startswith("float32") else TROUBLE
            box(axes, x, y + 0.4, 4, 1.3, tint(color, 0.4), text)
            if i:
                arrow(axes, (shown[i - 1][0] + 4.1, y + 1.05), (x - 0.1, y + 1.05))
    for x, text in (2.5, "each term"), (12.9, "total += term"), (23.3, "the store"):
        label(axes, x, 6.9, text, color=GRAY)
    return picture
