"""The first half of the sort by cluster, which is the inverse of the mapping from rows to labels.

A row whose label changed makes two *moves*: out of its old cluster, and into its new one. A block
takes a *strip* of rows at a time, and sorts its moves by *bin*, which is a range of labels. No
block waits for another, and `regroup` finishes the work.

Both halves are counting sorts in shared memory. Lanes that meet at one counter would take turns,
so each key has several counters side by side, and a lane uses its own.
"""

from typing import NamedTuple

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.warp import block_prefix_sum
from flashkm_numba.gpu.ptx import load4, store4
from flashkm_numba.interface import Array

LOOKS = 8  # rows of a strip for each thread
COUNTERS = 4  # for each thread
THREADS_A_BIN = 32 // COUNTERS
SORTING_WORDS = COUNTERS + 2 * LOOKS  # of shared memory for each thread

# A move is one word. From the top:  | label: 18 | outward: 1 | row within the strip: 13 |
_ROW_BITS = 13
_OUTWARD, _LABEL_SHIFT = 1 << _ROW_BITS, _ROW_BITS + 1
MOST_SORTED_CLUSTERS = 1 << (32 - _LABEL_SHIFT)


class Sort(NamedTuple):
    strips: Array  # int32: each strip's first row
    strip_starts: Array  # int32: each span's first strip
    ends: Array  # int32 [strips, bins]: where each bin's moves end; no bins if nothing is sorted
    moves: Array  # int32; a strip has its own from twice its first row on
    bin_bits: int  # a bin has 2 ** this many labels


@device
def unpack_move(word: int, first_row: int) -> tuple[int, int]:
    """The move as its row, with the sign bit set if it is outward; and its label."""
    row, sign = first_row + (word & (_OUTWARD - 1)), (word & _OUTWARD) << (31 - _ROW_BITS)
    return int32(row - sign), int32(word >> _LABEL_SHIFT)


@device
def clear_counters(counters: Array) -> None:
    cuda.syncthreads()
    store4(counters, COUNTERS * cuda.threadIdx.x, (int32(0), int32(0), int32(0), int32(0)))
    cuda.syncthreads()


@device
def scan_counters(counters: Array, board: Array) -> int:
    """A block turns counts into first places: the end of the places that this thread wrote."""
    cuda.syncthreads()
    a, b, c, d = load4(counters, COUNTERS * cuda.threadIdx.x)
    first = block_prefix_sum(board, a + b + c + d)[0]
    places = first, int32(first + a), int32(first + a + b), int32(first + a + b + c)
    store4(counters, COUNTERS * cuda.threadIdx.x, places)
    cuda.syncthreads()
    return int32(places[3] + d)


@device
def forget_strips(sort: Sort, span: int) -> None:
    """A block leaves its strips with no moves."""
    strip = sort.strip_starts[span]
    while cuda.threadIdx.x < sort.ends.shape[1] and strip < sort.strip_starts[span + 1]:
        sort.ends[uint32(strip), cuda.threadIdx.x] = 0
        strip = int32(strip + 1)


@device
def sort_strip(
    sort: Sort, strip: int, first_row: int, own: int, labels: Array, counters: Array, board: Array
) -> None:
    """`labels[i]` are the old and the new one of row `own + 32 * i`; -1 makes no move."""
    thread, bin_bits = cuda.threadIdx.x, int32(sort.bin_bits)
    listed = counters[COUNTERS * cuda.blockDim.x :]  # the rest of shared memory
    clear_counters(counters)
    for i in range(LOOKS):
        for inward in range(2):
            if labels[i, inward] >= 0:
                counter = uint32(32 * (labels[i, inward] >> bin_bits) + cuda.laneid)
                cuda.atomic.add(counters, counter, 1)
    end = scan_counters(counters, board)
    if thread % THREADS_A_BIN == THREADS_A_BIN - 1:
        sort.ends[uint32(strip), thread // THREADS_A_BIN] = end
    for i in range(LOOKS):
        for inward in range(2):
            if labels[i, inward] >= 0:
                counter = uint32(32 * (labels[i, inward] >> bin_bits) + cuda.laneid)
                place = uint32(cuda.atomic.add(counters, counter, 1))
                word = (labels[i, inward] << _LABEL_SHIFT) + (0 if inward else _OUTWARD)
                listed[place] = int32(word + own + 32 * i - first_row)
    cuda.syncthreads()
    place, n_moves = uint32(thread), uint32(counters[COUNTERS * cuda.blockDim.x - 1])
    while place < n_moves:  # neighbors write to neighboring places
        sort.moves[uint32(2 * first_row + place)] = listed[place]
        place = uint32(place + cuda.blockDim.x)
