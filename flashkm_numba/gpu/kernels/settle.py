"""Decide undecided rows by direct differences: in float32 if that is proof enough, else exactly."""

import math
from typing import Any

from numba import float32, float64, int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import (
    THREADS,
    Batch,
    Storage,
    device,
    is_running,
    owner,
    specialized,
    stretch,
)
from flashkm_numba.gpu.kernels.doubts import (
    N_HARD,
    N_RECHECKS,
    Doubts,
    Hard,
    add_hard_row,
    find_recheck,
    forget_maxima,
    room_for_candidates,
)
from flashkm_numba.gpu.kernels.frame import row_at
from flashkm_numba.gpu.kernels.rivals import NO_LABEL, exact_challenger, is_clear, rough_challenger
from flashkm_numba.gpu.kernels.warp import (
    ALL_LANES,
    across_warps,
    team_argmin,
    team_mask,
    team_top_two,
    warp_argmin,
)
from flashkm_numba.gpu.ptx import rows_of
from flashkm_numba.gpu.tiles import Few
from flashkm_numba.interface import Array


def resident_blocks(storage: Storage) -> int:
    """Of `settle` on a multiprocessor. Rows of float64 take more registers."""
    return 4 if storage.narrow else 3


@specialized
def settle_kernel(storage: Storage, center_storage: Storage, plan: Few) -> Any:
    """A team for each doubt, which compares only its candidates."""
    challenge_roughly, team = rough_challenger(storage, center_storage, plan), plan.team
    challenge_exactly = exact_challenger(storage, center_storage)
    blocks = resident_blocks(storage)

    @device
    def candidate(
        doubts: Doubts, place_labels: Array, first_place: int, listed: int, i: int, n_found: int
    ) -> int:
        """The label of a doubt's candidate; past the end of its list, that of the last."""
        place = doubts.candidates[uint32(listed + min(i, n_found - 1))]
        return place_labels[uint32(first_place + place)]

    @cuda.jit(launch_bounds=(THREADS, blocks))
    def settle(
        points: Array, centers: Array, batch: Batch, doubts: Doubts, hard: Hard,
        place_labels: Array, order: Array, labels: Array, angular: int, tile_rows: int, width: int,
    ) -> None:  # fmt: skip
        forget_maxima(doubts.tallies)
        member, room = cuda.laneid % team, room_for_candidates(doubts, tile_rows)
        doubt, n_doubts = uint32(cuda.grid(1) // team), doubts.counts[N_RECHECKS] * tile_rows
        while doubt < n_doubts:
            recheck, place = divmod(doubt, uint32(tile_rows))
            frame, first, n_rows = find_recheck(doubts, recheck, tile_rows)
            listed = doubt * uint32(room)
            doubt = uint32(doubt + cuda.gridsize(1) // team)
            if place >= n_rows:
                continue
            at = uint32(first + place)
            row, n_found = row_at(order, doubts.queue[at, 0]), doubts.queue[at, 2]
            problem, first_place = owner(batch, frame), batch.panel_starts[uint32(frame)] * width
            if n_found > room:
                if member == 0:  # until the scan, any candidate is near enough to choose a frame by
                    labels[uint32(row)] = candidate(doubts, place_labels, first_place, listed, 0, 1)
                    add_hard_row(hard, problem, row)
                continue
            rows, base = rows_of(points, problem), batch.center_starts[uint32(problem)]
            best, runner_up, winner = float32(math.inf), float32(math.inf), int32(0)
            i, own = int32(0), int32(0)
            while i < n_found and not angular:
                if i % team == 0:  # each lane looks one up
                    own = candidate(doubts, place_labels, first_place, listed, i + member, n_found)
                left = cuda.shfl_sync(team_mask(team), own, cuda.laneid - member + i % team)
                right = cuda.shfl_sync(team_mask(team), own, cuda.laneid - member + i % team + 1)
                pair = int32(base + left), int32(base + right)
                best, runner_up, winner = challenge_roughly(
                    rows, row, centers, pair, best, runner_up, winner
                )
                i = int32(i + 2)
            if not is_clear(best, runner_up, rows.shape[1] // team + 4):
                least, winner, i = math.inf, int32(NO_LABEL), int32(member)
                while i < n_found:
                    own = candidate(doubts, place_labels, first_place, listed, i, n_found)
                    least, winner = challenge_exactly(
                        rows, row, centers, base + own, angular, least, winner
                    )
                    i = int32(i + team)
                _, winner = team_argmin(least, winner, team, team_mask(team))
            if member == 0:
                labels[uint32(row)] = winner - base

    return settle


@specialized
def scan_kernel(storage: Storage, center_storage: Storage, plan: Few) -> Any:
    """A block for each hard row, which compares all centers."""
    challenge_roughly, team = rough_challenger(storage, center_storage, plan), plan.team
    challenge_exactly = exact_challenger(storage, center_storage)

    @cuda.jit(launch_bounds=1024)
    def scan(
        points: Array, centers: Array, batch: Batch, hard: Hard, labels: Array, angular: int
    ) -> None:
        board = cuda.shared.array(32, float64)
        thread, n_threads = cuda.threadIdx.x, cuda.blockDim.x
        for index in range(cuda.blockIdx.x, hard.counts[N_HARD], cuda.gridDim.x):
            problem, row = hard.rows[index, 0], hard.rows[index, 1]
            if not is_running(batch, problem):
                continue
            rows = rows_of(points, problem)
            base, n_clusters = stretch(batch.center_starts, problem)
            clear, winner, end = False, 0.0, base + n_clusters
            if not angular and rows.shape[1] > 8:
                best, runner_up, label = float32(math.inf), float32(math.inf), int32(0)
                center = int32(base + 2 * (thread // team))
                while center < end:
                    pair = center, int32(min(center + 1, end - 1))
                    best, runner_up, label = challenge_roughly(
                        rows, row, centers, pair, best, runner_up, label
                    )
                    center = int32(center + 2 * (n_threads // team))
                if thread % team:  # a team's lanes agree, which must not look like a tie
                    best, runner_up = float32(math.inf), float32(math.inf)
                best, runner_up, label = team_top_two(best, runner_up, label, 32, ALL_LANES)
                first, second, winner = team_top_two(
                    across_warps(board, float64(best)),
                    across_warps(board, float64(runner_up)),
                    across_warps(board, float64(label)),
                    32,
                    ALL_LANES,
                )
                clear = is_clear(float32(first), float32(second), rows.shape[1] // team + 4)
            if not clear:
                least, label, center = math.inf, int32(NO_LABEL), int32(base + thread)
                while center < end:
                    least, label = challenge_exactly(
                        rows, row, centers, center, angular, least, label
                    )
                    center = int32(center + n_threads)
                least, label = warp_argmin(least, label)
                _, winner = warp_argmin(
                    across_warps(board, least), across_warps(board, float64(label))
                )
            if thread == 0:
                labels[row] = int32(winner) - base

    return scan
