"""Finding one's way in moves that a block has sorted. A label's moves are a *segment*."""

from typing import NamedTuple

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.sort import COUNTERS
from flashkm_numba.gpu.kernels.warp import block_prefix_sum
from flashkm_numba.interface import Array

SEGMENT = 16  # a segment costs as much as so many more moves, for its flush and its last bundle


class Part(NamedTuple):
    """Its arrays are in shared memory."""

    moves: Array  # see `sort.unpack_move`
    n_moves: int
    ends: Array  # of each counter's moves
    loads: Array  # the same, with `SEGMENT` more for each segment so far
    first_label: int
    copy_bits: int  # a label has 2 ** this many counters


@device
def first_beyond(ends: Array, count: int, place: int, finest: int) -> int:
    """A binary search among a power of two of ascending ends, down to a multiple of `finest`."""
    found, step = uint32(0), uint32(uint32(count) >> 1)
    while step >= uint32(finest):
        found = uint32(found + step if ends[uint32(found + step - 1)] <= int32(place) else found)
        step = uint32(step >> 1)
    return found


@device
def _end_before(part: Part, counter: int) -> int:
    return part.ends[uint32(counter - 1)] if counter > 0 else int32(0)


@device
def weigh(part: Part, board: Array) -> None:
    """A block writes the `loads`. A segment counts from its label's last counter on."""
    own, copies = int32(COUNTERS * cuda.threadIdx.x), int32(1 << part.copy_bits)
    loads, extra = cuda.local.array(COUNTERS, int32), int32(0)
    cuda.syncthreads()
    for j in range(COUNTERS):
        after, end = int32(own + j + 1), part.ends[uint32(own + j)]
        if (after & (copies - 1)) == 0 and end > _end_before(part, after - copies):
            extra = int32(extra + SEGMENT)
        loads[j] = end + extra
    before = block_prefix_sum(board, extra)[0]
    for j in range(COUNTERS):
        part.loads[uint32(own + j)] = before + loads[j]
    cuda.syncthreads()


@device
def _place_at(part: Part, load: int) -> int:
    copies = uint32(1 << part.copy_bits)
    first = first_beyond(part.loads, len(part.loads), load, copies)
    last = uint32(first + copies - 1)
    return max(int32(part.ends[last] - (part.loads[last] - load)), _end_before(part, first))


@device
def run_of(part: Part, run: int, n_runs: int) -> tuple[int, int]:
    """The first place of one of so many runs of equal load, and the place after its last."""
    each = uint32(part.loads[len(part.loads) - 1] + n_runs - 1) // uint32(n_runs)
    first, last = _place_at(part, int32(run * each)), _place_at(part, int32((run + 1) * each))
    return first, min(last, part.n_moves)


@device
def segment_at(part: Part, place: int) -> tuple[int, int]:
    """The label of the move at this place, and where that label's moves end."""
    copies = uint32(1 << part.copy_bits)
    counter = first_beyond(part.ends, len(part.ends), place, copies)
    label = int32(part.first_label + (counter >> part.copy_bits))
    return label, part.ends[uint32(counter + copies - 1)]
