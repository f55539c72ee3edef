"""Rows that this process can read: one block if they fit, and streamed if not."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from scipy.sparse import issparse

from flashkm_numba.grid import center_dtype
from flashkm_numba.interface import Array, Backend, Indices, Model, Source
from flashkm_numba.sources import budget
from flashkm_numba.sources.directions import plus_plus_by_angle
from flashkm_numba.sources.feeds import on_device
from flashkm_numba.sources.merging import ChunkedSource
from flashkm_numba.sources.streamed import StreamedSource
from flashkm_numba.validate import Rows


@contextmanager
def open_local(
    rows: Rows, backend: Backend, center_starts: Indices, memory_limit: int | None, n_limbs: int
) -> Iterator[Source]:
    """A source that keeps within the limit; None takes that from what is free."""
    plan = budget.plan_chunks(rows, backend, int(center_starts[-1]), memory_limit, n_limbs)
    if plan is None:
        weights = None if rows.weights is None else on_device(np.asarray(rows.weights), backend)
        yield backend.block(on_device(rows.points, backend), weights, rows.starts)
        return
    with StreamedSource(rows, backend, plan) as source:
        yield source


def give_labels(source: Source, labels: Array) -> None:
    """Let the source go on from a copy of these labels, which may be on either device."""
    if isinstance(source, StreamedSource):
        source.copy_labels(labels)
    else:
        source.labels = source.backend.upload(labels)


def plus_plus(
    source: Source,
    rows: Rows,
    sample: Indices | None,
    sample_starts: Indices,
    draws: Array,
    starts: Indices,
    angular: bool,
    memory_limit: int | None,
) -> Indices:
    """`ChunkedSource.plus_plus`, for any source of these rows."""
    if not angular:
        return source.plus_plus(sample, sample_starts, draws, starts)
    if isinstance(source, ChunkedSource):
        return source.plus_plus(sample, sample_starts, draws, starts, angular)
    backend, dtype = source.backend, center_dtype(source.dtype)
    if not issparse(rows.points):
        n_bytes = budget.sample_bytes(rows, backend, int(sample_starts[-1]), int(starts[-1]), True)
        if n_bytes > (spare_bytes := budget.spare_bytes(rows, backend, memory_limit, n_bytes)):
            from flashkm_numba.sources import spilled

            return spilled.plus_plus(rows, sample, sample_starts, draws, starts, True, spare_bytes)
    if sample is None:
        sample = np.arange(rows.starts[-1])
    if issparse(rows.points):
        points = rows.points[sample].astype(dtype)
    else:
        points = backend.upload(source.take(sample), dtype)
    weights = None if rows.weights is None else rows.weights[sample]
    return sample[plus_plus_by_angle(backend, points, weights, sample_starts, draws, starts)]


def distances(source: Source, model: Model) -> Array:
    """Each row's float64 distance to its labeled center, wherever the source has room for them."""
    if isinstance(source, ChunkedSource):
        return source.distances(model)
    result = source.backend.zeros((int(source.starts[-1]),), np.float64)
    source.measure(model, result)
    return result
