"""The screen's second pass: for each doubt, a list of the centers that score within its limit.

A panel's hits wait in the row's `tracker` until the next panel is done, because the atomic that
finds their place in the list takes about as long.
"""

import math
from functools import cache
from typing import Any

from numba import float32, int32, uint32

from flashkm_numba.bits import bits_float32, float32_bits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.doubts import Doubts, room_for_candidates
from flashkm_numba.gpu.kernels.pack import center_at
from flashkm_numba.gpu.kernels.screen_jobs import Job, Operands, placing
from flashkm_numba.gpu.tiles import Screen
from flashkm_numba.interface import Array

_BEYOND, _ROOM, _POSITION, _N_BEFORE, _HITS = range(5)  # the columns of the tracker


@cache
def listing_candidates(screen: Screen) -> tuple[Any, Any, Any]:
    """See `screen.sifting`."""
    n_rows, n_scores = screen.thread_rows, screen.n_scores
    n_masks, mask_bits = -(-n_scores // 32), min(n_scores, 32)
    place_in_tile, place_in_job = placing(screen)

    @device
    def begin_rows(operands: Operands, doubts: Doubts, job: Job, tracker: Array) -> None:
        for r in range(n_rows):
            inside = place_in_tile(r) < job.n_rows
            beyond = doubts.queue[place_in_job(job, r), 1] + 1
            tracker[r, _BEYOND] = beyond if inside else float32_bits(float32(-math.inf))
            tracker[r, _ROOM] = room_for_candidates(doubts, int32(operands.tile_rows))
            for i in range(_POSITION, _HITS + n_masks):
                tracker[r, i] = 0

    @device
    def list_hits(operands: Operands, doubts: Doubts, job: Job, r: int, tracker: Array) -> None:
        room, n_found = tracker[r, _ROOM], tracker[r, _N_BEFORE]
        first = uint32(job.tile * int32(operands.tile_rows) + place_in_tile(r)) * uint32(room)
        for mask in range(n_masks):
            hits = uint32(tracker[r, _HITS + mask])
            while hits and n_found < room:
                position = int32(tracker[r, _POSITION] + 32 * mask + cuda.ffs(hits) - 1)
                doubts.candidates[first + uint32(n_found)] = center_at(position)
                hits, n_found = uint32(hits & (hits - 1)), int32(n_found + 1)

    @device
    def find_hits(
        doubts: Doubts, job: Job, panel: int, r: int, scores: Array, tracker: Array
    ) -> None:
        count = int32(0)
        for mask in range(n_masks):
            hits = uint32(0)
            for j in range(mask_bits - 1, -1, -1):  # a sign bit is cheaper to take than to compare
                excess = scores[r, 32 * mask + j] - bits_float32(tracker[r, _BEYOND])
                hits = uint32(uint32(hits << 1) | uint32(float32_bits(excess)) >> 31)
            tracker[r, _HITS + mask], count = hits, int32(count + cuda.popc(hits))
        tracker[r, _POSITION] = int32(panel - job.problem_panel) * n_scores
        if count:
            tracker[r, _N_BEFORE] = cuda.atomic.add(doubts.queue, (place_in_job(job, r), 2), count)

    @device
    def absorb_scores(
        operands: Operands, doubts: Doubts, job: Job, panel: int, scores: Array, tracker: Array
    ) -> None:
        for r in range(n_rows):
            list_hits(operands, doubts, job, r, tracker)
            find_hits(doubts, job, panel, r, scores, tracker)

    @device
    def finish_rows(operands: Operands, doubts: Doubts, job: Job, tracker: Array) -> None:
        for r in range(n_rows):
            list_hits(operands, doubts, job, r, tracker)

    return begin_rows, absorb_scores, finish_rows
