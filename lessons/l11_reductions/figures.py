"""The diagrams of lesson 11."""

from lessons.lab.drawing import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    PALE,
    Picture,
    arrow,
    box,
    canvas,
    label,
    tint,
)


def _pairs(rung: int, level: int, size: int) -> list[tuple[int, int, int]]:
    """The thread, the word that it writes and the other word that it reads, for each addition."""
    hop, half = 1 << level, size >> (level + 1)
    if rung == 3:
        return [(t, t, t + half) for t in range(half)]
    return [(2 * hop * t if rung == 1 else t, 2 * hop * t, 2 * hop * t + hop) for t in range(half)]


def three_trees() -> Picture:
    """Who adds what in the first three rungs, for a tile of eight words."""
    picture, axes = canvas(28, 11.2, "Three trees for 8 words; a number is the thread that adds")
    names = "1. divergent", "2. strided", "3. sequential"
    notes = "scattered threads", "first threads, scattered words", "first threads, first words"
    for rung, (name, note) in enumerate(zip(names, notes, strict=True), 1):
        left = 0.6 + 9.4 * (rung - 1)
        label(axes, left + 4, 0.5, name, weight="bold")
        label(axes, left + 4, 10.5, note, color=GRAY)
        for word in range(8):
            box(axes, left + word, 1.2, 1, 1, tint(BLUE))
        for level in range(3):
            y = 3.7 + 2.5 * level
            for word in range(8):
                box(axes, left + word, y, 1, 1, PALE)
            for thread, mine, other in _pairs(rung, level, 8):
                box(axes, left + mine, y, 1, 1, tint(GREEN, 0.5), str(thread))
                arrow(axes, (left + mine + 0.5, y - 1.5), (left + mine + 0.5, y))
                arrow(axes, (left + other + 0.5, y - 1.5), (left + mine + 0.7, y), BLUE)
    return picture


def shuffles() -> Picture:
    """A sum by `shfl_down_sync` and by `shfl_xor_sync`, in a warp of eight lanes."""
    picture, axes = canvas(25, 10.9, "Sums in registers, if a warp had 8 lanes")
    for left, name in (3, "shfl_down_sync"), (15.5, "shfl_xor_sync"):
        down, values = "down" in name, [3, 1, 4, 1, 5, 9, 2, 6]
        label(axes, left + 4, 0.5, name, family="monospace", weight="bold")
        ending = "lane 0 gets the sum" if down else "every lane gets the sum"
        label(axes, left + 4, 10.3, ending, color=GRAY)
        for lane, value in enumerate(values):
            box(axes, left + lane, 1.2, 1, 1, tint(BLUE), str(value))
        for level, hop in enumerate((4, 2, 1)):
            y = 3.7 + 2.5 * level
            label(axes, left - 0.4, y - 0.75, f"hop {hop}", ha="right", color=GRAY)
            sources = {lane: lane ^ hop for lane in range(hop if down else 8)}
            values = [values[lane] + values[source] for lane, source in sources.items()]
            for lane in range(8):
                text = str(values[lane]) if lane in sources else ""
                box(axes, left + lane, y, 1, 1, tint(GREEN, 0.5) if text else PALE, text)
            for lane, source in sources.items():
                color = BLUE if source > lane else ORANGE
                arrow(axes, (left + source + 0.5, y - 1.5), (left + lane + 0.5, y), color)
    return picture
