"""The diagrams of lesson 3."""

from lessons.lab.drawing import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    PALE,
    PURPLE,
    RESULT,
    TROUBLE,
    Picture,
    arrow,
    box,
    canvas,
    cells,
    label,
    tint,
)


def scatter() -> Picture:
    """Rows of points flow into the rows of sums that their labels name."""
    labels, colors = (0, 2, 0, 1, 0, 2, 0), (BLUE, ORANGE, GREEN)
    picture, axes = canvas(25, 9.2, "Update, for N = 7, D = 4, K = 3: many writers, few places")
    cells(axes, 2, 0.4, (7, 4), lambda row, _: tint(colors[labels[row]], 0.5))
    cells(axes, 7, 0.4, (7, 1), text=lambda row, _: labels[row])
    cells(axes, 16, 2.4, (3, 4), lambda row, _: tint(colors[row], 0.9))
    cells(axes, 21.5, 2.4, (3, 1), text=lambda row, _: labels.count(row))
    for row, cluster in enumerate(labels):
        arrow(axes, (8.2, row + 0.9), (15.8, cluster + 2.9 + (row - 3) / 12), colors[cluster])
    label(axes, 4, 8.4, "points\na thread for each cell")
    label(axes, 7.5, 8.05, "labels")
    label(axes, 18, 6.1, "sums, K x D")
    label(axes, 22, 6.1, "counts")
    return picture


def lost_update() -> Picture:
    """Two threads add to a sum of 10, without and with an atomic."""
    picture, axes = canvas(25, 9.6, "Thread A adds 1 and thread B adds 2, to a sum of 10")
    plain = [(0, "load 10"), (1, "load 10"), (0, "add: 11"), (1, "add: 12")]
    plain += [(0, "store 11"), (1, "store 12")]
    for top, title in (1.1, "sum += x"), (5.9, "cuda.atomic.add"):
        label(axes, 0.4, top - 0.6, title, ha="left", family="monospace", weight="bold")
        for row, name in enumerate(("thread A", "thread B", "in memory")):
            label(axes, 3.4, top + row + 0.5, name, ha="right", color=GRAY)
    for step, (thread, text) in enumerate(plain):
        box(axes, 3.8 + 2.7 * step, 1.1 + thread, 2.7, 1, tint((BLUE, PURPLE)[thread], 0.4), text)
        box(axes, 3.8 + 2.7 * step, 3.1, 2.7, 1, PALE, str(max(10, step + 7)))
    label(axes, 20.4, 3.6, "A's 1 is lost", ha="left", color=TROUBLE, weight="bold")
    box(axes, 3.8, 5.9, 8.1, 1, tint(BLUE, 0.4), "load 10, add, store 11")
    box(axes, 6.5, 6.9, 5.4, 1, PALE, "waits its turn")
    box(axes, 11.9, 6.9, 8.1, 1, tint(PURPLE, 0.4), "load 11, add, store 13")
    for step, value in enumerate((10, 10, 11, 11, 11, 13)):
        box(axes, 3.8 + 2.7 * step, 7.9, 2.7, 1, PALE, str(value))
    label(axes, 20.4, 8.4, "both count", ha="left", color=RESULT, weight="bold")
    return picture
