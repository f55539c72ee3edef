"""Trying k-means++ candidates on dense rows.

Most rows are nearer to an earlier center than to any candidate. The int16 screen proves that for
nearly all of them, and only the rest are measured in float64.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.cpu import bounds, simd
from flashkm_numba.cpu.codebook import N_SAMPLES, Codebook, CodebookKeeper, find_limits
from flashkm_numba.cpu.distances import compare_strip
from flashkm_numba.cpu.jit import kernel, routine
from flashkm_numba.cpu.packing import BLUR, NORM, SPAN, SQUARE, TILE, Store, Tiles, first_bits
from flashkm_numba.cpu.plus_plus import Seeding, close_run, new_trial, offer, open_run
from flashkm_numba.cpu.rows import STRIP, Rows, describe, load_strip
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
    limits = find_limits(center_facts)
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
    first_tiles: Any,
    scratch: Scratch,
    bench: Bench,
    trial: Any,
    members: Any,
) -> None:
    for p in range(len(pieces)):
        problem, start, stop = pieces[p, PROBLEM], pieces[p, START], pieces[p, STOP]
        base, winner = book.starts[problem], seeding.winners[problem]
        n_tried = 1 if commit else seeding.counts[problem]
        for t in range(n_tried):
            scratch.listed[t] = winner if commit else t
        center_words, center_facts = book.words[base:], book.facts[base : base + n_tried]
        for first in range(start, stop, SEED_RUN):
            count, n_members = min(SEED_RUN, stop - first), 0
            for place in range(first, first + count, TILE):
                wanted = first_bits(stop - place)
                if commit:
                    closer = simd.load_first(seeding.closer, place, TILE, stop - place)
                    wanted = simd.bit_set((closer >> winner) & 1 == 1)
                elif len(first_tiles):
                    tile = first_tiles[pieces[p, NUMBER]] + (place - start) // TILE
                    wanted &= _within_reach(
                        tiles.words[tile],
                        tiles.facts[tile],
                        center_words,
                        center_facts,
                        book.frames[problem, -1],
                        seeding.nearest[place:stop],
                        scratch,
                    )
                while wanted:
                    members[n_members] = place - first + simd.lowest_bit(wanted)
                    wanted &= wanted - 1
                    n_members += 1

            open_run(seeding, first, count, n_tried, trial)
            for m in range(0, n_members, STRIP):
                n_rows = min(STRIP, n_members - m)
                for lane in range(n_rows):
                    bench.indices[lane] = seeding.sample[first + members[m + lane]]
                load_strip(rows, bench.indices, 0, n_rows, scratch.strip)
                exact = book.exact[base:]
                compare_strip(scratch.strip, exact, scratch.listed, n_tried, False, bench.sums)
                for t in range(n_tried):
                    for lane in range(n_rows):
                        offer(
                            seeding, first, members[m + lane], t, bench.sums[t, lane], commit, trial
                        )
            close_run(seeding, problem, first, count, n_tried, commit, trial)


class DenseTrials:
    """A `plus_plus.Trials` for dense rows. It screens only if it may keep a rounded copy of them."""

    def __init__(self, points: NDArray[Any], seeding: Seeding, screens: bool) -> None:
        self._points, self._rows, self._seeding = points, describe(points), seeding
        n_problems, most = seeding.candidates.shape
        width, n_features = max(most, N_SAMPLES), points.shape[1]
        self._keeper = CodebookKeeper(np.arange(n_problems + 1) * width, n_features, angular=False)
        self._tables = PerWorker(lambda: (new_trial(seeding), np.empty(SEED_RUN, np.int64)))
        # Candidates favor outliers, so evenly spaced rows stand in for them to set the frames.
        places = np.diff(seeding.starts)[:, None] * np.arange(1, 2 * width, 2) // (2 * width)
        self._centers = np.array(points[seeding.sample[seeding.starts[:-1, None] + places]])
        self._keeper.update(self._centers.reshape(-1, n_features))
        self._store = Store(cut(seeding.starts) if screens else None, n_features)
        self._store.fill(self._rows, seeding.sample, self._keeper.book.frames, False)

    def prepare(self, active: NDArray[np.bool_]) -> None:
        candidates = self._seeding.candidates
        self._centers[active, : candidates.shape[1]] = self._points[candidates[active]]
        self._keeper.update(self._centers.reshape(-1, self._rows.n_features), active)

    def run(self, pieces: Indices, commit: bool) -> None:
        keeper, store = self._keeper, self._store
        shared = self._seeding, commit, self._rows, keeper.book, store.tiles, store.first_tiles

        def work(some: Indices, worker: int) -> None:
            _try_pieces(some, *shared, *keeper.scratch[worker][:2], *self._tables[worker])

        per_feature = 0.02 if commit else 0.25 if len(store.first_tiles) else 2
        share(pieces, count_rows(pieces) * (4 + per_feature * self._rows.n_features), work)
