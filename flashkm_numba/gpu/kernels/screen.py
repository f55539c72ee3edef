"""The steps of FlashAssign on tensor cores that do not depend on the card.

A row's *score* for a center is |x|^2 / 2 + |c|^2 / 2 - x.c of their float16 versions. It starts as
the two norms and the tensor cores add the rest. Four neighboring lanes, a *quad*, share a row:
each holds a quarter of its features (`fragments`) and a quarter of a panel's `scores`.

The same steps make four kinds of pass. `BEST` keeps each row's two best scores, and so does
`BEST_IN_REACH`, which skips panels. `CANDIDATES` goes over the doubts alone, and lists every center
that scores within a row's limit. `GAPS` takes the centers themselves as rows; see `gaps`.
"""

import math
from functools import cache
from typing import Any, NamedTuple

from numba import float32, int32, int64, uint32

from flashkm_numba.bits import bits_float32, float32_bits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import Batch, device, entry, is_running, stretch
from flashkm_numba.gpu.kernels.doubts import (
    N_RECHECKS,
    Doubts,
    find_recheck,
    room_for_candidates,
)
from flashkm_numba.gpu.kernels.gaps import gap_noter
from flashkm_numba.gpu.kernels.pack import center_at
from flashkm_numba.gpu.kernels.top_two import SLOTS, read_top_two, reset_top_two, track_top_two
from flashkm_numba.gpu.kernels.warp import ALL_LANES, team_top_two
from flashkm_numba.gpu.plan import Screen
from flashkm_numba.gpu.ptx import load2, load4, store4
from flashkm_numba.interface import Array

BEST, BEST_IN_REACH, CANDIDATES, GAPS = range(4)
_FIRST_PANEL, _N_PANELS = 3, 4  # the further columns of a `schedule.triangle`

# A thread's notes on each of its rows, in a local array `notes[n_rows, NOTES]` of int32.
ROW, NORM = 0, 1
NOTES = 2

# A pass for candidates has its own uses for each row's `tracker`. A panel's hits wait there until
# the next panel is done, because the atomic that finds their place takes about as long.
_BEYOND, _ROOM, _POSITION, _N_BEFORE, _HITS = range(5)


class Operands(NamedTuple):
    words: Array  # uint32, flat: the rows as pairs of float16
    row_info: Array
    panels: Array  # uint32, flat; see `pack_centers_kernel`
    n_chunks: int  # stages a panel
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


