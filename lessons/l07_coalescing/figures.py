"""The diagrams of lesson 7."""

from lessons.lab.drawing import (
    BLUE,
    GRAY,
    GREEN,
    INK,
    ORANGE,
    PURPLE,
    Picture,
    box,
    canvas,
    label,
    tint,
)


def layouts() -> Picture:
    """The same 32 numbers in two orders, and the sectors that one load of each touches."""
    picture, axes = canvas(34, 12.4, "8 lanes load feature 0 of their own points (N = 8, D = 4)")
    colors = GREEN, BLUE, ORANGE, PURPLE
    orders = {
        "points, N x D: point after point": [(p, f) for p in range(8) for f in range(4)],
        "columns, D x N: feature after feature": [(p, f) for f in range(4) for p in range(8)],
    }
    for top, (title, order) in zip((0.6, 6.8), orders.items(), strict=True):
        label(axes, 1, top, title, ha="left", weight="bold")
        for x, (point, feature) in enumerate(order, 1):
            shade = tint(colors[feature], 0.2 if feature else 0.7)
            box(axes, x, top + 2.4, 1, 1.2, shade, str(point))
            if feature == 0:
                label(axes, x + 0.5, top + 1.8, "▼", color=GREEN)
        for sector in range(4):
            wanted = sum(feature == 0 for _, feature in order[8 * sector : 8 * sector + 8])
            left, color = 1.15 + 8 * sector, INK if wanted else tint(GRAY, 0.6)
            axes.plot([left, left + 7.7], [top + 3.9] * 2, color=color, lw=2)
            text = f"sector fetched, {wanted} of 8 used" if wanted else "not fetched"
            label(axes, left + 3.85, top + 4.6, text, color=color, size=9)
    label(axes, 33, 0.6, "digit: the point; color: the feature", ha="right", color=GRAY)
    return picture
