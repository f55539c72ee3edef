"""The diagrams of lesson 2."""

from lessons.lab.drawing import (
    BLUE,
    CENTERS,
    GRAY,
    GREEN,
    PALE,
    POINTS,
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


def two_kernels() -> Picture:
    """What one thread of each kernel reads and writes."""
    picture, axes = canvas(27, 12.6, "Assign in two kernels, for N = 6, D = 3, K = 5")
    point, center = 2, 3
    cells(axes, 1, 5, (6, 3), lambda row, _: tint(POINTS, 0.9 if row == point else 0.2))
    cells(axes, 6, 0.4, (3, 5), lambda _, column: tint(CENTERS, 0.9 if column == center else 0.2))
    cells(axes, 6, 5, (6, 5), lambda *at: RESULT if at == (point, center) else PALE)
    arrow(axes, (4.1, 7.5), (8.9, 7.5), POINTS)
    arrow(axes, (9.5, 3.5), (9.5, 6.9), CENTERS)
    label(axes, 5.6, 1.9, "centers, K x D\n(drawn on their side)", ha="right")
    label(axes, 2.5, 11.7, "points, N x D")
    label(axes, 8.5, 11.7, "distances, N x K")
    label(axes, 11.6, 1.9, "1. fill_distances\na thread for each cell", ha="left", weight="bold")

    cells(axes, 17, 5, (6, 5), lambda row, _: tint(RESULT, 0.9) if row == point else PALE)
    cells(axes, 24.5, 5, (6, 1), lambda row, _: PURPLE if row == point else PALE)
    arrow(axes, (11.4, 9.5), (16.6, 9.5))
    label(axes, 14, 8.4, "out to memory\nand back", color=GRAY)
    arrow(axes, (22.1, 7.5), (24.4, 7.5), RESULT)
    label(axes, 19.5, 11.7, "the same distances")
    label(axes, 25, 11.7, "labels, N")
    label(axes, 19.5, 3.7, "2. row_argmin\na thread for each row", ha="left", weight="bold")
    return picture


def grid_of_threads() -> Picture:
    """How a grid numbers its threads, and how it overhangs the work."""
    n_clusters, n_pairs, width, colors = 3, 15, 6, (BLUE, GREEN, PURPLE)
    picture, axes = canvas(25, 7.2, "15 pairs (N = 5, K = 3) on 3 blocks of 6 threads")
    names = ("cuda.blockIdx.x", "cuda.threadIdx.x", "pair = cuda.grid(1)", "point", "center")
    rows = (0.3, 1.3, 2.7, 4.1, 5.1)
    for name, y in zip(names, rows, strict=True):
        label(axes, 5.4, y + 0.5, name, ha="right", family="monospace")
    for block, color in enumerate(colors):
        left = 5.8 + block * (width + 0.3)
        box(axes, left, rows[0], width, 1, tint(color, 0.5), str(block))
        for thread in range(width):
            pair, x = block * width + thread, left + thread
            box(axes, x, rows[1], 1, 1, tint(color), str(thread))
            box(axes, x, rows[2], 1, 1, tint(color if pair < n_pairs else TROUBLE), str(pair))
            for y, value in zip(rows[3:], divmod(pair, n_clusters), strict=True):
                box(axes, x, y, 1, 1, PALE if pair < n_pairs else tint(TROUBLE), str(value))
    label(
        axes, 24.4, 6.7, "there is no point 5: these three must return", ha="right", color=TROUBLE
    )
    return picture
