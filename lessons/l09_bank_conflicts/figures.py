"""The diagrams of lesson 9, drawn with 8 banks in place of 32."""

from collections.abc import Callable

from matplotlib.axes import Axes

from lessons.lab.drawing import (
    GRAY,
    GREEN,
    PALE,
    TROUBLE,
    Picture,
    box,
    canvas,
    label,
    tint,
)

BANKS = 8


def _memory(axes: Axes, x: float, title: str, texts: dict[int, str], wanted: list[int]) -> None:
    """Words in rows, a bank to a column. Those that must wait for a later pass are red."""
    colors, served = {}, [0] * BANKS
    for word in sorted(set(wanted)):
        colors[word] = tint(TROUBLE if served[word % BANKS] else GREEN, 0.6)
        served[word % BANKS] += 1
    label(axes, x + BANKS / 2, 0.5, title, weight="bold")
    for bank in range(BANKS):
        label(axes, x + bank + 0.5, 1.6, str(bank), color=GRAY)
    for word, text in texts.items():
        row, bank = divmod(word, BANKS)
        box(axes, x + bank, 2.1 + row, 1, 1, colors.get(word, PALE), text)
    passes = f"{max(served)} pass{'es' * (max(served) > 1)}"
    label(axes, x + BANKS / 2, 2.9 + len(texts) // BANKS, passes)


def three_requests() -> Picture:
    """A row, a column and a broadcast."""
    picture, axes = canvas(30, 11.6, "The words that a warp asks for, if there were 8 banks")
    words = {word: str(word) for word in range(BANKS * BANKS)}
    label(axes, 1.8, 1.6, "bank", ha="right", color=GRAY)
    _memory(axes, 2, "a row: tile[2, lane]", words, [16 + lane for lane in range(BANKS)])
    _memory(axes, 11.5, "a column: tile[lane, 2]", words, [8 * lane + 2 for lane in range(BANKS)])
    _memory(axes, 21, "one cell: tile[2, 2]", words, [18] * BANKS)
    return picture


def two_cures() -> Picture:
    """Where each point's features lie under padding and under a swizzle."""
    picture, axes = canvas(30, 12.6, "Each word shows its point. A warp stores point 2's features.")
    layouts: list[tuple[str, int, Callable[[int, int], int]]] = [
        ("lesson 8", BANKS, lambda feature, point: point),
        ("padded", BANKS + 1, lambda feature, point: point),
        ("swizzled", BANKS, lambda feature, point: point ^ feature),
    ]
    label(axes, 1.8, 1.6, "bank", ha="right", color=GRAY)
    for i, (title, width, column) in enumerate(layouts):
        texts = dict.fromkeys(range(BANKS * width), "")
        for feature in range(BANKS):
            texts |= {feature * width + column(feature, p): str(p) for p in range(BANKS)}
        wanted = [feature * width + column(feature, 2) for feature in range(BANKS)]
        _memory(axes, 2 + 9.5 * i, title, texts, wanted)
    return picture
