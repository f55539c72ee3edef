"""A counting sort: from each point's cluster to each cluster's points."""

from functools import partial
from typing import Any

from numba import int32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.warp import take_ticket, warp_prefix_sum
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

THREADS = 512
WARPS = THREADS // 32
MOST_CLUSTERS = 4096  # counters that a block has room for


@cuda.jit
def rank_by_threads(labels: Array, counts: Array, ranks: Array) -> None:
    """Step 1. A point's rank is the count of its cluster at the moment that it was counted."""
    point = cuda.grid(1)
    # exercise: Count the point in its cluster, and keep what the atomic returns.
    if point < len(labels):
        ranks[point] = cuda.atomic.add(counts, labels[point], 1)
    # end exercise


@cuda.jit
def rank_by_warps(labels: Array, counts: Array, ranks: Array) -> None:
    """Step 1 again. The lanes of a warp that have the same label share one atomic."""
    point = cuda.grid(1)
    # exercise: Use take_ticket(counts, label). All 32 lanes must call it; -1 stands for no label.
    rank = take_ticket(counts, labels[point] if point < len(labels) else int32(-1))
    if point < len(labels):
        ranks[point] = rank
    # end exercise


@cuda.jit
def rank_by_blocks(labels: Array, counts: Array, ranks: Array) -> None:
    """Step 1 once more. A block ranks its own points, and then books a range for each cluster."""
    own = cuda.shared.array(MOST_CLUSTERS, int32)
    point, thread = cuda.grid(1), cuda.threadIdx.x
    label = labels[point] if point < len(labels) else int32(-1)
    for cluster in range(thread, len(counts), THREADS):
        own[cluster] = 0
    cuda.syncthreads()
    rank = take_ticket(own, label)
    cuda.syncthreads()
    for cluster in range(thread, len(counts), THREADS):
        if own[cluster]:  # the block's count gives way to the start of its range
            own[cluster] = cuda.atomic.add(counts, cluster, own[cluster])
    cuda.syncthreads()
    if point < len(labels):
        ranks[point] = own[label] + rank


@cuda.jit(device=True)
def block_prefix_sum(count: int) -> tuple[int, int]:
    """The sum of `count` over this thread and all lower ones, and over the whole block."""
    subtotals = cuda.shared.array(WARPS, int32)
    warp, lane = cuda.threadIdx.x >> 5, cuda.laneid
    # exercise: Scan within the warp by warp_prefix_sum, and leave the warp's total in subtotals.
    # exercise: Then add the totals of the lower warps. This function is called in a loop.
    # starter: return count, count
    within = warp_prefix_sum(count)
    if lane == 31:
        subtotals[warp] = within
    cuda.syncthreads()
    below, total = 0, 0
    for other in range(WARPS):
        subtotal = subtotals[other]
        below += subtotal if other < warp else 0
        total += subtotal
    cuda.syncthreads()  # the next call overwrites the subtotals
    return below + within, total
    # end exercise


@cuda.jit
def scan_counts(counts: Array, offsets: Array) -> None:
    """Step 2, in one block. `offsets[k]` is the number of points in the clusters before k."""
    carry = 0
    for first in range(0, len(offsets), THREADS):
        cluster = first + cuda.threadIdx.x
        count = counts[cluster] if cluster < len(counts) else int32(0)
        inclusive, total = block_prefix_sum(count)
        if cluster < len(offsets):
            offsets[cluster] = carry + inclusive - count
        carry += total


@cuda.jit
def place_points(labels: Array, ranks: Array, offsets: Array, order: Array) -> None:
    """Step 3. Each point has a place of its own, so it needs no atomic."""
    point = cuda.grid(1)
    # exercise: Write the point's index to its place in order.
    if point < len(labels):
        order[offsets[labels[point]] + ranks[point]] = point
    # end exercise


def counting_sort(
    rank: Any, gpu: Gpu, labels: DeviceArray, n_clusters: int
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Cluster k has `counts[k]` points, and they are `order[offsets[k] : offsets[k + 1]]`."""
    if rank is rank_by_blocks and n_clusters > MOST_CLUSTERS:
        rank = rank_by_warps
    counts, offsets = gpu.zeros(n_clusters, "int32"), gpu.empty(n_clusters + 1, "int32")
    ranks, order = gpu.empty(len(labels), "int32"), gpu.empty(len(labels), "int32")
    n_blocks = blocks_for(len(labels), THREADS)
    gpu.launch(rank, n_blocks, THREADS, labels, counts, ranks)
    gpu.launch(scan_counts, 1, THREADS, counts, offsets)
    gpu.launch(place_points, n_blocks, THREADS, labels, ranks, offsets, order)
    return order, offsets, counts


sort_by_threads = partial(counting_sort, rank_by_threads)
sort_by_warps = partial(counting_sort, rank_by_warps)
sort = partial(counting_sort, rank_by_blocks)
