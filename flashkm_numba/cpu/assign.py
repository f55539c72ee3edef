"""Labeling dense rows, a tile at a time: list the centers, screen, certify, settle."""

from typing import Any

import numpy as np

from flashkm_numba.cpu import resting, simd
from flashkm_numba.cpu.codebook import (
    FACT_LANES,
    MOVED,
    RESTING,
    STOPPED,
    Codebook,
    to_limits,
    worst_facts,
)
from flashkm_numba.cpu.distances import nearest_in_strip
from flashkm_numba.cpu.gaps import Gaps
from flashkm_numba.cpu.jit import inline, kernel
from flashkm_numba.cpu.packing import TILE, Tiles, first_bits, locate_tile, pack_tile
from flashkm_numba.cpu.resting import Floors
from flashkm_numba.cpu.rows import STRIP, Rows, consecutive, load_strip
from flashkm_numba.cpu.screen import Desk, certify_tile, score_tile
from flashkm_numba.cpu.settle import settle_tile
from flashkm_numba.cpu.shortlist import Layout, list_anchors, list_rivals
from flashkm_numba.cpu.sums import Changes, note_change
from flashkm_numba.cpu.threads import NUMBER, PROBLEM, START, STOP

_MOST_MOVING = 0.75  # of the centers; with more, floors save less than they cost


@inline
def _relabel(
    lanes: int, members: Any, before: Any, winners: Any, labels: Any, changes: Changes, place: int
) -> int:
    """Give these rows of a tile their winners, and list changes from `place` on. Return the end."""
    old, new = simd.load_first(before, 0, TILE, len(before)), simd.load(winners, 0, TILE)
    lanes &= ~simd.bit_set(old == new)
    while lanes:
        lane = simd.lowest_bit(lanes)
        lanes &= lanes - 1
        note_change(changes, place, members[lane], before[lane], winners[lane])
        labels[members[lane]] = before[lane] = winners[lane]
        place += 1
    return place


