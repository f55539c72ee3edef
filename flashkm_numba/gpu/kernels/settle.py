"""Decide undecided rows by direct differences: in float32 if that is proof enough, else exactly.

Consumer cards run float64 at a small share of their float32 rate, hence the two steps.
"""

import math
from functools import cache
from typing import Any

from numba import float32, float64, int32, uint32, uint64

from flashkm_numba.exact import product
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import (
    Batch,
    Storage,
    device,
    is_running,
    quad_reader,
    reader,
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
    room_for_candidates,
)
from flashkm_numba.gpu.kernels.warp import (
    ALL_LANES,
    across_warps,
    team_argmin,
    team_mask,
    team_sum,
    team_top_two,
    warp_argmin,
)
from flashkm_numba.interface import Array
from flashkm_numba.rules import add_square

TEAM = 8  # lanes that share one float32 distance
_AHEAD = 4  # loads of each row that a lane has in flight
_NO_LABEL = 2**31 - 1


@device
def is_clear(best: Any, runner_up: Any, n_features: int) -> bool:
    """Whether float32 distances this far apart must be in the oracle's order."""
    return runner_up > best * float32(1 + (n_features / 4 + 32) * 2.0**-24) + float32(1e-30)


@cache
def _rivalry(storage: Storage, center_storage: Storage) -> tuple[Any, Any]:
    """`challenge_roughly` and `challenge_exactly`: one more center against the best so far."""
    read, read4, read_center4 = reader(storage.dtype), *map(quad_reader, (storage, center_storage))

    @device
    def challenge_roughly(
        points: Array, row: int, centers: Array, center: int, best: Any, runner_up: Any, label: int
    ) -> tuple[Any, Any, int]:
        """A whole team calls this. An overflow counts as the largest float32."""
        distance = float32(0)
        for first in range(4 * (cuda.laneid % TEAM), points.shape[1], 4 * TEAM * _AHEAD):
            for i in range(_AHEAD):
                feature = first + 4 * TEAM * i
                x, c = read4(points, row, feature), read_center4(centers, center, feature)
                for j in range(4):
                    gap = float32(x[j] - c[j]) if feature + j < points.shape[1] else float32(0)
                    distance += gap * gap
        distance = min(team_sum(distance, TEAM, team_mask(TEAM)), float32(3.4e38))
        runner_up = min(runner_up, max(best, distance))
        return min(best, distance), runner_up, (int32(center) if distance < best else label)

    @device
    def challenge_exactly(
        points: Array, row: int, centers: Array, center: int, angular: int, best: float, label: int
    ) -> tuple[float, int]:
        """One lane does what the oracle does."""
        distance = 0.0
        for feature in range(points.shape[1]):
            x = float64(read(points, row, feature))
            c = float64(centers[uint64(center), uint64(feature)])
            distance = distance - product(x, c) if angular else add_square(distance, x - c)
        if distance < best or (distance == best and center < label):
            return distance, int32(center)
        return best, label

    return challenge_roughly, challenge_exactly


@specialized
def settle_kernel(storage: Storage, center_storage: Storage) -> Any:
    """A team for each doubt, which compares only its candidates."""
    challenge_roughly, challenge_exactly = _rivalry(storage, center_storage)

    @cuda.jit
    def settle(
        points: Array, centers: Array, batch: Batch, doubts: Doubts, hard: Hard,
        place_labels: Array, labels: Array, angular: int, tile_rows: int, width: int,
    ) -> None:  # fmt: skip
        member, room = cuda.laneid % TEAM, room_for_candidates(doubts, tile_rows)
        n_doubts = doubts.counts[N_RECHECKS] * tile_rows
        for doubt in range(cuda.grid(1) // TEAM, n_doubts, cuda.gridsize(1) // TEAM):
            recheck, place = divmod(uint32(doubt), uint32(tile_rows))
            problem, first, n_rows = find_recheck(doubts, recheck, tile_rows)
            if place >= n_rows:
                continue
            row, n_found = doubts.queue[first + place, 0], doubts.queue[first + place, 2]
            if n_found > room:
                if member == 0:
                    add_hard_row(hard, problem, row)
                continue
            base, candidates = batch.center_starts[problem], doubts.candidates[doubt * room :]
            label_at = place_labels[batch.panel_starts[problem] * width :]
            best, runner_up, winner = float32(math.inf), float32(math.inf), int32(0)
            for i in range(0 if angular else n_found):
                best, runner_up, winner = challenge_roughly(
                    points, row, centers, base + label_at[candidates[i]], best, runner_up, winner
                )
            if not is_clear(best, runner_up, points.shape[1]):
                least, winner = math.inf, int32(_NO_LABEL)
                for i in range(member, n_found, TEAM):
                    least, winner = challenge_exactly(
                        points, row, centers, base + label_at[candidates[i]], angular, least, winner
                    )
                _, winner = team_argmin(least, winner, TEAM, team_mask(TEAM))
            if member == 0:
                labels[row] = winner - base

    return settle


@specialized
def scan_kernel(storage: Storage, center_storage: Storage) -> Any:
    """A block for each hard row, which compares all centers."""
    challenge_roughly, challenge_exactly = _rivalry(storage, center_storage)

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
            base, n_clusters = stretch(batch.center_starts, problem)
            clear, winner = False, 0.0
            if not angular and points.shape[1] > TEAM:
                best, runner_up, label = float32(math.inf), float32(math.inf), int32(0)
                for center in range(base + thread // TEAM, base + n_clusters, n_threads // TEAM):
                    best, runner_up, label = challenge_roughly(
                        points, row, centers, center, best, runner_up, label
                    )
                if thread % TEAM:  # a team's lanes agree, which must not look like a tie
                    best, runner_up = float32(math.inf), float32(math.inf)
                best, runner_up, label = team_top_two(best, runner_up, label, 32, ALL_LANES)
                first, second, winner = team_top_two(
                    across_warps(board, float64(best)),
                    across_warps(board, float64(runner_up)),
                    across_warps(board, float64(label)),
                    32,
                    ALL_LANES,
                )
                clear = is_clear(float32(first), float32(second), points.shape[1])
            if not clear:
                least, label = math.inf, int32(_NO_LABEL)
                for center in range(base + thread, base + n_clusters, n_threads):
                    least, label = challenge_exactly(
                        points, row, centers, center, angular, least, label
                    )
                least, label = warp_argmin(least, label)
                _, winner = warp_argmin(
                    across_warps(board, least), across_warps(board, float64(label))
                )
            if thread == 0:
                labels[row] = int32(winner) - base

    return scan
