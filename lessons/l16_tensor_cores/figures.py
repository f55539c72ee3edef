"""The diagrams of lesson 16."""

from matplotlib.patches import Circle

from lessons.lab.drawing import (
    BLUE,
    CENTERS,
    GRAY,
    GREEN,
    ORANGE,
    PALE,
    POINTS,
    RESULT,
    Picture,
    arrow,
    box,
    canvas,
    label,
    tint,
)


def fragments(lane: int = 6) -> Picture:
    """Which lane holds each element of one mma's operands, with one lane's share picked out."""
    picture, axes = canvas(37, 19.4, f"One mma_k8. Each cell shows its lane; lane {lane} is dark.")
    parts = [
        (2.5, 16, POINTS, "a: 16 points x 8 features", ("a0", "a1")),
        (14.5, 8, CENTERS, "b: 8 centers x 8 features", ("b",)),
        (27.5, 16, RESULT, "c: 16 points x 8 centers", ("c0, c1", "c2, c3")),
    ]
    for x, n_rows, color, title, registers in parts:
        label(axes, x + 4, 0.7, title, weight="bold")
        for row in range(n_rows):
            for quad in range(4):
                holder, y = 4 * (row % 8) + quad, 1.6 + row + 0.3 * (row // 8)
                shade = tint(color, 0.75 if holder == lane else 0.18)
                if color == RESULT:
                    for half in range(2):
                        box(axes, x + 2 * quad + half, y, 1, 1, shade, str(holder))
                else:
                    box(axes, x + 2 * quad, y, 2, 1, shade, str(holder))
        for i, name in enumerate(registers):
            label(axes, x - 0.3, 2.1 + lane // 4 + 8.3 * i, name, ha="right", family="monospace")
    label(axes, 18.5, 12.5, "c += a @ b.T", family="monospace", size=12, weight="bold")
    label(axes, 18.5, 14.8, "a wide cell is one word:\ntwo float16 features", color=GRAY)
    return picture


def triangle() -> Picture:
    """Rounding moves a point and a center, and their distance by no more than both moves."""
    picture, axes = canvas(30, 7.6, "Rounding changes a distance by at most the two errors")
    ends = [("point", POINTS, 6.0, 2.2, (4.5, 2.2)), ("center", CENTERS, 23.0, 1.8, (24.4, 2.6))]
    for name, color, x, radius, true in ends:
        axes.add_patch(Circle((x, 3.6), radius, color=tint(color, 0.2)))
        axes.plot([x, true[0]], [3.6, true[1]], "o-", color=color, lw=2)
        label(axes, x, 4.3, "rounded", size=9)
        label(axes, true[0], true[1] - 0.8, name)
        label(axes, x, 6.7, f"radius: {name}_error", color=GRAY)
    axes.plot([6, 23], [3.6, 3.6], color=GRAY, zorder=1)
    axes.plot([4.5, 24.4], [2.2, 2.6], "--", color=GRAY, zorder=1)
    label(axes, 14.5, 4.3, "the distance that the screen sees")
    label(axes, 14.5, 1.7, "the distance that we want")
    return picture


def pipeline() -> Picture:
    """The roles in the library's kernel for Hopper. The counts are only a sketch."""
    picture, axes = canvas(32, 9.4, "The shipped kernel on Hopper (a sketch)")
    box(axes, 0.5, 1.4, 5, 3, tint(ORANGE), "centers, in\nglobal memory")
    arrow(axes, (5.6, 2.9), (10.4, 2.9))
    label(axes, 8, 2.1, "copy engine", size=9)
    box(axes, 5.6, 6, 4.8, 2, PALE, "producer:\none thread asks")
    arrow(axes, (8, 5.9), (8, 3.2))
    label(axes, 13, 0.6, "a ring in shared memory", size=9)
    states = {"in use": 0.8, "full": 0.8, "filling": 0.4, "empty": 0.1}
    for i, (state, strength) in enumerate(states.items()):
        box(axes, 10.5, 1.4 + 1.2 * i, 5, 1.2, tint(ORANGE, strength), state)
    label(axes, 25.7, 0.6, "consumers take turns on the tensor cores", size=9)
    for consumer in range(2):
        y = 1.4 + 2.6 * consumer
        arrow(axes, (15.6, 2), (19.6, y + 0.9))
        for turn in range(4):
            color, text = (GREEN, "multiply") if (turn + consumer) % 2 == 0 else (BLUE, "top two")
            box(axes, 19.7 + 3 * turn, y, 3, 1.8, tint(color, 0.4), text)
    arrow(axes, (19.7, 6.6), (31.6, 6.6))
    label(axes, 25.7, 7.3, "time", color=GRAY)
    return picture
