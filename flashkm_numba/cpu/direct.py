"""Labeling dense rows without the screen: by `differences` in float32, and then in float64.

Nothing is rounded or stored beforehand, so this is the way for few rows, features or centers.
"""

from typing import Any, NamedTuple

import numpy as np

from flashkm_numba.cpu import lengthwise, simd
from flashkm_numba.cpu.differences import (
    Rivals,
    lead_of,
    limit_of,
    new_rivals_room,
    rank_panel,
    take_rivals,
)
from flashkm_numba.cpu.distances import GROUP, nearest_in_strip
from flashkm_numba.cpu.jit import aligned, inline, kernel
from flashkm_numba.cpu.leads import Leads, wake_rows
from flashkm_numba.cpu.packing import TILE, first_bits
from flashkm_numba.cpu.panels import (
    PANEL,
    Loader,
    convert_rows,
    copy_floats,
    new_loader,
    next_panel,
)
from flashkm_numba.cpu.rows import FLOAT32, STRIP, Rows, load_strip, pick
from flashkm_numba.cpu.sums import Changes, note_change
from flashkm_numba.cpu.survey import new_buffer, survey_pieces
from flashkm_numba.cpu.threads import NUMBER, PIECE_ROWS, PROBLEM, START, STOP

MOST_VALUES = 2**18  # of centers, for each of several threads to keep a copy
NO_EXTREMES = np.zeros((0, 2))


class Room(NamedTuple):
    """One thread's working memory. A *place* counts the rows of a piece that are being labeled."""

    centers: Any  # for `take_rivals`
    loader: Loader
    ahead: Any  # int64 [PANEL]: where the next panel lies
    ranks: Any  # float32 [4, PANEL], for `lengthwise`
    awake: Any  # int64 [places]: the rows, unless they are all of the piece
    winners: Any  # int32 [places]
    leads: Any  # float32 [places]
    doubtful: Any  # int64: the places that float32 leaves undecided
    every_label: Any  # int64 [n_clusters]: 0, 1, 2, ...
    sums: Any  # float64 [n_clusters, STRIP]
    buffer: Any  # for the survey


def new_room(n_clusters: int, n_features: int) -> Room:
    """Working memory for problems of up to this many centers."""
    winners, leads = aligned((2, PIECE_ROWS), np.int32)
    return Room(
        new_rivals_room(n_clusters, n_features),
        new_loader(n_features),
        np.empty(PANEL, np.int64),
        np.empty((4, PANEL), np.float32),
        np.zeros(PIECE_ROWS + PANEL, np.int64),
        winners,
        leads.view(np.float32),
        np.empty(PIECE_ROWS, np.int64),
        np.arange(n_clusters),
        np.empty((n_clusters + GROUP, STRIP)),
        new_buffer(),
    )


class Task(NamedTuple):
    """The rows of one piece that are to be labeled."""

    start: int  # of the piece
    n_rows: int
    in_order: bool  # whether they are all of it; if not, they are `Room.awake`


@inline
def _compare(
    rows: Rows, task: Task, rivals: Rivals, angular: bool, keeps_leads: bool, room: Room
) -> int:
    """Find the winners in float32, and list the places in doubt. Return their number."""
    (start, count, in_order), loader, n_doubtful = task, room.loader, 0
    # At this pace, ranking one panel fetches the next.
    pace = rows.itemsize * PANEL * GROUP // max(GROUP, len(rivals.rough)) + 1
    for first in range(0, count, PANEL):
        if in_order:
            picks = min(simd.ramp(PANEL) + first, count - 1) + start
            simd.store(room.ahead, 0, simd.ramp(PANEL) * pace + next_panel(rows, start + first))
        else:
            picks = simd.load(room.awake, first, PANEL)
            picks = simd.where(simd.below(count - first, PANEL), picks, start)
            following = simd.load(room.awake, first + PANEL, PANEL)  # any address is harmless
            simd.store(room.ahead, 0, following * rows.row_stride + rows.address)
        if lengthwise.suits(rows, len(rivals.exact)):
            ranking = lengthwise.rank_rows(
                rows, picks, count - first, rivals, angular, loader, room.ranks
            )
        else:
            if rivals.rounded or not copy_floats(rows, picks, loader):
                convert_rows(rows, picks, count - first, rivals.origin, 1.0, angular, loader)
            stride = pace * PANEL if in_order else pace
            ranking = rank_panel(loader.panel, rivals.rough, room.ahead, stride)
        best, second, winners, to_first = ranking
        limit = limit_of(best, to_first, rivals)
        simd.store(room.winners, first, winners)
        if keeps_leads:
            simd.store(room.leads, first, lead_of(second, limit, rivals))
        doubtful = first_bits(min(PANEL, count - first)) & ~simd.bit_set(second > limit)
        n_doubtful = simd.list_bits(doubtful, first, room.doubtful, n_doubtful)
    return n_doubtful


