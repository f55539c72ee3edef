"""The table of gaps: the least score between each center and each panel, from a triangle.

The screen takes the centers as rows too, in the order of their places, so a warp's rows are all of
one panel. It scores them only against that panel and later ones. The least along a row is then the
gap from that row's center to the later panel, and the least down a column is the gap from that
column's center back to the warp's panel.
"""

from functools import cache
from typing import Any

from numba import int32, uint32

from flashkm_numba.bits import float32_bits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.doubts import Doubts
from flashkm_numba.gpu.kernels.pack import center_at
from flashkm_numba.gpu.kernels.screen_jobs import Job, Operands, placing
from flashkm_numba.gpu.kernels.warp import ALL_LANES, team_top_two
from flashkm_numba.gpu.tiles import Screen
from flashkm_numba.interface import Array

UNSEEN = 2**31 - 1  # a gap before any score has lowered it


@device
def _do_nothing(operands: Operands, doubts: Doubts, job: Job, tracker: Array) -> None:
    """Gaps go straight to the table."""


@cache
def noting_gaps(screen: Screen) -> tuple[Any, Any, Any]:
    """See `screen.sifting`. Each thread has two rows.

    A panel's width is a multiple of a warp's 16 rows, and only the last panel ends in padding.
    """
    n_scores, width = screen.n_scores, screen.width
    _, place_in_job = placing(screen)

    @device
    def note_row(gaps: Array, label: int, panel: int, r: int, scores: Array) -> None:
        least = float32_bits(scores[r, 0])
        for j in range(1, n_scores):
            least = min(least, float32_bits(scores[r, j]))
        least = team_top_two(least, least, int32(0), 4, ALL_LANES)[0]
        if cuda.laneid & 3 == 0:
            cuda.atomic.min(gaps, (uint32(label), uint32(panel)), least)

    @device
    def note_columns(gaps: Array, labels: Array, own: int, panel: int, scores: Array) -> None:
        """Eight lanes share each column. In three trades, each gives away half of what it has."""
        least = cuda.local.array(n_scores, int32)
        for j in range(n_scores):
            least[j] = min(float32_bits(scores[0, j]), float32_bits(scores[1, j]))
        for level in range(3):
            hop, half = 16 >> level, n_scores >> (level + 1)
            for j in range(n_scores // 2):
                if j < half:
                    low, high = least[j], least[half + j]
                    kept, given = (high, low) if cuda.laneid & hop else (low, high)
                    least[j] = min(kept, cuda.shfl_xor_sync(ALL_LANES, given, hop))
        for j in range(n_scores // 8):
            position = int32(panel * n_scores + (cuda.laneid >> 2) * (n_scores // 8) + j)
            label = labels[uint32(center_at(position))]
            if label >= 0:
                cuda.atomic.min(gaps, (uint32(label), uint32(own)), least[j])

    @device
    def absorb_scores(
        operands: Operands, doubts: Doubts, job: Job, panel: int, scores: Array, tracker: Array
    ) -> None:
        gaps, labels = operands.results, operands.order
        own = int32(place_in_job(job, 0) // uint32(width))
        for r in range(2):
            note_row(gaps, labels[place_in_job(job, r)], panel, r, scores)
        if panel > own:
            note_columns(gaps, labels, own, panel, scores)

    return _do_nothing, absorb_scores, _do_nothing