@cache
def scheduling(screen: Screen, kind: int) -> tuple[Any, Any, Any]:
    """`count_jobs`, `find_job` and `visited`: a fixed grid of blocks takes the jobs in turn."""
    tile_rows, collecting, skipping = screen.tile_rows, kind == CANDIDATES, kind == BEST_IN_REACH
    triangular = kind == GAPS

    @device
    def count_parts(doubts: Doubts) -> int:
        """Few rechecks are each split over the centers, so that no block idles."""
        return int32(max(1, uint32(cuda.gridDim.x) // uint32(max(doubts.counts[N_RECHECKS], 1))))

    @device
    def count_jobs(operands: Operands, doubts: Doubts) -> int:
        if collecting:
            return int32(doubts.counts[N_RECHECKS] * count_parts(doubts))
        return int32(len(operands.tiles))

    @device
    def find_job(operands: Operands, doubts: Doubts, batch: Batch, index: int) -> Job:
        if collecting:
            n_parts = uint32(count_parts(doubts))
            tile, part = int32(uint32(index) // n_parts), uint32(index) % n_parts
            problem, first, n_rows = find_recheck(doubts, tile, tile_rows)
            base, n_panels = stretch(batch.panel_starts, problem)
            start = int32(base + uint32(n_panels * part) // n_parts)
            end = int32(base + uint32(n_panels * (part + 1)) // n_parts)
            return Job(tile, first, int32(n_rows), start, end, base)
        problem, first, last = entry(operands.tiles, index)
        base, n_panels = stretch(batch.panel_starts, problem)
        if triangular:
            at = uint32(index)
            base, n_panels = operands.tiles[at, _FIRST_PANEL], operands.tiles[at, _N_PANELS]
        if skipping:
            n_panels = int32(operands.visits[uint32(index), 0])
        end = int32(base + n_panels) if is_running(batch, problem) else base
        origin = int32(0) if triangular else base
        return Job(int32(index), first, int32(last - first), base, end, origin)

    @device
    def visited(operands: Operands, job: Job, panel: int) -> int:
        """The panel that this number in a job's range stands for."""
        if not skipping:
            return int32(panel)
        return int32(operands.visits[uint32(job.tile), uint32(panel + 1)])

    return count_jobs, find_job, visited


@cache
def steps(screen: Screen, kind: int) -> tuple[Any, ...]:
    """The device functions from `find_rows` to `finish_rows`, as the last line lists them."""
    n_rows, n_scores, n_words = screen.thread_rows, screen.n_scores, screen.n_words
    depth, vector, tile_rows = screen.depth, screen.vector, screen.tile_rows
    bias_word, load = screen.width * depth // 2, load4 if vector == 4 else load2
    collecting, skipping, width = kind == CANDIDATES, kind == BEST_IN_REACH, screen.width
    tracking, resident = skipping or kind == BEST, screen.resident
    visited, reordered = scheduling(screen, kind)[2], skipping or kind == GAPS
    note_gaps = gap_noter(screen)
    n_masks, mask_bits = -(-n_scores // 32), min(n_scores, 32)

    @device
    def place_in_tile(r: int) -> int:
        return int32((cuda.threadIdx.x >> 5) * (8 * n_rows) + 8 * r + (cuda.laneid >> 2))

    @device
    def place_in_job(job: Job, r: int) -> int:
        """Past the tile's end a thread repeats the last row, to no effect."""
        return uint32(job.first + min(place_in_tile(r), int32(job.n_rows - 1)))

    @device
    def find_rows(operands: Operands, doubts: Doubts, job: Job, notes: Array) -> None:
        for r in range(n_rows):
            row = place_in_job(job, r)
            if collecting:
                row = uint32(doubts.queue[row, 0])
            elif reordered:
                row = uint32(operands.order[row])
            notes[r, ROW] = row
            notes[r, NORM] = float32_bits(load2(operands.row_info, 2 * int64(row))[0])

    @device
    def begin_rows(doubts: Doubts, job: Job, tracker: Array) -> None:
        for r in range(n_rows):
            if tracking:
                reset_top_two(tracker, r)
            elif collecting:
                inside = place_in_tile(r) < job.n_rows
                beyond = doubts.queue[place_in_job(job, r), 1] + 1
                tracker[r, _BEYOND] = beyond if inside else float32_bits(float32(-math.inf))
                tracker[r, _ROOM] = room_for_candidates(doubts, tile_rows)
                for i in range(_POSITION, _HITS + n_masks):
                    tracker[r, i] = 0

    @device
    def load_fragments(operands: Operands, notes: Array, chunk: int, fragments: Array) -> None:
        for r in range(n_rows):
            row = uint32(notes[r, ROW])
            piece = row if resident else row * uint32(operands.n_chunks) + uint32(chunk)
            first = int64(piece) * (depth // 2) + int32(cuda.laneid & 3) * vector
            for i in range(n_words // vector):
                words = load(operands.words, first + 4 * i * vector)
                for j in range(vector):
                    fragments[r, i * vector + j] = words[j]

    @device
    def start_scores(shared: Array, stage_word: int, notes: Array, scores: Array) -> None:
        for i in range(n_scores // 4):
            biases = load4(shared, int32(stage_word + bias_word + 4 * (cuda.laneid & 3)) + 16 * i)
            for j in range(4):
                for r in range(n_rows):
                    scores[r, 4 * i + j] = bits_float32(biases[j]) + bits_float32(notes[r, NORM])

    @device
    def list_candidates(doubts: Doubts, job: Job, r: int, tracker: Array) -> None:
        """Write down the hits that wait."""
        room, n_found = tracker[r, _ROOM], tracker[r, _N_BEFORE]
        first = uint32(job.tile * tile_rows + place_in_tile(r)) * uint32(room)
        for mask in range(n_masks):
            hits = uint32(tracker[r, _HITS + mask])
            while hits and n_found < room:
                position = int32(tracker[r, _POSITION] + 32 * mask + cuda.ffs(hits) - 1)
                doubts.candidates[first + uint32(n_found)] = center_at(position)
                hits, n_found = uint32(hits & (hits - 1)), int32(n_found + 1)

    @device
    def collect(
        doubts: Doubts, job: Job, panel: int, r: int, scores: Array, tracker: Array
    ) -> None:
        list_candidates(doubts, job, r, tracker)
        count = int32(0)
        for mask in range(n_masks):
            hits = uint32(0)
            for j in range(mask_bits - 1, -1, -1):  # a sign bit is cheaper to take than to compare
                excess = scores[r, 32 * mask + j] - bits_float32(tracker[r, _BEYOND])
                hits = uint32(uint32(hits << 1) | uint32(float32_bits(excess)) >> 31)
            tracker[r, _HITS + mask], count = hits, int32(count + cuda.popc(hits))
        tracker[r, _POSITION] = panel * n_scores
        if count:
            tracker[r, _N_BEFORE] = cuda.atomic.add(doubts.queue, (place_in_job(job, r), 2), count)

    @device
    def absorb_scores(
        operands: Operands, doubts: Doubts, job: Job, panel: int, scores: Array, tracker: Array
    ) -> None:
        panel = int32(panel - job.problem_panel)
        for r in range(n_rows):
            if tracking:
                for pair in range(n_scores // (2 * SLOTS)):
                    group = panel * (n_scores // SLOTS) + 2 * pair
                    track_top_two(tracker, r, scores, 2 * SLOTS * pair, group)
            elif collecting:
                collect(doubts, job, panel, r, scores, tracker)
        if not (tracking or collecting):
            places = place_in_job(job, 0), place_in_job(job, 1)
            note_gaps(operands.results, operands.order, places, panel, scores)

    @device
    def finish_rows(operands: Operands, doubts: Doubts, job: Job, tracker: Array) -> None:
        if collecting:
            for r in range(n_rows):
                list_candidates(doubts, job, r, tracker)
        if not tracking:
            return
        # Every lane of a quad learns every result, and lane r writes that of row r.
        mine, result = cuda.laneid & 3, (int32(0), int32(0), int32(0))
        for r in range(n_rows):
            best, runner_up, position = read_top_two(tracker, r)
            merged = team_top_two(best, runner_up, center_at(position), 4, ALL_LANES)
            result = merged if mine == r else result
        if mine < n_rows and place_in_tile(mine) < job.n_rows:
            row = uint32(job.first + place_in_tile(mine))
            place = result[2]
            if skipping:
                row = uint32(operands.order[row])
                panel, within = divmod(uint32(place), uint32(width))
                place = int32(visited(operands, job, int32(panel)) * width + within)
            store4(operands.results, 4 * int64(row), (result[0], result[1], place, place))

    return find_rows, begin_rows, load_fragments, start_scores, absorb_scores, finish_rows
