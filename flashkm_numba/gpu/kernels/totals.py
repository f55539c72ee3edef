"""A thread's running totals for one cluster, and their way into the sums."""

from functools import cache
from typing import Any, NamedTuple

from numba import int32, uint32, uint64

from flashkm_numba.exact import rounder, split
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.warp import team_mask
from flashkm_numba.gpu.kernels.wide import add_wide, read_wide
from flashkm_numba.interface import Array
from flashkm_numba.rules import LOWS

TEAM = 8  # lanes that flush together
WEIGHT, LINES = 4, 5  # `totals[LINES, limbs]` has a line for each of four features, and for weights
COMMON_WORDS = 4096


class Sums(NamedTuple):
    limbs: Array  # `Model.sums`, flat
    n_limbs: int
    progress: Array  # `Model.progress`, for its `LOWS`
    owners: Array  # int32: each center's problem
    factors: Array  # per row; see `rules.pull`
    masses: Array


class Desk(NamedTuple):
    """What a block keeps in shared memory to flush its totals.

    If one cluster has most rows, all threads would queue at its sums. So a block gathers its
    totals for its commonest cluster in a table, unless the rows are so long that runs are few.
    """

    magics: Array
    board: Array  # int64: four for each thread
    table: Array  # uint32 [COMMON_WORDS]; see `wide`
    common: int  # that cluster, or -1


@device
def set_magics(magics: Array, sums: Sums, problem: int) -> None:
    """Each limb's `exact.rounder`: a line for the features, and one for the weights."""
    for kind in range(2):
        for limb in range(magics.shape[1]):
            magics[kind, limb] = rounder(sums.progress[uint32(problem), LOWS + kind], limb)


@device
def add_term(term: float, magics: Array, totals: Array) -> None:
    """As `exact.split`, but the digits stay floats. What the upper ones leave is the last."""
    for limb in range(len(totals) - 1, 0, -1):
        digit = (term + magics[limb]) - magics[limb]
        totals[limb] += digit
        term -= digit
    totals[0] += term


@device
def _add(sums: Sums, desk: Desk, cluster: int, pitch: int, index: int, digits: int) -> None:
    if digits and cluster == desk.common:
        add_wide(desk.table, COMMON_WORDS // 2, index, digits)
    elif digits:  # never in a limb that the sums lack
        cuda.atomic.add(sums.limbs, uint64(uint32(cluster)) * pitch + uint32(index), digits)


@cache
def flusher(most_limbs: int, trades: bool) -> Any:
    """If each thread has four neighboring features, its team `trades` digits first.

    Either way `features` are the ones that it then has, so that its atomics go to neighbors.
    """

    @device
    def flush(
        sums: Sums, desk: Desk, n_features: int, cluster: int, features: Array, totals: Array
    ) -> None:
        """Empty the totals."""
        pitch, own = uint32(sums.n_limbs * (n_features + 1)), uint32(4 * cuda.threadIdx.x)
        for limb in range(most_limbs):
            line = uint32(limb * (n_features + 1))
            for j in range(4 * trades):
                desk.board[uint32(own + j)] = split(totals[j, limb], desk.magics[0, limb])[0]
            if trades:
                cuda.syncwarp(team_mask(TEAM))
            for j in range(4):
                if trades:
                    digits = desk.board[uint32(own - own % (4 * TEAM) + features[j] % (4 * TEAM))]
                else:
                    digits = split(totals[j, limb], desk.magics[0, limb])[0]
                if features[j] < uint32(n_features):
                    _add(sums, desk, cluster, pitch, uint32(line + features[j]), digits)
            if trades:
                cuda.syncwarp(team_mask(TEAM))
            digits = split(totals[WEIGHT, limb], desk.magics[1, limb])[0]
            _add(sums, desk, cluster, pitch, uint32(line + n_features), digits)
            for j in range(LINES):
                totals[j, limb] = 0

    return flush


@device
def flush_table(sums: Sums, desk: Desk, pitch: int) -> None:
    """A block empties its table into the sums."""
    cuda.syncthreads()
    index = int32(cuda.threadIdx.x)
    while desk.common >= 0 and index < pitch:
        digits = read_wide(desk.table, COMMON_WORDS // 2, index)
        if digits:
            cuda.atomic.add(sums.limbs, uint64(desk.common * pitch + index), digits)
            desk.table[uint32(index)], desk.table[uint32(COMMON_WORDS // 2 + index)] = 0, 0
        index = int32(index + cuda.blockDim.x)
