"""Prove the screen's winner right, or queue the row. docs/exactness.md derives the bound."""

import math
from typing import Any, NamedTuple

from numba import float32, int32, int64, uint32

from flashkm_numba.bits import bits_float32, float32_bits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import THREADS, Batch, device, entry, is_running, owner
from flashkm_numba.gpu.kernels.doubts import (
    COARSEST,
    DISCOUNT,
    LONGEST,
    N_DOUBTS,
    N_RECHECKS,
    ROUGHEST,
    Doubts,
    Hard,
    add_hard_row,
)
from flashkm_numba.gpu.kernels.frame import Frame, row_at
from flashkm_numba.gpu.kernels.pack import REACH, Panels, oracle_slack
from flashkm_numba.gpu.kernels.warp import reserve, warp_sum
from flashkm_numba.gpu.ptx import load2, load4, rough_sqrt
from flashkm_numba.interface import Array

SAFETY = 1.03  # covers the rounding of the bound's own float32 arithmetic and inputs
RESIDENT_BLOCKS = 5  # on a multiprocessor
_AHEAD = 4  # rows that a thread judges between two of its warp's atomics


class Bounds(NamedTuple):
    """What holds for all of a problem's rows, in float32."""

    longest: Any  # the length of the longest screened center
    roughest: Any  # the largest rounding error of one
    coarsest: Any  # the largest such error as a share of the center's length
    discount: Any  # what the screen took off each center's score, for each unit of its length
    subnormal: Any  # the most that float16's subnormals can add to a vector's error
    drift: Any  # the tensor cores' error, as a share of the largest partial sum
    slack: Any


@device
def problem_bounds(
    frame: Frame, tallies: Array, problem: int, drift: float, angular: int
) -> Bounds:
    n_features = frame.shifts.shape[1]
    return Bounds(
        bits_float32(tallies[problem, LONGEST]),
        bits_float32(tallies[problem, ROUGHEST]),
        bits_float32(tallies[problem, COARSEST]),
        bits_float32(tallies[problem, DISCOUNT]),
        float32(2.0**-24) * rough_sqrt(float32(n_features)),
        float32(drift),
        oracle_slack(frame, tallies, problem, n_features, angular),
    )


@device
def rounding_bound(length: Any, bounds: Bounds) -> Any:
    """The most that rounding moved a screened center that is no longer than this."""
    return min(bounds.roughest, float32(2.0**-11) * length + bounds.subnormal)


@device
def score_error(row_length: Any, length: Any, distance: Any, bounds: Bounds) -> Any:
    """The most that the tensor cores lose of a score, given the lengths of its two vectors."""
    row_length += float32(2.0**-12)  # subnormal factors are aligned as if they were larger
    across = min(distance * distance, float32(2) * row_length * length)
    largest_sum = float32(0.5) * (row_length * row_length + length * length + across)
    return bounds.drift * (largest_sum + bounds.discount * length)


@device
def margin(
    best: Any, row_length: Any, row_error: Any, length: Any, error: Any, bounds: Bounds
) -> tuple[Any, Any]:
    """How far above `best` the true winner can score, and how far from the row it can be.

    `length` and `error` belong to the center that scored `best`.
    """
    two, discount = float32(2), bounds.discount
    drift = score_error(row_length, length, row_length + length, bounds)
    seen = rough_sqrt(two * (max(best + discount * length, float32(0)) + two * drift))
    radius = seen + row_error + error + rough_sqrt(two * bounds.slack)
    reach = float32(SAFETY) * (row_length + row_error + radius)
    rival_error = rounding_bound(reach, bounds)
    rival_length, rival_radius = min(bounds.longest, reach + rival_error), radius + rival_error
    apart = min(radius + rival_radius, length + rival_length)
    rounding = row_error * apart + rival_error * rival_radius + discount * min(length, apart)
    unpaid = max(row_error + bounds.coarsest * rival_radius - discount, float32(0))
    rounding = min(rounding, (row_error + discount) * length + unpaid * rival_length)
    drift = score_error(row_length, length, seen, bounds)
    drift += score_error(row_length, rival_length, rival_radius + row_error, bounds)
    return float32(SAFETY) * (rounding + error * radius + drift + bounds.slack), radius


