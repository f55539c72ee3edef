"""From sums to new centers, and the stop test: the end of an iteration, on the device."""

import math

from numba import float64

from flashkm_numba.exact import product, quotient, to_float_pair
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import THREADS, device, stretch
from flashkm_numba.gpu.kernels.warp import warp_sum
from flashkm_numba.interface import Array
from flashkm_numba.rules import RUNNING, STARVED, STATE, close_iteration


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
def _add_in_lane_order(total: float, term: float, terms: Array) -> float:
    """Lane l of every warp adds the terms of threads l, l + 32, ... to its total."""
    cuda.syncthreads()
    terms[cuda.threadIdx.x] = term
    cuda.syncthreads()
    for thread in range(cuda.laneid, cuda.blockDim.x, 32):
        total += terms[thread]
    return total


@cuda.jit(launch_bounds=THREADS)
def move_centers(
    limbs: Array, lows: Array, owners: Array, progress: Array, state: int, angular: int,
    centers: Array, shifts: Array,
) -> None:  # fmt: skip
    """A block a center, for the problems in this `state`.

    The angular metrics go over the features twice, first for the length of the mean.
    """
    center, n_features = cuda.blockIdx.x, centers.shape[1]
    if progress[owners[center], STATE] != state:
        return
    terms = cuda.shared.array(THREADS, float64)
    low = lows[owners[center], 0]
    weight = _column_sum(limbs, center, n_features, lows[owners[center], 1])
    length, total, storing = (1.0 if weight[0] > 0 else 0.0), 0.0, not angular
    while length:
        first = 0
        while first < n_features:
            feature, term = first + cuda.threadIdx.x, 0.0
            if feature < n_features:
                term = quotient(_column_sum(limbs, center, feature, low), weight)
                if storing:
                    old = float64(centers[center, feature])
                    centers[center, feature] = term / length if angular else term
                    term = float64(centers[center, feature]) - old
            total = _add_in_lane_order(total, product(term, term), terms)
            first += cuda.blockDim.x
        total = warp_sum(total)
        if storing:
            break
        length, total, storing = math.sqrt(total), 0.0, True
    if cuda.threadIdx.x == 0:
        shifts[center] = total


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
