"""Sums are exact, so an update needs only the rows whose label changed. This lists them."""

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import THREADS, device
from flashkm_numba.gpu.kernels.warp import reserve
from flashkm_numba.interface import Array

_LOOKS = 4  # rows that a thread looks at in each round
ROUND = _LOOKS * THREADS
ROW, OLD = 0, 1  # the first two lines of a list of changes


@device
def list_changes(
    labels: Array, previous: Array, first: int, last: int, changes: Array, count: Array
) -> None:
    """A block appends a round's changed rows at `count[0]`, and brings `previous` up to date."""
    new, old = cuda.local.array(_LOOKS, int32), cuda.local.array(_LOOKS, int32)
    first, found = int32(first + cuda.threadIdx.x), 0
    for i in range(_LOOKS):
        row = uint32(first + i * THREADS)
        new[i], old[i] = (labels[row], previous[row]) if row < last else (int32(0), int32(0))
        found |= int32(new[i] != old[i]) << i
    place = uint32(reserve(count, 0, cuda.popc(uint32(found))))
    for i in range(_LOOKS):
        if found >> i & 1:
            row = uint32(first + i * THREADS)
            changes[ROW, place], changes[OLD, place], previous[row] = row, old[i], new[i]
            place = uint32(place + 1)
