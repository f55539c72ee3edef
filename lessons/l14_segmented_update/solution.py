"""The sort-inverse update: add up each cluster's points in a register, in floats or exactly."""

from functools import cache
from typing import Any

from numba import float32, float64, int64, uint32, uint64

from flashkm_numba.exact import rounder, split
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.l13_counting_sort.solution import sort
from lessons.l14_segmented_update.fixed_point import choose_grid, to_floats
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

THREADS = 128
RUN = 128  # places of the sorted order that one thread walks
BATCH = 8  # loads that a thread has in flight


@cuda.jit(device=True)
def own_run(points: Array) -> tuple[int, int, int]:
    """This thread's feature, and its places `first:last` in the order; empty for a spare thread."""
    n_points, n_features = points.shape
    run, feature = divmod(cuda.grid(1), n_features)
    return uint64(feature), run * RUN, min((run + 1) * RUN, n_points)


@cuda.jit(device=True, forceinline=True)
def gather(points: Array, order: Array, feature: int, first: int, end: int, values: Array) -> None:
    """One feature of the points at places first, first + 1, ...; zeros from place `end` on."""
    for i in range(BATCH):
        # Reading the last point again is cheaper than a branch, which would part the loads.
        place = min(uint32(first + i), uint32(end - 1))
        values[i] = points[uint32(order[place]), feature]
    for i in range(1, BATCH):
        values[i] = values[i] if i < end - first else float32(0)


@cuda.jit
def sum_segments(points: Array, labels: Array, order: Array, offsets: Array, sums: Array) -> None:
    """A thread for each feature of each run. A *segment* is one cluster's part of a run."""
    feature, first, last = own_run(points)
    values = cuda.local.array(BATCH, float32)
    # exercise: Until the run is used up: find the cluster at `first` and the end of its segment,
    # exercise: gather and add up the segment a batch at a time, and make one atomic on sums.
    while first < last:
        cluster = labels[order[first]]
        end = min(offsets[cluster + 1], last)
        total = float32(0)
        for place in range(first, end, BATCH):
            gather(points, order, feature, place, end, values)
            for i in range(BATCH):
                total += values[i]
        cuda.atomic.add(sums, (cluster, feature), total)
        first = end
    # end exercise


@cache
def exact_kernel(n_limbs: int) -> Any:
    """`sum_segments` in fixed point. `limbs[k, d, i]` counts units of 2 ** (low + 30 * i)."""

    @cuda.jit(device=True, forceinline=True)
    def add_digits(totals: Array, rest: float, low: int) -> None:
        # exercise: From the top limb down, take a digit off `rest` and add it to totals[limb]:
        # exercise: digit, rest = split(rest, rounder(low, limb))
        for limb in range(n_limbs - 1, -1, -1):
            digit, rest = split(rest, rounder(low, limb))
            totals[limb] += digit
        # end exercise

    @cuda.jit(launch_bounds=(THREADS, 8))  # leaves registers for a whole batch of loads
    def sum_digits(
        points: Array, labels: Array, order: Array, offsets: Array, low: int, limbs: Array
    ) -> None:
        feature, first, last = own_run(points)
        values, totals = cuda.local.array(BATCH, float32), cuda.local.array(n_limbs, int64)
        while first < last:
            cluster = labels[order[first]]
            end = min(offsets[cluster + 1], last)
            for limb in range(n_limbs):
                totals[limb] = 0
            for place in range(first, end, BATCH):
                gather(points, order, feature, place, end, values)
                for i in range(BATCH):
                    add_digits(totals, float64(values[i]), low)
            for limb in range(n_limbs):
                cuda.atomic.add(limbs, (cluster, feature, limb), totals[limb])
            first = end

    return sum_digits


def _n_blocks(points: DeviceArray) -> int:
    return blocks_for(blocks_for(len(points), RUN) * points.shape[1], THREADS)


def update(
    gpu: Gpu, points: DeviceArray, labels: DeviceArray, n_clusters: int
) -> tuple[DeviceArray, DeviceArray]:
    """Each cluster's sum and its number of points."""
    order, offsets, counts = sort(gpu, labels, n_clusters)
    sums = gpu.zeros((n_clusters, points.shape[1]), "float32")
    gpu.launch(sum_segments, _n_blocks(points), THREADS, points, labels, order, offsets, sums)
    return sums, counts


def exact_update(
    gpu: Gpu, points: DeviceArray, labels: DeviceArray, n_clusters: int
) -> tuple[DeviceArray, DeviceArray]:
    """The same, with sums that are exact until they become float64, and so ignore order."""
    with gpu.once_per_fit():
        low, n_limbs = choose_grid(gpu, points)
    order, offsets, counts = sort(gpu, labels, n_clusters)
    limbs = gpu.zeros((n_clusters, points.shape[1], n_limbs), "int64")
    kernel = exact_kernel(n_limbs)
    gpu.launch(kernel, _n_blocks(points), THREADS, points, labels, order, offsets, low, limbs)
    return to_floats(gpu, limbs, low), counts
