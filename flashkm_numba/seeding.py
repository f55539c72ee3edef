"""Initial centers. The random numbers are drawn here, on the host, as scikit-learn draws them."""

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from scipy.sparse import issparse

from flashkm_numba import lloyd, rules, validate
from flashkm_numba.grid import center_dtype, refuse
from flashkm_numba.interface import Array, Indices, Source
from flashkm_numba.validate import Rows, starts_of

# k-means++ passes over its rows once for each center, so a large problem seeds from a sample.
SAMPLE_SIZE = 2**16
_MOST_ROWS = 2**21
_MOST_WORK = 2**33  # n_points * n_clusters * n_features


def seeds(
    method: str, rows: Rows, source: Source, starts: Indices, metric: int, rng: RandomState
) -> Array:
    """Centers chosen among the rows by "k-means++" or "random", on the source's device."""
    if method == "random":
        chosen = _random_rows(rows, np.diff(starts), rng)
    else:
        chosen = _plus_plus_rows(rows, source, starts, metric, rng)
    backend = source.backend
    centers = backend.upload(validate.dense(source.take(chosen)), center_dtype(source.dtype))
    if metric == rules.EUCLIDEAN:
        return centers
    directions = backend.download(centers)
    directions[~directions.any(axis=1), 0] = 1  # a zero row points nowhere, so any axis will do
    return backend.upload(validate.unit_length(directions, starts, "init"))


def _random_rows(rows: Rows, n_clusters: Indices, rng: RandomState) -> Indices:
    """Distinct rows of each problem, drawn in proportion to their weights."""
    if rows.weights is None:
        return _uniform_rows(rows.starts, n_clusters, rng)
    n_positive = np.add.reduceat(rows.weights > 0, rows.starts[:-1])
    refuse(n_positive < n_clusters, 'init="random" needs n_clusters rows of positive weight.')
    problems = zip(rows.starts, np.split(rows.weights, rows.starts[1:-1]), n_clusters, strict=False)
    return np.concatenate(
        [start + rng.choice(len(w), k, replace=False, p=w / w.sum()) for start, w, k in problems]
    )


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
        firsts = np.sort(np.unique(drawn, return_index=True)[1])
        chosen = np.concatenate([chosen, drawn[firsts]])
    return chosen[np.argsort(np.searchsorted(starts, chosen, side="right"), kind="stable")]


def sample_sizes(n_points: Indices, n_clusters: Indices, n_features: int, metric: int) -> Indices:
    """How many rows k-means++ looks at. Neither the device nor its memory has a say."""
    capped = np.minimum(n_points, np.maximum(SAMPLE_SIZE, 4 * n_clusters))
    if metric != rules.EUCLIDEAN:
        return capped  # the sample is copied to be normalized
    work = n_points.astype(np.float64) * n_clusters * n_features
    return np.where((n_points <= _MOST_ROWS) & (work <= _MOST_WORK), n_points, capped)


def _sample(rows: Rows, sizes: Indices, rng: RandomState) -> tuple[Indices | None, Indices]:
    """Sorted uniform samples of rows of positive weight, and their starts. None is every row."""
    whole = sizes == np.diff(rows.starts)
    if whole.all():
        return None, rows.starts
    # A Generator can choose without shuffling all N rows, which a RandomState cannot.
    chooser = np.random.default_rng(rng.randint(2**32, size=4, dtype=np.uint32))
    parts = []
    for start, stop, size in zip(rows.starts, rows.starts[1:], sizes, strict=False):
        if size == stop - start:
            part = np.arange(size)
        elif rows.weights is None:
            part = chooser.choice(stop - start, size, replace=False)
        else:
            positive = np.flatnonzero(rows.weights[start:stop])
            part = chooser.choice(positive, min(size, len(positive)), replace=False)
        parts.append(start + np.sort(part))
    return np.concatenate(parts), starts_of([len(part) for part in parts])


def _draws(starts: Indices, rng: RandomState) -> NDArray[np.float64]:
    """The `draws` of `Source.plus_plus`, in the order in which one fit after another takes them."""
    n_clusters = np.diff(starts)
    n_trials = 2 + np.log(n_clusters).astype(np.int64)
    n_used = np.repeat(n_trials, n_clusters)
    n_used[starts[:-1]] = 1
    draws = np.zeros((starts[-1], n_trials.max()))
    draws[np.arange(draws.shape[1]) < n_used[:, None]] = rng.random_sample(n_used.sum())
    return draws


def _plus_plus_rows(
    rows: Rows, source: Source, starts: Indices, metric: int, rng: RandomState
) -> Indices:
    sizes = sample_sizes(np.diff(rows.starts), np.diff(starts), source.n_features, metric)
    sample, sample_starts = _sample(rows, sizes, rng)
    draws = _draws(starts, rng)
    if metric == rules.EUCLIDEAN:
        return source.plus_plus(sample, sample_starts, draws, starts)
    if sample is None:
        sample = np.arange(rows.starts[-1])
    directions = _directions(rows, source, sample, sample_starts)
    return sample[directions.plus_plus(None, sample_starts, draws, starts)]


def _directions(rows: Rows, source: Source, sample: Indices, starts: Indices) -> Source:
    """The sampled rows at unit length, where Euclidean distance ranks as the angle does."""
    backend, dtype = source.backend, center_dtype(source.dtype)
    if issparse(rows.points):
        points = rows.points[sample].astype(dtype)
    else:
        points = backend.upload(source.take(sample), dtype)
    # A length is a distance from the origin, and those have the same bits on every device.
    block = backend.block(points, None, np.array([0, len(sample)]))
    origin = backend.zeros((1, source.n_features), dtype)
    model = lloyd.new_model(backend, origin, np.arange(2), rules.EUCLIDEAN)
    squares = backend.zeros((len(sample),), np.float64)
    block.forget()
    block.label(model)
    block.measure(model, squares)
    lengths = np.sqrt(backend.download(squares))
    weights = np.where(lengths > 0, 1.0 if rows.weights is None else rows.weights[sample], 0.0)
    weights[np.repeat(~np.logical_or.reduceat(weights, starts[:-1]), np.diff(starts))] = 1
    lengths[lengths == 0] = 1
    if issparse(points):
        points.data /= np.repeat(lengths, np.diff(points.indptr))
    else:
        points /= backend.upload(lengths)[:, None]
    scaled = validate.weighted_rows(points, starts, weights).weights
    return backend.block(points, None if scaled is None else backend.upload(scaled), starts)
