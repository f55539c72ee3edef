"""Where the rows come from: one block in memory, chunks of a larger array, or a Dask array."""

from contextlib import AbstractContextManager

from flashkm_numba import arrays
from flashkm_numba.interface import USUAL_LIMBS, Backend, Indices, Source
from flashkm_numba.sources import budget
from flashkm_numba.sources.feeds import on_device
from flashkm_numba.sources.local import distances, open_local
from flashkm_numba.sources.partitions import is_renaming
from flashkm_numba.sources.streamed import StreamedSource
from flashkm_numba.validate import Rows

__all__ = ["StreamedSource", "distances", "has_room", "is_renaming", "on_device", "open_source"]


def open_source(
    rows: Rows, backend: Backend, center_starts: Indices, memory_limit: int | None, n_limbs: int = 0
) -> AbstractContextManager[Source]:
    """A source for validated rows that will meet these centers.

    It has room for sums of `n_limbs`, and of `interface.USUAL_LIMBS` at least.
    """
    if not arrays.is_dask(rows.points):
        return open_local(rows, backend, center_starts, memory_limit, n_limbs)
    from flashkm_numba.sources.cluster import DaskSource

    return DaskSource(rows, backend, center_starts, memory_limit)


def has_room(
    rows: Rows, source: Source, n_centers: int, memory_limit: int | None, n_limbs: int
) -> bool:
    """Whether an open source can do with sums of so many limbs. Dask's tasks each see to that."""
    if n_limbs <= USUAL_LIMBS or arrays.is_dask(rows.points):
        return True
    is_whole = not isinstance(source, StreamedSource)
    return is_whole and not budget.plan_chunks(
        rows, source.backend, n_centers, memory_limit, n_limbs
    )
