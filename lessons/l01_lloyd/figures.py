"""The diagrams of lesson 1."""

import numpy as np

from lessons.l01_lloyd.solution import assign, lloyd, update
from lessons.lab.drawing import BLUE, GRAY, GREEN, INK, ORANGE, Picture, arrow, chart, tint


def two_steps() -> Picture:
    """Lloyd's algorithm on three blobs, from a poor start."""
    rng = np.random.default_rng(1)
    points = np.concatenate(
        [rng.normal(at, 0.55, (50, 2)) for at in ((0, 0), (3, 0.4), (1.4, 2.8))]
    )
    start = np.array([[-0.9, 1.7], [1.3, -0.9], [3.3, 2.4]])
    labels, colors = assign(points, start), np.array([BLUE, ORANGE, GREEN])
    moved = update(points, labels, start)
    steps = {
        "A guess": (start, None),
        "Assign": (start, labels),
        "Update": (moved, labels),
        "Repeat until still": lloyd(points, start, 100),
    }
    picture, panels = chart(4, height=2.7)
    for axes, (title, (centers, shown)) in zip(panels, steps.items(), strict=True):
        shades = [GRAY] * len(points) if shown is None else colors[shown]
        axes.scatter(points[:, 0], points[:, 1], s=9, c=[tint(shade, 0.6) for shade in shades])
        x, y = centers.T
        axes.scatter(x, y, s=130, c=colors, marker="X", edgecolors=INK, zorder=3)
        axes.set_title(title, weight="bold", size=11)
        axes.set_aspect("equal")
        axes.set_axis_off()
    for old, new in zip(start, moved, strict=True):
        arrow(panels[2], tuple(old), tuple(new), INK)
    return picture


def two_formulas() -> Picture:
    """The share of wrong labels that each float32 formula gives, as the data leaves the origin."""
    rng, offsets = np.random.default_rng(0), np.logspace(0, 5, 21)
    cloud, direct, expanded = rng.standard_normal((2020, 2)), [], []
    for offset in offsets:
        centers, points = np.split((cloud + offset).astype(np.float32), [20])
        truth = assign(points, centers)
        differences = ((points[:, None] - centers) ** 2).sum(axis=2)
        products = (points**2).sum(axis=1)[:, None] - 2 * points @ centers.T + (centers**2).sum(1)
        direct.append(100 * np.mean(differences.argmin(axis=1) != truth))
        expanded.append(100 * np.mean(products.argmin(axis=1) != truth))
    picture, (axes,) = chart(height=3)
    axes.semilogx(offsets, expanded, "o-", color=ORANGE, label="|x|² - 2 x·c + |c|²")
    axes.semilogx(offsets, direct, "o-", color=BLUE, label="|x - c|²")
    axes.set(
        xlabel="added to every coordinate (the cloud's spread is 1)", ylabel="wrong labels (%)"
    )
    axes.set_title("Two formulas for one distance, both in float32", loc="left", weight="bold")
    axes.legend(frameon=False)
    return picture
