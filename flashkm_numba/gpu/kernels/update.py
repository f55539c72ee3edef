"""The update. Each block lists its span's changed rows, and picks a way to move them by how many.

A few go straight to the sums with global atomics. Many would contend there, so they are gathered in
a private table in shared memory if the sums fit in one, and else ranked for the sort-inverse.
"""

from typing import Any

from numba import float64, int32, int64, uint32, uint64

from flashkm_numba.exact import LIMB_BITS, product, rounder, split
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.changes import NEW, OLD, ROW, Changes, list_changes
from flashkm_numba.gpu.kernels.common import (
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
from flashkm_numba.gpu.kernels.sort import Sort, rank_moves
from flashkm_numba.gpu.kernels.wide import clear
from flashkm_numba.gpu.ptx import rows_of
from flashkm_numba.interface import Array
from flashkm_numba.rules import N_CHANGED

_AHEAD = 4  # rows that a thread has in flight

# Shared memory has quick atomics for 32 bits only, so a private table sums each half of a digit
# apart. With no carry, no thread waits for an answer. A half has room for so many changes.
_HALF_BITS = LIMB_BITS // 2
_MOST_UNFLUSHED = 1 << 16


@device
def _flush(table: Array, count: int, limbs: Array, origin: int) -> None:
    """A block empties its private table of `count` sums into those from `origin` on."""
    cuda.syncthreads()
    index = uint32(cuda.threadIdx.x)
    while index < count:
        upper = uint32(count + index)
        total = (int64(int32(table[upper])) << _HALF_BITS) + int64(table[index])
        table[index], table[upper] = 0, 0
        if total:
            cuda.atomic.add(limbs, uint64(origin + index), total)
        index = uint32(index + cuda.blockDim.x)
    cuda.syncthreads()


@specialized
def update_kernel(dtype: str, most_limbs: int) -> Any:
    """A block a span. Its shared memory is the private table, or else the sort's histogram."""
    read = reader(dtype)

    @device
    def add(sums: Sums, table: Array, origin: int, index: int, digit: int) -> None:
        """`origin` is where the problem's sums start, or minus their number if they are private."""
        if origin < 0:
            cuda.atomic.add(table, uint32(index), uint32(digit & (1 << _HALF_BITS) - 1))
            cuda.atomic.add(table, uint32(index - origin), uint32(int32(digit) >> _HALF_BITS))
        else:
            cuda.atomic.add(sums.limbs, uint64(origin + index), digit)

    @device
    def move_column(
        points: Array, lines: Array, change: int, end: int, step: int, column: int, low: int,
        sums: Sums, table: Array, origin: int,
    ) -> None:  # fmt: skip
        """One column of every `step`th change. The column after the features is the weight."""
        n_columns, weighs = uint32(points.shape[1] + 1), column == points.shape[1]
        terms, ends = cuda.local.array(_AHEAD, float64), cuda.local.array((_AHEAD, 2), int32)
        rows = cuda.local.array(_AHEAD, int32)  # looked up a turn early
        for i in range(_AHEAD):
            rows[i] = lines[ROW, uint32(min(int32(change + i * step), int32(end - 1)))]
        while change < end:
            for i in range(_AHEAD):
                at = uint32(min(int32(change + i * step), int32(end - 1)))
                row, ends[i, 0], ends[i, 1] = rows[i], lines[OLD, at], lines[NEW, at]
                rows[i] = lines[ROW, uint32(min(int32(at + _AHEAD * step), int32(end - 1)))]
                value = 1.0 if weighs else float64(read(points, row, column))
                terms[i] = product(per_row(sums.masses if weighs else sums.factors, row), value)
            for i in range(_AHEAD):
                rest, old, new = terms[i] if change < end else 0.0, ends[i, 0], ends[i, 1]
                for limb in range(most_limbs - 1, -1, -1):
                    digit, rest = split(rest, rounder(low, limb))
                    if digit:
                        into = uint32(new * sums.n_limbs + limb) * n_columns + column
                        add(sums, table, origin, into, digit)
                        if old >= 0:
                            out_of = uint32(old * sums.n_limbs + limb) * n_columns + column
                            add(sums, table, origin, out_of, -digit)
                change = int32(change + step)

    @device
    def spread_moves(
        points: Array, lines: Array, first: int, end: int, sums: Sums, problem: int, table: Array,
        origin: int,
    ) -> None:  # fmt: skip
        """Neighboring threads take neighboring features. Then each takes whole rows' weights."""
        n_features, thread = int32(points.shape[1]), uint32(cuda.threadIdx.x)
        across = uint32(min(n_features, cuda.blockDim.x))
        step = int32(uint32(cuda.blockDim.x) // across)
        line, column = int32(thread // across), int32(thread % across)
        column = column if line < step else n_features
        while True:
            weighs = column >= n_features
            if weighs:
                line, step, column = int32(thread), int32(cuda.blockDim.x), n_features
            low = sums.lows[uint32(problem), uint32(weighs)]
            change = int32(first + line)
            move_column(points, lines, change, end, step, uint32(column), low, sums, table, origin)
            if weighs:
                return
            column = int32(column + across)

    @cuda.jit(launch_bounds=1024)
    def update(
        points: Array, spans: Array, batch: Batch, changes: Changes, sort: Sort, sums: Sums,
        most_scattered: int,
    ) -> None:  # fmt: skip
        problem, first, last = entry(spans, cuda.blockIdx.x)
        end = list_changes(changes, first, last if is_running(batch, problem) else first)
        base, n_clusters = stretch(batch.center_starts, problem)
        thread, many = cuda.threadIdx.x, end - first > most_scattered
        if thread == 0:
            sort.ends[cuda.blockIdx.x] = end if many else first
            if cuda.blockIdx.x == 0:
                sort.counts[len(sort.offsets)] = 0
            if end > first:
                cuda.atomic.add(batch.progress, (problem, N_CHANGED), end - first)
        if end == first:
            return
        table = cuda.shared.array(0, uint32)
        if many and len(sort.offsets):
            rank_moves(changes.lines, first, end, sort.counts[base:], n_clusters, table)
            return
        points = rows_of(points, problem)
        pitch = sums.n_limbs * (points.shape[1] + 1)
        n_private = int32(n_clusters * pitch if many else 0)
        clear(table, 2 * n_private)
        origin = -n_private if many else base * pitch
        while first < end:
            stop = int32(min(end, first + _MOST_UNFLUSHED))
            spread_moves(points, changes.lines, first, stop, sums, problem, table, origin)
            _flush(table, n_private, sums.limbs, base * pitch)
            first = stop

    return update
