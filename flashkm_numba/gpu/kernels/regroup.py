"""The second half of the sort: a block takes a *part* of the moves, and sorts that by cluster.

A *stack* is a run of one problem's strips. Think of its moves as lined up bin after bin. The line
can be cut anywhere, whatever the sizes of the clusters. A part between two cuts has a piece of
every strip, and only a few bins between them.
"""

from typing import NamedTuple

from numba import int32, uint32, uint64

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.sort import (
    COUNTERS,
    THREADS_A_BIN,
    Sort,
    clear_counters,
    scan_counters,
    unpack_move,
)
from flashkm_numba.gpu.kernels.warp import block_prefix_sum
from flashkm_numba.gpu.kernels.wide import clear
from flashkm_numba.gpu.ptx import load4
from flashkm_numba.interface import Array

MOST_STRIPS = 256  # in a stack; there must also be a thread for each
_MOST_BIN_STARTS = 1024 // THREADS_A_BIN + 1
_AHEAD = 5  # strips whose ends a thread has in flight


class Stack(NamedTuple):
    first_strip: int
    n_strips: int
    bin_starts: Array  # shared int32 [bins + 1]: where each bin starts in the line


class Part(NamedTuple):
    """Its arrays are in shared memory."""

    moves: Array  # see `sort.unpack_move`
    n_moves: int
    ends: Array  # of each counter's moves
    first_label: int
    copy_bits: int  # a label has 2 ** this many counters


@device
def _count_up_to(ends: Array, count: int, place: int, most_bits: int) -> int:
    """A binary search: which of `count` ascending ends is the first beyond `place`."""
    found = uint32(0)
    for level in range(most_bits):
        probe = uint32(found + (1 << most_bits - 1 - level))
        if probe < uint32(count) and ends[uint32(probe - 1)] <= int32(place):
            found = probe
    return found


@device
def segment_at(part: Part, place: int) -> tuple[int, int]:
    """The label of the move at this place, and where that label's moves end."""
    key = _count_up_to(part.ends, len(part.ends), place, 12) >> part.copy_bits
    return int32(part.first_label + key), part.ends[uint32((key + 1 << part.copy_bits) - 1)]


@device
def line_up(sort: Sort, first_strip: int, n_strips: int) -> Stack:
    """A block adds up the strips' ends, four bins to a thread."""
    bin_starts, n_bins = cuda.shared.array(_MOST_BIN_STARTS, int32), sort.ends.shape[1]
    strip, quad = divmod(uint32(cuda.threadIdx.x), uint32(n_bins // 4))
    step, sums = uint32(cuda.blockDim.x) // uint32(n_bins // 4), cuda.local.array(4, int32)
    sums[0], sums[1], sums[2], sums[3] = 0, 0, 0, 0
    while strip < n_strips:
        for _ in range(_AHEAD):
            line = uint32(first_strip + min(int32(strip), int32(n_strips - 1)))
            ends = load4(sort.ends, (line, 4 * quad))
            for j in range(4):
                sums[j] += ends[j] if strip < n_strips else int32(0)
            strip = uint32(strip + step)
    clear(bin_starts, n_bins + 1)
    for j in range(4):
        if sums[j]:
            cuda.atomic.add(bin_starts, uint32(4 * quad + j + 1), sums[j])
    cuda.syncthreads()
    return Stack(first_strip, n_strips, bin_starts)


@device
def _cut(sort: Sort, stack: Stack, strip: int, bin_: int, place: int) -> int:
    """Where a place in the line cuts this strip: at the same share of that bin.

    Strips round at different shares, so that their errors cancel.
    """
    line, start = uint32(stack.first_strip + strip), stack.bin_starts[bin_]
    size = uint32(stack.bin_starts[uint32(bin_ + 1)] - start)
    first = sort.ends[line, uint32(bin_ - 1)] if bin_ else int32(0)
    share = uint64(uint32(sort.ends[line, bin_] - first)) * uint64(uint32(place - start))
    nudge = uint64(uint32(size * strip) // uint32(stack.n_strips))
    return int32(first + int32((share + nudge) // uint64(size)))


@device
def _gather(
    sort: Sort, stack: Stack, start: tuple[int, int], stop: tuple[int, int], held: Array,
    board: Array,
) -> int:  # fmt: skip
    """Deal out the moves between two cuts, each a bin and a place, with their labels: how many."""
    thread, pieces = cuda.threadIdx.x, cuda.shared.array((3, MOST_STRIPS), int32)
    piece_ends, sources, first_rows = pieces[0], pieces[1], pieces[2]
    first_row, first, last = int32(0), int32(0), int32(0)
    if thread < stack.n_strips:
        first_row = sort.strips[uint32(stack.first_strip + thread)]
        first = _cut(sort, stack, thread, start[0], start[1])
        last = _cut(sort, stack, thread, stop[0], stop[1])
    before, count = block_prefix_sum(board, last - first)
    if thread < stack.n_strips:
        piece_ends[thread], first_rows[thread] = before + last - first, first_row
        sources[thread] = 2 * first_row + first - before
    cuda.syncthreads()
    for i in range(len(held)):  # all loads come first, so that they are in flight together
        place = int32(thread + i * cuda.blockDim.x)
        held[i, 0], held[i, 1] = 0, 0
        if place < count:
            piece = _count_up_to(piece_ends, stack.n_strips, place, 8)
            held[i, 0], held[i, 1] = sort.moves[uint32(sources[piece] + place)], first_rows[piece]
    for i in range(len(held)):
        held[i, 0], held[i, 1] = unpack_move(uint32(held[i, 0]), held[i, 1])
    return count


@device
def regroup(
    sort: Sort, stack: Stack, start: int, stop: int, held: Array, shared: Array
) -> tuple[Part, int]:
    """The part from `start` on, and where it stops: earlier, if its labels outnumber the counters.

    It has `stop - start` moves, give or take one a strip, which must fit in the threads' `held`.
    """
    thread, n_counters = cuda.threadIdx.x, COUNTERS * cuda.blockDim.x
    counters, moves, board = shared[:n_counters], shared[n_counters:], cuda.shared.array(32, int32)
    bin_ends, n_bins, bin_bits = stack.bin_starts[1:], sort.ends.shape[1], int32(sort.bin_bits)
    low = _count_up_to(bin_ends, n_bins, start, 7)
    stop = min(int32(stop), stack.bin_starts[uint32(min(low + (n_counters >> bin_bits), n_bins))])
    high = _count_up_to(bin_ends, n_bins, stop - 1, 7)
    n_moves = _gather(sort, stack, (low, start), (high, stop), held, board)
    first_label, n_labels = int32(low << bin_bits), uint32(high + 1 - low << bin_bits)
    copy_bits = int32(min(5, 31 - cuda.clz(uint32(uint32(n_counters) // n_labels))))
    clear_counters(counters)
    for i in range(len(held)):
        held[i, 1] = (held[i, 1] - first_label << copy_bits) + (cuda.laneid >> 5 - copy_bits)
        if int32(thread + i * cuda.blockDim.x) < n_moves:
            cuda.atomic.add(counters, uint32(held[i, 1]), 1)
    scan_counters(counters, board)
    for i in range(len(held)):
        if int32(thread + i * cuda.blockDim.x) < n_moves:
            moves[uint32(cuda.atomic.add(counters, uint32(held[i, 1]), 1))] = held[i, 0]
    cuda.syncthreads()
    return Part(moves, n_moves, counters, first_label, copy_bits), stop
