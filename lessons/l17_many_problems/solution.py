"""Assign for a ragged batch of problems: the same tiles, handed to blocks in five ways."""

import math

import numpy as np
from numba import float32, int32, uint32, uint64
from numpy.typing import NDArray

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.warp import ALL_LANES, warp_prefix_sum
from flashkm_numba.gpu.schedule import pieces
from flashkm_numba.interface import Array
from lessons.l17_many_problems.batches import Batch, Starts
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

TILE = 128  # points in a tile, and threads in a block
BLOCKS_PER_MULTIPROCESSOR = 8  # as many as every card can hold at once


@device
def label_tile(batch: Batch, problem: int, first: int) -> None:
    """Label the problem's next TILE points from point `first` of the batch, or as many as it has.

    A thread for each point. Labels count from the problem's own first center.
    """
    point = uint64(first + cuda.threadIdx.x)
    if first + cuda.threadIdx.x >= batch.point_starts[problem + 1]:
        return
    first_center = batch.center_starts[problem]
    best, label = float32(math.inf), int32(0)
    for center in range(first_center, batch.center_starts[problem + 1]):
        total, feature = float32(0), 0
        while feature < len(batch.columns):  # a `range` would triple this loop's instructions
            x = batch.columns[uint64(feature), point]
            difference = x - batch.centers[uint64(center), uint64(feature)]
            total += difference * difference
            feature += 1
        if total < best:
            best, label = total, int32(center - first_center)
    batch.labels[point] = label


@cuda.jit
def one_problem(batch: Batch, problem: int) -> None:
    label_tile(batch, problem, batch.point_starts[problem] + TILE * cuda.blockIdx.x)


@cuda.jit
def padded(batch: Batch, most_tiles: int) -> None:
    """Every problem gets as many blocks as the largest needs."""
    problem, tile = divmod(uint32(cuda.blockIdx.x), uint32(most_tiles))
    label_tile(batch, int32(problem), batch.point_starts[problem] + TILE * int32(tile))


@cuda.jit
def follow_schedule(batch: Batch, schedule: Array) -> None:
    """Each row of the schedule is a tile: its problem, its first point, and its end."""
    # exercise: Let the blocks take the rows in turn, however few blocks there are.
    for tile in range(cuda.blockIdx.x, len(schedule), cuda.gridDim.x):
        label_tile(batch, schedule[tile, 0], schedule[tile, 1])
    # end exercise


@device
def count_tiles(batch: Batch, problem: int) -> int:
    """How many tiles a problem has; 0 if the batch has no such problem."""
    if problem >= len(batch.point_starts) - 1:
        return int32(0)
    n_points = batch.point_starts[problem + 1] - batch.point_starts[problem]
    return int32((n_points + TILE - 1) // TILE)


@cuda.jit
def look_up(batch: Batch) -> None:
    """Number the tiles of all problems in a row, and find this block's, 32 problems at a time."""
    tile, window_end = int32(cuda.blockIdx.x), int32(0)
    for window in range(0, len(batch.point_starts) - 1, 32):
        n_tiles = count_tiles(batch, window + cuda.laneid)
        # exercise: Find `end`, the number after the last tile of this lane's problem, and move
        # exercise: window_end on to lane 31's. While `tile` is in this window, find the lane that
        # exercise: owns it, call label_tile, and go on to this block's next tile.
        end = int32(window_end + warp_prefix_sum(n_tiles))
        window_end = cuda.shfl_sync(ALL_LANES, end, 31)
        while tile < window_end:
            owner = int32(cuda.popc(uint32(cuda.ballot_sync(ALL_LANES, end <= tile))))
            start = cuda.shfl_sync(ALL_LANES, int32(end - n_tiles), owner)
            problem = window + owner
            label_tile(batch, problem, batch.point_starts[problem] + TILE * (tile - start))
            tile = int32(tile + cuda.gridDim.x)
        # end exercise


def costliest_first(schedule: NDArray[np.int32], starts: Starts) -> NDArray[np.int32]:
    """The same rows, reordered. This is plain NumPy, on the host."""
    # exercise: Sort by what a tile costs, and keep tiles of equal cost in their order.
    # starter: return schedule
    costs = np.diff(starts.centers)[schedule[:, 0]]
    return schedule[np.argsort(-costs, kind="stable")]
    # end exercise


def as_batch(gpu: Gpu, columns: DeviceArray, centers: DeviceArray, starts: Starts) -> Batch:
    tables = (gpu.to_device(table.astype(np.int32)) for table in starts)
    return Batch(columns, centers, gpu.empty(columns.shape[1], "int32"), *tables)


def launch_each(gpu: Gpu, columns: DeviceArray, centers: DeviceArray, starts: Starts) -> Array:
    """One launch for each problem."""
    batch = as_batch(gpu, columns, centers, starts)
    for problem, n_points in enumerate(np.diff(starts.points).tolist()):
        gpu.launch(one_problem, blocks_for(n_points, TILE), TILE, batch, problem)
    return batch.labels


def padded_grid(gpu: Gpu, columns: DeviceArray, centers: DeviceArray, starts: Starts) -> Array:
    """One launch, sized as if all problems were as large as the largest."""
    batch, sizes = as_batch(gpu, columns, centers, starts), np.diff(starts.points)
    most_tiles = blocks_for(int(sizes.max()), TILE)
    gpu.launch(padded, len(sizes) * most_tiles, TILE, batch, most_tiles)
    return batch.labels


def fixed_grid(gpu: Gpu) -> int:
    return BLOCKS_PER_MULTIPROCESSOR * gpu.n_multiprocessors


def device_lookup(gpu: Gpu, columns: DeviceArray, centers: DeviceArray, starts: Starts) -> Array:
    """A fixed grid that finds its own work."""
    batch = as_batch(gpu, columns, centers, starts)
    gpu.launch(look_up, fixed_grid(gpu), TILE, batch)
    return batch.labels


def host_schedule(gpu: Gpu, columns: DeviceArray, centers: DeviceArray, starts: Starts) -> Array:
    """A fixed grid, and a list of the tiles in the batch's order."""
    batch, schedule = as_batch(gpu, columns, centers, starts), pieces(starts.points, TILE)
    gpu.launch(follow_schedule, fixed_grid(gpu), TILE, batch, gpu.to_device(schedule))
    return batch.labels


def by_cost(gpu: Gpu, columns: DeviceArray, centers: DeviceArray, starts: Starts) -> Array:
    """A fixed grid, and a list of the tiles with the costliest first."""
    batch = as_batch(gpu, columns, centers, starts)
    schedule = costliest_first(pieces(starts.points, TILE), starts)
    gpu.launch(follow_schedule, fixed_grid(gpu), TILE, batch, gpu.to_device(schedule))
    return batch.labels
