"""The diagrams of lesson 17."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from lessons.lab.drawing import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    PALE,
    PURPLE,
    TROUBLE,
    Picture,
    box,
    canvas,
    chart,
    label,
    tint,
)

# A toy batch: each problem's tiles, what one of them costs, and its color.
_NAMES = "ABCDE"
_TILES = (1, 7, 1, 3, 2)
_COSTS = (5, 1, 4, 1, 3)
_COLORS = (ORANGE, BLUE, PURPLE, GREEN, GRAY)
_N_BLOCKS = 4


def padding() -> Picture:
    """A grid that is sized for the largest problem, beside the list of the real tiles."""
    picture, axes = canvas(30, 7.4, "Five problems, cut into tiles")
    problems = [p for p, n_tiles in enumerate(_TILES) for _ in range(n_tiles)]
    for p, n_tiles in enumerate(_TILES):
        label(axes, 3.6, 1 + p, f"problem {_NAMES[p]}", ha="right", color=GRAY)
        for tile in range(max(_TILES)):
            color, text = (tint(_COLORS[p], 0.5), _NAMES[p]) if tile < n_tiles else (PALE, "")
            box(axes, 4 + tile, 0.5 + p, 1, 1, color, text)
    n_blocks = len(_TILES) * max(_TILES)
    label(axes, 7.5, 6.4, f"a padded grid: {n_blocks - len(problems)} of {n_blocks} blocks idle")
    for y, text in (1.5, "tile"), (2.5, "problem"), (3.7, "block"):
        label(axes, 15.1, y, text, ha="right", color=GRAY)
    for tile, p in enumerate(problems):
        label(axes, 16 + tile, 1.5, str(tile), size=9)
        box(axes, 15.5 + tile, 2, 1, 1, tint(_COLORS[p], 0.5), _NAMES[p])
        box(axes, 15.5 + tile, 3.2, 1, 1, PALE, str(tile % _N_BLOCKS))
    label(axes, 22.5, 6.4, f"one list, which {_N_BLOCKS} blocks take in turn")
    return picture


def lookup(tile: int = 9) -> Picture:
    """How a warp finds a tile's problem."""
    picture, axes = canvas(26, 6.2, f"Whose is tile {tile}? A lane for each problem")
    ends = list(accumulate(_TILES))
    owner = sum(end <= tile for end in ends)
    rows: dict[str, Sequence[object]] = {
        "lane": range(len(ends)),
        "n_tiles": _TILES,
        "end (prefix sum)": ends,
        f"end <= {tile} (ballot)": [int(end <= tile) for end in ends],
    }
    for y, (name, values) in enumerate(rows.items()):
        label(axes, 6.2, 1 + 1.3 * y, name, ha="right", family="monospace")
        for lane, value in enumerate(values):
            color = tint(_COLORS[lane], 0.6 if lane == owner else 0.2)
            box(axes, 6.6 + 1.6 * lane, 0.4 + 1.3 * y, 1.6, 1.2, color, str(value))
    start = ends[owner] - _TILES[owner]
    label(axes, 15.2, 3.6, f"lane {owner}'s problem starts at tile {start}", ha="left")
    label(axes, 15.2, 4.9, f"{owner} problems are over, so lane {owner} owns it", ha="left")
    return picture


def timelines() -> Picture:
    """Each block's tiles in time, in the batch's order and with the costliest first."""
    picture, axes = canvas(30, 7.2, "The same tiles on four blocks; a tile's width is its cost")
    problems = [p for p, n_tiles in enumerate(_TILES) for _ in range(n_tiles)]
    orders = {
        "in the batch's order": problems,
        "costliest first": sorted(problems, key=lambda p: -_COSTS[p]),
    }
    for block in range(_N_BLOCKS):
        label(axes, 2.7, 1.1 + 1.2 * block, f"block {block}", ha="right", color=GRAY)
    for left, (title, order) in zip((3, 19), orders.items(), strict=True):
        ends = [0] * _N_BLOCKS
        for tile, p in enumerate(order):
            block, color = tile % _N_BLOCKS, tint(_COLORS[p], 0.5)
            box(axes, left + ends[block], 0.5 + 1.2 * block, _COSTS[p], 1.2, color, _NAMES[p])
            ends[block] += _COSTS[p]
        axes.plot([left + max(ends)] * 2, [0.2, 5.6], color=TROUBLE)
        label(axes, left, 6.4, f"{title}: done at {max(ends)}", ha="left")
    return picture


def work_of_blocks(steps: Mapping[str, Sequence[int]]) -> Picture:
    """The emulator's steps for each block, under several schedulers."""
    picture, panels = chart(len(steps), height=2.8)
    tallest = max(max(counts) for counts in steps.values())
    for axes, (name, counts) in zip(panels, steps.items(), strict=True):
        axes.vlines(range(len(counts)), 0, counts, color=BLUE, lw=max(0.7, 96 / len(counts)))
        axes.set(xlabel="block", ylim=(0, 1.05 * tallest))
        axes.set_title(name, weight="bold", size=11)
    panels[0].set_ylabel("steps")
    return picture
