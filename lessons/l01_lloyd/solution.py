"""Lloyd's algorithm in NumPy: slow, short, and exact."""

import numpy as np

from flashkm_numba.interface import Array


def assign(points: Array, centers: Array) -> Array:
    """Each point's label: the index of its nearest center, and the lowest among equals."""
    # exercise: Add up the squared differences in float64, from the first feature to the last.
    # exercise: The inputs may be float32.
    points, centers = points.astype(np.float64), centers.astype(np.float64)
    distances = np.zeros((len(points), len(centers)))
    for feature in range(points.shape[1]):
        distances += (points[:, feature, None] - centers[:, feature]) ** 2
    return np.argmin(distances, axis=1)
    # end exercise


def update(points: Array, labels: Array, centers: Array) -> Array:
    """New centers, in float64: each cluster's mean. An empty cluster keeps its center."""
    # exercise: Leave the arguments as they are, and return a new K x D array.
    moved = centers.astype(np.float64)
    for center in np.unique(labels):
        moved[center] = points[labels == center].mean(axis=0, dtype=np.float64)
    return moved
    # end exercise


def lloyd(points: Array, centers: Array, max_iter: int) -> tuple[Array, Array]:
    """Update at most `max_iter` times. Return the last centers, and the labels that they give."""
    # exercise: Alternate the two steps. Stop early when no label changes.
    labels = assign(points, centers)
    for _ in range(max_iter):
        centers = update(points, labels, centers)
        previous, labels = labels, assign(points, centers)
        if np.array_equal(labels, previous):
            break
    return centers, labels
    # end exercise
