"""The sort-inverse update: sum each cluster's moves in registers, and touch memory at its end."""

from typing import Any, NamedTuple

from numba import float32, float64, int32, int64, uint32, uint64

from flashkm_numba.exact import product, rounder, split
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import (
    THREADS,
    Storage,
    device,
    per_row,
    quad_reader,
    specialized,
)
from flashkm_numba.gpu.kernels.sort import BUNDLE, Sort
from flashkm_numba.gpu.kernels.warp import team_mask
from flashkm_numba.gpu.ptx import load4, rows_of
from flashkm_numba.interface import Array

_TEAM = 8  # lanes that flush together
_WEIGHT, _LINES = 4, 5  # a thread's totals have a line for each of four features, and for weights
_BOARD = 4 * THREADS
_MOST_UNFLUSHED = 1 << 17  # bundles; float64 adds the digits of so many without rounding


class Sums(NamedTuple):
    limbs: Array  # `Model.sums`, flat
    n_limbs: int
    lows: Array  # `Grid.lows`
    owners: Array  # int32: each center's problem
    factors: Array  # per row; see `rules.pull`
    masses: Array


def threads_per_run(n_features: int) -> int:
    return _TEAM * -(-n_features // (4 * _TEAM))


def resident_blocks(storage: Storage, most_limbs: int) -> int:
    """Of `sum_segments` on a multiprocessor: as many as leave registers for a bundle's values."""
    return 3 if storage.dtype in ("float16", "bfloat16") and most_limbs == 1 else 2


@device
def set_magics(magics: Array, sums: Sums, problem: int) -> None:
    """Each limb's `exact.rounder`: a line for the features, and one for the weights."""
    for kind in range(2):
        for limb in range(magics.shape[1]):
            magics[kind, limb] = rounder(sums.lows[uint32(problem), kind], limb)


@device
def _moves_of(sort: Sort, bundle: int) -> tuple[int, ...]:
    first = uint32(BUNDLE * bundle)
    return load4(sort.moves, first) + load4(sort.moves, uint32(first + 4))


@device
def _row_of(moves: Any, move: int) -> int:
    """Padding stands for the bundle's first row, since others may be another problem's."""
    return uint32(abs(move if move else moves[0]) - 1)


@device
def _signed(value: float, move: int) -> float:
    return value if move > 0 else -value if move < 0 else 0.0


@specialized
def segments_kernel(storage: Storage, most_limbs: int) -> Any:
    """A thread takes four features of a run of bundles; its neighbors take the other features.

    Runs are equally long whatever the sizes of the clusters, so skew costs nothing. The first few
    threads of a run also share its weights.
    """
    read4, element = quad_reader(storage), float32 if storage.narrow else float64
    blocks = resident_blocks(storage, most_limbs)
    unscaled = most_limbs == 1  # a product with a weight or a length has 53 bits, and takes two

    @device
    def add_term(term: float, magics: Array, totals: Array) -> None:
        """As `exact.split`, but the digits stay floats. What the upper ones leave is the last."""
        for limb in range(most_limbs - 1, 0, -1):
            digit = (term + magics[limb]) - magics[limb]
            totals[limb] += digit
            term -= digit
        totals[0] += term

    @device
    def add_bundle(
        points: Array, sums: Sums, moves: Any, quad: int, magics: Array, totals: Array
    ) -> None:
        values = cuda.local.array((BUNDLE, 4), element)
        for i in range(BUNDLE):  # all loads come first, so that they are in flight together
            four = read4(points, _row_of(moves, moves[i]), 4 * quad)
            values[i, 0], values[i, 1], values[i, 2], values[i, 3] = four
        own = moves[0]
        for i in range(BUNDLE):
            factor = 1.0 if unscaled else per_row(sums.factors, _row_of(moves, moves[i]))
            factor = _signed(factor, moves[i])
            for j in range(4):
                x = float64(values[i, j])
                add_term(factor * x if unscaled else product(factor, x), magics[0], totals[j])
            own = moves[i] if quad == i else own
        if quad < BUNDLE:
            mass = per_row(sums.masses, _row_of(moves, own))
            add_term(_signed(mass, own), magics[1], totals[_WEIGHT])

    @device
    def flush(
        sums: Sums, n_features: int, cluster: int, quad: int, magics: Array, totals: Array
    ) -> None:
        """A team trades digits through shared memory, so that its atomics go to neighbors."""
        board = cuda.shared.array(_BOARD, int64)
        member = cuda.threadIdx.x % _TEAM
        for limb in range(most_limbs):
            line = uint64((cluster * sums.n_limbs + limb) * (n_features + 1))
            for j in range(4):
                board[uint32(4 * cuda.threadIdx.x + j)] = split(totals[j, limb], magics[0, limb])[0]
            cuda.syncwarp(team_mask(_TEAM))
            for j in range(4):
                step = j * _TEAM - 3 * member
                digits, feature = board[uint32(4 * cuda.threadIdx.x + step)], 4 * quad + step
                if digits and feature < n_features:
                    cuda.atomic.add(sums.limbs, line + uint64(feature), digits)
            cuda.syncwarp(team_mask(_TEAM))
            digits = split(totals[_WEIGHT, limb], magics[1, limb])[0]
            if digits:
                cuda.atomic.add(sums.limbs, line + uint64(n_features), digits)

    @cuda.jit(launch_bounds=(THREADS, blocks))
    def sum_segments(points: Array, sort: Sort, sums: Sums) -> None:
        rows = rows_of(points, 0)
        n_features, n_bundles = rows.shape[1], sort.counts[len(sort.offsets)]
        width = uint32(_TEAM * ((n_features + 4 * _TEAM - 1) // (4 * _TEAM)))
        n_runs = uint32(cuda.gridsize(1)) // width
        run, quad = divmod(uint32(cuda.grid(1)), width)
        length = uint32(n_bundles + n_runs - 1) // uint32(n_runs)
        bundle, end = int32(run * length), int32(min((run + 1) * length, n_bundles))
        if bundle >= end:
            return
        totals = cuda.local.array((_LINES, most_limbs), float64)
        magics = cuda.local.array((2, most_limbs), float64)
        moves, cluster = _moves_of(sort, bundle), sort.clusters[uint32(bundle)]
        fresh = True
        while cluster >= 0:
            if fresh:
                problem = uint32(sums.owners[uint32(cluster)])
                rows = rows_of(points, problem)
                set_magics(magics, sums, problem)
                for limb in range(most_limbs):
                    for j in range(_LINES):
                        totals[j, limb] = 0
            # The next bundle is looked up first, so that its rows need not wait for that.
            bundle = int32(bundle + 1)
            next_moves = _moves_of(sort, min(bundle, int32(end - 1)))
            next_cluster = sort.clusters[uint32(bundle)] if bundle < end else int32(-1)
            add_bundle(rows, sums, moves, int32(quad), magics, totals)
            fresh = next_cluster != cluster or bundle % _MOST_UNFLUSHED == 0
            if fresh:
                flush(sums, n_features, cluster, int32(quad), magics, totals)
            moves, cluster = next_moves, next_cluster

    return sum_segments
