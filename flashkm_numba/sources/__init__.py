"""Where the rows come from: one block in memory, or chunks of a larger array."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from flashkm_numba.interface import Array, Backend, Indices, Model, Source
from flashkm_numba.sources import budget
from flashkm_numba.sources.feeds import check_file, on_device
from flashkm_numba.sources.merging import ChunkedSource
from flashkm_numba.sources.streamed import StreamedSource
from flashkm_numba.validate import Rows

__all__ = ["ChunkedSource", "distances", "on_device", "open_source"]


@contextmanager
def open_source(
    rows: Rows, backend: Backend, center_starts: Indices, memory_limit: int | None
) -> Iterator[Source]:
    """A source for validated rows that will meet these centers."""
    check_file(rows.points)
    source: ChunkedSource
    if plan := budget.plan_chunks(rows, backend, int(center_starts[-1]), memory_limit):
        source = StreamedSource(rows, backend, plan)
    else:
        weights = None if rows.weights is None else on_device(rows.weights, backend)
        yield backend.block(on_device(rows.points, backend), weights, rows.starts)
        return
    try:
        yield source
    except BaseException as error:
        # A notebook keeps the last traceback, whose frames would keep the buffers.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        source.close()


def distances(source: Source, model: Model) -> Array:
    """Each row's float64 distance to its labeled center, wherever the source has room for them."""
    if isinstance(source, ChunkedSource):
        return source.distances(model)
    result = source.backend.zeros((int(source.starts[-1]),), np.float64)
    source.measure(model, result)
    return result
