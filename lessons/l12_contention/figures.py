"""The diagrams of lesson 12."""

import numpy as np

from lessons.lab.drawing import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    PALE,
    PURPLE,
    TROUBLE,
    Picture,
    arrow,
    box,
    canvas,
    label,
    tint,
)

_BLOCKS = (BLUE, ORANGE, PURPLE)
_LABELS = np.array([[0, 0, 1, 0, 0], [0, 2, 0, 0, 1], [0, 0, 0, 1, 0]])


def queues() -> Picture:
    """The same additions on one global table, and on a private table for each block."""
    picture, axes = canvas(30, 15.4, "15 additions from 3 blocks, to 3 clusters")
    label(axes, 4.5, 0.6, "one table", weight="bold")
    label(axes, 20, 0.6, "a table for each block, then a merge", weight="bold")
    for cluster in range(3):
        for left in 3, 18.5:
            box(axes, left + cluster, 13, 1, 1, tint(GREEN, 0.6), str(cluster))
        waiting = np.nonzero(np.equal(_LABELS.T, cluster))[1].tolist()
        for place, block in enumerate(waiting):
            box(axes, 3 + cluster, 11.9 - 0.95 * place, 1, 0.95, tint(_BLOCKS[block], 0.7))
    for x in 4.5, 20:
        label(axes, x, 14.7, "sums, in global memory", color=GRAY)
    label(axes, 4.3, 3, "a queue\nof 11", ha="left", color=TROUBLE)

    for block, color in enumerate(_BLOCKS):
        left = 12.5 + 6 * block
        for cluster, count in enumerate(np.bincount(_LABELS[block], minlength=3)):
            box(axes, left + cluster, 6, 1, 1, PALE, str(cluster))
            for place in range(count):
                box(axes, left + cluster, 4.9 - 0.95 * place, 1, 0.95, tint(color, 0.7))
            box(axes, 18.5 + cluster, 11.9 - 0.95 * block, 1, 0.95, tint(color, 0.7))
        label(axes, left + 1.5, 7.6, f"block {block}, shared", color=GRAY)
        arrow(axes, (left + 1.5, 8.2), (18.5 + 1.5 * block, 9.8), color)
    label(axes, 22, 11.4, "queues of 3", ha="left", color=GREEN)
    return picture
