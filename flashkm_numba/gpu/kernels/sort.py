"""A counting sort of *moves* by cluster: the inverse of the mapping from rows to labels.

Sums are exact, so an update needs only the rows whose label changed. Each makes two moves: into
its new cluster, written `row + 1`, and out of its old one, written `-(row + 1)`. Three kernels
rank each move within its bucket, give each bucket its place, and put the moves there.

With few clusters each has several buckets (`replicas`), so that blocks don't queue at one
counter. Buckets are padded with zeros to whole *bundles*, which therefore have one cluster each.
"""

from typing import NamedTuple

from numba import int32, int64, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import THREADS, Batch, device, entry, is_running
from flashkm_numba.gpu.kernels.warp import ALL_LANES, reserve, take_ticket, warp_sum
from flashkm_numba.interface import Array
from flashkm_numba.rules import N_CHANGED

BUNDLE = 4
_WARPS = THREADS // 32


class Sort(NamedTuple):
    labels: Array
    previous: Array  # the labels that the sums stand for
    ranks: Array  # int32 [n_rows, 2]
    counts: Array  # int32, a bucket each, and then the number of bundles; zero at the start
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
    if not is_running(batch, problem):
        return
    base, n_changed = batch.center_starts[problem], 0
    changes = cuda.shared.array(_WARPS, int64)
    for warp_first in range(first + (cuda.threadIdx.x & -32), last, THREADS):
        row = uint32(min(warp_first + cuda.laneid, last - 1))
        new, old = sort.labels[row], sort.previous[row]
        changed = new != old and warp_first + cuda.laneid < last
        if cuda.any_sync(ALL_LANES, changed):
            arrival = take_ticket(
                sort.counts, _bucket(sort.replicas, base + new) if changed else -1
            )
            leaves = changed and old >= 0
            departure = take_ticket(
                sort.counts, _bucket(sort.replicas, base + old) if leaves else -1
            )
            if changed:
                sort.ranks[row, 0], sort.ranks[row, 1] = arrival, departure
                n_changed += 1
    n_changed = warp_sum(n_changed)
    if cuda.laneid == 0:
        changes[cuda.threadIdx.x >> 5] = n_changed
    cuda.syncthreads()
    if cuda.threadIdx.x < 32:
        n_changed = warp_sum(changes[cuda.laneid] if cuda.laneid < _WARPS else 0)
        if cuda.laneid == 0 and n_changed:
            cuda.atomic.add(batch.progress, (problem, N_CHANGED), n_changed)


@cuda.jit
def place_buckets(sort: Sort) -> None:
    """A thread a bucket. A warp scans its 32 counts; the order among warps is of no account."""
    bucket, n_buckets = cuda.grid(1), len(sort.offsets)
    count = sort.counts[bucket] if bucket < n_buckets else int32(0)
    n_bundles = (count + BUNDLE - 1) // BUNDLE
    offset = reserve(sort.counts, n_buckets, n_bundles)
    if count:
        sort.offsets[bucket] = offset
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
    problem, first, last = entry(spans, cuda.blockIdx.x)
    if not is_running(batch, problem):
        return
    base = batch.center_starts[problem]
    for index in range(first + cuda.threadIdx.x, last, THREADS):
        row = uint32(index)
        new, old = sort.labels[row], sort.previous[row]
        if new != old:
            _place(sort, base + new, sort.ranks[row, 0], index + 1)
            if old >= 0:
                _place(sort, base + old, sort.ranks[row, 1], -(index + 1))
            sort.previous[row] = new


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
