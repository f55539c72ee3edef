"""The second half of the sort: a block takes a *part* of the moves, and sorts that by cluster.

A *stack* is a run of one problem's strips. Think of its moves as lined up bin after bin. The line
can be cut anywhere, whatever the sizes of the clusters. A part between two cuts has a piece of
every strip, and only a few bins between them. Here a digit is a move in that bin:

    strip A    0 0|1 1 1|1 2
    strip B    0  |1    |  2 2 2
    the line   0 0 0|1 1 1 1|1 2 2 2 2     three parts, for three blocks

`line_up` finds where the bins lie in the line, `share_of` a block's stretch of it, and `regroup`
collects and sorts the pieces.
"""

from typing import NamedTuple

from numba import float64, int32, uint32

from flashkm_numba.bits import fma
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.parts import SEGMENT, Part, first_beyond, weigh
from flashkm_numba.gpu.kernels.sort import (
    COUNTERS,
    LOOKS,
    THREADS_A_BIN,
    Sort,
    clear_counters,
    scan_counters,
    unpack_move,
)
from flashkm_numba.gpu.kernels.warp import block_prefix_sum
from flashkm_numba.gpu.kernels.wide import clear
from flashkm_numba.gpu.ptx import load4, store4
from flashkm_numba.interface import Array

HELD = 2 * LOOKS + 4  # for each thread: a whole strip's worth, with half its threads, and some more
MOST_STRIPS = 256  # in a stack; there must also be a thread for each
_MOST_BIN_STARTS = 1024 // THREADS_A_BIN + 4  # one more, in whole vectors
_SCATTER = 159  # the golden section of `MOST_STRIPS`, whose multiples spread evenly
_AHEAD = 9  # strips whose ends a thread has in flight


class Stack(NamedTuple):
    first_strip: int
    n_strips: int
    bin_starts: Array  # shared int32 [bins + 1]: where each bin starts in the line


@device
def line_up(sort: Sort, first_strip: int, n_strips: int) -> Stack:
    """A block adds up the strips' ends, four bins to a thread. The bins divide its threads."""
    bin_starts, n_bins = cuda.shared.array(_MOST_BIN_STARTS, int32), uint32(sort.ends.shape[1])
    at = uint32(first_strip * n_bins + 4 * cuda.threadIdx.x)
    end, sums = uint32((first_strip + n_strips) * n_bins), cuda.local.array(4, int32)
    sums[0], sums[1], sums[2], sums[3] = 0, 0, 0, 0
    while at < end:
        for _ in range(_AHEAD):
            ends = load4(sort.ends, uint32(min(at, uint32(end - 4))))
            for j in range(4):
                sums[j] += ends[j] if at < end else int32(0)
            at = uint32(at + 4 * cuda.blockDim.x)
    clear(bin_starts, n_bins + 1)
    for j in range(4):
        cuda.atomic.add(
            bin_starts, uint32(((4 * cuda.threadIdx.x) & (n_bins - 1)) + j + 1), sums[j]
        )
    cuda.syncthreads()
    return Stack(first_strip, n_strips, bin_starts)


