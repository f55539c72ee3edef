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
from flashkm_numba.cpu.rows import STRIP, Rows, load_row
from flashkm_numba.cpu.threads import NUMBER, PROBLEM, START


class Changes(NamedTuple):
    """The rows whose labels have just changed. Each piece lists its own from its START on."""

    rows: Any  # int64 [n_points], or empty if only the counts are wanted
    labels: Any  # int32 [n_points]: what they were
    counts: Any  # int64 [n_pieces]


class Share(NamedTuple):
    """The centers that one thread owns: those that leave this remainder."""

    remainder: int
    divisor: int


@inline
def owned(share: Share, first: int, label: int) -> int:
    """The center with this label in the problem that begins at `first`; -1 if it is not ours."""
    center = first + label
    mine = share.divisor == 1 or np.uint32(center) % np.uint32(share.divisor) == share.remainder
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
def _add(sums: Any, center: int, limb: int, feature: int, digits: Any) -> None:
    index, count = (center, limb, feature), sums.shape[2] - 1 - feature
    if count >= STRIP:
        simd.store(sums, index, simd.load(sums, index, STRIP) + digits)
    else:  # what lies beyond may be another thread's
        simd.store_first(sums, index, simd.load_first(sums, index, STRIP, count) + digits, count)


@kernel
def shift_dense_rows(
    pieces: Any,
    share: Share,
    changes: Changes,
    labels: Any,
    weights: Any,
    starts: Any,
    lows: Any,
    metric: int,
    sums: Any,
    rows: Rows,
    buffer: Any,
) -> None:
    """Apply the listed changes to this thread's share of the sums."""
    n_features = rows.n_features
    for p in range(len(pieces)):
        problem, start = pieces[p, PROBLEM], pieces[p, START]
        for change in range(start, start + changes.counts[pieces[p, NUMBER]]):
            row = changes.rows[change]
            source = owned(share, starts[problem], changes.labels[change])
            target = owned(share, starts[problem], labels[row])
            if source < 0 and target < 0:
                continue
            load_row(rows, row, buffer)
            squared_length = 0.0
            for f in range(n_features if metric != rules.EUCLIDEAN else 0):
                squared_length += buffer[f >> 3, f & 7] * buffer[f >> 3, f & 7]
            factor, weight = rules.pull(
                metric, weights[row] if len(weights) else 1.0, squared_length
            )
            shift_value(sums, source, target, n_features, weight, lows[problem, 1])
            for block in range((n_features + STRIP - 1) // STRIP):
                values = simd.load(buffer, (block, 0), STRIP) * factor
                for limb in range(sums.shape[1] - 1, -1, -1):  # `exact.split`, on a vector
                    magic = exact.rounder(lows[problem, 0], limb)
                    rounded = values + magic
                    values = values - (rounded - magic)
                    digits = simd.reinterpret(rounded, np.int64) - float64_bits(magic)
                    if source >= 0:
                        _add(sums, source, limb, block * STRIP, 0 - digits)
                    if target >= 0:
                        _add(sums, target, limb, block * STRIP, digits)
