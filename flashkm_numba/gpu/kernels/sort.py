"""A counting sort of *moves* by cluster: the inverse of the mapping from rows to labels.

A row whose label changed makes two moves: into its new cluster, written `row + 1`, and out of its
old one, written `-(row + 1)`. Three kernels rank each move within its bucket, give each bucket its
place, and put the moves there.

With few clusters each has several buckets (`replicas`), so that blocks don't queue at one
counter. Buckets are padded with zeros to whole *bundles*, which therefore have one cluster each.
"""

from typing import NamedTuple

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.changes import OLD, ROUND, ROW, list_changes
from flashkm_numba.gpu.kernels.common import THREADS, Batch, device, entry, is_running
from flashkm_numba.gpu.kernels.warp import reserve, take_ticket
from flashkm_numba.interface import Array
from flashkm_numba.rules import N_CHANGED

BUNDLE = 4
_ARRIVAL, _DEPARTURE = 2, 3  # the lines of `changes` that hold the ranks


class Sort(NamedTuple):
    labels: Array
    previous: Array  # the labels that the sums stand for
    changes: Array  # int32 [4, n_rows]; each span lists its own from its first row on
    change_ends: Array  # int32: where each span's list ends
    counts: Array  # int32, a bucket each, and then the number of bundles; made as zeros
    offsets: Array  # int32: each bucket's first bundle
    moves: Array  # int32 [BUNDLE * bundles]
    clusters: Array  # int32: each bundle's cluster
    replicas: int


@device
def _bucket(replicas: int, cluster: int) -> int:
    return cluster * replicas + (cuda.blockIdx.x & (replicas - 1))


@cuda.jit
def rank_moves(spans: Array, batch: Batch, sort: Sort) -> None:
    """A block a span. A move's rank is the count of its bucket when it arrived."""
    problem, first, last = entry(spans, cuda.blockIdx.x)
    end = cuda.shared.array(1, int32)
    if cuda.threadIdx.x == 0:
        end[0] = first
    if cuda.grid(1) == 0:
        sort.counts[len(sort.offsets)] = 0
    cuda.syncthreads()
    for round_first in range(first, last if is_running(batch, problem) else first, ROUND):
        list_changes(sort.labels, sort.previous, round_first, last, sort.changes, end)
    cuda.syncthreads()
    base = batch.center_starts[problem]
    for warp_first in range(first + (cuda.threadIdx.x & -32), end[0], THREADS):
        change, into, out_of = uint32(warp_first + cuda.laneid), -1, -1
        if change < end[0]:
            old = sort.changes[OLD, change]
            into = _bucket(sort.replicas, base + sort.labels[uint32(sort.changes[ROW, change])])
            out_of = _bucket(sort.replicas, base + old) if old >= 0 else -1
        ranks = take_ticket(sort.counts, into), take_ticket(sort.counts, out_of)
        if change < end[0]:
            sort.changes[_ARRIVAL, change], sort.changes[_DEPARTURE, change] = ranks
    if cuda.threadIdx.x == 0:
        sort.change_ends[cuda.blockIdx.x] = end[0]
        if end[0] > first:
            cuda.atomic.add(batch.progress, (problem, N_CHANGED), end[0] - first)


@cuda.jit
def place_buckets(sort: Sort) -> None:
    """A thread a bucket. A warp scans its 32 counts; the order among warps is of no account."""
    bucket, n_buckets = cuda.grid(1), len(sort.offsets)
    count = sort.counts[bucket] if bucket < n_buckets else int32(0)
    n_bundles = (count + BUNDLE - 1) // BUNDLE
    offset = reserve(sort.counts, n_buckets, n_bundles)
    if count:
        sort.offsets[bucket], sort.counts[bucket] = offset, 0
        for rank in range(count, n_bundles * BUNDLE):
            sort.moves[offset * BUNDLE + rank] = 0


@device
def _place(sort: Sort, cluster: int, rank: int, move: int) -> None:
    position = uint32(sort.offsets[uint32(_bucket(sort.replicas, cluster))] * BUNDLE + rank)
    sort.moves[position] = move
    if rank % BUNDLE == 0:
        sort.clusters[position // BUNDLE] = cluster


@cuda.jit
def place_moves(spans: Array, batch: Batch, sort: Sort) -> None:
    """A block a span, as in `rank_moves`. No atomics are needed."""
    problem, first, _ = entry(spans, cuda.blockIdx.x)
    base = batch.center_starts[problem]
    for index in range(first + cuda.threadIdx.x, sort.change_ends[cuda.blockIdx.x], THREADS):
        change = uint32(index)
        row, old = sort.changes[ROW, change], sort.changes[OLD, change]
        _place(sort, base + sort.labels[uint32(row)], sort.changes[_ARRIVAL, change], row + 1)
        if old >= 0:
            _place(sort, base + old, sort.changes[_DEPARTURE, change], -(row + 1))


@cuda.jit
def count_labels(
    spans: Array, center_starts: Array, labels: Array, replicas: int, counts: Array
) -> None:
    """A block a span: how many rows each bucket has."""
    problem, first, last = entry(spans, cuda.blockIdx.x)
    for warp_first in range(first + (cuda.threadIdx.x & -32), last, THREADS):
        row = warp_first + cuda.laneid
        cluster = center_starts[problem] + labels[min(row, last - 1)]
        take_ticket(counts, _bucket(replicas, cluster) if row < last else -1)
