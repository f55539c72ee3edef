"""The screen's first pass: each row's two best scores, and the place of the best."""

from functools import cache
from typing import Any

from numba import int32, int64, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.doubts import Doubts
from flashkm_numba.gpu.kernels.pack import center_at
from flashkm_numba.gpu.kernels.screen_jobs import Job, Operands, listed_panel, placing
from flashkm_numba.gpu.kernels.top_two import SLOTS, read_top_two, reset_top_two, track_top_two
from flashkm_numba.gpu.kernels.warp import ALL_LANES, team_top_two
from flashkm_numba.gpu.ptx import store4
from flashkm_numba.gpu.tiles import Screen
from flashkm_numba.interface import Array


@cache
def keeping_best(screen: Screen, skipping: bool) -> tuple[Any, Any, Any]:
    """See `screen.sifting`."""
    n_rows, n_scores, width = screen.thread_rows, screen.n_scores, screen.width
    place_in_tile, _ = placing(screen)

    @device
    def begin_rows(operands: Operands, doubts: Doubts, job: Job, tracker: Array) -> None:
        for r in range(n_rows):
            reset_top_two(tracker, r)

    @device
    def absorb_scores(
        operands: Operands, doubts: Doubts, job: Job, panel: int, scores: Array, tracker: Array
    ) -> None:
        first_group = int32(panel - job.problem_panel) * (n_scores // SLOTS)
        for r in range(n_rows):
            for pair in range(n_scores // (2 * SLOTS)):
                track_top_two(tracker, r, scores, 2 * SLOTS * pair, first_group + 2 * pair)

    @device
    def finish_rows(operands: Operands, doubts: Doubts, job: Job, tracker: Array) -> None:
        """Every lane of a quad learns every result, and lane r writes that of row r."""
        mine, result = cuda.laneid & 3, (int32(0), int32(0), int32(0))
        for r in range(n_rows):
            best, runner_up, position = read_top_two(tracker, r)
            merged = team_top_two(best, runner_up, center_at(position), 4, ALL_LANES)
            result = merged if mine == r else result
        if mine < n_rows and place_in_tile(mine) < job.n_rows:
            row, place = uint32(job.first + place_in_tile(mine)), result[2]
            if skipping:
                row = uint32(operands.order[row])
                panel, within = divmod(uint32(place), uint32(width))
                place = int32(listed_panel(operands, job, int32(panel)) * width + within)
            store4(operands.results, 4 * int64(row), (result[0], result[1], place, place))

    return begin_rows, absorb_scores, finish_rows
