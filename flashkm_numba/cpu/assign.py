"""Labeling dense rows, a tile at a time: shortlist, screen, certify, settle."""

from typing import Any, NamedTuple

import numpy as np

from flashkm_numba.cpu import bounds, simd
from flashkm_numba.cpu.bounds import Limits
from flashkm_numba.cpu.codebook import Codebook, find_limits
from flashkm_numba.cpu.distances import compare_strip
from flashkm_numba.cpu.gaps import FEWEST_TO_SHORTLIST, Gaps, gap_key
from flashkm_numba.cpu.jit import kernel, routine
from flashkm_numba.cpu.packing import BLUR, NORM, TILE, Tiles, first_bits, pack_tile
from flashkm_numba.cpu.rows import STRIP, Rows, load_strip
from flashkm_numba.cpu.screen import Bench, Scratch, certify_tile, score_tile
from flashkm_numba.cpu.sums import Changes
from flashkm_numba.cpu.threads import NUMBER, PROBLEM, START, STOP


class Layout(NamedTuple):
    """Which row sits in which slot of the stored tiles. Empty arrays mean that none are stored."""

    order: Any  # int64 [n_points]: the row in each slot
    labels: Any  # int32 [n_points]: its label
    first_tiles: Any  # int64 [n_pieces]


@routine
def _list_anchors(labels: Any, scratch: Scratch) -> int:
    """List and mark the distinct labels of a tile, its *anchors*. Return their number."""
    count, unseen = 0, first_bits(len(labels))
    current = simd.load_first(labels, 0, TILE, len(labels))
    while unseen:
        label = labels[simd.lowest_bit(unseen)]
        unseen &= ~simd.bit_set(current == label)
        scratch.listed[count], scratch.marks[label] = label, 1
        count += 1
    return count


@routine
def _list_rivals(n_anchors: int, n_rows: int, gaps: Any, moved: Any, scratch: Scratch) -> int:
    """Extend the list of scored anchors by every center that could beat them. Return its length.

    A row's winner and its best anchor are both within the row's radius, so within twice that of
    each other. And a center that has not moved cannot overtake a label that has not moved either.
    """
    n_clusters, count = len(moved), n_anchors
    width = len(gaps) // n_clusters
    radius = simd.highest(simd.load_first(scratch.radii, 0, TILE, n_rows))
    farthest = gap_key(simd.fill(2 * radius, np.float32, TILE))
    at_rest = True
    for i in range(n_anchors):
        at_rest &= moved[scratch.listed[i]] == 0
    for first in range(0, n_clusters, TILE):
        rivals = first_bits(n_clusters - first)
        rivals &= simd.bit_set(simd.load(scratch.marks, first, TILE) == 0)
        if at_rest:
            rivals &= simd.bit_set(simd.load(moved, first, TILE) > 0)
        if width:
            nearest = simd.load(gaps, scratch.listed[0] * width + first, TILE)
            for i in range(1, n_anchors):
                nearest = min(nearest, simd.load(gaps, scratch.listed[i] * width + first, TILE))
            rivals &= simd.bit_set(nearest <= farthest)
        while rivals:
            scratch.listed[count] = first + simd.lowest_bit(rivals)
            rivals &= rivals - 1
            count += 1
    for i in range(n_anchors):
        scratch.marks[scratch.listed[i]] = 0
    return count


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
    rows: Rows,
    n_rows: int,
    centers: Any,
    n_rivals: int,
    angular: bool,
    scratch: Scratch,
    bench: Bench,
) -> None:
    """Decide the rows on the bench by the contract's own arithmetic."""
    load_strip(rows, bench.indices, 0, n_rows, scratch.strip)
    compare_strip(scratch.strip, centers, bench.rivals, n_rivals, angular, bench.sums)
    best = simd.fill(np.inf, np.float64, STRIP)
    winners = simd.fill(bench.rivals[0], np.int64, STRIP)
    for i in range(n_rivals):
        label = bench.rivals[i]
        cost = simd.load(bench.sums, (i, 0), STRIP) * (-1 if angular else 1)
        winners = simd.where((cost < best) | ((cost == best) & (label < winners)), label, winners)
        best = min(best, cost)
        scratch.marks[label] = 0
    simd.store(bench.indices, 0, winners)
    for i in range(n_rows):
        scratch.winners[bench.lanes[i]] = bench.indices[i]


