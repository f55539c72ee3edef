"""Prove the screen's winner right, or queue the row. docs/exactness.md derives the bound."""

import math
from typing import Any, NamedTuple

from numba import float32, int32, uint32

from flashkm_numba.bits import bits_float32, float32_bits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import THREADS, Batch, device, entry, is_running, stretch
from flashkm_numba.gpu.kernels.doubts import N_RECHECKS, Doubts, Hard, add_hard_row
from flashkm_numba.gpu.kernels.frame import Frame
from flashkm_numba.gpu.kernels.pack import LONGEST, N_DOUBTS, REACH, ROUGHEST, oracle_slack
from flashkm_numba.gpu.kernels.screen import Operands
from flashkm_numba.gpu.kernels.warp import reserve
from flashkm_numba.interface import Array

SAFETY = 1.03  # covers the rounding of the bound's own float32 arithmetic and inputs


class Bounds(NamedTuple):
    """What holds for all of a problem's rows, in float32."""

    longest: Any  # the length of the longest screened center
    roughest: Any  # the largest rounding error of one
    subnormal: Any  # the most that float16's subnormals can add to a vector's error
    drift: Any  # the tensor cores' error, as a share of the largest partial sum
    slack: Any


@device
def margin(
    best: Any, half_norm: Any, row_error: Any, length: Any, error: Any, bounds: Bounds
) -> tuple[Any, Any]:
    """How far above `best` the true winner can score, and how far from the origin it can be.

    `length` and `error` belong to the center that scored `best`.
    """
    half, two, safety = float32(0.5), float32(2), float32(SAFETY)
    best = max(best, float32(0))
    floor = half_norm + float32(2.0**-12) * (math.sqrt(two * half_norm) + float32(2.0**-12))
    drift = bounds.drift * (floor + half * length * length + best)
    radius = math.sqrt(two * (best + two * drift)) + row_error + error
    radius += math.sqrt(two * bounds.slack)
    reach = safety * (math.sqrt(two * half_norm) + row_error + radius)
    rival_error = min(bounds.roughest, float32(2.0**-11) * reach + bounds.subnormal)
    rival_length = min(bounds.longest, reach + rival_error)
    rival_radius = radius + rival_error + row_error
    rival_drift = floor + half * (rival_length * rival_length + rival_radius * rival_radius)
    apart = min(two * radius + rival_error, length + rival_length)
    rounding = row_error * apart + error * radius + rival_error * (radius + rival_error)
    return safety * (rounding + drift + bounds.drift * rival_drift + bounds.slack), reach


@device
def _queue_doubt(
    doubts: Doubts, problem: int, first_row: int, place: int, row: int, limit: Any, tile_rows: int
) -> None:
    at = uint32(first_row + place)
    doubts.queue[at, 0] = row
    doubts.queue[at, 1] = float32_bits(limit)
    doubts.queue[at, 2] = 0
    if uint32(place) % uint32(tile_rows) == 0:
        recheck = uint32(cuda.atomic.add(doubts.counts, N_RECHECKS, 1))
        doubts.rechecks[recheck, 0] = problem
        doubts.rechecks[recheck, 1] = at
        doubts.rechecks[recheck, 2] = place


@cuda.jit
def certify(
    spans: Array, row_starts: Array, batch: Batch, frame: Frame, operands: Operands,
    center_info: Array, doubts: Doubts, hard: Hard, drift: float, angular: int, tile_rows: int,
) -> None:  # fmt: skip
    """A block a span and a thread a row."""
    problem, first, last = entry(spans, cuda.blockIdx.x)
    if not is_running(batch, problem):
        return
    first_center, n_clusters = stretch(batch.center_starts, problem)
    n_features = frame.shifts.shape[1]
    bounds = Bounds(
        bits_float32(doubts.tallies[problem, LONGEST]),
        bits_float32(doubts.tallies[problem, ROUGHEST]),
        float32(2.0**-24) * math.sqrt(float32(n_features)),
        float32(drift),
        oracle_slack(frame, doubts.tallies, problem, n_features, angular),
    )
    for warp_first in range(first + (cuda.threadIdx.x & -32), last, THREADS):
        row, doubtful, limit = uint32(warp_first + cuda.laneid), False, float32(0)
        if row < last:
            best = bits_float32(operands.top_two[row, 0])
            runner_up = bits_float32(operands.top_two[row, 1])
            center = uint32(first_center + min(operands.labels[row], n_clusters - 1))
            length, error = center_info[center, 0], center_info[center, 1]
            if best == runner_up:  # after a tie the label may be neither's
                length, error = bounds.longest, bounds.roughest
            half_norm, row_error = operands.row_info[row, 0], operands.row_info[row, 1]
            width, reach = margin(best, half_norm, row_error, length, error, bounds)
            limit = max(best, float32(0)) + width
            if reach < float32(REACH):
                doubtful = not runner_up > limit
            else:
                add_hard_row(hard, problem, row)
        place = reserve(doubts.tallies, (problem, N_DOUBTS), int32(doubtful))
        if doubtful:
            _queue_doubt(doubts, problem, row_starts[problem], place, row, limit, tile_rows)
