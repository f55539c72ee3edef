"""From sums to new centers, and the stop test: the end of an iteration, on the device."""

import math
from typing import NamedTuple

from numba import float64, int32, uint32

from flashkm_numba.exact import product, quotient, to_float_pair
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import THREADS, Batch, device, stretch
from flashkm_numba.gpu.kernels.warp import ALL_LANES, warp_sum
from flashkm_numba.gpu.ptx import prefetch
from flashkm_numba.interface import Array
from flashkm_numba.rules import LOWS, RUNNING, STARVED, STATE, close_iteration

_AHEAD = 16  # shifts that a lane has in flight


class Ending(NamedTuple):
    """What it takes to close an iteration."""

    shifts: Array  # float64: each center's squared shift
    tickets: Array  # int32: how many of each problem's blocks are done; zero between launches


@device
def is_empty(limbs: Array, center: int) -> bool:
    """A row takes out the very digits that it put in, so an empty cluster's are all zero."""
    digits = 0
    for limb in range(limbs.shape[1]):
        digits |= limbs[uint32(center), limb, limbs.shape[2] - 1]
    return digits == 0


@cuda.jit
def find_starved(limbs: Array, owners: Array, progress: Array) -> None:
    """A thread a center. A cluster of no weight holds its problem up."""
    center = cuda.grid(1)
    if center < len(owners) and is_empty(limbs, center):
        cuda.atomic.cas(progress, (owners[center], STATE), RUNNING, STARVED)


@device
def _add_in_lane_order(total: float, term: float, terms: Array) -> float:
    """Lane l of every warp adds the terms of threads l, l + 32, ... to its total."""
    if cuda.blockDim.x == 32:
        return total + term
    cuda.syncthreads()
    terms[cuda.threadIdx.x] = term
    cuda.syncthreads()
    thread = uint32(cuda.laneid)
    while thread < cuda.blockDim.x:
        total, thread = total + terms[thread], uint32(thread + 32)
    return total


@device
def _move_center(sums: Array, lows: tuple[int, int], angular: int, center: Array) -> float:
    """A block moves one center, and gives its squared shift.

    The angular metrics go over the features twice, first for the length of the mean.
    """
    terms = cuda.shared.array(THREADS, float64)
    weight = to_float_pair(sums[:, len(center)], lows[1])
    length, total, storing = (1.0 if weight[0] > 0 else 0.0), 0.0, not angular
    while length:
        first = 0
        while first < len(center):
            feature, term = uint32(first + cuda.threadIdx.x), 0.0
            if feature < len(center):
                term = quotient(to_float_pair(sums[:, feature], lows[0]), weight)
                if storing:
                    old = float64(center[feature])
                    center[feature] = term / length if angular else term
                    term = float64(center[feature]) - old
            total = _add_in_lane_order(total, product(term, term), terms)
            first += cuda.blockDim.x
        total = warp_sum(total)
        if storing:
            break
        length, total, storing = math.sqrt(total), 0.0, True
    return total


@device
def _is_last(tickets: Array, problem: int, n_blocks: int) -> bool:
    """Whether this warp's block is the problem's last to finish, and so sees what all wrote."""
    last = False
    if cuda.laneid == 0:
        cuda.threadfence()
        last = cuda.atomic.add(tickets, problem, 1) == n_blocks - 1
        if last:
            cuda.atomic.exch(tickets, problem, 0)
            cuda.threadfence()
    cuda.syncwarp()
    return cuda.any_sync(ALL_LANES, last)


@device
def _close(batch: Batch, ending: Ending, problem: int) -> None:
    """A warp adds up the problem's shifts, and applies the stop rules."""
    base, n_clusters = stretch(batch.center_starts, problem)
    shift, ahead, center = 0.0, cuda.local.array(_AHEAD, float64), int32(cuda.laneid)
    while center < n_clusters:
        for i in range(_AHEAD):
            ahead[i] = ending.shifts[uint32(base + center)] if center < n_clusters else 0.0
            center = int32(center + 32)
        for i in range(_AHEAD):
            shift += ahead[i]
    shift = warp_sum(shift)
    cuda.syncwarp()  # every lane has read the state that lane 0 now changes
    if cuda.laneid == 0:
        close_iteration(batch.progress[problem], shift)


@cuda.jit(launch_bounds=(THREADS, 5))
def move_centers(
    limbs: Array, owners: Array, batch: Batch, ending: Ending, centers: Array, angular: int,
    state: int, alone: int,
) -> None:  # fmt: skip
    """A block a center, for the problems in this `state`.

    With few centers it works `alone`, which saves two launches. Each block then looks at all of its
    problem's weights in place of `find_starved`, and the last stands in for `close_iterations`.
    """
    center, thread = uint32(cuda.blockIdx.x), cuda.threadIdx.x
    n_sums = limbs.shape[1] * limbs.shape[2]
    if 16 * thread < n_sums:  # the steps below would each wait for their own loads
        prefetch(limbs, center * n_sums + 16 * thread)
    if 16 * thread < centers.shape[1]:
        prefetch(centers, (center, 16 * thread))
    problem = uint32(owners[center])
    base, n_clusters = stretch(batch.center_starts, problem)
    if batch.progress[problem, STATE] != state:
        return
    starved, other = False, int32(thread)
    while alone and state == RUNNING and other < n_clusters:
        starved |= is_empty(limbs, base + other)
        other = int32(other + cuda.blockDim.x)
    starved = cuda.syncthreads_or(int32(starved)) != 0
    lows = batch.progress[problem, LOWS], batch.progress[problem, LOWS + 1]
    shift = 0.0 if starved else _move_center(limbs[center], lows, angular, centers[center])
    if thread == 0:
        ending.shifts[center] = shift
    if alone and thread < 32 and _is_last(ending.tickets, problem, n_clusters):
        if not starved:
            _close(batch, ending, problem)
        elif thread == 0:
            batch.progress[problem, STATE] = STARVED


@cuda.jit
def close_iterations(batch: Batch, ending: Ending, state: int) -> None:
    """A warp a problem."""
    if batch.progress[cuda.blockIdx.x, STATE] == state:
        _close(batch, ending, uint32(cuda.blockIdx.x))
