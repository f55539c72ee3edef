"""FlashAssign in up to three dimensions: a row meets only the centers that its cell lists."""

import math
from typing import Any

from numba import float32, float64, int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.cells import Cells, find_cell, read_box
from flashkm_numba.gpu.kernels.common import (
    THREADS,
    Batch,
    Storage,
    device,
    entry,
    is_running,
    reader,
    specialized,
    stretch,
)
from flashkm_numba.gpu.kernels.rivals import is_clear, ranked, tie_breaker
from flashkm_numba.gpu.kernels.warp import ALL_LANES, team_top_two
from flashkm_numba.gpu.ptx import load4, prefetch, rows_of, store4
from flashkm_numba.interface import Array


@device
def _moved_on(pair: int, following: int) -> int:
    """Drop a word's first uint16, and take in the first of the next word."""
    return uint32(uint32(pair >> 16) | uint32(following << 16))


@specialized
def by_cells_kernel(
    storage: Storage, center_storage: Storage, n_features: int, staged: bool
) -> Any:
    """A block a span, and a thread a row. Distances are direct differences in float32.

    `staged` centers are copied to shared memory first.
    """
    read, break_ties = reader(storage.dtype), tie_breaker(storage, center_storage)
    element, coordinate = (float32 if s.narrow else float64 for s in (storage, center_storage))

    @device
    def squared_distance(values: Array, spots: Array, center: int) -> Any:
        spot, distance = load4(spots, uint32(4 * center)), float32(0)
        for feature in range(n_features):
            gap = float32(values[feature] - spot[feature])
            distance += gap * gap
        return distance

    @device
    def compare_listed(values: Array, spots: Array, lists: Array, cell: int) -> Any:
        """The best is infinite if there is no list. `lists` comes as pairs of uint16."""
        top_two = float32(math.inf), float32(math.inf), int32(0)
        if cell < 0:
            return top_two
        a, b, c, d = load4(lists, (uint32(cell), 0))
        word, n_left = uint32(0), int32(a & 0xFFFF)
        while True:
            for i in range(8):  # the entries leave the four words at the low end
                if n_left == 0:
                    return top_two
                if word or i:  # the very first entry is the count
                    center, n_left = int32(a & 0xFFFF), int32(n_left - 1)
                    top_two = ranked(top_two, squared_distance(values, spots, center), center)
                a, b, c, d = _moved_on(a, b), _moved_on(b, c), _moved_on(c, d), _moved_on(d, d)
            if n_left == 0:
                return top_two
            word = uint32(word + 4)
            a, b, c, d = load4(lists, (uint32(cell), word))

    @device
    def compare_all(values: Array, lane: int, spots: Array, n_clusters: int) -> Any:
        """The whole warp takes this lane's row, so rows that have a list don't pay for all."""
        theirs, center = cuda.local.array(n_features, element), int32(cuda.laneid)
        for feature in range(n_features):
            theirs[feature] = cuda.shfl_sync(ALL_LANES, values[feature], lane)
        top_two = float32(math.inf), float32(math.inf), int32(0)
        while center < n_clusters:
            top_two = ranked(top_two, squared_distance(theirs, spots, center), center)
            center = int32(center + 32)
        return team_top_two(top_two[0], top_two[1], top_two[2], 32, ALL_LANES)

    @cuda.jit(launch_bounds=(THREADS, 5 if storage.narrow else 4))
    def flash_assign_by_cells(
        points: Array, spans: Array, batch: Batch, centers: Array, labels: Array, cells: Cells
    ) -> None:
        problem, first, last = entry(spans, cuda.blockIdx.x)
        if not is_running(batch, problem):
            return
        points, values = rows_of(points, problem), cuda.local.array(n_features, element)
        base, n_clusters = stretch(batch.center_starts, problem)
        corner = cuda.local.array(n_features, element)
        density = cuda.local.array(n_features, float32)
        read_box(cells, problem, corner, density)
        spots = cells.spots[4 * base :]
        if staged:
            table, center = cuda.shared.array(0, coordinate), uint32(cuda.threadIdx.x)
            while center < n_clusters:
                store4(table, 4 * center, load4(spots, 4 * center))
                center = uint32(center + cuda.blockDim.x)
            cuda.syncthreads()
            spots = table
        warp_first = int32(first + (cuda.threadIdx.x & -32))
        while warp_first < last:
            row = int32(warp_first + cuda.laneid)
            for feature in range(n_features):
                values[feature] = read(points, min(row, int32(last - 1)), feature)
            ahead = min(int32(row + 2 * cuda.blockDim.x), int32(last - 1))
            prefetch(points, (uint32(ahead), uint32(0)))
            cell = find_cell(cells, problem, corner, density, values)
            top_two = compare_listed(values, spots, cells.lists, cell)
            unlisted = uint32(cuda.ballot_sync(ALL_LANES, row < last and top_two[0] == math.inf))
            while unlisted:
                lane = int32(cuda.ffs(unlisted) - 1)
                of_all = compare_all(values, lane, spots, n_clusters)
                top_two = of_all if lane == cuda.laneid else top_two
                unlisted = uint32(unlisted & (unlisted - 1))
            best, runner_up, label = top_two
            unclear = row < last and not is_clear(best, runner_up, 4)
            label = break_ties(points, row, centers, base, n_clusters, unclear, label)
            if row < last:
                labels[uint32(row)] = label
            warp_first = int32(warp_first + cuda.blockDim.x)

    return flash_assign_by_cells