@device
def _next_discount(radius: Any, row_error: Any, length: Any, bounds: Bounds) -> Any:
    """A warp's rows vote: a discount pays where centers are short next to their distances."""
    fitting = length < float32(0.5) * radius < float32(REACH)
    n_fitting = warp_sum(float32(fitting))
    need = warp_sum(row_error + bounds.coarsest * radius if fitting else float32(0))
    discount = float32(1.1) * need / max(n_fitting, float32(1))
    return discount if n_fitting >= 24 and discount < 1 else float32(0)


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


@device
def _winner(
    results: Array, panels: Panels, row: int, first_place: int, bounds: Bounds
) -> tuple[Any, Any, int, Any, Any]:
    """A row's two best scores, and the label, length and rounding error behind the best."""
    best, runner_up, place, _ = load4(results, 4 * int64(row))
    place = uint32(first_place + place)
    length, error = load2(panels.center_info, 2 * int64(place))
    if best == runner_up:  # after a tie the place may be neither's
        length, error = bounds.longest, bounds.roughest
    return bits_float32(best), bits_float32(runner_up), panels.labels[place], length, error


@cuda.jit(launch_bounds=(THREADS, RESIDENT_BLOCKS))
def certify(
    spans: Array, row_starts: Array, batch: Batch, frame: Frame, results: Array, row_info: Array,
    panels: Panels, doubts: Doubts, hard: Hard, labels: Array, radii: Array, drift: float,
    angular: int, tile_rows: int, width: int,
) -> None:  # fmt: skip
    """A block a span. It labels every row, and notes its radius if `radii` is not empty."""
    problem, first, last = entry(spans, cuda.blockIdx.x)
    if not is_running(batch, problem):
        return
    bounds = problem_bounds(frame, doubts.tallies, problem, drift, angular)
    first_place, first_row = batch.panel_starts[problem] * width, row_starts[problem]
    limits, reaches = cuda.local.array(_AHEAD, float32), cuda.local.array(_AHEAD, float32)
    winners, rows = cuda.local.array(_AHEAD, int32), cuda.local.array(_AHEAD, uint32)
    warp_first = int32(first + _AHEAD * (cuda.threadIdx.x & -32))
    while warp_first < last:
        doubtful, hopeless = 0, 0
        for i in range(_AHEAD):
            row = min(uint32(warp_first + 32 * i + cuda.laneid), uint32(last - 1))
            best, runner_up, label, length, error = _winner(
                results, panels, row, first_place, bounds
            )
            half_norm, row_error = load2(row_info, 2 * int64(row))
            row_length = rough_sqrt(float32(2) * half_norm)
            room, radius = margin(best, row_length, row_error, length, error, bounds)
            limits[i] = max(best, float32(0)) + room
            screened = (label >= 0) & (
                float32(SAFETY) * (row_length + row_error + radius) < float32(REACH)
            )
            inside = int32(warp_first + 32 * i + cuda.laneid) < last
            doubtful |= int32(inside & screened & (not runner_up > limits[i])) << i
            hopeless |= int32(inside & (not screened)) << i
            winners[i], reaches[i] = label, radius if screened else float32(math.inf)
        if warp_first == first_row:
            panels.discounts[problem] = _next_discount(radius, row_error, length, bounds)
        for i in range(_AHEAD):
            row = min(uint32(warp_first + 32 * i + cuda.laneid), uint32(last - 1))
            rows[i] = row_at(frame.order, row)
        place = reserve(doubts.tallies, (problem, N_DOUBTS), cuda.popc(uint32(doubtful)))
        for i in range(_AHEAD):  # no store comes earlier, since it would hold up the next loads
            row = uint32(warp_first + 32 * i + cuda.laneid)
            if row < last:
                labels[rows[i]] = max(winners[i], int32(0))  # -1 is padding, which has no frame
                if len(radii):
                    radii[row] = reaches[i]
            if doubtful >> i & 1:
                _queue_doubt(doubts, problem, first_row, place, row, limits[i], tile_rows)
                place += 1
            if hopeless >> i & 1:
                add_hard_row(hard, owner(batch, problem), rows[i])
        warp_first = int32(warp_first + _AHEAD * THREADS)
