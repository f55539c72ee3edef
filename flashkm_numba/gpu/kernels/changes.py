"""Sums are exact, so an update needs only the rows whose label changed. This finds them."""

from typing import NamedTuple

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.sort import LOOKS, Sort, forget_strips, sort_strip
from flashkm_numba.gpu.kernels.warp import ALL_LANES, among_warps
from flashkm_numba.gpu.ptx import prefetch
from flashkm_numba.interface import Array

OLD, NEW, ROW = range(3)
LINES = 3


class Changes(NamedTuple):
    labels: Array
    previous: Array  # the labels that the sums stand for
    lines: Array  # int32 [LINES, n_rows]; each span lists its own from its first row on


@device
def _look(changes: Changes, own: int, last: int, labels: Array, movers: Array) -> int:
    """A warp notes its rows' changes, with -1 twice for none, and counts them."""
    for i in range(LOOKS):
        row = uint32(own + 32 * i)
        labels[i, OLD], labels[i, NEW] = -1, -1
        if row < uint32(last):
            labels[i, OLD], labels[i, NEW] = changes.previous[row], changes.labels[row]
    ahead = uint32(own + LOOKS * cuda.blockDim.x + (LOOKS - 1) * cuda.laneid)
    if ahead < uint32(last):
        prefetch(changes.previous, ahead)
        prefetch(changes.labels, ahead)
    count = int32(0)
    for i in range(LOOKS):
        moved = labels[i, OLD] != labels[i, NEW]
        if moved:
            changes.previous[uint32(own + 32 * i)] = labels[i, NEW]
        else:
            labels[i, OLD], labels[i, NEW] = -1, -1
        movers[i] = cuda.ballot_sync(ALL_LANES, moved)
        count = int32(count + cuda.popc(movers[i]))
    return count


@device
def _list(lines: Array, place: int, own: int, labels: Array, movers: Array) -> None:
    """A warp's changes go from `place` on. Neighbors write to neighboring places."""
    lower_lanes = uint32((1 << cuda.laneid) - 1)
    rows, olds, news = lines[ROW], lines[OLD], lines[NEW]
    for i in range(LOOKS):
        if labels[i, NEW] >= 0:
            at = uint32(place + cuda.popc(uint32(movers[i] & lower_lanes)))
            rows[at], olds[at], news[at] = own + 32 * i, labels[i, OLD], labels[i, NEW]
        place = int32(place + cuda.popc(movers[i]))


@device
def find_changes(
    changes: Changes, sort: Sort, first: int, last: int, most_unsorted: int, shared: Array
) -> tuple[int, int]:
    """A block brings its span's `previous` up to date: how many rows changed, and its list's end.

    A strip with many changes is sorted, and the others are listed.
    """
    labels, movers = cuda.local.array((LOOKS, 2), int32), cuda.local.array(LOOKS, uint32)
    strip, n_changed, end = sort.strip_starts[cuda.blockIdx.x], int32(0), int32(first)
    board = cuda.shared.array(32, int32)
    forget_strips(sort, cuda.blockIdx.x)
    while first < last:
        own = int32(first + LOOKS * (cuda.threadIdx.x & -32) + cuda.laneid)
        before, count = among_warps(board, _look(changes, own, last, labels, movers))
        if count > most_unsorted:
            sort_strip(sort, strip, first, own, labels, shared, board)
        elif count:
            _list(changes.lines, end + before, own, labels, movers)
            end = int32(end + count)
        first, strip = int32(first + LOOKS * cuda.blockDim.x), int32(strip + 1)
        n_changed = int32(n_changed + count)
    cuda.syncthreads()
    return n_changed, end
