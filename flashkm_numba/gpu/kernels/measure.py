"""The contract's float64 sums along a row: distances, inertia and lengths.

Such a sum goes in feature order, so one thread must add it up, and yet neighboring threads should
read neighboring features. A warp therefore works out a slab of terms side by side, and turns it
through shared memory.
"""

import math
from functools import cache
from typing import Any

from numba import float64, int32, uint32

from flashkm_numba.exact import TOTAL_LIMBS, product, total_digits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import (
    THREADS,
    Storage,
    device,
    entry,
    per_row,
    quad_reader,
    reader,
    specialized,
)
from flashkm_numba.gpu.kernels.warp import ALL_LANES
from flashkm_numba.gpu.kernels.wide import add_wide, clear, read_wide
from flashkm_numba.gpu.ptx import prefetch, rows_of
from flashkm_numba.interface import Array
from flashkm_numba.rules import EUCLIDEAN, angular_distance, pull

DIFFERENCES, PRODUCTS, SQUARES = 0, 1, 2
_AHEAD = 32  # features, for lanes whose loads are too small to keep memory busy
_COPIES = 16  # of a block's total, so that lanes seldom meet at one word
_N_SUMS = TOTAL_LIMBS * _COPIES
_N_WORDS = 2 * _N_SUMS


@cache
def _run_reader(storage: Storage, run: int) -> Any:
    """`quad_reader`, or the like for one element. Four loads a lane would each span many rows."""
    read = reader(storage.dtype)

    @device
    def read1(points: Array, row: int, feature: int) -> tuple[Any]:
        return (read(points, row, min(uint32(feature), uint32(points.shape[1] - 1))),)

    return read1 if run == 1 else quad_reader(storage)


@cache
def _row_summer(storage: Storage, center_storage: Storage, slab: int, terms: int) -> Any:
    """`sum_rows`: lane l gets the sum for row `first + l`, whose center it passes in."""
    run = 4 if storage.aligned else 1  # features that a lane reads at once
    read, read_center = _run_reader(storage, run), _run_reader(center_storage, run)
    team = slab // run  # lanes a row, and so steps a slab
    squares = terms == SQUARES

    @device
    def sum_rows(
        points: Array, first: int, last: int, centers: Array, center: int, turntable: Array
    ) -> float:
        slab_terms = cuda.local.array((team, run), float64)
        place, column = int32(cuda.laneid // team), int32(run * (cuda.laneid % team))
        its_centers = cuda.local.array(team, uint32)
        for step in range(team):
            its_centers[step] = cuda.shfl_sync(ALL_LANES, center, step * (32 // team) + place)
        total = 0.0
        for slab_first in range(0, points.shape[1], slab):
            feature, ahead = slab_first + column, uint32(slab_first + _AHEAD)
            if run == 1 and slab_first % _AHEAD == 0 and ahead < points.shape[1]:
                prefetch(points, (uint32(min(first + cuda.laneid, last - 1)), ahead))
                if not squares:
                    prefetch(centers, (uint32(center), ahead))
            for step in range(team):
                xs = read(points, min(first + step * (32 // team) + place, last - 1), feature)
                cs = xs if squares else read_center(centers, its_centers[step], feature)
                for j in range(run):
                    x, c = float64(xs[j]), float64(cs[j])
                    term = product(x - c, x - c) if terms == DIFFERENCES else product(x, c)
                    slab_terms[step, j] = term if feature + j < points.shape[1] else 0.0
            for step in range(team):
                line = uint32((cuda.threadIdx.x & -32) + step * (32 // team) + place)
                for j in range(run):
                    turntable[line, uint32(column + j)] = slab_terms[step, j]
            cuda.syncwarp()
            for i in range(slab):
                total += turntable[uint32(cuda.threadIdx.x), i]
            cuda.syncwarp()
        return total

    return sum_rows


@specialized
def measure_kernel(storage: Storage, center_storage: Storage, slab: int, metric: int) -> Any:
    """A block a span: each row's distance to its center, and their exact weighted total.

    Either output may be empty. `wanted` has an entry for each problem, or one for all.
    """
    sum_rows = _row_summer(
        storage, center_storage, slab, DIFFERENCES if metric == EUCLIDEAN else PRODUCTS
    )
    padded, angular = slab + 1, metric != EUCLIDEAN  # an odd pitch keeps lanes in different banks

    @cuda.jit(launch_bounds=(THREADS, 3))
    def measure(
        points: Array, weights: Array, squared_lengths: Array, spans: Array, centers: Array,
        center_starts: Array, labels: Array, wanted: Array, distances: Array, totals: Array,
    ) -> None:  # fmt: skip
        problem, first, last = entry(spans, cuda.blockIdx.x)
        if not per_row(wanted, problem):
            return
        points = rows_of(points, problem)
        turntable = cuda.shared.array((THREADS, padded), float64)
        words = cuda.shared.array(_N_WORDS, uint32)
        clear(words, _N_WORDS)
        for warp_first in range(first + (cuda.threadIdx.x & -32), last, THREADS):
            row = uint32(min(warp_first + cuda.laneid, last - 1))
            center = int32(center_starts[problem] + labels[row])
            distance = sum_rows(points, warp_first, last, centers, center, turntable)
            if angular:
                distance = angular_distance(metric, squared_lengths[row], distance)
            if warp_first + cuda.laneid < last and len(distances):
                distances[row] = distance
            if warp_first + cuda.laneid < last and len(totals):
                limb, bottom, middle, top = total_digits(product(per_row(weights, row), distance))
                index = limb * _COPIES + cuda.laneid % _COPIES
                add_wide(words, _N_SUMS, index, bottom)
                add_wide(words, _N_SUMS, index + _COPIES, middle)
                add_wide(words, _N_SUMS, index + 2 * _COPIES, top)
        cuda.syncthreads()
        if cuda.threadIdx.x < TOTAL_LIMBS:
            total = 0
            for i in range(_COPIES):
                total += read_wide(words, _N_SUMS, cuda.threadIdx.x * _COPIES + i)
            if total:
                cuda.atomic.add(totals, (problem, cuda.threadIdx.x), total)

    return measure


@specialized
def lengths_kernel(storage: Storage, slab: int) -> Any:
    """A block a span: what the angular metrics need to know of each row, as `facts[:, row]`."""
    sum_rows, padded = _row_summer(storage, storage, slab, SQUARES), slab + 1

    @cuda.jit
    def measure_lengths(
        points: Array, weights: Array, spans: Array, metric: int, facts: Array
    ) -> None:
        problem, first, last = entry(spans, cuda.blockIdx.x)
        points = rows_of(points, problem)
        turntable = cuda.shared.array((THREADS, padded), float64)
        for warp_first in range(first + (cuda.threadIdx.x & -32), last, THREADS):
            squared_length = sum_rows(points, warp_first, last, facts, 0, turntable)
            row = warp_first + cuda.laneid
            if row < last:
                facts[0, row] = squared_length
                # A row with no length in float64 gets NaN coordinates, which no screen certifies.
                tiny = squared_length < 2.0**-1000
                facts[1, row] = math.nan if tiny else 1 / math.sqrt(squared_length)
                facts[2, row], facts[3, row] = pull(metric, per_row(weights, row), squared_length)

    return measure_lengths
