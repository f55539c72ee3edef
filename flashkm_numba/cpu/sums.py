"""Moving relabeled rows between the exact sums of their clusters.

Labeling only lists the changes. Then each thread reads the whole list and updates the clusters that
it owns, so there are no locks and no private copies of the sums.
"""

from typing import Any, NamedTuple

import numpy as np

from flashkm_numba import exact, rules
from flashkm_numba.bits import float64_bits
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.jit import inline, kernel
from flashkm_numba.cpu.rows import STRIP, Rows, load_row, prefetch_row
from flashkm_numba.cpu.threads import NUMBER, PROBLEM, START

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
def owned(share: tuple[int, int], first: int, label: int) -> int:
    """The center with this label in the problem that begins at `first`; -1 if it is not ours.

    A `share` is (remainder, divisor): a thread owns the centers that leave its remainder.
    """
    center, (remainder, divisor) = first + label, share
    mine = divisor == 1 or np.uint32(center) % np.uint32(divisor) == remainder
    return center if label >= 0 and mine else -1


@inline
def shift_value(sums: Any, source: int, target: int, column: int, value: float, low: int) -> None:
    """Take one value out of a center's sums and add it to another's. -1 is no center."""
    for limb in range(sums.shape[1] - 1, -1, -1):
        digit, value = exact.split(value, exact.rounder(low, limb))
        if source >= 0:
            sums[source, limb, column] -= digit
        if target >= 0:
            sums[target, limb, column] += digit


@inline
def _shift_values(sums: Any, source: int, target: int, column: int, values: Any, low: int) -> None:
    """`shift_value` for 8 neighboring columns."""
    for limb in range(sums.shape[1] - 1, -1, -1):
        magic = exact.rounder(low, limb)
        rounded = values + magic
        values = values - (rounded - magic)
        digits = simd.reinterpret(rounded, np.int64) - float64_bits(magic)
        if source >= 0:
            place = source, limb, column
            simd.store(sums, place, simd.load(sums, place, STRIP) - digits)
        if target >= 0:
            place = target, limb, column
            simd.store(sums, place, simd.load(sums, place, STRIP) + digits)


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
) -> None:
    """Apply the listed changes to this thread's share of the sums."""
    n_features = rows.n_features
    n_whole = n_features - n_features % STRIP
    for p in range(len(pieces)):
        problem, start = pieces[p, PROBLEM], pieces[p, START]
        stop, first = start + changes.counts[pieces[p, NUMBER]], starts[problem]
        low, weight_low = lows[problem, 0], lows[problem, 1]
        for change in range(start - _LOOKAHEAD, stop):
            if change + _LOOKAHEAD < stop:
                prefetch_row(rows, changes.rows[change + _LOOKAHEAD])
            if change < start:
                continue
            row, source = changes.rows[change], owned(share, first, changes.labels[change, 0])
            target = owned(share, first, changes.labels[change, 1])
            if source < 0 and target < 0:
                continue
            load_row(rows, row, line)
            squared_length = 0.0
            for feature in range(n_features if metric != rules.EUCLIDEAN else 0):
                squared_length += line[feature] * line[feature]
            weight = weights[row] if len(weights) else 1.0
            factor, weight = rules.pull(metric, weight, squared_length)
            for feature in range(0, n_whole, STRIP):
                _shift_values(
                    sums, source, target, feature, simd.load(line, feature, STRIP) * factor, low
                )
            for feature in range(n_whole, n_features):
                shift_value(sums, source, target, feature, line[feature] * factor, low)
            shift_value(sums, source, target, n_features, weight, weight_low)
