"""K-means as its definitions read, in float64. Slow, short, and the judge of everything else.

`metric` is "euclidean", "cosine" or "dot". The last two, the *angular* metrics, expect centers of
unit length, label a point by its highest dot product, and give a zero point no say.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_TABLE_SIZE = 2**16  # entries of the N x K table held at once; this many stay in the cache


def _float64(array: Array) -> Array:
    return np.asarray(array).astype(np.float64, copy=False)


def _in_feature_order(terms: Array) -> Array:
    """Row sums from left to right. `np.sum` adds pairwise, which rounds differently."""
    return np.cumsum(terms, axis=1)[:, -1]


def squared_distances(points: Array, centers: Array) -> Array:
    """[n_points, n_clusters]: the sum of (x - c)^2, in feature order and without FMA."""
    total = np.zeros((len(points), len(centers)))
    for x, c in zip(_float64(points).T, _float64(centers).T.copy(), strict=True):
        total += (x[:, None] - c) ** 2
    return total


def dots(points: Array, centers: Array) -> Array:
    """[n_points, n_clusters]: the sum of x * c, in feature order and without FMA."""
    total = np.zeros((len(points), len(centers)))
    for x, c in zip(_float64(points).T, _float64(centers).T.copy(), strict=True):
        total += x[:, None] * c
    return total


def lengths(points: Array) -> Array:
    """The Euclidean length of each row."""
    return np.asarray(np.sqrt(_in_feature_order(_float64(points) ** 2)))


def nearest(points: Array, centers: Array, metric: str = "euclidean") -> NDArray[np.int32]:
    """Each point's label: its nearest center, and the lowest index among equals."""
    labels = np.empty(len(points), np.int32)
    step = max(1, _TABLE_SIZE // len(centers))
    for start in range(0, len(points), step):
        rows = points[start : start + step]
        table = squared_distances(rows, centers) if metric == "euclidean" else -dots(rows, centers)
        labels[start : start + step] = table.argmin(axis=1)
    return labels


def distances(points: Array, centers: Array, labels: Array, metric: str = "euclidean") -> Array:
    """From each point to its labeled center: |x - c|^2, or |x| - x.c, or that over |x|."""
    points, own = _float64(points), _float64(centers)[labels]
    if metric == "euclidean":
        return _in_feature_order((points - own) ** 2)
    length = lengths(points)
    gap = np.maximum(length - _in_feature_order(points * own), 0)
    return gap / np.where(length > 0, length, 1) if metric == "cosine" else gap


def inertia(
    points: Array,
    centers: Array,
    labels: Array,
    weights: Array | None = None,
    metric: str = "euclidean",
) -> float:
    """The weighted sum of `distances`, rounded once."""
    terms = distances(points, centers, labels, metric)
    return math.fsum(terms if weights is None else terms * weights)


def _say(points: Array, weights: Array | None, metric: str) -> Array:
    weights = np.ones(len(points)) if weights is None else _float64(weights)
    return weights if metric == "euclidean" else weights * (lengths(points) > 0)


def means(
    points: Array,
    labels: Array,
    n_clusters: int,
    weights: Array | None = None,
    metric: str = "euclidean",
) -> Array:
    """Each cluster's weighted mean, in float64; NaN for one with no weight, or no direction."""
    points, weights = _float64(points), _say(points, weights, metric)
    factors = weights
    if metric == "cosine":
        factors = weights / np.where(weights > 0, lengths(points), 1)
    result = np.full((n_clusters, points.shape[1]), np.nan)
    for cluster in np.unique(labels[weights > 0]):
        members = labels == cluster
        sums = [math.fsum(column) for column in (factors[members, None] * points[members]).T]
        result[cluster] = np.array(sums) / math.fsum(weights[members])
    if metric == "euclidean":
        return result
    with np.errstate(invalid="ignore"):
        return np.asarray(result / lengths(result)[:, None])


def relocated(
    points: Array,
    centers: Array,
    labels: Array,
    weights: Array | None = None,
    metric: str = "euclidean",
) -> Array:
    """The labels once empty clusters, in ascending order, have taken the farthest points."""
    counted = np.flatnonzero(_say(points, weights, metric) > 0)
    empty = np.setdiff1d(np.arange(len(centers)), labels[counted])
    far = distances(points, centers, labels, metric)[counted]
    labels = labels.copy()
    if far.any():
        farthest = counted[np.argsort(-far, kind="stable")[: len(empty)]]
        labels[farthest] = empty[: len(farthest)]
    return labels


class Clustering(NamedTuple):
    """What `lloyd` ends with."""

    centers: Array
    labels: Array
    inertia: float
    n_iter: int


def lloyd(
    points: Array,
    centers: Array,
    weights: Array | None = None,
    max_iter: int = 300,
    tol: float = 0.0,
    metric: str = "euclidean",
) -> Clustering:
    """Lloyd's algorithm with scikit-learn's stop rules. The centers keep their dtype."""
    points = _float64(points)
    variance = 1 / points.shape[1]
    if metric == "euclidean":
        middle = np.average(points, axis=0, weights=weights)
        variance = np.average((points - middle) ** 2, axis=0, weights=weights).mean()
    labels, n_iter = np.full(len(points), -1, np.int32), 0
    while n_iter < max_iter:
        n_iter += 1
        previous, labels = labels, nearest(points, centers, metric)
        lent = relocated(points, centers, labels, weights, metric)
        moved = means(points, lent, len(centers), weights, metric)
        moved = np.where(np.isnan(moved), centers, moved).astype(centers.dtype)
        shift = ((_float64(moved) - centers) ** 2).sum()
        centers = moved
        if np.array_equal(labels, previous) or shift <= tol * variance:
            break
    labels = nearest(points, centers, metric)
    return Clustering(centers, labels, inertia(points, centers, labels, weights, metric), n_iter)


def plus_plus(
    points: Array, n_clusters: int, rng: np.random.RandomState, weights: Array | None = None
) -> NDArray[np.int64]:
    """Greedy k-means++, drawing as scikit-learn does: the indices of the chosen points."""
    weights = _say(points, weights, "euclidean")
    chosen = [rng.choice(len(points), p=weights / weights.sum())]
    closest = squared_distances(points, points[chosen])[:, 0]
    for _ in range(1, n_clusters):
        running = np.cumsum(weights * closest)
        targets = rng.uniform(size=2 + int(math.log(n_clusters))) * running[-1]
        candidates = np.minimum(np.searchsorted(running, targets), len(points) - 1)
        trials = np.minimum(closest[:, None], squared_distances(points, points[candidates]))
        best = (weights @ trials).argmin()
        chosen.append(candidates[best])
        closest = trials[:, best]
    return np.array(chosen, np.int64)
