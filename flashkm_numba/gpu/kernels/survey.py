"""One look at every value: its range fixes the grid of the sums, and shows NaN and infinity."""

from typing import Any

from numba import float64

from flashkm_numba.bits import float64_bits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import THREADS, device, entry, per_row, reader, specialized
from flashkm_numba.gpu.kernels.warp import warp_max
from flashkm_numba.interface import Array

# Sizes are compared as bits, where NaN is the largest of all. The least nonzero size is kept as
# its distance under infinity, so that both extremes are maxima and start at zero.
INFINITY_BITS = 0x7FF << 52
_AHEAD = 4  # rows in flight


@device
def _widen(least: int, largest: int, value: float) -> tuple[int, int]:
    size = float64_bits(float64(value)) & (2**63 - 1)
    return (max(least, INFINITY_BITS - size) if size else least), max(largest, size)


@device
def _report(extremes: Array, problem: int, column: int, least: int, largest: int) -> None:
    least, largest = warp_max(least), warp_max(largest)
    if cuda.laneid == 0:
        cuda.atomic.max(extremes, (problem, column), least)
        cuda.atomic.max(extremes, (problem, column + 1), largest)


@specialized
def survey_kernel(dtype: str) -> Any:
    """A block a span, and `2 ** team_bits` threads a row."""
    read = reader(dtype)

    @cuda.jit
    def survey(points: Array, weights: Array, spans: Array, team_bits: int, extremes: Array) -> None:
        problem, first, last = entry(spans, cuda.blockIdx.x)
        team, n_teams = 1 << team_bits, THREADS >> team_bits
        least, largest = 0, 0
        row = first + (cuda.threadIdx.x >> team_bits)
        while row < last:
            feature = cuda.threadIdx.x & (team - 1)
            while feature < points.shape[1]:
                for i in range(_AHEAD):
                    value = read(points, min(row + i * n_teams, last - 1), feature)
                    least, largest = _widen(least, largest, value)
                feature += team
            row += _AHEAD * n_teams
        _report(extremes, problem, 0, least, largest)
        least, largest = 0, 0
        for row in range(first + cuda.threadIdx.x, last, THREADS):
            least, largest = _widen(least, largest, per_row(weights, row))
        _report(extremes, problem, 2, least, largest)

    return survey
