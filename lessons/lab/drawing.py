"""A small kit for diagrams and plots, so that all lessons look alike.

A canvas is measured in cells, with y growing downward as the rows of an array do.
"""

from collections.abc import Callable
from io import BytesIO
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

INK, GRAY, PALE = "#1f2933", "#7b8794", "#eef1f4"
# The Okabe-Ito colors, which stay apart under the common kinds of color blindness.
BLUE, ORANGE, GREEN, RED, PURPLE = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7"
POINTS, CENTERS, RESULT, TROUBLE = BLUE, ORANGE, GREEN, RED


class Picture(Figure):
    """A figure that a notebook shows as a cell's value, with no help from pyplot."""

    def _repr_png_(self) -> bytes:
        png = BytesIO()
        self.savefig(png, format="png", dpi=110, facecolor="white")
        return png.getvalue()


def tint(color: str, strength: float = 0.3) -> str:
    """A lighter shade, which dark text can be read on."""
    channels = (round(255 - strength * (255 - value)) for value in bytes.fromhex(color[1:]))
    return "#" + bytes(channels).hex()


def canvas(width: float, height: float, title: str = "", inches: float = 9) -> tuple[Picture, Axes]:
    """A blank area of square cells, `inches` wide, with (0, 0) at the top left."""
    body, head = inches * height / width, 0.45 if title else 0
    picture = Picture(figsize=(inches, body + head))
    axes = picture.add_axes((0, 0, 1, body / (body + head)))
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    if title:
        picture.text(0.015, 1 - 0.28 / (body + head), title, color=INK, size=12, weight="bold")
    return picture, axes


def chart(n_panels: int = 1, height: float = 3.4) -> tuple[Picture, list[Axes]]:
    """Plain plotting axes, side by side."""
    picture = Picture(figsize=(9, height), layout="constrained")
    panels = [picture.add_subplot(1, n_panels, i + 1) for i in range(n_panels)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return picture, panels


def label(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    """Text, centered on (x, y) unless `style` says otherwise."""
    axes.text(x, y, text, **{"ha": "center", "va": "center", "color": INK, "size": 10, **style})


def box(
    axes: Axes, x: float, y: float, width: float, height: float, color: str = PALE, text: str = ""
) -> None:
    """A filled rectangle, by its top left corner."""
    axes.add_patch(Rectangle((x, y), width, height, facecolor=color, edgecolor="white", lw=1.2))
    if text:
        label(axes, x + width / 2, y + height / 2, text, size=9)


def cells(
    axes: Axes,
    x: float,
    y: float,
    shape: tuple[int, int],
    color: Callable[[int, int], str] = lambda row, column: PALE,
    text: Callable[[int, int], object] = lambda row, column: "",
) -> None:
    """An array as unit squares, each colored and labeled by its row and column."""
    for row in range(shape[0]):
        for column in range(shape[1]):
            box(axes, x + column, y + row, 1, 1, color(row, column), str(text(row, column)))


def arrow(
    axes: Axes, start: tuple[float, float], end: tuple[float, float], color: str = GRAY
) -> None:
    style = {"arrowstyle": "-|>", "color": color, "lw": 1.4, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=style)
