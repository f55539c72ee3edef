"""Round rows and centers to what a screen multiplies, and note how far that moved them."""

import math
from typing import Any, NamedTuple

from numba import float32, float64, int32, uint32, uint64

from flashkm_numba.bits import bits_float32, float32_bits
from flashkm_numba.exact import product
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import (
    THREADS,
    Batch,
    Storage,
    device,
    entry,
    is_running,
    owner,
    per_row,
    quad_reader,
    specialized,
)
from flashkm_numba.gpu.kernels.doubts import N_DOUBTS, OFF_UNIT, empty_lists
from flashkm_numba.gpu.kernels.frame import Frame, frame_scale, framed, row_at
from flashkm_numba.gpu.kernels.warp import ALL_LANES, team_sum, warp_sum
from flashkm_numba.gpu.ptx import from_half, rows_of, store2, to_half
from flashkm_numba.gpu.tiles import DIRECT_PANEL, Screen
from flashkm_numba.interface import Array

_WARPS = THREADS // 32
AHEAD = 4  # rows that a team has in flight
REACH = 2.0**15  # centers farther than this from the frame's origin are left out of the screen
LEFT_OUT = 1e30  # their score, and that of the padding


class Panels(NamedTuple):
    """The centers as a screen takes them: a *place* each, and each problem in whole panels."""

    values: Array
    owners: Array  # int32: each panel's problem
    labels: Array  # int32: the label at each place; -1 for padding
    center_info: Array  # float32 [places, 2]: the rounded center's length, and its error
    discounts: Array  # float32 [n_problems]; see docs/exactness.md


@device
def _round_pair(left: Any, right: Any) -> tuple[int, Any, Any]:
    """Two float32 as a word of float16; the sum of their squares; that of their errors."""
    left_bits, right_bits = to_half(left), to_half(right)
    left_half, right_half = from_half(left_bits), from_half(right_bits)
    left_error, right_error = left - left_half, right - right_half
    return (
        uint32(left_bits | (right_bits << 16)),
        left_half * left_half + right_half * right_half,
        left_error * left_error + right_error * right_error,
    )


@device
def _rounding_error(squared_length: Any, squared_error: Any) -> Any:
    """How far a vector moved in all: to float32 first, then to float16."""
    return math.sqrt(squared_error) + math.sqrt(squared_length) * float32(2.0**-23)


