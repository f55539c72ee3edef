"""FlashAssign for a few centers: all of them fit in shared memory, and one launch does it all."""

import math
from typing import Any

from numba import float32, float64, int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import (
    THREADS,
    Batch,
    Storage,
    device,
    entry,
    is_running,
    quad_reader,
    specialized,
    stretch,
)
from flashkm_numba.gpu.kernels.rivals import is_clear, ranked, tie_breaker
from flashkm_numba.gpu.kernels.warp import ALL_LANES, team_sum
from flashkm_numba.gpu.ptx import load4, prefetch, rows_of
from flashkm_numba.gpu.tiles import Few
from flashkm_numba.interface import Array


@specialized
def few_kernel(storage: Storage, center_storage: Storage, plan: Few) -> Any:
    """A block a span, and a team a row, which stays in its registers while the centers go by.

    Distances are direct differences in float32. The whole warp settles a near-tie at once.
    """
    read4, break_ties = quad_reader(storage), tie_breaker(storage, center_storage)
    element, coordinate = (float32 if s.narrow else float64 for s in (storage, center_storage))
    team, n_quads, width = plan.team, plan.n_quads, plan.width
    n_in_flight = min(8, width // 4)  # of the centers' values, for each thread
    blocks = 5 if n_quads == 1 and storage.narrow else 4 if n_quads <= 4 else 3

    @device
    def load_centers(centers: Array, base: int, n_clusters: int, table: Array) -> None:
        """Zeros pad the rows and the centers alike, so the loop over them needs no test."""
        values, first = cuda.local.array(n_in_flight, coordinate), uint32(cuda.threadIdx.x)
        while first < n_clusters * width:
            for i in range(n_in_flight):
                center, feature = divmod(uint32(first + i * cuda.blockDim.x), uint32(width))
                inside = center < n_clusters and feature < centers.shape[1]
                values[i] = centers[uint32(base + center), feature] if inside else coordinate(0)
            for i in range(n_in_flight):
                if first < n_clusters * width:
                    table[first], first = values[i], uint32(first + cuda.blockDim.x)
        cuda.syncthreads()

    @device
    def load_row(points: Array, row: int, values: Array) -> None:
        for i in range(n_quads):
            feature = int32(4 * (i * team + cuda.laneid % team))
            quad = read4(points, row, feature)
            for j in range(4):
                values[i, j] = quad[j] if feature + j < points.shape[1] else element(0)

    @device
    def squared_distance(values: Array, table: Array, center: int) -> Any:
        distance = float32(0)
        for i in range(n_quads):
            quad = load4(table, int32(center * width + 4 * (cuda.laneid % team)) + 4 * i * team)
            for j in range(4):
                gap = float32(values[i, j] - quad[j])
                distance += gap * gap
        return team_sum(distance, team, ALL_LANES)

    @device
    def compare(values: Array, table: Array, n_clusters: int) -> tuple[Any, Any, int]:
        top_two, center = (float32(math.inf), float32(math.inf), int32(0)), int32(0)
        while center < n_clusters:
            top_two = ranked(top_two, squared_distance(values, table, center), center)
            center = int32(center + 1)
        return top_two

    @cuda.jit(launch_bounds=(THREADS, blocks))
    def flash_assign_few(
        points: Array, spans: Array, batch: Batch, centers: Array, labels: Array
    ) -> None:
        problem, first, last = entry(spans, cuda.blockIdx.x)
        if not is_running(batch, problem):
            return
        points = rows_of(points, problem)
        table, values = cuda.shared.array(0, coordinate), cuda.local.array((n_quads, 4), element)
        base, n_clusters = stretch(batch.center_starts, problem)
        load_centers(centers, base, n_clusters, table)
        warp_first = int32(first + (cuda.threadIdx.x & -32) // team)
        while warp_first < last:
            row = int32(warp_first + cuda.laneid // team)
            load_row(points, min(row, int32(last - 1)), values)
            ahead = min(int32(row + 2 * (cuda.blockDim.x // team)), int32(last - 1))
            share = min(cuda.laneid % team * 4 * n_quads, points.shape[1] - 1)
            prefetch(points, (uint32(ahead), uint32(share)))
            best, runner_up, label = compare(values, table, n_clusters)
            writes = row < last and cuda.laneid % team == 0
            unclear = writes and not is_clear(best, runner_up, 4 * n_quads)
            label = break_ties(points, row, centers, base, n_clusters, unclear, label)
            if writes:
                labels[uint32(row)] = label
            warp_first = int32(warp_first + cuda.blockDim.x // team)

    return flash_assign_few
