"""From sums to new centers, and the stop test: the end of an iteration, on the device."""

import math
from typing import Any

from numba import float64

from flashkm_numba.exact import quotient, to_float_pair
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device, stretch
from flashkm_numba.gpu.kernels.warp import warp_sum
from flashkm_numba.interface import Array
from flashkm_numba.rules import RUNNING, STARVED, STATE, add_square, close_iteration


@device
def _column_sum(limbs: Array, center: int, column: int, low: int) -> tuple[float, float]:
    return to_float_pair(limbs[center, :, column], low)


@cuda.jit
def find_starved(limbs: Array, lows: Array, owners: Array, progress: Array) -> None:
    """A thread a center. A cluster of no weight holds its problem up."""
    center = cuda.grid(1)
    if center < len(owners):
        problem = owners[center]
        if _column_sum(limbs, center, limbs.shape[2] - 1, lows[problem, 1])[0] == 0:
            cuda.atomic.cas(progress, (problem, STATE), RUNNING, STARVED)


@device
def _mean(limbs: Array, center: int, feature: int, low: int, weight: Any) -> float:
    return quotient(_column_sum(limbs, center, feature, low), weight)


@cuda.jit
def move_centers(
    limbs: Array, lows: Array, owners: Array, progress: Array, state: int, angular: int,
    centers: Array, shifts: Array,
) -> None:  # fmt: skip
    """A warp a center, for the problems in this `state`. Its sums are in lane order by nature."""
    center, n_features = cuda.grid(1) >> 5, centers.shape[1]
    if center >= len(owners) or progress[owners[center], STATE] != state:
        return
    low = lows[owners[center], 0]
    weight = _column_sum(limbs, center, n_features, lows[owners[center], 1])
    length = 1.0 if weight[0] > 0 else 0.0
    if angular and length:
        squared_length = 0.0
        for feature in range(cuda.laneid, n_features, 32):
            squared_length = add_square(squared_length, _mean(limbs, center, feature, low, weight))
        length = math.sqrt(warp_sum(squared_length))
    shift = 0.0
    for feature in range(cuda.laneid, n_features if length else 0, 32):
        mean, old = _mean(limbs, center, feature, low, weight), float64(centers[center, feature])
        centers[center, feature] = mean / length if angular else mean
        shift = add_square(shift, float64(centers[center, feature]) - old)
    shift = warp_sum(shift)
    if cuda.laneid == 0:
        shifts[center] = shift


@cuda.jit
def close_iterations(
    center_starts: Array, shifts: Array, thresholds: Array, max_iter: int, state: int,
    progress: Array, journal: Array,
) -> None:  # fmt: skip
    """A warp a problem."""
    problem = cuda.grid(1) >> 5
    if problem >= len(progress) or progress[problem, STATE] != state:
        return
    base, n_clusters = stretch(center_starts, problem)
    shift = 0.0
    for center in range(base + cuda.laneid, base + n_clusters, 32):
        shift += shifts[center]
    shift = warp_sum(shift)
    cuda.syncwarp()  # every lane has read the state that lane 0 now changes
    if cuda.laneid == 0:
        close_iteration(progress[problem], journal[problem], shift, thresholds[problem], max_iter)
