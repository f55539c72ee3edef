"""One row against one center after another, by direct differences: roughly, or as the oracle does.

Consumer cards run float64 at a small share of their float32 rate, hence the two ways.
"""

import math
from functools import cache
from typing import Any

from numba import float32, float64, int32, uint32

from flashkm_numba.exact import product
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import Storage, device, quad_reader
from flashkm_numba.gpu.kernels.warp import ALL_LANES, team_mask, team_sum, warp_argmin
from flashkm_numba.gpu.tiles import Few
from flashkm_numba.interface import Array

NO_LABEL = 2**31 - 1
_AHEAD = 4  # loads of each vector that an exact lane has in flight


@device
def is_clear(best: Any, runner_up: Any, n_terms: int) -> bool:
    """Whether float32 distances must be in the oracle's order, if a lane added so many terms."""
    return runner_up > best * float32(1 + (2 * n_terms + 32) * 2.0**-24) + float32(1e-30)


@device
def ranked(top_two: Any, distance: Any, center: int) -> tuple[Any, Any, int]:
    """(best, runner-up, label) with one more center. An overflow counts as the largest float32."""
    (best, runner_up, label), distance = top_two, min(distance, float32(3.4e38))
    label = int32(center) if distance < best else label
    return min(best, distance), min(runner_up, max(best, distance)), label


def _is_ragged(storage: Storage, center_storage: Storage) -> int:
    """1 if a row may end within a four."""
    return int(not (storage.aligned or center_storage.aligned))


@cache
def rough_challenger(storage: Storage, center_storage: Storage, plan: Few) -> Any:
    read4, read_center4 = quad_reader(storage), quad_reader(center_storage)
    ragged, team, n_quads = _is_ragged(storage, center_storage), plan.team, plan.n_quads

    @device
    def challenge_roughly(
        points: Array, row: int, centers: Array, pair: tuple[int, int], best: Any, runner_up: Any,
        label: int,
    ) -> tuple[Any, Any, int]:  # fmt: skip
        """A whole team calls this, for two centers at once; they may be the same one."""
        n_features, distances = uint32(points.shape[1]), cuda.local.array(2, float32)
        distances[0], distances[1], feature = 0, 0, uint32(4 * (cuda.laneid % team))
        while feature < n_features:
            for _ in range(n_quads):
                x = read4(points, row, feature)
                for side in range(2):
                    c = read_center4(centers, pair[side], feature)
                    for j in range(4):
                        inside = uint32(feature + j * ragged) < n_features
                        gap = float32(x[j] - c[j]) if inside else float32(0)
                        distances[side] += gap * gap
                feature = uint32(feature + 4 * team)
        for side in range(2):
            distance = team_sum(distances[side], team, team_mask(team))
            if side == 0 or pair[1] != pair[0]:
                best, runner_up, label = ranked((best, runner_up, label), distance, pair[side])
        return best, runner_up, label

    return challenge_roughly


@cache
def exact_challenger(storage: Storage, center_storage: Storage) -> Any:
    read4, read_center4 = quad_reader(storage), quad_reader(center_storage)
    ragged = _is_ragged(storage, center_storage)

    @device
    def challenge_exactly(
        points: Array, row: int, centers: Array, center: int, angular: int, best: float, label: int
    ) -> tuple[float, int]:
        """One lane does what the oracle does. Zeros past the row's end change no sum."""
        n_features, distance, feature = uint32(points.shape[1]), 0.0, uint32(0)
        while feature < n_features:
            for _ in range(_AHEAD):
                xs, cs = read4(points, row, feature), read_center4(centers, center, feature)
                for j in range(4):
                    x, c = float64(xs[j]), float64(cs[j])
                    term = -product(x, c) if angular else product(x - c, x - c)
                    distance += term if uint32(feature + j * ragged) < n_features else 0.0
                feature = uint32(feature + 4)
        if distance < best or (distance == best and center < label):
            return distance, int32(center)
        return best, label

    return challenge_exactly


@cache
def tie_breaker(storage: Storage, center_storage: Storage) -> Any:
    challenge_exactly = exact_challenger(storage, center_storage)

    @device
    def break_ties(
        points: Array, row: int, centers: Array, base: int, n_clusters: int, unclear: bool,
        label: int,
    ) -> int:  # fmt: skip
        """This lane's Euclidean label, after the whole warp has gone over each `unclear` row."""
        waiting = uint32(cuda.ballot_sync(ALL_LANES, unclear))
        while waiting:
            lane = int32(cuda.ffs(waiting) - 1)
            its_row = cuda.shfl_sync(ALL_LANES, row, lane)
            least, winner, center = math.inf, int32(NO_LABEL), int32(base + cuda.laneid)
            while center < base + n_clusters:
                least, winner = challenge_exactly(
                    points, its_row, centers, center, 0, least, winner
                )
                center = int32(center + 32)
            winner = int32(warp_argmin(least, winner)[1] - base)
            label = winner if lane == cuda.laneid else label
            waiting = uint32(waiting & (waiting - 1))
        return label

    return break_ties
