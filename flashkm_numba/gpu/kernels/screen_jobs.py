"""What a screen works on, and how a fixed grid of blocks shares that out.

There are four kinds of pass. `BEST` keeps each row's two best scores, and so does `BEST_IN_REACH`,
which skips panels. `CANDIDATES` goes over the doubts alone, and `GAPS` over the centers themselves.
"""

from functools import cache
from typing import Any, NamedTuple

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import Batch, device, entry, is_running, stretch
from flashkm_numba.gpu.kernels.doubts import N_RECHECKS, Doubts, find_recheck
from flashkm_numba.gpu.tiles import Screen
from flashkm_numba.interface import Array

BEST, BEST_IN_REACH, CANDIDATES, GAPS = range(4)
_FIRST_PANEL, _N_PANELS = 3, 4  # the further columns of a `schedule.triangle`


class Operands(NamedTuple):
    words: Array  # uint32, flat: the rows as pairs of float16
    row_info: Array
    panels: Array  # uint32, flat; see `pack_centers_kernel`
    n_chunks: int  # stages a panel
    tile_rows: int
    tiles: Array  # the schedule, unless the pass is over the doubts
    results: Array  # int32; BEST: [n_rows, 4], two scores' bits and a place; GAPS: [n_rows, panels]
    order: Array  # int32; BEST_IN_REACH: the rows, sorted by cluster; GAPS: each place's label
    visits: Array  # int16; BEST_IN_REACH: [n_tiles, 1 + panels], a tile's count and its panels


class Job(NamedTuple):
    """A tile of rows against a range of panels. A finished problem gets an empty range."""

    tile: int
    first: int  # the first row, or the first place in the queue of doubts
    n_rows: int
    first_panel: int
    end_panel: int
    problem_panel: int  # the problem's first panel, from which its labels count


@device
def _count_tiles(operands: Operands, doubts: Doubts) -> int:
    return int32(len(operands.tiles))


@device
def _find_tile(operands: Operands, doubts: Doubts, batch: Batch, index: int) -> Job:
    problem, first, last = entry(operands.tiles, index)
    base, n_panels = stretch(batch.panel_starts, problem)
    end = int32(base + n_panels) if is_running(batch, problem) & (first < last) else base
    return Job(int32(index), first, int32(last - first), base, end, base)


@device
def _find_skipping_tile(operands: Operands, doubts: Doubts, batch: Batch, index: int) -> Job:
    """There is one problem. The range counts along the tile's list of visits."""
    problem, first, last = entry(operands.tiles, index)
    end = int32(operands.visits[uint32(index), 0]) if is_running(batch, problem) else int32(0)
    return Job(int32(index), first, int32(last - first), int32(0), int32(end), int32(0))


@device
def _find_part_of_triangle(operands: Operands, doubts: Doubts, batch: Batch, index: int) -> Job:
    problem, first, last = entry(operands.tiles, index)
    start, count = (
        operands.tiles[uint32(index), _FIRST_PANEL],
        operands.tiles[uint32(index), _N_PANELS],
    )
    end = int32(start + count) if is_running(batch, problem) else start
    return Job(int32(index), first, int32(last - first), start, end, int32(0))


@device
def _count_parts(doubts: Doubts) -> int:
    """Few rechecks are each split over the centers, so that no block idles."""
    return int32(max(1, uint32(cuda.gridDim.x) // uint32(max(doubts.counts[N_RECHECKS], 1))))


@device
def _count_parts_of_rechecks(operands: Operands, doubts: Doubts) -> int:
    return int32(doubts.counts[N_RECHECKS] * _count_parts(doubts))


@device
def _find_part_of_recheck(operands: Operands, doubts: Doubts, batch: Batch, index: int) -> Job:
    n_parts = uint32(_count_parts(doubts))
    tile, part = int32(uint32(index) // n_parts), uint32(index) % n_parts
    problem, first, n_rows = find_recheck(doubts, tile, int32(operands.tile_rows))
    base, n_panels = stretch(batch.panel_starts, problem)
    start = int32(base + uint32(n_panels * part) // n_parts)
    end = int32(base + uint32(n_panels * (part + 1)) // n_parts)
    return Job(tile, first, int32(n_rows), start, end, base)


@device
def _same_panel(operands: Operands, job: Job, panel: int) -> int:
    return int32(panel)


@device
def listed_panel(operands: Operands, job: Job, panel: int) -> int:
    return int32(operands.visits[uint32(job.tile), uint32(panel + 1)])


# `count_jobs`, `find_job`, and `visited`: the panel that a number in a job's range stands for.
SCHEDULING = {
    BEST: (_count_tiles, _find_tile, _same_panel),
    BEST_IN_REACH: (_count_tiles, _find_skipping_tile, listed_panel),
    CANDIDATES: (_count_parts_of_rechecks, _find_part_of_recheck, _same_panel),
    GAPS: (_count_tiles, _find_part_of_triangle, _same_panel),
}


@cache
def placing(screen: Screen) -> tuple[Any, Any]:
    """`place_in_tile` and `place_in_job`, of a thread's row r."""
    warp_rows = 8 * screen.thread_rows

    @device
    def place_in_tile(r: int) -> int:
        return int32((cuda.threadIdx.x >> 5) * warp_rows + 8 * r + (cuda.laneid >> 2))

    @device
    def place_in_job(job: Job, r: int) -> int:
        """Past the tile's end a thread repeats the last row, to no effect."""
        return uint32(job.first + min(place_in_tile(r), int32(job.n_rows - 1)))

    return place_in_tile, place_in_job