@kernel
def assign_pieces(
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
) -> None:
    """Label the rows of these pieces, and list the changes if `changes` has room for them."""
    stored = len(layout.order) > 0
    slot_labels = layout.labels if stored else labels
    for p in range(len(pieces)):
        problem, start, stop = pieces[p, PROBLEM], pieces[p, START], pieces[p, STOP]
        first, last = book.starts[problem], book.starts[problem + 1]
        center_words, center_facts = book.words[first:last], book.facts[first:last]
        limits, n_clusters, n_changed = find_limits(center_facts), last - first, 0
        shortlisting = stored and n_clusters >= FEWEST_TO_SHORTLIST and slot_labels[start] >= 0
        for label in range(n_clusters):
            scratch.listed[label] = label

        for slot in range(start, stop, TILE):
            n_rows = min(TILE, stop - slot)
            tile = layout.first_tiles[pieces[p, NUMBER]] + (slot - start) // TILE if stored else 0
            words, facts = tiles.words[tile], tiles.facts[tile]
            if not stored:
                for lane in range(n_rows):
                    scratch.indices[lane] = slot + lane
                frame = book.frames[problem]
                pack_tile(
                    rows, scratch.indices, n_rows, frame, angular, scratch.strip, words, facts
                )

            n_scored, n_listed, undecided = 0, n_clusters, 0
            if shortlisting:
                n_listed = _list_anchors(slot_labels[slot : slot + n_rows], scratch)
            while n_scored < n_listed:
                listed, scores = scratch.listed, scratch.scores
                score_tile(
                    words, facts, center_words, center_facts, listed, n_scored, n_listed, scores
                )
                undecided = certify_tile(facts, n_listed, limits, scratch) & first_bits(n_rows)
                only_anchors, n_scored = shortlisting and n_scored == 0, n_listed
                if only_anchors:
                    own_gaps = gaps.table[gaps.starts[problem] : gaps.starts[problem + 1]]
                    moved = book.moved[first:last]
                    n_listed = _list_rivals(n_listed, n_rows, own_gaps, moved, scratch)

            n_benched = n_rivals = 0
            while undecided:
                lane = simd.lowest_bit(undecided)
                undecided &= undecided - 1
                count = _gather_rivals(
                    lane, facts, center_facts, n_listed, limits, scratch, bench.rivals, n_rivals
                )
                if count >= 0:
                    bench.lanes[n_benched] = lane
                    bench.indices[n_benched] = layout.order[slot + lane] if stored else slot + lane
                    n_benched, n_rivals = n_benched + 1, count
                if n_benched == STRIP or (n_benched and not undecided):
                    _settle(
                        rows, n_benched, book.exact[first:last], n_rivals, angular, scratch, bench
                    )
                    n_benched = n_rivals = 0

            before = simd.load_first(slot_labels, slot, TILE, n_rows)
            changed = ~simd.bit_set(simd.load(scratch.winners, 0, TILE) == before)
            changed &= first_bits(n_rows)
            while changed:
                lane = simd.lowest_bit(changed)
                changed &= changed - 1
                row = layout.order[slot + lane] if stored else slot + lane
                if len(changes.rows):
                    changes.rows[start + n_changed] = row
                    changes.labels[start + n_changed] = slot_labels[slot + lane]
                labels[row] = slot_labels[slot + lane] = scratch.winners[lane]
                n_changed += 1
        changes.counts[pieces[p, NUMBER]] = n_changed


@kernel
def sort_by_label(
    problems: Any, starts: Any, center_starts: Any, labels: Any, places: Any, layout: Layout
) -> None:
    """Lay each problem's rows out by label, so that a tile's rows lie close together.

    This is a counting sort; `places` comes in as a zero for each center.
    """
    for problem in problems:
        own, place = places[center_starts[problem] : center_starts[problem + 1]], starts[problem]
        for row in range(starts[problem], starts[problem + 1]):
            own[max(labels[row], 0)] += 1
        for label in range(len(own)):
            place, own[label] = place + own[label], place
        for row in range(starts[problem], starts[problem + 1]):
            label = max(labels[row], 0)
            layout.order[own[label]], layout.labels[own[label]] = row, labels[row]
            own[label] += 1
