"""FlashAssign by direct differences in float32: for few features, and for cards without mma."""

import math
from typing import Any

from numba import float32, int32, uint32

from flashkm_numba.bits import bits_float32
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import (
    Batch,
    Storage,
    device,
    entry,
    is_running,
    per_row,
    quad_reader,
    specialized,
    stretch,
)
from flashkm_numba.gpu.kernels.doubts import Hard, add_hard_row
from flashkm_numba.gpu.kernels.frame import Frame, frame_scale, framed
from flashkm_numba.gpu.kernels.pack import oracle_slack
from flashkm_numba.gpu.kernels.top_two import (
    TRACKER_SIZE,
    read_top_two,
    reset_top_two,
    track_top_two,
)
from flashkm_numba.gpu.ptx import load4, prefetch, rows_of
from flashkm_numba.gpu.tiles import DIRECT_PANEL, Direct
from flashkm_numba.interface import Array


@device
def direct_limit(best: Any, length: Any, n_features: int, rounding: Any, slack: Any) -> Any:
    """The most that the true winner's squared distance can come to, given the least one.

    `rounding` is the relative error of a coordinate in the frame, and `length` the row's.
    """
    growth = float32(1) + float32(n_features + 12) * float32(2.0**-23)
    distance = math.sqrt(best * growth + float32(4) * slack)
    distance += rounding * (float32(4) * length + float32(2) * distance)
    return distance * distance * growth


@specialized
def direct_kernel(storage: Storage, plain: bool, plan: Direct) -> Any:
    """A block a tile. Each thread holds a few rows, so one load of centers serves them all.

    `plain` rows are only scaled by a power of two, in float32, which is exact.
    """
    read4, rounding = quad_reader(storage), 0.0 if plain else 1.01 * 2.0**-24
    n_rows, depth, threads, resident = plan.thread_rows, plan.depth, plan.threads, plan.resident

    @device
    def load_rows(
        points: Array, frame: Frame, problem: int, first: int, last: int, chunk: int, rows: Array
    ) -> None:
        scale, n_features = frame_scale(frame, problem), points.shape[1]
        for r in range(n_rows):
            row = uint32(min(first + r * threads, last - 1))
            quad = read4(points, row, chunk * depth)
            for i in range(depth):
                feature = chunk * depth + i
                if plain:
                    value = float32(quad[i] * float32(scale))
                else:
                    unit = quad[i] * per_row(frame.inverse_lengths, row)
                    value = framed(frame, problem, min(feature, n_features - 1), unit, scale)
                rows[r, i] = value if resident or feature < n_features else float32(0)

    @device
    def add_squares(distances: Array, rows: Array, panels: Array, first_word: int) -> None:
        for i in range(depth):
            for quarter in range(DIRECT_PANEL // 4):
                centers = load4(panels, first_word + i * DIRECT_PANEL + 4 * quarter)
                for j in range(4):
                    for r in range(n_rows):
                        gap = rows[r, i] - centers[j]
                        distances[r, 4 * quarter + j] += gap * gap

    @cuda.jit(launch_bounds=(threads, plan.blocks_per_multiprocessor))
    def flash_assign_direct(
        points: Array, tiles: Array, batch: Batch, frame: Frame, panels: Array, tallies: Array,
        hard: Hard, labels: Array, angular: int,
    ) -> None:  # fmt: skip
        problem, first, last = entry(tiles, cuda.blockIdx.x)
        first += cuda.threadIdx.x
        if first >= last or not is_running(batch, problem):
            return
        points = rows_of(points, problem)
        rows = cuda.local.array((n_rows, depth), float32)
        squared_lengths = cuda.local.array(n_rows, float32)
        distances = cuda.local.array((n_rows, DIRECT_PANEL), float32)
        tracker = cuda.local.array((n_rows, TRACKER_SIZE), int32)
        n_chunks = 1 if resident else (points.shape[1] + depth - 1) // depth
        base, n_panels = stretch(batch.panel_starts, problem)
        panel_words = n_chunks * (depth * DIRECT_PANEL)
        if 32 * cuda.threadIdx.x < n_panels * panel_words:  # else each line would miss in turn
            prefetch(panels, base * panel_words + 32 * cuda.threadIdx.x)
        for r in range(n_rows):
            reset_top_two(tracker, r)
            squared_lengths[r] = 0
        for chunk in range(n_chunks if resident or not plain else 0):
            load_rows(points, frame, problem, first, last, chunk, rows)
            for r in range(n_rows):
                for i in range(depth):
                    squared_lengths[r] += rows[r, i] * rows[r, i]
        for panel in range(n_panels):
            for r in range(n_rows):
                for j in range(DIRECT_PANEL):
                    distances[r, j] = 0
            for chunk in range(n_chunks):
                if not resident:
                    load_rows(points, frame, problem, first, last, chunk, rows)
                first_word = ((base + panel) * n_chunks + chunk) * (depth * DIRECT_PANEL)
                add_squares(distances, rows, panels, first_word)
            for r in range(n_rows):
                track_top_two(tracker, r, distances, 0, 2 * panel)
        slack = oracle_slack(frame, tallies, problem, points.shape[1], angular)
        for r in range(n_rows):
            row = first + r * threads
            best, runner_up, label = read_top_two(tracker, r)
            length = math.sqrt(squared_lengths[r])
            limit = direct_limit(
                bits_float32(best), length, points.shape[1], float32(rounding), slack
            )
            if row < last:
                labels[uint32(row)] = label
                if not bits_float32(runner_up) > limit:
                    add_hard_row(hard, problem, row)

    return flash_assign_direct
