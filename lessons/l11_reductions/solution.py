"""Many numbers into one: six ways to add them up, and a warp that finds a row's minimum."""

import math
from functools import partial
from typing import Any

from numba import float32, int32, uint32, uint64

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.warp import ALL_LANES, warp_argmin, warp_sum
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

LEVELS = 8
THREADS = 2**LEVELS
WARPS = THREADS // 32
LEAST_SHARE = 8  # values for each thread of a grid-stride launch


@cuda.jit(device=True)
def own_value(values: Array) -> Any:
    """This thread's value. Threads beyond the end take part too, with a zero."""
    i = cuda.grid(1)
    return values[uint64(i)] if i < len(values) else float32(0)


@cuda.jit
def divergent_tree(values: Array, partials: Array) -> None:
    """Rung 1: the thread that sits on the left element of a pair adds the right one to it."""
    tile = cuda.shared.array(THREADS, float32)
    thread = uint32(cuda.threadIdx.x)
    tile[thread] = own_value(values)
    cuda.syncthreads()
    for level in range(LEVELS):
        hop = uint32(1 << level)
        if thread % uint32(2 * hop) == 0:
            tile[thread] += tile[thread + hop]
        cuda.syncthreads()
    if thread == 0:
        partials[cuda.blockIdx.x] = tile[0]


@cuda.jit
def strided_tree(values: Array, partials: Array) -> None:
    """Rung 2: the same pairs, handed to the lowest threads."""
    tile = cuda.shared.array(THREADS, float32)
    thread = uint32(cuda.threadIdx.x)
    tile[thread] = own_value(values)
    cuda.syncthreads()
    for level in range(LEVELS):
        hop = uint32(1 << level)
        left = uint32(2 * hop * thread)
        if left < THREADS:
            tile[left] += tile[left + hop]
        cuda.syncthreads()
    if thread == 0:
        partials[cuda.blockIdx.x] = tile[0]


@cuda.jit(device=True, forceinline=True)
def fold(tile: Array, n_levels: int) -> None:
    """Halve the tile `n_levels` times. Every thread of the block must call this."""
    thread = uint32(cuda.threadIdx.x)
    for level in range(n_levels):
        half = uint32(THREADS >> (level + 1))
        # exercise: Add the upper half of what is left onto the lower half, a thread for each pair.
        if thread < half:
            tile[thread] += tile[thread + half]
        cuda.syncthreads()
        # end exercise


@cuda.jit
def sequential_tree(values: Array, partials: Array) -> None:
    """Rung 3: the lowest threads work, on neighboring words."""
    tile = cuda.shared.array(THREADS, float32)
    thread = uint32(cuda.threadIdx.x)
    tile[thread] = own_value(values)
    cuda.syncthreads()
    fold(tile, LEVELS)
    if thread == 0:
        partials[cuda.blockIdx.x] = tile[0]


@cuda.jit
def shuffled_tail(values: Array, partials: Array) -> None:
    """Rung 4: the last five levels fit in one warp, so they happen in its registers."""
    tile = cuda.shared.array(THREADS, float32)
    thread = uint32(cuda.threadIdx.x)
    tile[thread] = own_value(values)
    cuda.syncthreads()
    fold(tile, LEVELS - 5)
    if thread < 32:
        total = tile[thread]
        # exercise: Fold five more times, with cuda.shfl_down_sync(ALL_LANES, total, hop).
        for level in range(5):
            total += cuda.shfl_down_sync(ALL_LANES, total, 16 >> level)
        # end exercise
        if thread == 0:
            partials[cuda.blockIdx.x] = total


@cuda.jit(device=True)
def block_sum(value: Any) -> Any:
    """The sum of every thread's `value`. Only thread 0 needs to get it right."""
    subtotals = cuda.shared.array(WARPS, float32)
    warp, lane = uint32(cuda.threadIdx.x >> 5), uint32(cuda.laneid)
    # exercise: Each warp leaves its warp_sum in subtotals; then warp 0 adds those up.
    value = warp_sum(value)
    if lane == 0:
        subtotals[warp] = value
    cuda.syncthreads()
    if warp == 0:
        value = warp_sum(subtotals[lane] if lane < WARPS else float32(0))
    # end exercise
    return value


@cuda.jit
def two_stage(values: Array, partials: Array) -> None:
    """Rung 5: shuffles first, so that only one number a warp goes through shared memory."""
    total = block_sum(own_value(values))
    if cuda.threadIdx.x == 0:
        partials[cuda.blockIdx.x] = total


@cuda.jit
def grid_stride(values: Array, partials: Array) -> None:
    """Rung 6: a thread adds up many values by itself before it talks to any other."""
    total = float32(0)
    # exercise: Add values[cuda.grid(1)], and every cuda.gridsize(1)-th one after it.
    for i in range(cuda.grid(1), len(values), cuda.gridsize(1)):
        total += values[uint64(i)]
    # end exercise
    total = block_sum(total)
    if cuda.threadIdx.x == 0:
        partials[cuda.blockIdx.x] = total


@cuda.jit
def warp_row_argmin(distances: Array, labels: Array) -> None:
    """A warp for each point. Of equally near centers, the lowest index wins."""
    n_points, n_clusters = distances.shape
    point, lane = cuda.grid(1) >> 5, cuda.laneid
    if point >= n_points:  # whole warps leave, so no shuffle misses a lane
        return
    best, label = float32(math.inf), int32(0)
    # exercise: Let each lane find the best of every 32nd column; then call warp_argmin.
    for center in range(lane, n_clusters, 32):
        distance = distances[uint64(point), uint64(center)]
        if distance < best:
            best, label = distance, int32(center)
    best, label = warp_argmin(best, label)
    # end exercise
    if lane == 0:
        labels[point] = label


def add_up(kernel: Any, gpu: Gpu, values: DeviceArray) -> DeviceArray:
    """Each block leaves one partial sum. Launch again on those, until one number is left."""
    while True:
        n_blocks = blocks_for(len(values), THREADS)
        if kernel is grid_stride:
            n_blocks = min(blocks_for(n_blocks, LEAST_SHARE), 8 * gpu.n_multiprocessors)
        partials = gpu.empty(n_blocks, "float32")
        gpu.launch(kernel, n_blocks, THREADS, values, partials)
        if n_blocks == 1:
            return partials
        values = partials


sum_divergent = partial(add_up, divergent_tree)
sum_strided = partial(add_up, strided_tree)
sum_sequential = partial(add_up, sequential_tree)
sum_shuffled = partial(add_up, shuffled_tail)
sum_two_stage = partial(add_up, two_stage)
sum_grid_stride = partial(add_up, grid_stride)


def argmin(gpu: Gpu, distances: DeviceArray) -> DeviceArray:
    """The column of each row's smallest distance."""
    labels = gpu.empty(len(distances), "int32")
    gpu.launch(warp_row_argmin, blocks_for(len(distances), WARPS), THREADS, distances, labels)
    return labels
