"""The sort-inverse update: sum each cluster's moves in registers, and touch memory at its end."""

from typing import Any, NamedTuple

from numba import float64, int32, int64, uint32, uint64

from flashkm_numba.bits import bits_float64, float64_bits
from flashkm_numba.exact import product, rounder, split
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import (
    Storage,
    device,
    per_row,
    quad_reader,
    specialized,
    widener,
)
from flashkm_numba.gpu.kernels.regroup import Part, line_up, regroup, segment_at
from flashkm_numba.gpu.kernels.sort import COUNTERS, LOOKS, Sort
from flashkm_numba.gpu.kernels.warp import team_mask
from flashkm_numba.gpu.ptx import rows_of
from flashkm_numba.interface import Array

_TEAM = 8  # lanes that flush together
_WEIGHT, _LINES = 4, 5  # a thread's totals have a line for each of four features, and for weights
_BOARD_WORDS = 8  # of shared memory for each thread


class Sums(NamedTuple):
    limbs: Array  # `Model.sums`, flat
    n_limbs: int
    lows: Array  # `Grid.lows`
    owners: Array  # int32: each center's problem
    factors: Array  # per row; see `rules.pull`
    masses: Array


class Summing(NamedTuple):
    """The constants of `sum_segments`."""

    storage: Storage
    most_limbs: int
    scaled: bool  # whether rows have factors and masses other than 1

    @property
    def heft(self) -> int:
        """2 if a thread needs twice the registers, so that a block has half the threads."""
        return 2 if self.scaled or self.most_limbs > 2 or not self.storage.narrow else 1

    @property
    def bundle(self) -> int:
        """Rows that a thread has in flight: enough for 64 KB on a multiprocessor."""
        return 8 if self.heft == 2 or self.storage.dtype in ("float16", "bfloat16") else 4

    @property
    def shared_words(self) -> int:
        """For each thread."""
        return _BOARD_WORDS + COUNTERS + LOOKS * self.heft


@device
def set_magics(magics: Array, sums: Sums, problem: int) -> None:
    """Each limb's `exact.rounder`: a line for the features, and one for the weights."""
    for kind in range(2):
        for limb in range(magics.shape[1]):
            magics[kind, limb] = rounder(sums.lows[uint32(problem), kind], limb)


@device
def _row_of(move: int) -> int:
    return uint32(move & 0x7FFFFFFF)


@device
def _signed(value: float, move: int) -> float:
    """The value with the move's sign bit added to its own."""
    return bits_float64(float64_bits(value) ^ int64(move >> 31) << 63)


