"""A counting sort of *moves* by cluster: the inverse of the mapping from rows to labels.

A row whose label changed makes two moves: into its new cluster, written `row + 1`, and out of its
old one, written `-(row + 1)`. Three passes rank each move within its cluster's bucket, give each
bucket its place, and put the moves there. Buckets are padded with zeros to whole *bundles*, which
therefore have one cluster each.

Blocks would queue at the few counters in global memory, so each first counts in a *histogram* in
shared memory. Clusters too many for that are also too many for queues, unless the data is skewed,
and then a warp's lanes share an atomic.
"""

from typing import NamedTuple

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.changes import DEPARTURE, LINES, OLD, ROW, Changes
from flashkm_numba.gpu.kernels.common import Batch, device, entry, stretch
from flashkm_numba.gpu.kernels.warp import reserve, take_ticket
from flashkm_numba.gpu.kernels.wide import clear
from flashkm_numba.gpu.ptx import store4
from flashkm_numba.interface import Array

BUNDLE = 8
_AHEAD = 4  # changes that a thread has in flight
_DIRECTIONS = 2  # out and in: the lines from `OLD` on, and those from `DEPARTURE` on


class Sort(NamedTuple):
    ends: Array  # int32: where each span's list of ranked changes ends
    counts: Array  # int32, a bucket each, and then the number of bundles; made as zeros
    offsets: Array  # int32: each bucket's first bundle; empty if nothing is sorted
    moves: Array  # int32 [BUNDLE * bundles]
    clusters: Array  # int32: each bundle's cluster


@device
def _count(label: int, counts: Array, n_clusters: int, histogram: Array) -> int:
    """The count of this label so far, which goes up by one. A whole warp calls this; -1 is none."""
    if n_clusters > len(histogram):
        return take_ticket(counts, label)
    return int32(cuda.atomic.add(histogram, uint32(label), 1) if label >= 0 else 0)


@device
def _publish(counts: Array, n_clusters: int, histogram: Array) -> None:
    """Add the histogram to `counts`, and leave in it what those were before."""
    cuda.syncthreads()
    label = uint32(cuda.threadIdx.x)
    while label < n_clusters <= len(histogram):
        if histogram[label]:
            histogram[label] = cuda.atomic.add(counts, label, int32(histogram[label]))
        label = uint32(label + cuda.blockDim.x)
    cuda.syncthreads()


@device
def rank_moves(
    lines: Array, first: int, end: int, counts: Array, n_clusters: int, histogram: Array
) -> None:
    """A block takes its span's changes. With a histogram, a first round only counts them."""
    ranking = n_clusters > len(histogram)
    clear(histogram, 0 if ranking else n_clusters)
    labels = cuda.local.array((_AHEAD, _DIRECTIONS), int32)
    while True:
        change = int32(first + cuda.threadIdx.x)
        while int32(change - cuda.laneid) < end:
            for i in range(_AHEAD):
                at = uint32(change + i * cuda.blockDim.x)
                for inward in range(_DIRECTIONS):
                    labels[i, inward] = lines[OLD + inward, at] if at < uint32(end) else int32(-1)
            for i in range(_AHEAD):
                for inward in range(_DIRECTIONS):
                    rank = _count(labels[i, inward], counts, n_clusters, histogram)
                    if ranking and labels[i, inward] >= 0:
                        lines[DEPARTURE + inward, uint32(change + i * cuda.blockDim.x)] = rank
            change = int32(change + _AHEAD * cuda.blockDim.x)
        if ranking:
            return
        _publish(counts, n_clusters, histogram)
        ranking = True


@cuda.jit
def place_buckets(sort: Sort) -> None:
    """A thread a bucket. A warp scans its 32 counts; the order among warps is of no account."""
    bucket, n_buckets = cuda.grid(1), len(sort.offsets)
    count = sort.counts[bucket] if bucket < n_buckets else int32(0)
    offset = reserve(sort.counts, n_buckets, (count + BUNDLE - 1) // BUNDLE)
    if count:
        sort.offsets[bucket], sort.counts[bucket] = offset, 0
        last = BUNDLE * (offset + (count - 1) // BUNDLE)  # moves will overwrite what is no padding
        for quad in range(BUNDLE // 4):
            store4(sort.moves, last + 4 * quad, (int32(0), int32(0), int32(0), int32(0)))


@device
def _place(sort: Sort, cluster: int, position: int, move: int) -> None:
    sort.moves[position] = move
    if position % BUNDLE == 0:
        sort.clusters[position // BUNDLE] = cluster


@cuda.jit(launch_bounds=1024)
def place_moves(spans: Array, batch: Batch, changes: Changes, sort: Sort) -> None:
    """A block a span, as for `rank_moves`. No atomics are needed."""
    problem, first, _ = entry(spans, cuda.blockIdx.x)
    change, end = int32(first + cuda.threadIdx.x), sort.ends[cuda.blockIdx.x]
    base, found = batch.center_starts[uint32(problem)], cuda.local.array((_AHEAD, LINES), int32)
    offsets = cuda.local.array((_AHEAD, _DIRECTIONS), int32)
    while change < end:
        for i in range(_AHEAD):
            at = uint32(min(int32(change + i * cuda.blockDim.x), int32(end - 1)))
            for line in range(LINES):
                found[i, line] = changes.lines[line, at]
        for i in range(_AHEAD):
            for inward in range(_DIRECTIONS):
                offsets[i, inward] = sort.offsets[
                    uint32(base + max(found[i, OLD + inward], int32(0)))
                ]
        for i in range(_AHEAD):  # no store comes earlier, since it would hold up the loads
            for inward in range(_DIRECTIONS):
                label, move = found[i, OLD + inward], (found[i, ROW] + 1) * (1 if inward else -1)
                if change < end and label >= 0:
                    position = uint32(BUNDLE * offsets[i, inward] + found[i, DEPARTURE + inward])
                    _place(sort, base + label, position, move)
            change = int32(change + cuda.blockDim.x)


@cuda.jit(launch_bounds=1024)
def count_labels(spans: Array, center_starts: Array, labels: Array, counts: Array) -> None:
    """A block a span: how many rows each cluster has."""
    problem, first, last = entry(spans, cuda.blockIdx.x)
    base, n_clusters = stretch(center_starts, problem)
    histogram, row = cuda.shared.array(0, uint32), int32(first + cuda.threadIdx.x)
    clear(histogram, min(n_clusters, len(histogram)))
    while row - cuda.laneid < last:
        label = labels[uint32(row)] if row < last else int32(-1)
        _count(label, counts[base:], n_clusters, histogram)
        row = int32(row + cuda.blockDim.x)
    _publish(counts[base:], n_clusters, histogram)