@device
def share_of(sort: Sort, stack: Stack, rank: int, n_blocks: int) -> tuple[int, int]:
    """Where one block's share of the line starts and ends.

    Each bin counts for its segments too, or the many small clusters beside a huge one would all
    fall to one block.
    """
    n_bins, starts = uint32(sort.ends.shape[1]), stack.bin_starts
    loads, cuts = cuda.shared.array(_MOST_BIN_STARTS, int32), cuda.local.array(2, int32)
    extra = min(
        int32(SEGMENT << sort.bin_bits), int32(uint32(starts[n_bins]) // uint32(4 * n_bins))
    )
    if cuda.threadIdx.x < n_bins:
        loads[cuda.threadIdx.x] = starts[cuda.threadIdx.x + 1] + (cuda.threadIdx.x + 1) * extra
    cuda.syncthreads()
    for i in range(2):
        load = int32(uint32(loads[uint32(n_bins - 1)] * (rank + i)) // uint32(n_blocks))
        bin_ = first_beyond(loads, n_bins, load, 1)
        end = starts[uint32(bin_ + 1)]
        size, left = float64(end - starts[bin_]), float64(loads[bin_] - load)
        cuts[i] = end - int32(size * left / max(size + extra, 1.0))
    return cuts[0], cuts[1]


@device
def _cut(sort: Sort, stack: Stack, strip: int, bin_: int, place: int) -> int:
    """Where a place in the line cuts this strip: at the same share of that bin.

    Strips round at different shares, so that their errors cancel.
    """
    line, start = uint32(stack.first_strip + strip), stack.bin_starts[bin_]
    share = float64(place - start) / float64(stack.bin_starts[uint32(bin_ + 1)] - start)
    first = sort.ends[line, uint32(max(int32(bin_ - 1), int32(0)))] * int32(bin_ > 0)
    nudge = float64(strip * _SCATTER % MOST_STRIPS) * (1 / MOST_STRIPS)
    return int32(first + int32(fma(float64(sort.ends[line, bin_] - first), share, nudge)))


@device
def _find_pieces(
    sort: Sort, stack: Stack, start: tuple[int, int], stop: tuple[int, int], pieces: Array,
    board: Array,
) -> int:  # fmt: skip
    """The moves between two cuts, each a bin and a place: how many they are.

    Each strip's thread fills four words of `pieces`: its first row, what to add to a place among
    these moves to get to `sort.moves`, and where its piece starts and ends among them.
    """
    thread, first_row, first, last = cuda.threadIdx.x, int32(0), int32(0), int32(0)
    if thread < stack.n_strips:
        first_row = sort.strips[uint32(stack.first_strip + thread)]
        first = _cut(sort, stack, thread, start[0], start[1])
        last = _cut(sort, stack, thread, stop[0], stop[1])
    before, count = block_prefix_sum(board, last - first)
    source, end = int32(2 * first_row + first - before), int32(before + last - first)
    store4(pieces, 4 * thread, (first_row, source, before, end))
    cuda.syncthreads()
    return count


@device
def _gather(sort: Sort, pieces: Array, count: int, moves: Array, labels: Array) -> int:
    """Warps take equal runs of the moves, with their labels: how many this thread holds."""
    words, first_rows = cuda.local.array(HELD, uint32), cuda.local.array(HELD, int32)
    each = int32(uint32(count + cuda.blockDim.x - 1) // uint32(cuda.blockDim.x))
    place = int32(each * (cuda.threadIdx.x & -32) + cuda.laneid)
    n_held = int32(min(each, int32((count - place + 31) >> 5)))
    piece = first_beyond(pieces, len(pieces), place, 4)
    first_row, source, _, end = load4(pieces, piece)
    for i in range(HELD):  # all loads come first, so that they are in flight together
        words[i], first_rows[i] = 0, 0
        if i < n_held:
            while end <= place:
                piece = uint32(piece + 4)
                first_row, source, _, end = load4(pieces, piece)
            words[i], first_rows[i] = sort.moves[uint32(source + place)], first_row
            place = int32(place + 32)
    for i in range(HELD):
        moves[i], labels[i] = unpack_move(words[i], first_rows[i])
    return n_held


@device
def _sort_held(part: Part, moves: Array, labels: Array, n_held: int, board: Array) -> None:
    """Once every move has taken its place, the counters show where their moves end."""
    counters, places = cuda.local.array(HELD, uint32), cuda.local.array(HELD, uint32)
    copies = int32(1 << part.copy_bits)
    own = int32((cuda.laneid >> (5 - part.copy_bits)) - part.first_label * copies)
    clear_counters(part.ends)
    for i in range(HELD):
        counters[i] = labels[i] * copies + own
        if i < n_held:
            cuda.atomic.add(part.ends, counters[i], 1)
    scan_counters(part.ends, board)
    for i in range(HELD):
        places[i] = cuda.atomic.add(part.ends, counters[i], 1) if i < n_held else int32(0)
    for i in range(HELD):
        if i < n_held:
            part.moves[places[i]] = moves[i]


@device
def regroup(sort: Sort, stack: Stack, start: int, stop: int, shared: Array) -> tuple[Part, int]:
    """The part from `start` on, and where it stops: earlier, if its labels outnumber the counters.

    It has `stop - start` moves, give or take one a strip, and the threads must hold them all.
    """
    n_counters, bin_bits = uint32(COUNTERS * cuda.blockDim.x), int32(sort.bin_bits)
    bin_ends, n_bins = stack.bin_starts[1:], uint32(sort.ends.shape[1])
    low = first_beyond(bin_ends, n_bins, start, 1)
    stop = min(int32(stop), stack.bin_starts[min(uint32(low + (n_counters >> bin_bits)), n_bins)])
    high = first_beyond(bin_ends, n_bins, stop - 1, 1)
    moves, labels = cuda.local.array(HELD, int32), cuda.local.array(HELD, int32)
    pieces, board = shared[:n_counters], cuda.shared.array(32, int32)
    n_moves = _find_pieces(sort, stack, (low, start), (high, stop), pieces, board)
    n_held = _gather(sort, pieces, n_moves, moves, labels)
    n_labels = uint32((high + 1 - low) << bin_bits)
    part = Part(
        shared[2 * n_counters :],
        n_moves,
        shared[:n_counters],  # the pieces are done with
        shared[n_counters : 2 * n_counters],
        int32(low << bin_bits),
        int32(min(5, 31 - cuda.clz(uint32(n_counters // n_labels)))),
    )
    _sort_held(part, moves, labels, n_held, board)
    weigh(part, board)
    return part, stop
