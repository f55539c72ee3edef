"""How many rows to take at a time. The answer decides speed and memory, never a result."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from flashkm_numba.grid import center_dtype
from flashkm_numba.interface import STREAMING_BUFFERS, USUAL_LIMBS, Backend
from flashkm_numba.sources.feeds import device_dtype, is_copied
from flashkm_numba.validate import Rows

_ALWAYS_FREE = 2**26  # a job this small is over before the system has said what is free
_FEWEST_ROWS = 256
_LABEL_BYTES = 4
_CPU_CHUNK_BYTES = 48  # for each row; unlike a whole block, a chunk keeps no rounded copy

# Nothing overlaps the first chunk's copy or the last one's compute, so chunks should be many. Each
# also costs about a millisecond of Python, so they should not be small.
_CHUNKS_A_PASS = 32
_CHUNK_BYTES = 2**27, 2**30


class Plan(NamedTuple):
    """How to stream."""

    chunk_rows: int
    n_resident: int  # chunks whose rows stay on the GPU between passes
    labels_travel: bool  # with their chunks, for lack of room on the GPU
    spare_bytes: int  # what is left between passes
    pooled_bytes: int = 0  # all that the job takes of a GPU, besides the resident chunks


def _copied_bytes(rows: Rows, backend: Backend) -> int:
    """What it takes to bring a row and its weight to where the back end reads them."""
    row_bytes = rows.points.shape[1] * rows.points.itemsize
    return int(row_bytes * is_copied(rows.points, backend) + 8 * (rows.weights is not None))


def plan_chunks(
    rows: Rows, backend: Backend, n_centers: int, memory_limit: int | None, n_limbs: int = 0
) -> Plan | None:
    """A plan that keeps within the limit, or None if all rows can be one block."""
    if issparse(rows.points):
        return None
    (n_points, n_features), on_host = rows.points.shape, isinstance(rows.points, np.ndarray)
    if memory_limit is None and not on_host and n_points <= backend.most_rows:
        return None
    row_bytes = n_features * rows.points.itemsize
    uploads = on_host and backend.name != "cpu"
    copied_bytes = _copied_bytes(rows, backend)
    model_bytes = n_centers * (8 * (max(n_limbs, USUAL_LIMBS) * (n_features + 1) + n_features) + 64)
    extra_limbs = n_limbs * (n_limbs > USUAL_LIMBS)  # a back end allows for the usual ones itself
    n_problems = len(rows.starts) - 1
    shortest = int(np.diff(rows.starts).min()) if n_problems > 1 else n_points

    def needed(n_rows: int, is_chunk: bool = True) -> int:
        n_met = min(n_problems, n_rows // shortest + 2)
        n_copies = STREAMING_BUFFERS if uploads and is_chunk else 1
        if is_chunk and backend.name == "cpu":
            block_bytes = backend.block_bytes(0, n_centers, n_features, 1, extra_limbs)
            block_bytes += n_rows * _CPU_CHUNK_BYTES
        else:
            block_bytes = backend.block_bytes(n_rows, n_centers, n_features, n_met, extra_limbs)
        return model_bytes + block_bytes + n_copies * n_rows * (copied_bytes + _LABEL_BYTES)

    whole = needed(n_points, is_chunk=False) if n_points <= backend.most_rows else np.inf
    if memory_limit is None and whole <= _ALWAYS_FREE:
        return None
    limit = backend.free_bytes() if memory_limit is None else int(min(memory_limit, 2**62))
    if whole <= limit:
        return None
    fewest = min(n_points, _FEWEST_ROWS)
    if needed(fewest) > limit:
        need = f"{n_centers} centers of {n_features} features need {needed(fewest):,} bytes"
        if memory_limit is None:
            raise MemoryError(f"{need} on the {backend.name} device, and {limit:,} are free.")
        raise ValueError(f"memory_limit={memory_limit:,} is too small: {need}.")

    chunk_bytes = int(np.clip(n_points * row_bytes // _CHUNKS_A_PASS, *_CHUNK_BYTES))
    wanted = min(max(chunk_bytes // row_bytes, fewest), n_points, backend.most_rows)
    chunk_rows = bisect_right(range(1, wanted + 1), limit, key=needed)
    chunk_rows -= chunk_rows % fewest
    if backend.name == "cpu":
        return Plan(chunk_rows, 0, False, limit - model_bytes)
    if not uploads:
        pooled_bytes = min(needed(chunk_rows) + _LABEL_BYTES * n_points, limit)
        return Plan(chunk_rows, 0, False, pooled_bytes - model_bytes, pooled_bytes)

    room = limit - needed(chunk_rows)
    label_bytes = 2 * _LABEL_BYTES * n_points  # a restart's, and those of the best run so far
    labels_travel = label_bytes > room
    room -= 0 if labels_travel else label_bytes
    n_resident = min(room // (chunk_rows * copied_bytes), -(-n_points // chunk_rows))
    pooled_bytes = limit - room
    return Plan(
        chunk_rows, n_resident, labels_travel, needed(chunk_rows) - model_bytes, pooled_bytes
    )


def sample_bytes(
    rows: Rows, backend: Backend, n_sampled: int, n_centers: int, angular: bool
) -> int:
    """The most that k-means++ takes on a copy of so many dense rows."""
    n_features, dtype = rows.points.shape[1], device_dtype(rows.points.dtype, backend.name)
    itemsize = (center_dtype(dtype) if angular else dtype).itemsize
    if angular or dtype != rows.points.dtype:  # rows that are converted exist twice for a moment
        itemsize += max(dtype.itemsize, rows.points.dtype.itemsize)
    return int(
        n_sampled * n_features * itemsize + backend.block_bytes(n_sampled, n_centers, n_features)
    )


def spare_bytes(rows: Rows, backend: Backend, memory_limit: int | None, n_wanted: int) -> int:
    """What is left beside one block of dense rows that is not in use. It may stop at `n_wanted`."""
    if memory_limit is not None:
        return int(min(memory_limit, 2**62)) - rows.points.shape[0] * _copied_bytes(rows, backend)
    is_limited = n_wanted > _ALWAYS_FREE and isinstance(rows.points, np.ndarray)
    return backend.free_bytes() if is_limited else n_wanted
