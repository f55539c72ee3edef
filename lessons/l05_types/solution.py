"""The end of an iteration, sums into centers, with no arithmetic wider than it needs to be."""

import math

from numba import float32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

THREADS = 128


@cuda.jit(device=True)
def mean(total: float, count: int) -> float:
    """A float32 sum over an int32 count."""
    # exercise: Keep this in float32.
    # starter: return total / count
    return total / float32(count)
    # end exercise


@cuda.jit(device=True)
def distance(a: Array, b: Array) -> float:
    """The Euclidean distance between two float32 vectors."""
    # exercise: Keep this in float32.
    # starter: total = 0.0
    # starter: for feature in range(len(a)):
    # starter:     total += (a[feature] - b[feature]) ** 2
    # starter: return total**0.5
    total = float32(0)
    for feature in range(len(a)):
        total += (a[feature] - b[feature]) ** 2
    return math.sqrt(total)
    # end exercise


@cuda.jit(device=True)
def row_and_column(index: int, width: int) -> tuple[int, int]:
    """Where cell `index` of a matrix lies. Both arguments are int64, but below 2**32."""
    # exercise: Have the GPU divide 32-bit numbers.
    # starter: return index // width, index % width
    return uint32(index) // uint32(width), uint32(index) % uint32(width)
    # end exercise


@cuda.jit
def divide(sums: Array, counts: Array, centers: Array, moved: Array) -> None:
    """One thread for each number. An empty cluster keeps its center."""
    index = cuda.grid(1)
    if index < sums.size:
        center, feature = row_and_column(index, sums.shape[1])
        count = counts[center]
        if count > 0:
            moved[center, feature] = mean(sums[center, feature], count)
        else:
            moved[center, feature] = centers[center, feature]


@cuda.jit
def measure_shifts(centers: Array, moved: Array, shifts: Array) -> None:
    """One thread for each center."""
    center = cuda.grid(1)
    if center < len(centers):
        shifts[center] = distance(centers[center], moved[center])


def move_centers(
    gpu: Gpu, sums: DeviceArray, counts: DeviceArray, centers: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """The new centers, and how far each has moved."""
    if sums.size >= 2**32:
        raise ValueError(f"sums has {sums.size} numbers, too many for a 32-bit index.")
    moved, shifts = gpu.empty(centers.shape, "float32"), gpu.empty(len(centers), "float32")
    gpu.launch(divide, blocks_for(sums.size, THREADS), THREADS, sums, counts, centers, moved)
    gpu.launch(measure_shifts, blocks_for(len(centers), THREADS), THREADS, centers, moved, shifts)
    return moved, shifts
