"""The diagrams of lesson 8."""

from lessons.lab.drawing import (
    CENTERS,
    GRAY,
    PALE,
    POINTS,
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


def tiles() -> Picture:
    """What one thread fetches and what it uses, with tiles of 4."""
    picture, axes = canvas(29, 14.4, "One step of one block, drawn with tiles of 4 x 4")
    x, y = 2, 1

    def source(color: str, row: int, column: int) -> str:
        if (row - 4, column - 4) == (y, x):
            return color
        return tint(color) if row >= 4 and column >= 4 else PALE

    for left, color, name in (0.6, CENTERS, "centers"), (20.4, POINTS, "points"):
        top = 5 if color == CENTERS else 1.4
        for row in range(8):
            for column in range(8):
                box(axes, left + column, top + row, 1, 1, source(color, row, column))
        label(axes, left + 4, top - 0.6, f"{name} (global): features →")
    cells(axes, 10, 9, (4, 4), lambda row, _: tint(CENTERS, 0.8 if row == y else 0.3))
    cells(axes, 15, 4, (4, 4), lambda _, column: tint(POINTS, 0.7 if column == x else 0.3))
    cells(axes, 15, 9, (4, 4), lambda *at: RESULT if at == (y, x) else tint(RESULT, 0.2))
    arrow(axes, (7.3, 10.5), (12.5, 10.5), "black")
    arrow(axes, (26.7, 6.9), (16.5, 6.5), "black")
    label(axes, 12, 8.1, "center_tile\n[center, feature]", size=9, family="monospace")
    label(axes, 17, 3.1, "point_tile\n[feature, point]", size=9, family="monospace")
    label(axes, 17, 13.6, "the threads: x →, y ↓")
    label(axes, 0.6, 1.3, "Thread (x=2, y=1) fetches one number\nof each tile (arrows).", ha="left")
    text = "Then it pairs column x of point_tile\nwith row y of center_tile,\nwhoever fetched them."
    label(axes, 19.8, 11.3, text, ha="left")
    return picture


def barriers() -> Picture:
    """Three warps go through two pairs of tiles at their own speeds."""
    picture, axes = canvas(27, 6.9, "A barrier holds each warp until the last has arrived")
    phases = [
        ("fill", POINTS, (2, 4.4, 3), "the tiles\nare full"),
        ("sum", RESULT, (6.4, 4, 5), "the tiles may\nbe overwritten"),
        ("fill", POINTS, (3, 2.2, 4.4), "the tiles\nare full"),
        ("sum", RESULT, (4.4, 6.4, 5), "the tiles may\nbe overwritten"),
    ]
    left = 2.8
    for text, color, lengths, meaning in phases:
        for warp, length in enumerate(lengths):
            box(axes, left, 0.6 + 1.3 * warp, max(lengths), 1.1, PALE)
            box(axes, left, 0.6 + 1.3 * warp, length, 1.1, tint(color, 0.45), text)
        left += max(lengths) + 0.2
        axes.plot([left - 0.1] * 2, [0.3, 4.7], color=TROUBLE, lw=2.5)
        label(axes, left - 0.1, 5.6, meaning, color=TROUBLE, size=9)
    for warp in range(3):
        label(axes, 2.5, 1.15 + 1.3 * warp, f"warp {warp}", ha="right", color=GRAY)
    return picture
