"""Where the rows come from."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from flashkm_numba.interface import Array, Backend, Source
from flashkm_numba.validate import Rows


def on_device(points: Array, backend: Backend) -> Array:
    """Validated points where, and as, the back end can read them; a copy only if they are not."""
    if not isinstance(points, np.ndarray):
        return points
    dtype = points.dtype.newbyteorder("=") if not points.dtype.isnative else points.dtype
    if backend.name != "cpu":
        return backend.upload(points, dtype)
    return points.astype(np.float32 if dtype.name == "bfloat16" else dtype, copy=False)


@contextmanager
def open_source(rows: Rows, backend: Backend, memory_limit: int | None) -> Iterator[Source]:
    """A source for validated rows. Its labels outlive the `with` block."""
    weights = None if rows.weights is None else on_device(rows.weights, backend)
    yield backend.block(on_device(rows.points, backend), weights, rows.starts)
