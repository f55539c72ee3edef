"""The exactness contract, as checks that raise AssertionError. They take host arrays."""

from typing import Any

import numpy as np

from reference import oracle
from reference.oracle import Array


def wrong_labels(points: Array, centers: Array, labels: Array, metric: str = "euclidean") -> Array:
    """The indices of the points whose label is not the oracle's."""
    return np.flatnonzero(labels != oracle.nearest(points, centers, metric))


def check_labels(points: Array, centers: Array, labels: Array, metric: str = "euclidean") -> None:
    """Every label is the nearest of these centers, and the lowest index among equals."""
    assert np.isfinite(centers).all(), "a center is not finite"
    assert labels.shape == (len(points),), f"labels have shape {labels.shape}"
    wrong = wrong_labels(points, centers, labels, metric)
    assert not wrong.size, f"{wrong.size} of {len(points)} labels are wrong, in rows {wrong[:8]}"


def check_update(
    points: Array,
    before: Array,
    after: Array,
    weights: Array | None = None,
    metric: str = "euclidean",
) -> None:
    """One iteration from the centers `before` gives the centers `after`.

    A mean may be off by 2 ulp of its own cluster's mean |x| in that feature. A center of unit
    length may be off by 8 ulp of 1, since its length is a rounded sum too.
    """
    labels = oracle.nearest(points, before, metric)
    labels = oracle.relocated(points, before, labels, weights, metric)
    expected = oracle.means(points, labels, len(before), weights, metric)
    expected = np.where(np.isnan(expected), before, expected)
    allowed = 8 * np.finfo(after.dtype).eps
    if metric == "euclidean":
        sizes = oracle.means(np.abs(points.astype(np.float64)), labels, len(before), weights)
        allowed = 2 * np.spacing(np.nan_to_num(sizes).astype(after.dtype))
    wrong = np.argwhere(~(np.abs(after - expected) <= allowed))
    assert not wrong.size, f"centers are off at (cluster, feature) {wrong[:8].tolist()}"


def check_inertia(
    points: Array,
    centers: Array,
    labels: Array,
    inertia: float,
    weights: Array | None = None,
    metric: str = "euclidean",
) -> None:
    """The inertia is the weighted sum of direct distances, rounded once."""
    expected = oracle.inertia(points, centers, labels, weights, metric)
    assert inertia == expected, f"the inertia is {inertia!r}, not {expected!r}"


def check_fit(
    points: Array, model: Any, weights: Array | None = None, metric: str = "euclidean"
) -> None:
    """A fitted estimator's dtypes, labels and inertia keep the contract."""
    centers, labels = model.cluster_centers_, model.labels_
    narrow = points.dtype.name in ("float16", "bfloat16", "float32")
    assert centers.dtype == (np.float32 if narrow else np.float64), f"centers are {centers.dtype}"
    assert labels.dtype == np.int32, f"labels are {labels.dtype}"
    check_labels(points, centers, labels, metric)
    check_inertia(points, centers, labels, model.inertia_, weights, metric)


def check_same_bits(model: Any, other: Any) -> None:
    """Two fitted estimators agree exactly."""
    for name in ("labels_", "cluster_centers_", "inertia_", "n_iter_"):
        ours, theirs = getattr(model, name), getattr(other, name)
        np.testing.assert_array_equal(ours, theirs, err_msg=name, strict=True)
