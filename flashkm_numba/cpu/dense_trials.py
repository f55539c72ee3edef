"""Trying k-means++ candidates on dense rows.

Most rows are nearer to an earlier center than to any candidate. The int16 screen proves that for
nearly all of them, and only the rest are measured in float64.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.cpu import bounds, simd
from flashkm_numba.cpu.codebook import Codebook, CodebookKeeper, to_limits, worst_facts
from flashkm_numba.cpu.distances import compare_strip
from flashkm_numba.cpu.jit import kernel, routine
from flashkm_numba.cpu.packing import (
    BLUR,
    NORM,
    SPAN,
    SQUARE,
    TILE,
    Tiles,
    first_bits,
    locate_tile,
    new_tiles,
    pack_tile,
)
from flashkm_numba.cpu.plus_plus import Seeding, close_run, new_trial, offer, open_run
from flashkm_numba.cpu.rows import STRIP, Rows, describe, load_strip, pick, prefetch_row
from flashkm_numba.cpu.screen import Bench, Scratch, score_tile
from flashkm_numba.cpu.threads import (
    NUMBER,
    PROBLEM,
    START,
    STOP,
    PerWorker,
    count_rows,
    cut,
    share,
)
from flashkm_numba.interface import Indices
from flashkm_numba.rules import SEED_RUN

_FEWEST_STAND_INS = 9


@routine
def _within_reach(
    words: Any,
    facts: Any,
    center_words: Any,
    center_facts: Any,
    scale: float,
    nearest: Any,
    scratch: Scratch,
) -> int:
    """A bit for each row of a tile that some candidate may be nearer to than `nearest`."""
    count, scores, wanted = len(center_facts), scratch.scores, 0
    score_tile(words, facts, center_words, center_facts, scratch.listed, 0, count, scores)
    limits = to_limits(worst_facts(center_facts))
    for lane in range(0, TILE, SPAN):
        best = simd.load(scores, (0, lane), SPAN)
        for t in range(1, count):
            best = min(best, simd.load(scores, (t, lane), SPAN))
        norm, blur = simd.load(facts, (NORM, lane), SPAN), simd.load(facts, (BLUR, lane), SPAN)
        least = bounds.least_distance(
            best, norm, simd.load(facts, (SQUARE, lane), SPAN), blur, limits
        )
        present = simd.load_first(nearest, lane, SPAN, len(nearest) - lane) * (scale * scale)
        safe = simd.convert(present, np.float32) + limits.haze < least * least
        wanted |= (simd.bit_set(safe) ^ first_bits(SPAN)) << lane
    return wanted


@kernel
def _try_pieces(
    pieces: Any,
    seeding: Seeding,
    commit: bool,
    rows: Rows,
    book: Codebook,
    tiles: Tiles,
    scratch: Scratch,
    bench: Bench,
    room: Any,
    trial: Any,
    members: Any,
) -> None:
    # Whole tiles of short rows are cheaper to measure than many rows picked out of them.
    most_scattered = TILE * (rows.n_features + 6) // (rows.n_features + 30)
    for p in range(len(pieces)):
        problem, start, stop = pieces[p, PROBLEM], pieces[p, START], pieces[p, STOP]
        base, winner = book.starts[problem], seeding.winners[problem]
        n_tried = 1 if commit else seeding.counts[problem]
        for t in range(n_tried):
            scratch.listed[t] = winner if commit else t
        center_words, center_facts = book.words[base:], book.facts[base : base + n_tried]
        frame, centers, strip = book.frames[problem], book.exact[base:], room[0]
        for first in range(start, stop, SEED_RUN):
            count, n_members = min(SEED_RUN, stop - first), 0
            for place in range(first, first + count, TILE):
                wanted = first_bits(stop - place)
                if commit:
                    closer = simd.load_first(seeding.closer, place, TILE, stop - place)
                    wanted = simd.bit_set((closer >> winner) & 1 == 1)
                elif len(tiles.firsts):
                    words, facts, is_new = locate_tile(tiles, pieces[p, NUMBER], place - start)
                    if is_new:
                        n_rows = min(TILE, stop - place)
                        pack_tile(
                            rows, seeding.sample[place:], n_rows, frame, False, room, words, facts
                        )
                    nearest = seeding.nearest[place:stop]
                    wanted &= _within_reach(
                        words, facts, center_words, center_facts, frame[-1], nearest, scratch
                    )
                if not commit and simd.count_bits(wanted) > most_scattered and stop - place >= TILE:
                    simd.store(members, n_members, simd.ramp(TILE) + (place - first))
                    n_members += TILE
                else:
                    n_members = simd.list_bits(wanted, place - first, members, n_members)

            for m in range(n_members if rows.n_features > STRIP and 2 * n_members < count else 0):
                prefetch_row(rows, seeding.sample[first + members[m]])
            open_run(seeding, first, count, n_tried, trial)
            for m in range(0, n_members, STRIP):
                n_rows = min(STRIP, n_members - m)
                for lane in range(n_rows):
                    bench.indices[lane] = seeding.sample[first + members[m + lane]]
                load_strip(rows, pick(bench.indices, 0, n_rows), strip)
                compare_strip(strip, centers, scratch.listed, n_tried, False, bench.sums)
                offer(seeding, first, members[m:], n_rows, bench.sums, n_tried, commit, trial)
            close_run(seeding, problem, first, count, n_tried, commit, trial)


class DenseTrials:
    """A `plus_plus.Trials` for dense rows. To screen, it keeps a rounded copy of them."""

    def __init__(self, points: NDArray[Any], seeding: Seeding, screens: bool) -> None:
        self._points, self._rows, self._seeding = points, describe(points), seeding
        (n_problems, most), n_features = seeding.candidates.shape, points.shape[1]
        # Candidates favor outliers, so evenly spaced rows stand in for them to set the frames.
        width = max(most, _FEWEST_STAND_INS)
        places = np.diff(seeding.starts)[:, None] * np.arange(1, 2 * width, 2) // (2 * width)
        centers = np.ascontiguousarray(points[seeding.sample[seeding.starts[:-1, None] + places]])
        self._candidates, starts = centers[:, :most], np.arange(n_problems + 1) * width
        self._keeper = CodebookKeeper(centers.reshape(-1, n_features), starts, angular=False)
        self._tiles = new_tiles(n_features, cut(seeding.starts) if screens else None)
        self._tables = PerWorker(lambda: (new_trial(seeding), np.empty(SEED_RUN, np.int64)))

    def prepare(self, active: NDArray[np.bool_] | None) -> None:
        which = slice(None) if active is None else active
        self._candidates[which] = self._points[self._seeding.candidates[which]]
        self._keeper.update(active)

    def run(self, pieces: Indices, commit: bool) -> None:
        common = self._seeding, commit, self._rows, self._keeper.book, self._tiles

        def work(some: Indices, worker: int) -> None:
            _try_pieces(some, *common, *self._keeper.desks[worker][:3], *self._tables[worker])

        per_feature = 0.05 if commit else 0.25 if len(self._tiles.firsts) else 1.5
        share(pieces, count_rows(pieces) * (4 + per_feature * self._rows.n_features), work)
