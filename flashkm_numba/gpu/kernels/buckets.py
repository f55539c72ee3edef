"""The update for small tables of sums: each block keeps a private copy in shared memory."""

from typing import Any

from numba import float64, int32, int64, uint32

from flashkm_numba.exact import product, rounder, split
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.changes import OLD, ROUND, ROW, list_changes
from flashkm_numba.gpu.kernels.common import (
    THREADS,
    Batch,
    device,
    entry,
    is_running,
    per_row,
    reader,
    specialized,
    stretch,
)
from flashkm_numba.gpu.kernels.segments import Sums
from flashkm_numba.interface import Array
from flashkm_numba.rules import N_CHANGED


@device
def add_wide(words: Array, index: int, value: int) -> None:
    """Add to the int64 whose halves are `words[0, index]` and `words[1, index]`.

    Shared memory has native atomics for 32 bits only. The addition that wraps the low half sees
    that in the value it gets back, and carries.
    """
    low = uint32(value)
    before = uint32(cuda.atomic.add(words, (0, uint32(index)), low))
    high = uint32((value >> 32) + (uint32(before + low) < low))
    if high:
        cuda.atomic.add(words, (1, uint32(index)), high)


@device
def read_wide(words: Array, index: int) -> int:
    return (int64(int32(words[1, index])) << 32) + int64(words[0, index])


@specialized
def buckets_kernel(dtype: str, capacity: int) -> Any:
    """A block a span. It lists its changed rows, then spreads their columns over its threads."""
    read = reader(dtype)

    @device
    def move_column(
        points: Array, sums: Sums, problem: int, row: int, old: int, new: int, column: int,
        table: Array,
    ) -> None:  # fmt: skip
        _, n_limbs, n_columns = sums.limbs.shape
        if column < points.shape[1]:
            rest = product(per_row(sums.factors, row), float64(read(points, row, column)))
        else:
            rest = per_row(sums.masses, row)
        low = sums.lows[uint32(problem), uint32(column == points.shape[1])]
        for limb in range(n_limbs - 1, -1, -1):
            digit, rest = split(rest, rounder(low, limb))
            if digit:
                add_wide(table, (new * n_limbs + limb) * n_columns + column, digit)
                if old >= 0:
                    add_wide(table, (old * n_limbs + limb) * n_columns + column, -digit)

    @cuda.jit
    def update_buckets(
        points: Array, spans: Array, batch: Batch, labels: Array, previous: Array, sums: Sums,
        flat_limbs: Array,
    ) -> None:  # fmt: skip
        problem, first, last = entry(spans, cuda.blockIdx.x)
        if not is_running(batch, problem):
            return
        table = cuda.shared.array((2, capacity), uint32)
        changes = cuda.shared.array((2, ROUND), int32)
        count = cuda.shared.array(1, int32)
        thread, n_columns = cuda.threadIdx.x, uint32(sums.limbs.shape[2])
        base, n_clusters = stretch(batch.center_starts, problem)
        cluster_size = sums.limbs.shape[1] * sums.limbs.shape[2]
        for i in range(thread, n_clusters * cluster_size, THREADS):
            table[0, i], table[1, i] = 0, 0
        n_changed = 0
        for round_first in range(first, last, ROUND):
            if thread == 0:
                count[0] = 0
            cuda.syncthreads()
            list_changes(labels, previous, round_first, last, changes, count)
            cuda.syncthreads()
            n_changed += count[0]
            for item in range(thread, count[0] * n_columns, THREADS):
                change, column = divmod(uint32(item), n_columns)
                row, old = uint32(changes[ROW, change]), changes[OLD, change]
                move_column(points, sums, problem, row, old, labels[row], int32(column), table)
            cuda.syncthreads()
        for i in range(thread, n_clusters * cluster_size, THREADS):
            total = read_wide(table, i)
            if total:
                cuda.atomic.add(flat_limbs, base * cluster_size + i, total)
        if thread == 0 and n_changed:
            cuda.atomic.add(batch.progress, (problem, N_CHANGED), n_changed)

    return update_buckets