@specialized
def pack_rows_kernel(storage: Storage, team: int, plain: bool) -> Any:
    """A block a span, and a team for a few rows at a time, four features a lane.

    `row_info` gets |x|^2 / 2 and the rounding error. `plain` rows are narrow and not stretched.
    Their shifts are float32 too, so one float32 subtraction rounds as little as float64 would.
    """
    work = float32 if plain else float64
    read4, n_teams = quad_reader(storage), THREADS // team
    element = float32 if storage.narrow else float64

    @device
    def pack_quad(
        values: Array, stretched: float, shifts: Array, scales: Array, sums: Array
    ) -> tuple[int, int]:
        left, square, error = _round_pair(
            float32((values[0] * stretched - shifts[0]) * scales[0]),
            float32((values[1] * stretched - shifts[1]) * scales[1]),
        )
        right, other_square, other_error = _round_pair(
            float32((values[2] * stretched - shifts[2]) * scales[2]),
            float32((values[3] * stretched - shifts[3]) * scales[3]),
        )
        sums[0] += square + other_square
        sums[1] += error + other_error
        return left, right

    @cuda.jit(launch_bounds=(THREADS, 3))
    def pack_rows(points: Array, spans: Array, frame: Frame, words: Array, row_info: Array) -> None:
        problem, first, last = entry(spans, cuda.blockIdx.x)
        points = rows_of(points, 0 if len(frame.order) else problem)
        scale, member, n_features = frame_scale(frame, problem), cuda.laneid % team, points.shape[1]
        values, sums = cuda.local.array((AHEAD, 4), element), cuda.local.array((AHEAD, 2), float32)
        shifts, scales = cuda.local.array(4, work), cuda.local.array(4, work)
        sources = cuda.local.array(AHEAD, uint32)
        for block_first in range(first, last, AHEAD * n_teams):
            row = int32(block_first + cuda.threadIdx.x // team)
            for r in range(AHEAD):
                sums[r, 0], sums[r, 1] = 0, 0
                sources[r] = row_at(frame.order, min(uint32(row + r * n_teams), uint32(last - 1)))
            feature = uint32(4 * member)
            while feature < 2 * words.shape[1]:
                for r in range(AHEAD):
                    quad = read4(points, sources[r], feature)
                    values[r, 0], values[r, 1], values[r, 2], values[r, 3] = quad
                for j in range(4):  # a scale of zero makes the padding
                    shifts[j] = frame.shifts[
                        uint32(problem), min(uint32(feature + j), uint32(n_features - 1))
                    ]
                    scales[j] = scale if feature + j < n_features else 0.0
                for r in range(AHEAD):
                    at = uint32(row + r * n_teams)
                    stretched = float32(1) if plain else per_row(frame.inverse_lengths, sources[r])
                    pair = pack_quad(values[r], stretched, shifts, scales, sums[r])
                    if at < last:
                        store2(words, (at, feature >> 1), pair)
                feature = uint32(feature + 4 * team)
            for r in range(AHEAD):
                for i in range(2):
                    sums[r, i] = team_sum(sums[r, i], team, ALL_LANES)
            for r in range(AHEAD):
                if member == r and row + r * n_teams < last:
                    info = sums[r, 0] * float32(0.5), _rounding_error(sums[r, 0], sums[r, 1])
                    store2(row_info, (row + r * n_teams, 0), info)

    return pack_rows


@device
def _find_center(batch: Batch, panels: Panels, place: int, width: int) -> tuple[int, int]:
    """The problem of a place, and the center there: -1 for padding."""
    problem, label = panels.owners[uint32(place // width)], panels.labels[uint32(place)]
    return problem, (batch.center_starts[owner(batch, problem)] + label if label >= 0 else -1)


@device
def center_at(position: int) -> int:
    """The place of the score at this position in a screen thread's stream of scores."""
    return int32((position >> 2) * 16 + (cuda.laneid & 3) * 4 + (position & 3))


@specialized
def pack_centers_kernel(screen: Screen) -> Any:
    """A warp for each place in the panels.

    A panel is a row of *stages*, one for each `depth` features, and a stage is what a block copies
    to shared memory at a time: minus the centers in float16 as 8 x 8 matrices, then |c|^2 / 2.
    Centers and features are shuffled so that each thread of the screen gets neighbors of both.
    """
    width, depth, vector, stage_words = (
        screen.width,
        screen.depth,
        screen.vector,
        screen.stage_words,
    )

    @device
    def word_in_stage(place: int, word: int) -> int:
        column = uint32((place & -16) | (place & 2) << 2 | (place & 12) >> 1 | (place & 1))
        matrix = word // uint32(4 * vector) * uint32(vector) + word % uint32(vector)
        lane = column % uint32(8) * uint32(4) + word // uint32(vector) % uint32(4)
        return uint32((column // uint32(8) * uint32(depth // 8) + matrix) * uint32(32) + lane)

    @device
    def coordinate(
        centers: Array, frame: Frame, problem: int, center: int, feature: int, scale: float
    ) -> tuple[Any, float]:
        if center < 0 or feature >= centers.shape[1]:
            return float32(0), 0.0
        value = float64(centers[uint64(center), uint64(feature)])
        limit = float32(1.5 * REACH)
        return max(-limit, min(limit, -framed(frame, problem, feature, value, scale))), value

    @cuda.jit
    def pack_centers(
        centers: Array, batch: Batch, frame: Frame, n_chunks: int, panels: Panels, tallies: Array,
        counts: Array,
    ) -> None:  # fmt: skip
        empty_lists(batch, tallies, counts)
        place = uint32(cuda.grid(1) >> 5)
        problem, center = _find_center(batch, panels, place, width)
        if not is_running(batch, problem):
            return
        scale = frame_scale(frame, problem)
        first_word = place // width * n_chunks * stage_words
        squared_length, squared_error, unframed = 0.0, float32(0), 0.0
        word = uint32(cuda.laneid)
        while word < n_chunks * (depth // 2):
            left, raw_left = coordinate(centers, frame, problem, center, 2 * word, scale)
            right, raw_right = coordinate(centers, frame, problem, center, 2 * word + 1, scale)
            pair, square, error = _round_pair(left, right)
            chunk, within = divmod(word, uint32(depth // 2))
            at = int32(chunk) * stage_words + word_in_stage(place % width, within)
            panels.values[uint64(first_word + at)] = pair
            word = uint32(word + 32)
            squared_length += square
            squared_error += error
            unframed += raw_left * raw_left + raw_right * raw_right
        squared_length, unframed = warp_sum(squared_length), warp_sum(unframed)
        error = _rounding_error(float32(squared_length), warp_sum(squared_error))
        length, discount = float32(math.sqrt(squared_length)), panels.discounts[problem]
        screened = center >= 0 and length <= REACH
        bias = float32(squared_length / 2 - float64(discount) * length if screened else LEFT_OUT)
        if cuda.laneid == 0:
            panels.values[first_word + width * depth // 2 + place % width] = float32_bits(bias)
            store2(panels.center_info, (place, 0), (length, error))
        facts = (
            length,
            error,
            error / max(length, float32(1e-30)),
            discount,
            float32(abs(unframed - 1)),
        )
        # Atomics on one word queue up, so the block, which has one problem, takes its maxima first.
        board = cuda.shared.array((_WARPS, N_DOUBTS), float32)
        if cuda.laneid == 0:
            for column in range(N_DOUBTS):
                counted = screened or (column == OFF_UNIT and center >= 0)
                board[cuda.threadIdx.x >> 5, column] = facts[column] if counted else 0
        cuda.syncthreads()
        if cuda.threadIdx.x < N_DOUBTS:
            largest = int32(0)
            for warp in range(_WARPS):
                largest = max(largest, float32_bits(board[warp, cuda.threadIdx.x]))
            cuda.atomic.max(tallies, (problem, cuda.threadIdx.x), largest)

    return pack_centers


@cuda.jit
def transpose_centers(
    centers: Array, batch: Batch, frame: Frame, panels: Panels, tallies: Array, counts: Array
) -> None:
    """For the direct kernel, a warp a place: `values[panel, feature, place]` in float32."""
    empty_lists(batch, tallies, counts)
    place = cuda.grid(1) >> 5
    problem, center = _find_center(batch, panels, place, DIRECT_PANEL)
    if not is_running(batch, problem):
        return
    scale, unframed = frame_scale(frame, problem), 0.0
    for feature in range(cuda.laneid, panels.values.shape[1], 32):
        coordinate = float32(math.inf if center < 0 else 0)
        if center >= 0 and feature < centers.shape[1]:
            value = float64(centers[center, feature])
            coordinate = framed(frame, problem, feature, value, scale)
            unframed += value * value
        panels.values[place // DIRECT_PANEL, feature, place % DIRECT_PANEL] = coordinate
    unframed = warp_sum(unframed)
    if center >= 0 and cuda.laneid == 0:
        cuda.atomic.max(tallies, (problem, OFF_UNIT), float32_bits(float32(abs(unframed - 1))))


@device
def oracle_slack(frame: Frame, tallies: Array, problem: int, n_features: int, angular: int) -> Any:
    """How much larger, in the frame, d^2 / 2 may be for the oracle's winner than for another.

    The oracle's own squares can underflow, and for the angular metrics it compares dot products
    with centers that have unit length only to rounding.
    """
    scale = frame_scale(frame, problem)
    slack = n_features * 2.0**-1074
    if angular:
        slack = bits_float32(tallies[uint32(problem), OFF_UNIT]) + (n_features + 8) * 2.0**-50
    return float32(product(slack, scale) * scale * 1.001 + 1e-30)
