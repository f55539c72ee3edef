"""Which panels of centers a tile of rows has to visit.

A row within `u` of the center that it had last time cannot go to a center more than `2 u` from
that one. `gaps[center, panel]` is the screen's least score between a center and a panel.
"""

import math
from typing import Any

from numba import float32, float64, int32, uint32

from flashkm_numba.bits import bits_float32
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.certify import (
    SAFETY,
    Bounds,
    problem_bounds,
    rounding_bound,
    score_error,
)
from flashkm_numba.gpu.kernels.common import Batch, device, entry, is_running
from flashkm_numba.gpu.kernels.frame import Frame, frame_scale
from flashkm_numba.gpu.kernels.pack import REACH
from flashkm_numba.gpu.kernels.screen_gaps import UNSEEN
from flashkm_numba.gpu.kernels.screen_jobs import Operands
from flashkm_numba.gpu.kernels.warp import ALL_LANES, warp_max, warp_prefix_sum, warp_sum
from flashkm_numba.gpu.tiles import MOST_SKIPPABLE_PANELS
from flashkm_numba.interface import Array


@cuda.jit
def measure_moves(
    centers: Array, earlier: Array, batch: Batch, frame: Frame, moves: Array, gaps: Array
) -> None:
    """A warp a center: how far it has gone in the frame since the last assign.

    It also resets the center's gaps, for the screen to lower.
    """
    center = cuda.grid(1) >> 5
    if center >= len(centers) or not is_running(batch, 0):
        return
    for panel in range(cuda.laneid, gaps.shape[1], 32):
        gaps[center, panel] = UNSEEN
    scale, total = frame_scale(frame, 0), 0.0
    for feature in range(cuda.laneid, centers.shape[1], 32):
        now = centers[center, feature]
        total += ((float64(now) - earlier[center, feature]) * scale) ** 2
        earlier[center, feature] = now
    total = warp_sum(total)
    if cuda.laneid == 0:
        moves[center] = math.sqrt(total)


@device
def widest_gap(radius: Any, length: Any, error: Any, bounds: Bounds) -> Any:
    """The most that a row's next center can score against its last, which is within `radius`."""
    apart = float32(2) * radius + math.sqrt(float32(2) * bounds.slack) + error
    apart += rounding_bound(float32(SAFETY) * (length + apart), bounds)
    drift = score_error(length + apart, length + apart, apart, bounds)  # either may be the row
    gap = float32(SAFETY) * (float32(0.5) * apart * apart + float32(2) * drift)
    # A center that is left out of the screen has a column of huge scores, and so false gaps.
    screened = float32(SAFETY) * length < float32(REACH)
    return gap if screened and gap < math.inf else float32(math.inf)  # and never NaN


@device
def _mark_panels(gaps: Array, label: int, widest: Any, needed: Array) -> None:
    """The warp takes its lanes' labels in turn; rows are sorted by label, so there are few."""
    waiting = uint32(ALL_LANES)
    while waiting:
        center = cuda.shfl_sync(ALL_LANES, label, cuda.ffs(waiting) - 1)
        limit = warp_max(widest if label == center else float32(0))
        waiting = uint32(waiting & cuda.ballot_sync(ALL_LANES, label != center))
        for panel in range(cuda.laneid, gaps.shape[1], 32):
            if not bits_float32(gaps[uint32(center), uint32(panel)]) > limit:
                needed[uint32(panel)] = 1


@cuda.jit
def list_visits(
    batch: Batch, frame: Frame, operands: Operands, of_centers: Operands, tallies: Array,
    labels: Array, radii: Array, moves: Array, drift: float, angular: int,
) -> None:  # fmt: skip
    """A block a tile and a thread a row. `of_centers` are the operands that made the gaps."""
    if not is_running(batch, 0):
        return
    tile, gaps = cuda.blockIdx.x, of_centers.results
    n_panels, (_, first, last) = gaps.shape[1], entry(operands.tiles, tile)
    needed = cuda.shared.array(MOST_SKIPPABLE_PANELS, uint32)
    for panel in range(cuda.threadIdx.x, n_panels, cuda.blockDim.x):
        needed[panel] = 0
    cuda.syncthreads()
    row = uint32(operands.order[min(first + cuda.threadIdx.x, last - 1)])
    label = labels[row]
    length = math.sqrt(float32(2) * of_centers.row_info[label, 0])
    bounds = problem_bounds(frame, tallies, 0, drift, angular)
    widest = widest_gap(radii[row] + moves[label], length, of_centers.row_info[label, 1], bounds)
    _mark_panels(gaps, label, widest, needed)
    cuda.syncthreads()
    if cuda.threadIdx.x < 32:
        count = 0
        for base in range(0, n_panels, 32):
            wanted = base + cuda.laneid < n_panels and needed[base + cuda.laneid] != 0
            end = warp_prefix_sum(int32(wanted))
            if wanted:
                operands.visits[tile, count + end] = base + cuda.laneid
            count += cuda.shfl_sync(ALL_LANES, end, 31)
        if cuda.laneid == 0:
            operands.visits[tile, 0] = max(count, 1)
            if count == 0:  # the tile's rows must still get scores
                operands.visits[tile, 1] = 0
