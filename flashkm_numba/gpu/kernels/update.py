"""The update. Each block finds its span's changed rows, and picks a way to move them by how many.

A few go straight to the sums with global atomics. More would contend there, so they are gathered in
a private table in shared memory, or sorted for the sort-inverse; see `plan.choose_update`.
"""

from typing import Any

from numba import float32, float64, int32, int64, uint32, uint64

from flashkm_numba.exact import LIMB_BITS, product, split
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.changes import NEW, OLD, ROW, Changes, find_changes
from flashkm_numba.gpu.kernels.common import (
    Batch,
    Storage,
    device,
    entry,
    is_running,
    per_row,
    reader,
    specialized,
    stretch,
)
from flashkm_numba.gpu.kernels.sort import Sort
from flashkm_numba.gpu.kernels.totals import Sums, set_magics
from flashkm_numba.gpu.kernels.wide import clear
from flashkm_numba.gpu.ptx import rows_of
from flashkm_numba.gpu.tiles import Update
from flashkm_numba.interface import Array
from flashkm_numba.rules import N_CHANGED

_SHARE = 4  # columns of a row that a thread takes, which repays looking the row up
_FEWEST_ACROSS = 8  # threads a row, so that global atomics come in runs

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
    """A block a span. Its shared memory serves the sort first, and then as the private table."""
    read, element = reader(dtype), float32 if Storage(dtype, False).narrow else float64

    @device
    def add(sums: Sums, table: Array, origin: int, index: int, digit: int) -> None:
        """`origin` is where the problem's sums start, or minus their number if they are private."""
        if origin < 0:
            cuda.atomic.add(table, uint32(index), uint32(digit & (1 << _HALF_BITS) - 1))
            cuda.atomic.add(table, uint32(index - origin), uint32(int32(digit) >> _HALF_BITS))
        else:
            cuda.atomic.add(sums.limbs, uint64(origin + index), digit)

    @device
    def move_columns(
        points: Array, lines: Array, change: int, end: int, step: int, columns: Array, problem: int,
        sums: Sums, table: Array, origin: int,
    ) -> None:  # fmt: skip
        """These columns of every `step`th change. The column after the features is the weight."""
        n_features, values = uint32(points.shape[1]), cuda.local.array(_SHARE, element)
        n_columns = uint32(n_features + 1)
        magics = cuda.local.array((2, most_limbs), float64)
        set_magics(magics, sums, problem)
        following = lines[ROW, uint32(min(change, int32(end - 1)))]  # looked up a turn early
        while change < end:
            row, old, new = following, lines[OLD, uint32(change)], lines[NEW, uint32(change)]
            change = int32(change + step)
            following = lines[ROW, uint32(min(change, int32(end - 1)))]
            for j in range(_SHARE):
                values[j] = read(points, row, min(columns[j], uint32(n_features - 1)))
            factor, mass = per_row(sums.factors, row), per_row(sums.masses, row)
            for j in range(_SHARE):
                if columns[j] > n_features:
                    continue
                weighs = columns[j] == n_features
                rest = mass if weighs else product(factor, float64(values[j]))
                for limb in range(most_limbs - 1, -1, -1):
                    digit, rest = split(rest, magics[1, limb] if weighs else magics[0, limb])
                    if int32(digit):  # never in a limb that the sums lack
                        into = uint32(new * sums.n_limbs + limb) * n_columns + columns[j]
                        add(sums, table, origin, into, digit)
                        if old >= 0:
                            out_of = uint32(old * sums.n_limbs + limb) * n_columns + columns[j]
                            add(sums, table, origin, out_of, -digit)

    @device
    def spread_moves(
        points: Array, lines: Array, first: int, end: int, sums: Sums, problem: int, table: Array,
        origin: int,
    ) -> None:  # fmt: skip
        """A row has `needed` members, each with up to `_SHARE` columns that lie so far apart.

        Neighboring threads are neighboring members. The block takes `step` rows at a time, or one
        long row in turns. With a private table, neighboring rows take their columns in different
        orders, so that a warp's lanes seldom meet at one sum.
        """
        n_columns, columns = points.shape[1] + 1, cuda.local.array(_SHARE, uint32)
        fewest = 1 if origin < 0 else min(n_columns, _FEWEST_ACROSS)
        needed = uint32(max((n_columns + _SHARE - 1) // _SHARE, fewest))
        across = uint32(min(needed, cuda.blockDim.x))
        step = int32(uint32(cuda.blockDim.x) // across)
        line, member = divmod(uint32(cuda.threadIdx.x), across)
        while line < step and member < needed:
            for j in range(_SHARE):
                columns[j] = member + needed * ((j + line * (origin < 0)) % _SHARE)
            change = int32(first + line)
            move_columns(points, lines, change, end, step, columns, problem, sums, table, origin)
            member = uint32(member + across)

    @cuda.jit(launch_bounds=1024)
    def update(
        points: Array, spans: Array, batch: Batch, changes: Changes, sort: Sort, sums: Sums,
        plan: Update,
    ) -> None:  # fmt: skip
        problem, first, last = entry(spans, cuda.blockIdx.x)
        last = last if is_running(batch, problem) else first
        table, words = cuda.shared.array(0, uint32), cuda.shared.array(0, int32)
        n_changed, end = find_changes(changes, sort, first, last, plan.most_unsorted, words)
        if cuda.threadIdx.x == 0 and n_changed:
            cuda.atomic.add(batch.progress, (problem, N_CHANGED), n_changed)
        if end == first:
            return
        base, n_clusters = stretch(batch.center_starts, problem)
        points = rows_of(points, problem)
        pitch = sums.n_limbs * (points.shape[1] + 1)
        private = end - first > plan.most_scattered
        n_private = int32(n_clusters * pitch if private else 0)
        clear(table, 2 * n_private)
        origin = -n_private if private else base * pitch
        while first < end:
            stop = int32(min(end, first + _MOST_UNFLUSHED))
            spread_moves(points, changes.lines, first, stop, sums, problem, table, origin)
            _flush(table, n_private, sums.limbs, base * pitch)
            first = stop

    return update
