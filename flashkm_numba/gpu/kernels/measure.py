"""The contract's float64 sums along a row: distances, inertia and lengths.

Such a sum goes in feature order, so one thread must add it up, and yet neighboring threads should
read neighboring features. A warp therefore works out a slab of terms side by side, and turns it
through shared memory.
"""

import math
from functools import cache
from typing import Any

from numba import float64, uint32, uint64

from flashkm_numba.exact import TOTAL_LIMBS, product, total_digits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.buckets import add_wide, read_wide
from flashkm_numba.gpu.kernels.common import THREADS, device, entry, per_row, reader, specialized
from flashkm_numba.gpu.kernels.warp import ALL_LANES
from flashkm_numba.interface import Array
from flashkm_numba.rules import EUCLIDEAN, angular_distance, pull

DIFFERENCES, PRODUCTS, SQUARES = 0, 1, 2
_COPIES = 16  # of a block's total, so that lanes seldom meet at one word
_TOTAL_WORDS = TOTAL_LIMBS * _COPIES


@cache
def _row_summer(dtype: str, slab: int, terms: int) -> Any:
    """`sum_rows`: lane l gets the sum for row `first + l`, whose center it passes in."""
    read, rows_at_once = reader(dtype), 32 // slab

    @device
    def sum_rows(
        points: Array, first: int, last: int, centers: Array, center: int, turntable: Array
    ) -> float:
        n_features, warp_first = points.shape[1], cuda.threadIdx.x & -32
        total = 0.0
        for slab_first in range(0, n_features, slab):
            feature = slab_first + cuda.laneid % slab
            inside = min(feature, n_features - 1)
            slab_terms = cuda.local.array(slab, float64)
            for i in range(slab):
                lane = i * rows_at_once + cuda.laneid // slab
                x = float64(read(points, min(first + lane, last - 1), inside))
                if terms == SQUARES:
                    slab_terms[i] = product(x, x)
                else:
                    its_center = cuda.shfl_sync(ALL_LANES, center, lane)
                    c = float64(centers[uint64(its_center), uint64(inside)])
                    slab_terms[i] = product(x, c) if terms == PRODUCTS else product(x - c, x - c)
            for i in range(slab):
                owner = uint32(warp_first + i * rows_at_once + cuda.laneid // slab)
                term = slab_terms[i] if inside == feature else 0.0
                turntable[owner, uint32(cuda.laneid % slab)] = term
            cuda.syncwarp()
            for i in range(slab):
                total += turntable[uint32(cuda.threadIdx.x), i]
            cuda.syncwarp()
        return total

    return sum_rows


@specialized
def measure_kernel(dtype: str, slab: int, metric: int) -> Any:
    """A block a span: each row's distance to its center, and their exact weighted total."""
    sum_rows = _row_summer(dtype, slab, DIFFERENCES if metric == EUCLIDEAN else PRODUCTS)
    padded, angular = slab + 1, metric != EUCLIDEAN  # an odd pitch keeps lanes in different banks

    @cuda.jit(launch_bounds=(THREADS, 3))
    def measure(
        points: Array, weights: Array, squared_lengths: Array, spans: Array, centers: Array,
        center_starts: Array, labels: Array, distances: Array, totals: Array,
    ) -> None:  # fmt: skip
        problem, first, last = entry(spans, cuda.blockIdx.x)
        turntable = cuda.shared.array((THREADS, padded), float64)
        words = cuda.shared.array((2, _TOTAL_WORDS), uint32)
        for i in range(cuda.threadIdx.x, _TOTAL_WORDS, THREADS):
            words[0, i], words[1, i] = 0, 0
        cuda.syncthreads()
        for warp_first in range(first + (cuda.threadIdx.x & -32), last, THREADS):
            row = uint32(min(warp_first + cuda.laneid, last - 1))
            center = uint32(center_starts[problem] + labels[row])
            distance = sum_rows(points, warp_first, last, centers, center, turntable)
            if angular:
                distance = angular_distance(metric, squared_lengths[row], distance)
            if warp_first + cuda.laneid < last:
                if len(distances):
                    distances[row] = distance
                limb, bottom, middle, top = total_digits(product(per_row(weights, row), distance))
                index = limb * _COPIES + cuda.laneid % _COPIES
                add_wide(words, index, bottom)
                add_wide(words, index + _COPIES, middle)
                add_wide(words, index + 2 * _COPIES, top)
        cuda.syncthreads()
        if cuda.threadIdx.x < TOTAL_LIMBS:
            total = 0
            for i in range(_COPIES):
                total += read_wide(words, cuda.threadIdx.x * _COPIES + i)
            if total:
                cuda.atomic.add(totals, (problem, cuda.threadIdx.x), total)

    return measure


@specialized
def lengths_kernel(dtype: str, slab: int) -> Any:
    """A block a span: what the angular metrics need to know of each row, as `facts[:, row]`."""
    sum_rows, padded = _row_summer(dtype, slab, SQUARES), slab + 1

    @cuda.jit
    def measure_lengths(
        points: Array, weights: Array, spans: Array, metric: int, facts: Array
    ) -> None:
        _, first, last = entry(spans, cuda.blockIdx.x)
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
