"""The sort-inverse update: sum each cluster's moves in registers, and touch memory at its end."""

from typing import Any

from numba import float64, int32, int64, uint32

from flashkm_numba.bits import bits_float64, float64_bits
from flashkm_numba.exact import product
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import Storage, device, per_row, specialized, widener
from flashkm_numba.gpu.kernels.parts import Part, run_of, segment_at
from flashkm_numba.gpu.kernels.regroup import HELD, line_up, regroup, share_of
from flashkm_numba.gpu.kernels.sort import COUNTERS, Sort
from flashkm_numba.gpu.kernels.totals import (
    COMMON_WORDS,
    LINES,
    TEAM,
    WEIGHT,
    Desk,
    Sums,
    add_term,
    flush_table,
    flusher,
    set_magics,
)
from flashkm_numba.gpu.kernels.warp import team_mask
from flashkm_numba.gpu.kernels.wide import clear
from flashkm_numba.gpu.ptx import load4_once, rows_of
from flashkm_numba.interface import Array

_BOARD_WORDS = 8
SUMMING_WORDS = _BOARD_WORDS + 2 * COUNTERS + HELD  # of shared memory for each thread


@device
def _row_of(move: int) -> int:
    return uint32(move & 0x7FFFFFFF)


@device
def _signed(value: float, move: int) -> float:
    """The value with the move's sign bit added to its own."""
    return bits_float64(float64_bits(value) ^ (int64(move >> 31) << 63))


@device
def _share(line: Array) -> tuple[int, ...]:
    return line[0], line[1], line[2], line[3], line[4], line[5]


@device
def _run_width(n_features: int) -> int:
    """At most a quarter of a block's threads, to leave few over. Longer rows take turns."""
    n_teams = uint32(n_features + 4 * TEAM - 1) // uint32(4 * TEAM)
    most_teams = uint32(cuda.blockDim.x // (4 * TEAM))
    n_turns = uint32(n_teams + most_teams - 1) // most_teams
    return uint32(TEAM * (uint32(n_teams + n_turns - 1) // n_turns))


@specialized
def segments_kernel(storage: Storage, most_limbs: int, scaled: bool, bundle: int) -> Any:
    """A block sorts a part of the moves, and cuts it into *runs* of equal work, whatever the skew.

    A thread takes four features of a run, a `bundle` of moves at a time, and its neighbors take the
    other features. The first team of a run also takes its weights. Unless the rows are `scaled`,
    their factors and masses are all 1.
    """
    widen, aligned = widener(storage.dtype), storage.aligned
    flush = flusher(most_limbs, aligned)

    @device
    def load_row(points: Array, row: int, quad: int, features: Array, values: Array) -> None:
        """Past the row's end, its last features are read again."""
        last = uint32(points.shape[1] - 1)
        if aligned:
            four = load4_once(points, (row, uint32(min(uint32(4 * quad), uint32(last - 3)))))
            values[0], values[1], values[2], values[3] = four
        else:
            for j in range(4):
                values[j] = points[row, uint32(min(features[j], last))]

    @device
    def add_bundle(
        points: Array, sums: Sums, magics: Array, part: Part, place: int, end: int, quad: int,
        features: Array, totals: Array,
    ) -> None:  # fmt: skip
        """Past the end, the last move is read again and counts for nothing."""
        moves, values = cuda.local.array(bundle, int32), cuda.local.array((bundle, 4), points.dtype)
        for i in range(bundle):
            moves[i] = part.moves[uint32(min(int32(place + i), int32(end - 1)))]
            load_row(points, _row_of(moves[i]), quad, features, values[i])
        cuda.syncwarp(team_mask(TEAM))  # or the compiler would start each load at its first use
        for i in range(bundle):
            factor = _signed(per_row(sums.factors, _row_of(moves[i])) if scaled else 1.0, moves[i])
            factor = factor if i == 0 or int32(place + i) < end else 0.0
            for j in range(4):
                x = float64(widen(values[i, j]))
                add_term(product(factor, x) if scaled else factor * x, magics[0], totals[j])
        for i in range(0, bundle, TEAM):
            if quad < min(int32(min(TEAM, bundle - i)), int32(end - place - i)):
                own = part.moves[uint32(place + i + quad)]
                mass = per_row(sums.masses, _row_of(own)) if scaled else 1.0
                add_term(_signed(mass, own), magics[1], totals[WEIGHT])

    @device
    def sum_run(
        points: Array, sums: Sums, desk: Desk, base: int, part: Part, place: int, last: int,
        quad: int, features: Array,
    ) -> None:  # fmt: skip
        """One flat loop, or runs that share a warp would wait for each other's segments."""
        totals, label, end = cuda.local.array((LINES, most_limbs), float64), int32(0), place
        for limb in range(most_limbs):
            for j in range(LINES):
                totals[j, limb] = 0
        while place < last:
            if place == end:
                label, end = segment_at(part, place)
                end = min(end, last)
            add_bundle(points, sums, desk.magics, part, place, end, quad, features, totals)
            place = min(int32(place + bundle), end)
            if place == end:
                flush(sums, desk, points.shape[1], int32(base + label), features, totals)

    @device
    def sum_part(points: Array, sums: Sums, desk: Desk, base: int, part: Part) -> None:
        """A run has `width` threads. `features` are the four that this one will flush."""
        width, features = _run_width(points.shape[1]), cuda.local.array(4, uint32)
        n_runs = uint32(cuda.blockDim.x) // width
        run, member = divmod(uint32(cuda.threadIdx.x), width)
        first, last = run_of(part, run, n_runs)
        turn = uint32(0)  # its first feature
        while run < n_runs and turn < points.shape[1]:
            for j in range(4):
                traded = 4 * (member & -TEAM) + TEAM * j + member % TEAM
                features[j] = turn + (traded if aligned else width * j + member)
            sum_run(
                points, sums, desk, base, part, first, last, int32(turn // 4 + member), features
            )
            turn = uint32(turn + 4 * width)

    @cuda.jit(launch_bounds=(512, 1))
    def sum_segments(points: Array, shares: Array, sort: Sort, sums: Sums) -> None:
        """See `schedule.shares`. A block takes its share of the line in as few parts as it can."""
        problem, base, first_strip, n_strips, rank, n_blocks = _share(shares[cuda.blockIdx.x])
        magics = cuda.shared.array((2, most_limbs), float64)
        table = cuda.shared.array(COMMON_WORDS, uint32)
        board, words = cuda.shared.array(0, int64), cuda.shared.array(0, int32)
        if cuda.threadIdx.x == cuda.blockDim.x - 1:
            set_magics(magics, sums, problem)
        stack = line_up(sort, first_strip, n_strips)
        if stack.bin_starts[sort.ends.shape[1]] == 0:
            return
        start, end = share_of(sort, stack, rank, n_blocks)
        clear(table, COMMON_WORDS)
        points = rows_of(points, problem)
        pitch = sums.n_limbs * (points.shape[1] + 1)
        while start < end:
            stop = min(start + HELD * cuda.blockDim.x - stack.n_strips, end)
            part, start = regroup(sort, stack, start, stop, words[_BOARD_WORDS * cuda.blockDim.x :])
            middle = base + segment_at(part, part.n_moves >> 1)[0]
            desk = Desk(magics, board, table, int32(middle if 2 * pitch <= COMMON_WORDS else -1))
            sum_part(points, sums, desk, base, part)
            flush_table(sums, desk, pitch)

    return sum_segments
