"""Initial centers. The random numbers are drawn here, on the host, as scikit-learn draws them."""

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from flashkm_numba import given, rules, validate
from flashkm_numba.grid import center_dtype, refuse
from flashkm_numba.interface import Array, Indices, Source
from flashkm_numba.sources import local
from flashkm_numba.validate import Rows, starts_of
from flashkm_numba.weights import Weights

# k-means++ passes over its rows once for each center, so a large problem seeds from a sample.
SAMPLE_SIZE = 2**16
_MOST_ROWS = 2**21
_MOST_WORK = 2**33  # n_points * n_clusters * n_features

# `Generator.choice` shuffles all rows if there are this many, and it takes over one in 50.
_FEWEST_SHUFFLED, _SHUFFLED_SHARE = 10_001, 50


def seeds(
    method: str,
    rows: Rows,
    source: Source,
    starts: Indices,
    metric: int,
    rng: RandomState,
    memory_limit: int | None,
) -> Array:
    """Centers chosen among the rows by "k-means++" or "random", on the source's device."""
    source.forget()  # what an earlier pass has left makes room
    if method == "random":
        chosen = _random_rows(rows, np.diff(starts), rng)
    else:
        sizes = sample_sizes(np.diff(rows.starts), np.diff(starts), source.n_features, metric)
        sample, sample_starts = _sample(rows, sizes, rng)
        draws, angular = _draws(starts, rng), metric != rules.EUCLIDEAN
        chosen = local.plus_plus(
            source, rows, sample, sample_starts, draws, starts, angular, memory_limit
        )
    backend = source.backend
    centers = backend.upload(validate.dense(source.take(chosen)), center_dtype(source.dtype))
    if metric == rules.EUCLIDEAN:
        return centers
    directions = backend.download(centers)
    directions[~directions.any(axis=1), 0] = 1  # a zero row points nowhere, so any axis will do
    return backend.upload(given.unit_length(directions, starts, "init"))


def _random_rows(rows: Rows, n_clusters: Indices, rng: RandomState) -> Indices:
    """Distinct rows of each problem, drawn in proportion to their weights."""
    if rows.weights is None:
        return _uniform_rows(rows.starts, n_clusters, rng)
    complaint = 'init="random" needs n_clusters rows of positive weight.'
    if isinstance(rows.weights, Weights):
        refuse(rows.weights.n_positive < n_clusters, complaint)
        return _rows_by_weight(rows.weights, int(n_clusters[0]), rng)
    refuse(np.add.reduceat(rows.weights > 0, rows.starts[:-1]) < n_clusters, complaint)
    problems = zip(rows.starts, np.split(rows.weights, rows.starts[1:-1]), n_clusters, strict=False)
    return np.concatenate(
        [start + rng.choice(len(w), k, replace=False, p=w / w.sum()) for start, w, k in problems]
    )


def _with_new(chosen: Indices, drawn: Indices) -> Indices:
    """Append the rows drawn, in order, without their repeats."""
    return np.concatenate([chosen, drawn[np.sort(np.unique(drawn, return_index=True)[1])]])


def _rows_by_weight(weights: Weights, count: int, rng: RandomState) -> Indices:
    """`RandomState.choice` with the weights as `p`, and with no array of N."""
    chosen = np.zeros(0, np.int64)
    while n_missing := count - len(chosen):
        chosen = _with_new(chosen, weights.drawn_rows(rng.random_sample(n_missing), chosen))
    return chosen


def _uniform_rows(starts: Indices, counts: Indices, rng: RandomState) -> Indices:
    """`RandomState.choice` with equal `p`, for every problem at once and with no array of N.

    Like it, this draws all that are missing from the rows still free, and drops the repeats.
    """
    chosen = np.zeros(0, np.int64)
    while len(chosen) < counts.sum():
        taken = np.sort(chosen)
        n_before = np.searchsorted(taken, starts)
        problem = np.repeat(np.arange(len(counts)), counts - np.diff(n_before))
        free_starts = starts - n_before
        offsets = rng.random_sample(len(problem)) * np.diff(free_starts)[problem]
        ranks = free_starts[problem] + offsets.astype(np.int64)
        drawn = ranks + np.searchsorted(taken - np.arange(len(taken)), ranks, side="right")
        chosen = _with_new(chosen, drawn)
    return chosen[np.argsort(np.searchsorted(starts, chosen, side="right"), kind="stable")]


def sample_sizes(n_points: Indices, n_clusters: Indices, n_features: int, metric: int) -> Indices:
    """How many rows k-means++ looks at. Neither the device nor its memory has a say."""
    capped = np.minimum(n_points, np.maximum(SAMPLE_SIZE, 4 * n_clusters))
    if metric != rules.EUCLIDEAN:
        return capped  # the sample is copied to be normalized
    work = n_points.astype(np.float64) * n_clusters * n_features
    return np.where((n_points <= _MOST_ROWS) & (work <= _MOST_WORK), n_points, capped)


def _subset(n_rows: int, size: int, chooser: np.random.Generator) -> Indices:
    """`chooser.choice` without replacement, sorted, and never with an index for every row.

    Where that would shuffle them all, Floyd's algorithm finds the same set from the same draws.
    """
    if n_rows < _FEWEST_SHUFFLED or size <= n_rows // _SHUFFLED_SHARE:
        return np.sort(chooser.choice(n_rows, size, replace=False))
    draws = chooser.integers(np.arange(n_rows, n_rows - size, -1))
    taken = bytearray(n_rows)
    for last, drawn in enumerate(draws[::-1].data, n_rows - size):
        taken[last if taken[drawn] else drawn] = True
    return np.flatnonzero(np.frombuffer(taken, bool))


def _sample(rows: Rows, sizes: Indices, rng: RandomState) -> tuple[Indices | None, Indices]:
    """Sorted uniform samples of rows of positive weight, and their starts. None is every row."""
    whole = sizes == np.diff(rows.starts)
    if whole.all():
        return None, rows.starts
    # A RandomState can choose only by shuffling all N rows.
    chooser = np.random.default_rng(rng.randint(2**32, size=4, dtype=np.uint32))
    parts = []
    for start, stop, size in zip(rows.starts, rows.starts[1:], sizes, strict=False):
        if size == stop - start:
            part = np.arange(size)
        elif rows.weights is None:
            part = _subset(stop - start, size, chooser)
        else:
            own = rows.weights
            own = own if isinstance(own, Weights) else Weights(own[start:stop])
            part = own.positive_rows(_subset(own.n_positive, min(size, own.n_positive), chooser))
        parts.append(start + part)
    return np.concatenate(parts), starts_of([len(part) for part in parts])


def _draws(starts: Indices, rng: RandomState) -> NDArray[np.float64]:
    """The `draws` of `Source.plus_plus`, in the order in which one fit after another takes them."""
    n_clusters, n_trials = np.diff(starts), rules.n_trials(starts)
    n_used = np.repeat(n_trials, n_clusters)
    n_used[starts[:-1]] = 1
    draws = np.zeros((starts[-1], n_trials.max()))
    draws[np.arange(draws.shape[1]) < n_used[:, None]] = rng.random_sample(n_used.sum())
    return draws
