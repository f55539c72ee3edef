"""Moving relabeled rows between the exact sums of their clusters.

Labeling only lists the changes. Then either each thread applies a part of the list to a private
copy of the sums or, if those are large, reads the whole list and updates only its share of them.
"""

from typing import Any, NamedTuple

import numpy as np

from flashkm_numba import exact, rules
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.jit import aligned, inline, kernel, round_up
from flashkm_numba.cpu.rows import STRIP, Rows, load_row, new_line, prefetch_row
from flashkm_numba.cpu.threads import NUMBER, PROBLEM, START

MOST_PRIVATE_SUMS = 2**17
_LOOKAHEAD = 8  # changed rows are scattered, so they are fetched this far ahead


class Changes(NamedTuple):
    """The rows whose labels have just changed. Each piece lists its own from its START on."""

    rows: Any  # int64 [n_points], or empty if only the counts are wanted
    labels: Any  # int32 [n_points, 2]: the old and the new
    counts: Any  # int64 [n_pieces]


def new_changes(n_points: int, n_pieces: int) -> Changes:
    """Room for this many changes."""
    labels = np.empty((n_points, 2), np.int32)
    return Changes(np.empty(n_points, np.int64), labels, np.empty(n_pieces, np.int64))


@inline
def note_change(changes: Changes, place: int, row: int, old: int, new: int) -> None:
    """List a change, if there is a list."""
    if len(changes.rows):
        changes.rows[place], changes.labels[place, 0], changes.labels[place, 1] = row, old, new


@kernel
def tally_changes(pieces: Any, counts: Any, progress: Any) -> int:
    """Add these pieces' changes to the progress of their problems, and return the total."""
    total = 0
    for p in range(len(pieces)):
        progress[pieces[p, PROBLEM], rules.N_CHANGED] += counts[pieces[p, NUMBER]]
        total += counts[pieces[p, NUMBER]]
    return total


@inline
def owned(label: int, low: int, high: int) -> int:
    """The label if it is in this thread's range, and otherwise -1, which is no label."""
    return label if low <= label < high else -1


@inline
def own_labels(share: tuple[int, int], starts: Any, problem: int) -> tuple[int, int]:
    """The range of a problem's labels that falls in a thread's `share`, a range of centers."""
    first = starts[problem]
    return max(share[0], first) - first, min(share[1], starts[problem + 1]) - first


@inline
def _shift_values(
    sums: Any, source: int, target: int, column: int, values: Any, magics: Any
) -> None:
    """Take 8 values out of one label's sums and add them to another's. -1 is no label.

    This is `exact.split` on a vector; `magics` holds each limb's `exact.rounder` for each lane.
    """
    for limb in range(len(magics) - 1, -1, -1):
        magic = simd.load(magics, (limb, 0), STRIP)
        rounded = values + magic
        values = values - (rounded - magic)
        digits = simd.reinterpret(rounded, np.int64) - simd.reinterpret(magic, np.int64)
        if source >= 0:
            place = source, limb, column
            simd.store(sums, place, simd.load(sums, place, STRIP) - digits)
        if target >= 0:
            place = target, limb, column
            simd.store(sums, place, simd.load(sums, place, STRIP) + digits)


@inline
def _flush(tails: Any, sums: Any, low: int, high: int) -> None:
    """Empty a thread's `tails` into the last columns of one problem's sums."""
    column = (sums.shape[2] - 1) // STRIP * STRIP + STRIP - tails.shape[2]
    for label in range(low, high):
        for limb in range(sums.shape[1]):
            for lane in range(sums.shape[2] - column):
                sums[label, limb, column + lane] += tails[label, limb, lane]
                tails[label, limb, lane] = 0


def new_tables(
    n_points: int, n_clusters: int, n_features: int, n_limbs: int
) -> tuple[Any, Any, Any]:
    """A thread's scratch for `shift_dense_rows`, for problems of about this size."""
    width = round_up(n_features + 1, STRIP)
    # Unlike the sums, `tails` is aligned, so a table that is cheap to flush takes all the columns.
    is_small = n_clusters * n_limbs * width <= MOST_PRIVATE_SUMS and n_points >= 100 * n_clusters
    tails = aligned((n_clusters, n_limbs, width if is_small else STRIP), np.int64)
    return new_line(n_features), np.empty((2, n_limbs, STRIP)), tails


@kernel
def shift_dense_rows(
    pieces: Any,
    share: tuple[int, int],
    changes: Changes,
    weights: Any,
    starts: Any,
    lows: Any,
    metric: int,
    sums: Any,
    rows: Rows,
    line: Any,
    magics: Any,
    tails: Any,
) -> None:
    """Apply the listed changes to this thread's share of the sums, 8 columns at a time.

    The last features and the weight do not fill a vector, and what follows them in the sums may be
    another thread's. They are gathered in `tails`, which has room to spare.
    """
    n_features, body, tail = rows.n_features, magics[0], magics[1]
    n_whole = n_features - n_features % STRIP
    n_shared = n_whole + STRIP - tails.shape[2]
    is_weight = simd.ramp(STRIP) == n_features - n_whole
    for p in range(len(pieces)):
        problem, start = pieces[p, PROBLEM], pieces[p, START]
        stop, first = start + changes.counts[pieces[p, NUMBER]], starts[problem]
        own, (low, high) = sums[first:], own_labels(share, starts, problem)
        if low >= high:
            continue
        for limb in range(len(body)):
            magic = simd.fill(exact.rounder(lows[problem, 0], limb), np.float64, STRIP)
            simd.store(body, (limb, 0), magic)
            simd.store(
                tail, (limb, 0), simd.where(is_weight, exact.rounder(lows[problem, 1], limb), magic)
            )
        for change in range(start - _LOOKAHEAD, stop):
            ahead = min(change + _LOOKAHEAD, len(changes.rows) - 1)
            old, new = changes.labels[ahead, 0], changes.labels[ahead, 1]
            if ahead < stop and max(owned(old, low, high), owned(new, low, high)) >= 0:
                prefetch_row(rows, changes.rows[ahead])
            if change < start:
                continue
            row, source = changes.rows[change], owned(changes.labels[change, 0], low, high)
            target = owned(changes.labels[change, 1], low, high)
            if source < 0 and target < 0:
                continue
            load_row(rows, row, line)
            squared_length = 0.0
            for feature in range(n_features if metric != rules.EUCLIDEAN else 0):
                squared_length += line[feature] * line[feature]
            factor, weight = rules.pull(
                metric, weights[row] if len(weights) else 1.0, squared_length
            )
            table = own if n_shared else tails
            for feature in range(0, n_whole, STRIP):
                _shift_values(
                    table, source, target, feature, simd.load(line, feature, STRIP) * factor, body
                )
            values = simd.where(is_weight, weight, simd.load(line, n_whole, STRIP) * factor)
            _shift_values(tails, source, target, n_whole - n_shared, values, tail)
        if p + 1 == len(pieces) or pieces[p + 1, PROBLEM] != problem:
            _flush(tails, own, low, high)