@inline
def _settle(rows: Rows, task: Task, count: int, centers: Any, angular: bool, room: Room) -> None:
    """Decide `count` doubtful places by the contract's own arithmetic."""
    strip, _, indices = room.loader
    for first in range(0, count, STRIP):
        places = room.doubtful[first : min(first + STRIP, count)]
        for i in range(len(places)):
            indices[i] = task.start + places[i] if task.in_order else room.awake[places[i]]
        load_strip(rows, pick(indices, 0, len(places)), strip)
        winners = nearest_in_strip(
            strip, centers, room.every_label, len(centers), angular, room.sums
        )
        for i in range(len(places)):
            room.winners[places[i]] = simd.lane(winners, i)


@inline
def _adopt_all(
    start: int, count: int, labels: Any, leads: Any, changes: Changes, room: Room
) -> int:
    """Give the rows from `start` on their winners and leads, and list the changes. Count those."""
    place = start
    for first in range(0, count, TILE):
        new, n_left, changed = simd.load(room.winners, first, TILE), count - first, 0
        if len(changes.rows):
            same = new == simd.load_first(labels, start + first, TILE, n_left)
            changed = first_bits(n_left) & ~simd.bit_set(same)
        while changed:
            i = first + simd.lowest_bit(changed)
            changed &= changed - 1
            note_change(
                changes, place, start + i, simd.item(labels, start + i), simd.item(room.winners, i)
            )
            place += 1
        simd.store_first(labels, start + first, new, n_left)
        if len(leads):
            simd.store_first(leads, start + first, simd.load(room.leads, first, TILE), n_left)
    return place - start


@inline
def _adopt_awake(
    start: int, count: int, labels: Any, leads: Any, changes: Changes, room: Room
) -> int:
    """The same for the awake rows of the piece that begins at `start`."""
    place = start
    for i in range(count):
        row, new = np.uint64(room.awake[i]), room.winners[i]
        note_change(changes, place, room.awake[i], labels[row], new)
        place += new != labels[row]
        labels[row], leads[row] = new, room.leads[i]
    return place - start


@kernel
def assign_directly(
    pieces: Any,
    rows: Rows,
    labels: Any,
    angular: bool,
    centers: Rows,
    starts: Any,
    changes: Changes,
    leads: Leads,
    extremes: Any,
    room: Room,
) -> None:
    """Label the rows of these pieces, and list the changes.

    Unless `extremes` is empty, each piece is also surveyed while it is in the cache.
    """
    rounded = angular or rows.kind != FLOAT32 or centers.kind != FLOAT32
    for p in range(len(pieces)):
        problem, start = pieces[p, PROBLEM], pieces[p, START]
        count = wake_rows(pieces[p], leads, room.awake)
        task = Task(start, count, count == pieces[p, STOP] - start)
        n_clusters = starts[problem + 1] - starts[problem] if count else 0
        rivals = take_rivals(centers, starts[problem], n_clusters, rounded, angular, room.centers)
        n_doubtful = _compare(rows, task, rivals, angular, len(leads.distances) > 0, room)
        _settle(rows, task, n_doubtful, rivals.exact, angular, room)
        if task.in_order:
            n_changed = _adopt_all(start, count, labels, leads.distances, changes, room)
        else:
            n_changed = _adopt_awake(start, count, labels, leads.distances, changes, room)
        changes.counts[pieces[p, NUMBER]] = n_changed
        if len(extremes):
            survey_pieces(pieces[p : p + 1], rows, room.buffer, extremes)


@kernel
def assign_to_one(pieces: Any, labels: Any, changes: Changes) -> None:
    """The same for problems of a single center, which need not even read their rows."""
    for p in range(len(pieces)):
        start, n_changed = pieces[p, START], 0
        for row in range(start, pieces[p, STOP]):
            note_change(changes, start + n_changed, row, labels[row], 0)
            n_changed += labels[row] != 0
            labels[row] = 0
        changes.counts[pieces[p, NUMBER]] = n_changed
