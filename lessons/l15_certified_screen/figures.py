"""The diagrams of lesson 15."""

import numpy as np
from matplotlib.colors import ListedColormap

from lessons.lab.drawing import (
    BLUE,
    GRAY,
    GREEN,
    INK,
    ORANGE,
    PURPLE,
    TROUBLE,
    Picture,
    canvas,
    chart,
    label,
    tint,
)


def crumbling_borders() -> Picture:
    """The labels that float32 scores give to a square of the plane, as it moves from the origin."""
    picture, panels = chart(3, height=3.5)
    spots = np.array([[-0.6, -0.5], [0.5, -0.6], [0.1, 0.1], [-0.4, 0.7]])
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 160)] * 2), axis=-1)
    colors = ListedColormap([tint(color, 0.55) for color in (BLUE, ORANGE, GREEN, PURPLE)])
    for axes, offset in zip(panels, (0, 500, 2000), strict=True):
        points, centers = (grid + offset).astype(np.float32), (spots + offset).astype(np.float32)
        scores = (centers * centers).sum(-1) / 2 - (points[:, :, None] * centers).sum(-1)
        axes.imshow(
            scores.argmin(-1),
            cmap=colors,
            clim=(0, 3),
            extent=(-1, 1, -1, 1),
            origin="lower",
            interpolation="nearest",
        )
        axes.scatter(spots[:, 0], spots[:, 1], color=INK, s=18)
        axes.set_title(f"around ({offset}, {offset})", weight="bold")
        axes.set_axis_off()
    return picture


def certificate() -> Picture:
    """Scores with their error bars, for a point that is certified and for one that is not."""
    picture, axes = canvas(30, 8.6, "Computed scores, and where the true ones may lie")
    error = 1.7
    rows = [("certain", GREEN, (7.5, 14, 19.5, 26)), ("in doubt", TROUBLE, (7.5, 9.7, 18, 24.5))]
    for i, (verdict, color, scores) in enumerate(rows):
        y = 2 + 4.2 * i
        axes.plot([5, 29], [y, y], color=GRAY, lw=0.8)
        label(axes, 4.4, y, verdict, ha="right", weight="bold", color=color)
        for rank, x in enumerate(scores):
            shade = color if rank < 2 else GRAY
            axes.fill_between(
                [x - error, x + error], y - 0.4, y + 0.4, color=shade, alpha=0.3, lw=0
            )
            axes.plot(x, y, "o", color=shade)
        label(axes, scores[0], y - 1, "best")
        label(axes, scores[1] + 0.3, y - 1, "runner-up")
        axes.annotate(
            "", (scores[0], y + 0.9), (scores[1], y + 0.9), arrowprops={"arrowstyle": "<->"}
        )
        relation = ">" if scores[1] - scores[0] > 2 * error else "<"
        label(axes, (scores[0] + scores[1]) / 2, y + 1.6, f"gap {relation} 2 x error")
    return picture
