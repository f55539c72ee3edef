"""FlashAssign for a few centers: all of them fit in shared memory, and one launch does it all."""

import math
from typing import Any

from numba import float32, float64, int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.cells import Cells, find_cell, read_box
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
from flashkm_numba.gpu.kernels.rivals import NO_LABEL, exact_challenger, is_clear
from flashkm_numba.gpu.kernels.warp import ALL_LANES, team_sum, warp_argmin
from flashkm_numba.gpu.plan import Few
from flashkm_numba.gpu.ptx import load4, prefetch, rows_of
from flashkm_numba.interface import Array


@specialized
def few_kernel(storage: Storage, center_storage: Storage, plan: Few) -> Any:
    """A block a span, and a team a row, which stays in its registers while the centers go by.

    Distances are direct differences in float32. The whole warp settles a near-tie at once.
    The lists of `cells`, which only a plan with axes reads, come as pairs of labels in uint32.
    """
    read4, challenge_exactly = quad_reader(storage), exact_challenger(storage, center_storage)
    element, coordinate = (float32 if s.narrow else float64 for s in (storage, center_storage))
    team, n_quads, width = plan.team, plan.n_quads, plan.width
    mapped, n_axes = plan.n_axes > 0, max(plan.n_axes, 1)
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
    def challenge(
        values: Array, table: Array, center: int, best: Any, runner_up: Any, label: int
    ) -> tuple[Any, Any, int]:
        distance = float32(0)
        for i in range(n_quads):
            quad = load4(table, int32(center * width + 4 * (cuda.laneid % team)) + 4 * i * team)
            for j in range(n_axes if mapped else 4):
                gap = float32(values[i, j] - quad[j])
                distance += gap * gap
        distance = min(team_sum(distance, team, ALL_LANES), float32(3.4e38))
        runner_up = min(runner_up, max(best, distance))
        return min(best, distance), runner_up, center if distance < best else label

    @device
    def compare(
        values: Array, table: Array, n_clusters: int, lists: Array, cell: int
    ) -> tuple[Any, Any, int]:
        """With the centers on the cell's list, or with all if there is none."""
        best, runner_up, label, center = float32(math.inf), float32(math.inf), int32(0), int32(0)
        word = int32(0)
        while mapped and cell >= 0:
            a, b, c, d = load4(lists, (cell, word))
            for _ in range(8):  # the labels leave the four words at the low end
                if a & 0xFFFF == 0:
                    cell = int32(-1)
                    break
                best, runner_up, label = challenge(
                    values, table, int32((a & 0xFFFF) - 1), best, runner_up, label
                )
                a, b, c = (
                    uint32(a >> 16 | b << 16),
                    uint32(b >> 16 | c << 16),
                    uint32(c >> 16 | d << 16),
                )
                d, center = uint32(d >> 16), n_clusters
            word = int32(word + 4)
        while center < n_clusters:
            best, runner_up, label = challenge(values, table, center, best, runner_up, label)
            center = int32(center + 1)
        return best, runner_up, label

    @device
    def nearest_exactly(points: Array, row: int, centers: Array, base: int, end: int) -> int:
        least, winner, center = math.inf, int32(NO_LABEL), int32(base + cuda.laneid)
        while center < end:
            least, winner = challenge_exactly(points, row, centers, center, 0, least, winner)
            center = int32(center + 32)
        return int32(warp_argmin(least, winner)[1] - base)

    @cuda.jit(launch_bounds=(THREADS, blocks))
    def flash_assign_few(
        points: Array, spans: Array, batch: Batch, centers: Array, labels: Array, cells: Cells
    ) -> None:
        problem, first, last = entry(spans, cuda.blockIdx.x)
        if not is_running(batch, problem):
            return
        points = rows_of(points, problem)
        table, values = cuda.shared.array(0, coordinate), cuda.local.array((n_quads, 4), element)
        base, n_clusters = stretch(batch.center_starts, problem)
        corner, density = cuda.local.array(n_axes, element), cuda.local.array(n_axes, float32)
        if mapped:
            read_box(cells, problem, corner, density)
        load_centers(centers, base, n_clusters, table)
        warp_first = int32(first + (cuda.threadIdx.x & -32) // team)
        while warp_first < last:
            row = int32(warp_first + cuda.laneid // team)
            load_row(points, min(row, int32(last - 1)), values)
            ahead = min(int32(row + 2 * (cuda.blockDim.x // team)), int32(last - 1))
            share = min(cuda.laneid % team * 4 * n_quads, points.shape[1] - 1)
            prefetch(points, (uint32(ahead), uint32(share)))
            cell = find_cell(cells, problem, corner, density, values[0]) if mapped else int32(-1)
            best, runner_up, label = compare(values, table, n_clusters, cells.lists, cell)
            writes = row < last and cuda.laneid % team == 0
            unclear = writes and not is_clear(best, runner_up, 4 * n_quads)
            waiting = uint32(cuda.ballot_sync(ALL_LANES, unclear))
            while waiting:
                lane = cuda.ffs(waiting) - 1
                its_row = int32(warp_first + lane // team)
                winner = nearest_exactly(points, its_row, centers, base, base + n_clusters)
                label = winner if lane == cuda.laneid else label
                waiting = uint32(waiting & (waiting - 1))
            if writes:
                labels[uint32(row)] = label
            warp_first = int32(warp_first + cuda.blockDim.x // team)

    return flash_assign_few
