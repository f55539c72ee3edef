"""The diagrams of lesson 10."""

from lessons.lab.drawing import (
    BLUE,
    CENTERS,
    GRAY,
    GREEN,
    ORANGE,
    PALE,
    POINTS,
    RESULT,
    TROUBLE,
    Picture,
    box,
    canvas,
    cells,
    label,
    tint,
)


def squares() -> Picture:
    """What one thread loads for one feature, and what it gets for it."""
    picture, axes = canvas(29, 12.4, "One thread, one feature: load the edges, compute the area")
    for x, side in (1.5, 1), (8, 4), (18, 8):
        cells(axes, x + 1.3, 0.4, (1, side), lambda *_: tint(CENTERS, 0.8))
        cells(axes, x, 1.7, (side, 1), lambda *_: tint(POINTS, 0.8))
        cells(axes, x + 1.3, 1.7, (side, side), lambda *_: tint(RESULT, 0.5))
        text = f"{2 * side} numbers loaded\n{side * side} FMA{'s' * (side > 1)}"
        label(axes, x + (side + 1.3) / 2, 11.1, text)
    label(axes, 19.1, 0.9, "centers", ha="right", color=GRAY)
    label(axes, 17.8, 5.7, "points", ha="right", color=GRAY)
    label(axes, 23.3, 5.2, "sums, in registers", weight="bold")
    return picture


def dealing() -> Picture:
    """Which banks a crew's first wide load touches, for two ways to deal out a tile's rows."""
    picture, axes = canvas(39, 9.6, "Who owns each center of a tile, and the crew's first load4")
    ways = {
        "eight adjacent: two passes": lambda row: (row // 8, row % 8 < 4),
        "two runs of four: one pass": lambda row: (row % 32 // 4, row < 32),
    }
    for bank in range(0, 32, 4):
        label(axes, 6.6 + bank, 0.5, f"bank {bank}", ha="left", color=GRAY, size=9)
    for i, (title, deal) in enumerate(ways.items()):
        y, taken = 1.2 + 4.3 * i, set()
        for row in range(64):
            owner, loaded = deal(row)
            color = tint(TROUBLE if row % 32 in taken else GREEN, 0.6) if loaded else PALE
            taken |= {row % 32} if loaded else set()
            box(axes, 6.5 + row % 32, y + 1.2 * (row // 32), 1, 1.2, color, str(owner))
        label(axes, 6.2, y + 0.6, "centers 0-31", ha="right", color=GRAY)
        label(axes, 6.2, y + 1.8, "centers 32-63", ha="right", color=GRAY)
        label(axes, 6.5, y + 3.1, title, ha="left", weight="bold")
    return picture


def prefetch() -> Picture:
    """One warp's time, without and with a prefetch. The lengths are only a sketch."""
    picture, axes = canvas(30, 6.6, "One warp's time (a sketch)")
    wait, work = 3.2, 5
    label(axes, 4.4, 1, "fetch, then use", ha="right")
    label(axes, 4.4, 3.8, "prefetch", ha="right")
    label(axes, 4.4, 5.2, "on its way", ha="right", color=GRAY)
    box(axes, 4.8, 3.2, wait, 1.2, tint(TROUBLE), "wait")
    for slab in range(3):
        x = 4.8 + slab * (wait + work)
        box(axes, x, 0.4, wait, 1.2, tint(TROUBLE), "wait")
        box(axes, x + wait, 0.4, work, 1.2, tint(BLUE), f"compute slab {slab}")
        x = 4.8 + wait + slab * work
        box(axes, x, 3.2, work, 1.2, tint(BLUE), f"compute slab {slab}")
        box(axes, x, 4.6, wait, 1.2, tint(ORANGE), f"slab {slab + 1}")
    box(axes, 4.8, 4.6, wait, 1.2, tint(ORANGE), "slab 0")
    return picture
