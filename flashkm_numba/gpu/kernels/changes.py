"""Sums are exact, so an update needs only the rows whose label changed. This lists them."""

from typing import NamedTuple

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.warp import ALL_LANES
from flashkm_numba.interface import Array

_LOOKS = 8  # rows that a thread has in flight
ROW, OLD, NEW, DEPARTURE, ARRIVAL = range(5)  # the last two are ranks, in the order of the labels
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
    movers, lower_lanes = cuda.local.array(_LOOKS, uint32), uint32((1 << cuda.laneid) - 1)
    rows, olds, news = changes.lines[ROW], changes.lines[OLD], changes.lines[NEW]
    own = int32(first + _LOOKS * (cuda.threadIdx.x & -32) + cuda.laneid)
    while int32(own - cuda.laneid) < last:
        for i in range(_LOOKS):
            row = uint32(own + 32 * i)
            new[i], old[i] = 0, 0
            if row < uint32(last):
                new[i], old[i] = changes.labels[row], changes.previous[row]
        count, place = int32(0), int32(0)
        for i in range(_LOOKS):
            movers[i] = cuda.ballot_sync(ALL_LANES, new[i] != old[i])
            count = int32(count + cuda.popc(movers[i]))
        if count:
            if cuda.laneid == 0:
                place = cuda.atomic.add(end, 0, count)
            place = cuda.shfl_sync(ALL_LANES, place, 0)
            for i in range(_LOOKS):  # neighbors write to neighboring places
                if new[i] != old[i]:
                    row = uint32(own + 32 * i)
                    at = uint32(place + cuda.popc(uint32(movers[i] & lower_lanes)))
                    rows[at], olds[at], news[at] = row, old[i], new[i]
                    changes.previous[row] = new[i]
                place = int32(place + cuda.popc(movers[i]))
        own = int32(own + _LOOKS * cuda.blockDim.x)
    cuda.syncthreads()
    return end[0]
