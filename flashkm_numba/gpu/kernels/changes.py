"""Sums are exact, so an update needs only the rows whose label changed. This lists them."""

from typing import NamedTuple

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.warp import ALL_LANES, reserve
from flashkm_numba.interface import Array

_LOOKS = 8  # rows that a thread has in flight
ROW, OLD, NEW, ARRIVAL, DEPARTURE = range(5)  # the last two are ranks; see `sort`
LINES = 5


class Changes(NamedTuple):
    labels: Array
    previous: Array  # the labels that the sums stand for
    lines: Array  # int32 [LINES, n_rows]; each span lists its own from its first row on


@device
def list_changes(changes: Changes, first: int, last: int) -> int:
    """A block lists its span's changed rows, and brings `previous` up to date: the list's end."""
    end = cuda.shared.array(1, int32)
    new, old = cuda.local.array(_LOOKS, int32), cuda.local.array(_LOOKS, int32)
    if cuda.threadIdx.x == 0:
        end[0] = first
    cuda.syncthreads()
    own = int32(first + _LOOKS * (cuda.threadIdx.x & -32) + cuda.laneid)
    while own - cuda.laneid < last:
        for i in range(_LOOKS):
            row = uint32(own + 32 * i)
            new[i], old[i] = 0, 0
            if row < last:
                new[i], old[i] = changes.labels[row], changes.previous[row]
        count = int32(0)
        for i in range(_LOOKS):
            count = int32(count + (new[i] != old[i]))
        place = cuda.shfl_sync(ALL_LANES, reserve(end, 0, count), 0)
        for i in range(_LOOKS):  # neighbors write to neighboring places
            movers = uint32(cuda.ballot_sync(ALL_LANES, new[i] != old[i]))
            if new[i] != old[i]:
                row, lines = uint32(own + 32 * i), changes.lines
                at = uint32(place + cuda.popc(uint32(movers & (1 << cuda.laneid) - 1)))
                lines[ROW, at], lines[OLD, at], lines[NEW, at] = row, old[i], new[i]
                changes.previous[row] = new[i]
            place = int32(place + cuda.popc(movers))
        own = int32(own + _LOOKS * cuda.blockDim.x)
    cuda.syncthreads()
    return end[0]
