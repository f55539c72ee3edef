"""Filling empty clusters: who takes which row, and moving it between the sums.

A loan is a float64 table with a line for each center. A problem's lines, from its first center
on, hold its farthest rows in order.
"""

from typing import Any

from numba import float64, int32, uint32, uint64

from flashkm_numba.exact import product, rounder, split
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import Batch, per_row, reader, specialized, stretch
from flashkm_numba.gpu.kernels.move import is_empty
from flashkm_numba.gpu.kernels.totals import Sums
from flashkm_numba.gpu.kernels.warp import warp_max, warp_sum
from flashkm_numba.gpu.kernels.wide import clear
from flashkm_numba.gpu.ptx import rows_of
from flashkm_numba.interface import Array
from flashkm_numba.rules import LOWS, STARVED, STATE

PROBLEM, ROW, DONOR, TAKER, DISTANCE, WEIGHT = range(6)  # a ROW or TAKER of -1 voids a line
COLUMNS = 6


@cuda.jit(launch_bounds=1024)
def list_takers(limbs: Array, batch: Batch, takers: Array, wanted: Array) -> None:
    """A block a problem: its empty clusters in any order, and their number, if it is starved."""
    problem, count = cuda.blockIdx.x, cuda.shared.array(1, int32)
    base, n_clusters = stretch(batch.center_starts, problem)
    clear(count, 1)
    if batch.progress[problem, STATE] == STARVED:
        for label in range(cuda.threadIdx.x, n_clusters, cuda.blockDim.x):
            if is_empty(limbs, base + label):
                takers[base + cuda.atomic.add(count, 0, 1)] = label
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        wanted[problem] = count[0]


@cuda.jit
def write_loan(
    row_starts: Array, center_starts: Array, owners: Array, wanted: Array, takers: Array,
    found: Array, picked: Array, distances: Array, labels: Array, weights: Array, loan: Array,
) -> None:  # fmt: skip
    """A warp a line. Its row and its taker each find their place by counting who comes first.

    A problem has `found` rows in `picked`, and `wanted` empty clusters in `takers`, in any order.
    `takers` is empty if the host will pair them.
    """
    line = cuda.grid(1) >> 5
    if line >= len(loan):
        return
    problem = owners[line]
    base, first_row = center_starts[problem], row_starts[problem]
    has_row = line - base < found[problem]
    has_taker = line - base < wanted[problem] and len(takers) > 0
    row = first_row + picked[line] if has_row else first_row
    distance, place, farthest = distances[row], int32(0), 0.0
    for other in range(base + cuda.laneid, base + found[problem] * (has_row or has_taker), 32):
        rival = first_row + picked[other]
        place += distances[rival] > distance or (distances[rival] == distance and rival < row)
        farthest = max(farthest, distances[rival])
    turn = int32(0)
    for other in range(base + cuda.laneid, base + wanted[problem] * has_taker, 32):
        turn += takers[other] < takers[line]
    place, turn, farthest = base + warp_sum(place), base + warp_sum(turn), warp_max(farthest)
    if cuda.laneid != 0:
        return
    if has_row:
        loan[place, PROBLEM], loan[place, ROW], loan[place, DONOR] = problem, row, labels[row]
        loan[place, DISTANCE], loan[place, WEIGHT] = distance, per_row(weights, row)
    else:
        loan[line, ROW] = -1
    if has_taker:  # where every row lies on its center, there is nothing to gain
        loan[turn, TAKER] = takers[line] if farthest > 0 else -1


@specialized
def lend_kernel(dtype: str) -> Any:
    """A warp a line. A `sign` of -1 takes the loan back."""
    read = reader(dtype)

    @cuda.jit
    def lend(points: Array, center_starts: Array, loan: Array, sums: Sums, sign: int) -> None:
        line = cuda.grid(1) >> 5
        if line >= len(loan) or loan[line, ROW] < 0 or loan[line, TAKER] < 0:
            return
        problem, row = uint32(loan[line, PROBLEM]), uint32(loan[line, ROW])
        points, base = rows_of(points, problem), center_starts[problem]
        donor, taker = base + int32(loan[line, DONOR]), base + int32(loan[line, TAKER])
        n_columns = points.shape[1] + 1
        for column in range(cuda.laneid, n_columns, 32):
            weighs = column == points.shape[1]
            value = 1.0 if weighs else float64(read(points, row, column))
            rest = product(per_row(sums.masses if weighs else sums.factors, row), value)
            low = sums.progress[problem, LOWS + uint32(weighs)]
            for limb in range(sums.n_limbs - 1, -1, -1):
                digit, rest = split(rest, rounder(low, limb))
                into = uint64((taker * sums.n_limbs + limb) * n_columns + column)
                out_of = uint64((donor * sums.n_limbs + limb) * n_columns + column)
                cuda.atomic.add(sums.limbs, into, sign * digit)
                cuda.atomic.add(sums.limbs, out_of, -sign * digit)

    return lend