@kernel
def assign_by_screen(
    pieces: Any,
    rows: Rows,
    labels: Any,
    angular: bool,
    book: Codebook,
    gaps: Gaps,
    layout: Layout,
    floors: Floors,
    tiles: Tiles,
    changes: Changes,
    desk: Desk,
) -> None:
    """Label the rows of these pieces, and list the changes.

    Sorted rows skip centers by `shortlist`, and unsorted ones by `resting`.
    """
    scratch, bench, room, spare = desk
    listed, scores, is_sorted = scratch.listed, scratch.scores, len(layout.order) > 0
    for p in range(len(pieces)):
        problem, start, stop = pieces[p, PROBLEM], pieces[p, START], pieces[p, STOP]
        piece, first, last = pieces[p, NUMBER], book.starts[problem], book.starts[problem + 1]
        center_words, center_facts = book.words[first:last], book.facts[first:last]
        centers, motion, frame = (
            book.exact[first:last],
            book.motion[first:last],
            book.frames[problem],
        )

        n_moved = resting.list_by_motion(motion, MOVED, listed, 0)
        n_awake = resting.list_by_motion(motion, STOPPED, listed, n_moved)
        n_clusters = resting.list_by_motion(motion, RESTING, listed, n_awake)
        worst, own_gaps = worst_facts(center_facts), gaps.table[:0]
        keeps_floors = uses_floors = False
        if is_sorted and layout.labels[start] >= 0:
            own_gaps = gaps.table[gaps.starts[problem] : gaps.starts[problem + 1]]
        elif len(floors.scores):
            keeps_floors = 0 < n_moved <= _MOST_MOVING * n_clusters
            uses_floors = floors.are_current[piece] and n_awake <= _MOST_MOVING * n_clusters
            if uses_floors:
                worst = max(worst, simd.load(floors.worst, (piece, 0), FACT_LANES))
            simd.store(floors.worst, (piece, 0), worst)
            floors.are_current[piece] = keeps_floors
        limits = to_limits(worst)

        # The piece's own tiles come first, and then tiles of the rows that those have deferred.
        slot, place, n_deferred, n_scores = start if n_moved else stop, start, 0, 0
        while slot < stop or n_deferred:
            is_own = slot < stop
            if is_own:
                n_rows = min(TILE, stop - slot)
                words, facts, is_new = locate_tile(tiles, piece, slot - start)
                simd.store(bench.members, 0, simd.ramp(TILE) + slot)
                members = layout.order[slot:] if is_sorted else bench.members
                before = (layout.labels if is_sorted else labels)[slot : slot + n_rows]
            else:
                n_rows = min(TILE, n_deferred)
                n_deferred -= n_rows
                words, facts, is_new = spare.words[0], spare.facts[0], True
                members, before = bench.deferred[n_deferred:], bench.before[:n_rows]
                for lane in range(n_rows):
                    before[lane] = labels[members[lane]]
            if is_new:
                pack_tile(rows, members, n_rows, frame, angular, room, words, facts)

            n_scored, undecided, decidable = 0, 0, first_bits(n_rows)
            n_listed = n_awake if uses_floors and is_own else n_clusters
            if len(own_gaps):
                n_listed = list_anchors(before, scratch)
            while n_scored < n_listed:
                score_tile(
                    words, facts, center_words, center_facts, listed, n_scored, n_listed, scores
                )
                undecided = certify_tile(facts, n_listed, limits, scratch)
                only_anchors, n_scored = len(own_gaps) and not n_scored, n_listed
                if only_anchors:
                    n_listed = list_rivals(n_listed, n_rows, own_gaps, motion, scratch)
            n_scores += n_listed * n_rows

            if keeps_floors:
                floor = resting.lowest_scores(scores, n_moved, n_listed)
                if not is_own:
                    simd.store(scratch.widest, 0, floor)
                    for lane in range(n_rows):
                        floors.scores[members[lane]] = scratch.widest[lane]
                else:
                    own = floors.scores[slot : slot + n_rows]
                    if uses_floors:
                        decidable, close = resting.consult_floors(
                            own, before, motion, facts, limits, scratch
                        )
                        n_deferred = simd.list_bits(close, slot, bench.deferred, n_deferred)
                        floor = min(floor, simd.load_first(own, 0, TILE, n_rows))
                    simd.store_first(own, 0, floor, n_rows)

            if undecided := undecided & decidable:
                settle_tile(
                    undecided, members, rows, centers, angular, facts, center_facts,
                    n_listed, limits, scratch, bench, room[0],
                )  # fmt: skip
            if is_own and len(layout.radii):
                simd.store_first(layout.radii, slot, simd.load(scratch.radii, 0, TILE), n_rows)
            if len(changes.rows) or len(tiles.firsts):
                place = _relabel(
                    decidable, members, before, scratch.winners, labels, changes, place
                )
            else:  # nobody asks what has changed, and the rows are in order
                simd.store_first(before, 0, simd.load(scratch.winners, 0, TILE), n_rows)
            slot += n_rows
        changes.counts[piece] = place - start
        if len(layout.radii):
            layout.n_scores[piece] = n_scores


@kernel
def assign_directly(
    pieces: Any,
    rows: Rows,
    labels: Any,
    angular: bool,
    centers: Any,
    starts: Any,
    changes: Changes,
    scratch: Any,
) -> None:
    """The same without a screen, for when rounding would cost more than it saves."""
    strip, every_label, sums = scratch
    for p in range(len(pieces)):
        problem, start, stop = pieces[p, PROBLEM], pieces[p, START], pieces[p, STOP]
        own, n_changed = centers[starts[problem] : starts[problem + 1]], 0
        for first in range(start, stop, STRIP):
            count, winners = min(STRIP, stop - first), simd.fill(0, np.int32, STRIP)
            if len(own) > 1:
                load_strip(rows, consecutive(first, count), strip)
                winners = nearest_in_strip(strip, own, every_label, len(own), angular, sums)
            for lane in range(count if len(changes.rows) else 0):
                row, winner = first + lane, simd.lane(winners, lane)
                note_change(changes, start + n_changed, row, labels[row], winner)
                n_changed += winner != labels[row]
            simd.store_first(labels, first, winners, count)
        changes.counts[pieces[p, NUMBER]] = n_changed
