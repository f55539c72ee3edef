"""The lists through which undecided rows reach the exact kernels."""

from typing import NamedTuple

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import Batch, device, is_running
from flashkm_numba.interface import Array
from flashkm_numba.rules import STATE, STILL

N_RECHECKS, N_HARD, N_HANDED_OVER = range(3)  # the entries of `counts`
N_COUNTS = 3

# The columns of `tallies`, which has a row for each problem. All but the last hold the bits of a
# float32: the largest over the problem's centers.
LONGEST, ROUGHEST, COARSEST, DISCOUNT, OFF_UNIT, N_DOUBTS = range(6)
TALLY_COLUMNS = 6  # a row of them also has room for `counts`


class Hard(NamedTuple):
    """Rows that must be compared with every center."""

    rows: Array  # int32 [n_rows, 2]: problem, row
    counts: Array  # int32, at least N_COUNTS


class Doubts(NamedTuple):
    """Rows that the screen looks at again, to name their candidates.

    Each problem queues its doubts from its own first row on, so that a tile of them shares its
    centers. A *recheck* is such a tile.
    """

    queue: Array  # int32 [n_rows, 3]: the row, the bits of its limit, candidates found
    rechecks: Array  # int32 [n_tiles, 3]: problem, place in the queue, place within the problem
    candidates: Array  # int32; shared out evenly among the rows of all rechecks
    counts: Array
    tallies: Array


@device
def empty_lists(batch: Batch, tallies: Array, counts: Array) -> None:
    """For the first kernel of an assign, which must have a thread for each problem."""
    thread = cuda.grid(1)
    if thread < len(tallies) and is_running(batch, thread):  # or the host may yet look at it
        tallies[thread, N_DOUBTS] = 0
    if thread < N_COUNTS:
        counts[thread] = 0


@device
def forget_maxima(tallies: Array) -> None:
    """For a late kernel of an assign, so that the next finds zeros to raise."""
    for problem in range(cuda.grid(1), len(tallies), cuda.gridsize(1)):
        for column in range(N_DOUBTS):
            tallies[problem, column] = 0


@device
def add_hard_row(hard: Hard, problem: int, row: int) -> None:
    place = uint32(cuda.atomic.add(hard.counts, N_HARD, 1))
    hard.rows[place, 0] = problem
    hard.rows[place, 1] = row


@device
def find_recheck(doubts: Doubts, recheck: int, tile_rows: int) -> tuple[int, int, int]:
    """A recheck's problem, its first place in the queue, and how many rows it has."""
    at = uint32(recheck)
    problem = doubts.rechecks[at, 0]
    n_left = doubts.tallies[uint32(problem), N_DOUBTS] - doubts.rechecks[at, 2]
    return problem, doubts.rechecks[at, 1], min(n_left, tile_rows)


@device
def room_for_candidates(doubts: Doubts, tile_rows: int) -> int:
    """How many candidates each doubt can list: the fewer the doubts, the more."""
    n_places = uint32(max(doubts.counts[N_RECHECKS], 1) * tile_rows)
    return int32(min(uint32(len(doubts.candidates)) // n_places, 256))


@cuda.jit
def hand_over(hard: Hard, most_hard: int, progress: Array, handed: Array) -> None:
    """One block. Too many hard rows are struck off, and `handed` then shows who is running."""
    n_hard = hard.counts[N_HARD]
    for problem in range(cuda.threadIdx.x, len(progress), cuda.blockDim.x):
        handed[problem, STATE] = progress[problem, STATE] if n_hard > most_hard else STILL
    cuda.syncthreads()
    if cuda.threadIdx.x == 0 and n_hard > most_hard:
        hard.counts[N_HARD], hard.counts[N_HANDED_OVER] = 0, n_hard
