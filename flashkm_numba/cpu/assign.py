"""Labeling dense rows, a tile at a time: shortlist, screen, certify, settle."""

from typing import Any

import numpy as np

from flashkm_numba.cpu import bounds, simd
from flashkm_numba.cpu.bounds import Limits
from flashkm_numba.cpu.codebook import Codebook, find_limits
from flashkm_numba.cpu.distances import nearest_in_strip
from flashkm_numba.cpu.gaps import Gaps
from flashkm_numba.cpu.jit import inline, kernel, routine
from flashkm_numba.cpu.packing import BLUR, NORM, TILE, Tiles, first_bits, locate_tile, pack_tile
from flashkm_numba.cpu.rows import STRIP, Rows, consecutive, load_strip, pick, prefetch_row
from flashkm_numba.cpu.screen import Bench, Scratch, certify_tile, score_tile
from flashkm_numba.cpu.shortlist import Layout, list_anchors, list_rivals
from flashkm_numba.cpu.sums import Changes, note_change
from flashkm_numba.cpu.threads import NUMBER, PROBLEM, START, STOP


@inline
def _row_in(order: Any, slot: int) -> int:
    return order[slot] if len(order) else slot


@routine
def _gather_rivals(
    lane: int,
    facts: Any,
    center_facts: Any,
    n_listed: int,
    limits: Limits,
    scratch: Scratch,
    rivals: Any,
    count: int,
) -> int:
    """Add to `rivals[:count]` the centers that may win this row, judged by their own lengths.

    Return the new count, or -1 if the row's screened winner turns out to have no rival.
    """
    norm, blur = simd.load(facts, (NORM, lane), 1), simd.load(facts, (BLUR, lane), 1)
    radius, best, winner = (
        simd.load(scratch.radii, lane, 1),
        scratch.best[lane],
        scratch.winners[lane],
    )
    own = simd.load(center_facts, (winner, NORM), 1)
    widest = simd.total(
        bounds.margin(own + min(norm + radius, limits.norm), radius, norm, blur, limits)
    )
    contested = False
    for i in range(n_listed):
        lag = scratch.scores[i, lane] - best
        if lag > widest or scratch.listed[i] == winner:
            continue
        label = scratch.listed[i]
        norms = own + center_facts[label, NORM]
        if not lag > simd.total(bounds.margin(norms, radius, norm, blur, limits)):
            contested = True
            rivals[count] = label
            count += 1 - scratch.marks[label]
            scratch.marks[label] = 1
    if not contested:
        return -1
    rivals[count] = winner
    count += 1 - scratch.marks[winner]
    scratch.marks[winner] = 1
    return count


@routine
def _settle(
    undecided: int,
    slot: int,
    order: Any,
    rows: Rows,
    centers: Any,
    angular: bool,
    facts: Any,
    center_facts: Any,
    n_listed: int,
    limits: Limits,
    scratch: Scratch,
    bench: Bench,
    strip: Any,
) -> None:
    """Decide a tile's undecided rows by the contract's own arithmetic, a strip at a time."""
    n_benched = n_rivals = 0
    while undecided:
        lane = simd.lowest_bit(undecided)
        undecided &= undecided - 1
        count = _gather_rivals(
            lane, facts, center_facts, n_listed, limits, scratch, bench.rivals, n_rivals
        )
        if count >= 0:
            bench.lanes[n_benched], bench.indices[n_benched] = lane, _row_in(order, slot + lane)
            prefetch_row(rows, bench.indices[n_benched])
            n_benched, n_rivals = n_benched + 1, count
        if n_benched == STRIP or (n_benched and not undecided):
            load_strip(rows, pick(bench.indices, 0, n_benched), strip)
            winners = nearest_in_strip(strip, centers, bench.rivals, n_rivals, angular, bench.sums)
            for i in range(n_benched):
                scratch.winners[bench.lanes[i]] = simd.lane(winners, i)
            for i in range(n_rivals):
                scratch.marks[bench.rivals[i]] = 0
            n_benched = n_rivals = 0


@inline
def _any_moved(moved: Any) -> bool:
    for first in range(0, len(moved), TILE):
        if simd.bit_set(simd.load(moved, first, TILE) > 0) & first_bits(len(moved) - first):
            return True
    return False


@kernel
def assign_by_screen(
    pieces: Any,
    rows: Rows,
    labels: Any,
    angular: bool,
    book: Codebook,
    gaps: Gaps,
    layout: Layout,
    tiles: Tiles,
    changes: Changes,
    scratch: Scratch,
    bench: Bench,
    room: Any,
) -> None:
    """Label the rows of these pieces, and list the changes."""
    order, listed, scores = layout.order, scratch.listed, scratch.scores
    slot_labels = layout.labels if len(order) else labels
    for p in range(len(pieces)):
        problem, start, stop = pieces[p, PROBLEM], pieces[p, START], pieces[p, STOP]
        piece, first, last = pieces[p, NUMBER], book.starts[problem], book.starts[problem + 1]
        center_words, center_facts = book.words[first:last], book.facts[first:last]
        centers, moved, frame = book.exact[first:last], book.moved[first:last], book.frames[problem]
        changes.counts[piece] = n_changed = n_scores = 0
        if not _any_moved(moved):
            continue
        limits, own_gaps = find_limits(center_facts), gaps.table[:0]
        if len(order) and slot_labels[start] >= 0:
            own_gaps = gaps.table[gaps.starts[problem] : gaps.starts[problem + 1]]
        for label in range(0 if len(own_gaps) else len(centers)):
            listed[label] = label

        for slot in range(start, stop, TILE):
            n_rows = min(TILE, stop - slot)
            words, facts, is_new = locate_tile(tiles, piece, slot - start)
            if is_new:
                for lane in range(n_rows):
                    bench.indices[lane] = _row_in(order, slot + lane)
                pack_tile(rows, bench.indices, n_rows, frame, angular, room, words, facts)
            before = simd.load_first(slot_labels, slot, TILE, n_rows)

            n_scored, n_listed, undecided = 0, len(centers), 0
            if len(own_gaps):
                n_listed = list_anchors(slot_labels[slot : slot + n_rows], scratch)
            while n_scored < n_listed:
                score_tile(
                    words, facts, center_words, center_facts, listed, n_scored, n_listed, scores
                )
                undecided = certify_tile(facts, n_listed, limits, scratch) & first_bits(n_rows)
                only_anchors, n_scored = len(own_gaps) and not n_scored, n_listed
                if only_anchors:
                    n_listed = list_rivals(n_listed, n_rows, own_gaps, moved, scratch)
            if undecided:
                _settle(
                    undecided, slot, order, rows, centers, angular, facts, center_facts,
                    n_listed, limits, scratch, bench, room[0],
                )  # fmt: skip
            n_scores += n_listed * n_rows
            if len(layout.radii):
                simd.store_first(layout.radii, slot, simd.load(scratch.radii, 0, TILE), n_rows)

            changed = ~simd.bit_set(simd.load(scratch.winners, 0, TILE) == before)
            changed &= first_bits(n_rows)
            while changed:
                lane = simd.lowest_bit(changed)
                changed &= changed - 1
                row, winner = _row_in(order, slot + lane), scratch.winners[lane]
                note_change(changes, start + n_changed, row, slot_labels[slot + lane], winner)
                labels[row] = slot_labels[slot + lane] = winner
                n_changed += 1
        changes.counts[piece] = n_changed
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
