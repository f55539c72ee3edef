"""The diagrams of lesson 6."""

from lessons.lab.drawing import (
    BLUE,
    GRAY,
    PALE,
    PURPLE,
    RESULT,
    TROUBLE,
    Picture,
    arrow,
    box,
    canvas,
    label,
    tint,
)


def fusion() -> Picture:
    """Where the distances go, with two kernels and with one."""
    picture, axes = canvas(27, 8.2, "Fusion keeps the distances on the chip")
    for y, name in (1.2, "on the\nchip"), (5, "global\nmemory"):
        box(axes, 2.6, y, 24.2, 2.6, PALE)
        label(axes, 2.3, y + 1.3, name, ha="right", color=GRAY)
    label(axes, 10, 0.6, "lesson 2: two kernels", weight="bold")
    label(axes, 22.5, 0.6, "now: one", weight="bold")
    kernels = (4, 4.6, "fill_distances"), (11.4, 4.6, "row_argmin"), (19.4, 6.2, "nearest_center")
    for x, width, text in kernels:
        box(axes, x, 1.8, width, 1.4, tint(RESULT, 0.5), text)
    arrays = [(3, 2.8, BLUE, "inputs"), (6.4, 7.2, TROUBLE, "distances, N x K")]
    arrays += [(14.2, 2.6, PURPLE, "labels"), (19, 2.8, BLUE, "inputs")]
    for x, width, color, text in [*arrays, (23.4, 2.6, PURPLE, "labels")]:
        box(axes, x, 5.6, width, 1.4, tint(color, 0.45), text)
    for x in 4.8, 12.4, 20.4:
        arrow(axes, (x, 5.5), (x, 3.3))
    for x in 7.6, 15.3, 24.7:
        arrow(axes, (x, 3.3), (x, 5.5))
    return picture


def online_argmin() -> Picture:
    """One thread's two variables, as the distances go by."""
    picture, axes = canvas(25, 6.4, "An online argmin: two variables stand for the whole row")
    for y, name in (0.9, "center"), (2.1, "its distance"), (3.7, "best"), (4.9, "label"):
        label(axes, 3.8, y, name, ha="right")
    best, winner = float("inf"), 0
    box(axes, 4.2, 3.1, 2.2, 1.2, PALE, "inf")
    box(axes, 4.2, 4.3, 2.2, 1.2, PALE, "0")
    for center, distance in enumerate((7, 9, 4, 6, 2, 8, 2, 5)):
        x, wins = 6.6 + 2.2 * center, distance < best
        if distance == best:
            label(axes, x + 1.1, 6, "a tie changes nothing", color=TROUBLE)
        if wins:
            best, winner = distance, center
        label(axes, x + 1.1, 0.9, str(center), color=GRAY)
        box(axes, x, 1.5, 2.2, 1.2, tint(BLUE), str(distance))
        for y, value in (3.1, best), (4.3, winner):
            box(axes, x, y, 2.2, 1.2, tint(RESULT, 0.55) if wins else PALE, str(value))
    return picture