@specialized
def segments_kernel(summing: Summing) -> Any:
    """A block sorts a part of the moves, and cuts it into equal *runs*, so skew costs nothing.

    A thread takes four features of a run, a *bundle* of moves at a time, and its neighbors take the
    other features. The first few threads of a run also share its weights.
    """
    storage, most_limbs, scaled = summing
    read4, widen = quad_reader(storage, widened=False), widener(storage.dtype)
    bundle, n_held, most_threads = summing.bundle, LOOKS * summing.heft, 1024 // summing.heft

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
        points: Array, sums: Sums, part: Part, place: int, end: int, quad: int, magics: Array,
        totals: Array,
    ) -> None:  # fmt: skip
        """Past the end, the last row is read again and counts for nothing."""
        moves, values = cuda.local.array(bundle, int32), cuda.local.array((bundle, 4), points.dtype)
        for i in range(bundle):
            moves[i] = part.moves[uint32(min(int32(place + i), int32(end - 1)))]
            four = read4(points, _row_of(moves[i]), 4 * quad)
            values[i, 0], values[i, 1], values[i, 2], values[i, 3] = four
        cuda.syncwarp(team_mask(_TEAM))  # or the compiler would start each load at its first use
        for i in range(bundle):
            factor = _signed(per_row(sums.factors, _row_of(moves[i])) if scaled else 1.0, moves[i])
            factor = factor if i == 0 or int32(place + i) < end else 0.0
            for j in range(4):
                x = float64(widen(values[i, j]))
                add_term(product(factor, x) if scaled else factor * x, magics[0], totals[j])
        if quad < min(int32(bundle), int32(end - place)):
            own = part.moves[uint32(place + quad)]
            mass = per_row(sums.masses, _row_of(own)) if scaled else 1.0
            add_term(_signed(mass, own), magics[1], totals[_WEIGHT])

    @device
    def flush(
        sums: Sums, n_features: int, cluster: int, quad: int, magics: Array, totals: Array,
        board: Array,
    ) -> None:  # fmt: skip
        """A team trades digits through shared memory, so that its atomics go to neighbors."""
        member = cuda.threadIdx.x % _TEAM
        for limb in range(most_limbs):
            line = uint64((cluster * sums.n_limbs + limb) * (n_features + 1))
            for j in range(4):
                board[uint32(4 * cuda.threadIdx.x + j)] = split(totals[j, limb], magics[0, limb])[0]
            cuda.syncwarp(team_mask(_TEAM))
            for j in range(4):
                step = j * _TEAM - 3 * member
                digits = board[uint32(4 * cuda.threadIdx.x + step)]
                feature = uint32(4 * quad + step)
                if digits and feature < uint32(n_features):
                    cuda.atomic.add(sums.limbs, line + uint64(feature), digits)
            cuda.syncwarp(team_mask(_TEAM))
            digits = split(totals[_WEIGHT, limb], magics[1, limb])[0]
            if digits:
                cuda.atomic.add(sums.limbs, line + uint64(n_features), digits)

    @device
    def sum_run(
        points: Array, sums: Sums, base: int, part: Part, place: int, last: int, quad: int,
        magics: Array, board: Array,
    ) -> None:  # fmt: skip
        totals = cuda.local.array((_LINES, most_limbs), float64)
        while place < last:
            label, end = segment_at(part, place)
            end = min(end, last)
            for limb in range(most_limbs):
                for j in range(_LINES):
                    totals[j, limb] = 0
            while place < end:
                add_bundle(points, sums, part, place, end, quad, magics, totals)
                place = min(int32(place + bundle), end)
            flush(sums, points.shape[1], base + label, quad, magics, totals, board)

    @device
    def sum_part(
        points: Array, sums: Sums, base: int, part: Part, magics: Array, board: Array
    ) -> None:
        """A run has at most a quarter of the threads, to leave few over. Long rows take turns."""
        n_teams = uint32(points.shape[1] + 4 * _TEAM - 1) // uint32(4 * _TEAM)
        most_teams = uint32(cuda.blockDim.x // (4 * _TEAM))
        n_turns = uint32(n_teams + most_teams - 1) // most_teams
        across = uint32(_TEAM * (uint32(n_teams + n_turns - 1) // n_turns))
        n_runs = uint32(cuda.blockDim.x) // across
        run, quad = divmod(uint32(cuda.threadIdx.x), across)
        first = int32(uint32(part.n_moves * run) // n_runs)
        last = int32(uint32(part.n_moves * (run + 1)) // n_runs)
        while run < n_runs and quad < _TEAM * n_teams:
            sum_run(points, sums, base, part, first, last, int32(quad), magics, board)
            quad = uint32(quad + across)

    @cuda.jit(launch_bounds=(most_threads, 1))
    def sum_segments(points: Array, shares: Array, sort: Sort, sums: Sums) -> None:
        """See `schedule.shares`. A block takes its share of the line in as few parts as it can."""
        share = shares[cuda.blockIdx.x]
        problem, base, rank, n_blocks = share[0], share[1], share[4], uint32(share[5])
        magics, held = (
            cuda.shared.array((2, most_limbs), float64),
            cuda.local.array((n_held, 2), int32),
        )
        board, words = cuda.shared.array(0, int64), cuda.shared.array(0, int32)
        if cuda.threadIdx.x == cuda.blockDim.x - 1:
            set_magics(magics, sums, problem)
        stack = line_up(sort, share[2], share[3])
        n_moves = stack.bin_starts[sort.ends.shape[1]]
        start = int32(uint32(n_moves * rank) // n_blocks)
        end = int32(uint32(n_moves * (rank + 1)) // n_blocks)
        while start < end:
            stop = min(start + n_held * cuda.blockDim.x - stack.n_strips, end)
            part, start = regroup(
                sort, stack, start, stop, held, words[_BOARD_WORDS * cuda.blockDim.x :]
            )
            sum_part(rows_of(points, problem), sums, base, part, magics, board)

    return sum_segments
