"""On clustered data: whether skipping panels will pay, and the orders that make it pay.

A tile of rows can skip a panel only if all its rows are far from all the panel's centers. So
neighboring centers should share a panel, and rows of one cluster a tile. None of this can change
a label, so rough samples will do.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.gpu import plan
from flashkm_numba.gpu.runtime import Program, Runtime
from flashkm_numba.interface import Array, Model

_SAMPLED_ROWS, _SAMPLED_CENTERS, _SAMPLED_FEATURES = 32, 128, 16
_MOST_IN_REACH = 0.2  # of the centers, for a row that gains
_PANELS_A_CENTER = 24  # the share of panels that a tile reaches, over its share of the centers
_FAR = 6  # times the usual squared distance of a row that gains


class Orders(NamedTuple):
    place_labels: Array  # int32: the label at each place in the panels; -1 for padding
    rows: Array  # int32: the rows, by the places of their centers; the far ones come last
    far: float = np.inf  # a row so far from its center would spoil a tile of near ones

    def sort_rows(self, runtime: Runtime, n_clusters: int, labels: Array, distances: Array) -> None:
        places = runtime.xp.argsort(self.place_labels[:n_clusters]).astype(np.int32)
        keys = places[labels] + (distances > self.far) * np.int32(n_clusters)
        self.rows[...] = runtime.xp.argsort(keys)


def orders(
    program: Program, model: Model, points: Array, labels: Array, n_passes: int, to_beat: float
) -> Orders | None:
    """Orders for the problem that this program of `sweep.sweeps` has swept, if they will pay.

    `n_passes` are expected to follow, and each must save over `to_beat` microseconds. The rows are
    not sorted yet.
    """
    runtime, assignment = program.runtime, program.parts.assignment

    def pays(share: float) -> bool:
        work, screen = assignment.work, assignment.screen
        return plan.skipping_saves(work, screen, runtime.device, share, n_passes) > to_beat

    if not (
        program.parts.may_skip
        and pays(1)
        and program.fetch(assignment.panels.discounts)[0] == 0  # else clusters are wide and close
        and runtime.download(model.progress)[0, rules.STATE] in (rules.RUNNING, rules.STARVED)
    ):
        return None
    share, far = _prospects(*_sampled_distances(runtime, model, points, labels))
    if not (share and pays(share)):
        return None
    place_labels = np.full(len(assignment.panels.labels), -1, np.int32)
    place_labels[: len(model.centers)] = _neighborly_order(runtime, model, assignment.screen.width)
    far = np.inf if model.metric == rules.DOT else far
    return Orders(runtime.upload(place_labels), runtime.xp.empty(len(points), np.int32), far)


def _prospects(radii: NDArray[np.float64], gaps: NDArray[np.float64]) -> tuple[float, float]:
    """The share of scores that could be skipped, and `Orders.far`.

    A row reaches the centers within twice its distance of its own, and its tile, which holds
    other rows of that cluster, somewhat more.
    """
    gains = (gaps <= 4 * radii[:, None]).mean(axis=1) < _MOST_IN_REACH
    if not gains.any():
        return 0.0, np.inf
    far = _FAR * float(np.median(radii[gains]))
    near = gains & (radii <= far)
    of_tiles = np.minimum(2 * radii[near], radii[near].max())
    in_reach = (gaps[near] <= 4 * of_tiles[:, None]).mean()
    return float(near.mean() * max(0, 1 - _PANELS_A_CENTER * in_reach)), far


def _sample(array: Array, count: int) -> Array:
    return array[:: -(-len(array) // count)]


def _sampled_distances(
    runtime: Runtime, model: Model, points: Array, labels: Array
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Squared, from some rows to their centers, and from those to some centers."""
    download = runtime.download
    points = download(_sample(points, _SAMPLED_ROWS)).astype(np.float64)
    own = download(model.centers[_sample(labels, _SAMPLED_ROWS)]).astype(np.float64)
    others = download(_sample(model.centers, _SAMPLED_CENTERS)).astype(np.float64)
    with np.errstate(all="ignore"):
        if model.metric != rules.EUCLIDEAN:
            points /= np.linalg.norm(points, axis=1, keepdims=True)
        radii = ((points - own) ** 2).sum(axis=1)
        own, others = own - own[0], others - own[0]
        products = np.einsum("ij,kj->ik", own, others)
        gaps = (own**2).sum(axis=1, keepdims=True) - 2 * products + (others**2).sum(axis=1)
    return radii, gaps


def _neighborly_order(runtime: Runtime, model: Model, width: int) -> NDArray[np.int64]:
    """The labels in an order that puts neighbors in one panel: the leaves of a k-d tree."""
    sketch = runtime.download(_sample(model.centers.T, _SAMPLED_FEATURES))
    sketch = np.ascontiguousarray(sketch, np.float64)

    def arrange(labels: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        if len(labels) <= width:
            return [labels]
        widest = np.ptp(sketch.take(_sample(labels, _SAMPLED_CENTERS), axis=1), axis=1).argmax()
        half = -(-len(labels) // (2 * width)) * width
        labels = labels[np.argpartition(sketch[widest].take(labels), half)]
        return arrange(labels[:half]) + arrange(labels[half:])

    return np.concatenate(arrange(np.arange(len(model.centers))))
