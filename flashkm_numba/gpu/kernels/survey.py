"""One look at every value: its range fixes the grid of the sums, and shows NaN and infinity.

Sizes are compared as bits, where NaN is the largest of all. The least is kept minus one, as an
unsigned integer, so that a zero wraps around to the largest value and never wins.
"""

from typing import Any

from numba import float32, float64, int32, int64, uint32, uint64

from flashkm_numba.bits import bits_float32, float32_bits, float64_bits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import (
    THREADS,
    Storage,
    device,
    entry,
    per_row,
    quad_reader,
    specialized,
)
from flashkm_numba.gpu.kernels.warp import warp_max
from flashkm_numba.gpu.ptx import rows_of
from flashkm_numba.interface import Array

_RESIDENT_BLOCKS = 6  # on a multiprocessor; with fewer registers, loads would wait for each other
_AHEAD = 4  # rows in flight
_WARPS = THREADS // 32
_NONE, _NONE32 = (0x7FF << 52) - 1, (0xFF << 23) - 1  # infinity, less one


@device
def _size(value: Any) -> int:
    return uint64(float64_bits(float64(value)) & (2**63 - 1))


@device
def _include(below: int, largest: int, value: float) -> tuple[int, int]:
    size = _size(value)
    return min(below, uint64(size - uint64(1))), max(largest, size)


@device
def _include32(below: int, largest: int, value: Any) -> tuple[int, int]:
    """The same in half the instructions, which 16-bit data needs to keep up with memory."""
    size = uint32(float32_bits(value) & (2**31 - 1))
    return min(below, uint32(size - 1)), max(largest, size)


@device
def _report(extremes: Array, sizes: tuple[int, int, int, int]) -> None:
    """Atomics on one word queue up, so the block finds its own extremes first."""
    board = cuda.shared.array((4, _WARPS), int64)
    for column in range(4):  # the least size is the largest if all are negated
        best = warp_max(int64(sizes[column]) * (1 if column % 2 else -1))
        if cuda.laneid == 0:
            board[column, cuda.threadIdx.x >> 5] = best
    cuda.syncthreads()
    if cuda.threadIdx.x < 4:
        column = cuda.threadIdx.x
        best = board[column, 0]
        for warp in range(_WARPS):
            best = max(best, board[column, warp])
        if column % 2:
            cuda.atomic.max(extremes, column, best)
        else:
            cuda.atomic.min(extremes, column, -best)


@specialized
def survey_kernel(storage: Storage) -> Any:
    """A block a span, and `2 ** team_bits` threads a row."""
    read4, narrow = quad_reader(storage), storage.narrow
    include, word, element, none = (
        (_include32, uint32, float32, _NONE32) if narrow else (_include, uint64, float64, _NONE)
    )

    @cuda.jit(launch_bounds=(THREADS, _RESIDENT_BLOCKS if narrow else 4))
    def survey(
        points: Array, weights: Array, spans: Array, team_bits: int, extremes: Array
    ) -> None:
        problem, first, last = entry(spans, cuda.blockIdx.x)
        points = rows_of(points, problem)
        team, n_teams = int32(1 << team_bits), int32(THREADS >> team_bits)
        below, largest, values = word(none), word(0), cuda.local.array((_AHEAD, 4), element)
        row = int32(first + (cuda.threadIdx.x >> team_bits))
        while row < last:
            feature = uint32(4 * (cuda.threadIdx.x & (team - 1)))
            while feature < uint32(points.shape[1]):
                for i in range(_AHEAD):
                    quad = read4(points, min(int32(row + i * n_teams), int32(last - 1)), feature)
                    values[i, 0], values[i, 1], values[i, 2], values[i, 3] = quad
                for i in range(4 * _AHEAD):
                    below, largest = include(below, largest, values[i % _AHEAD, i // _AHEAD])
                feature = uint32(feature + 4 * team)
            row = int32(row + _AHEAD * n_teams)
        if narrow:
            sizes = _size(bits_float32(int32(below + 1))), _size(bits_float32(int32(largest)))
        else:
            sizes = uint64(below + uint64(1)), uint64(largest)
        lightest, heaviest = uint64(_NONE), uint64(0)
        end = min(last, first + len(weights))  # one weight for all needs one look
        for index in range(first + cuda.threadIdx.x, end, THREADS):
            lightest, heaviest = _include(lightest, heaviest, per_row(weights, index))
        _report(extremes[problem], (sizes[0], sizes[1], uint64(lightest + uint64(1)), heaviest))

    return survey
