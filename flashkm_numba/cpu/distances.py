"""The contract's float64 distances and dot products.

Each must be summed in feature order, so the lanes of a vector are rows, never features.
"""

import math
from typing import Any

import numpy as np

from flashkm_numba import exact, rules
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.jit import aligned, inline, kernel, round_up, routine
from flashkm_numba.cpu.rows import (
    LEAST_LOOKAHEAD,
    SQUARE,
    STRIP,
    Rows,
    consecutive,
    load_strip,
    locate_rows,
    new_lines,
)
from flashkm_numba.cpu.threads import NUMBER, PROBLEM, START, STOP

GROUP = 4  # centers that share one pass over the rows, to keep the adders busy


@inline
def term(x: Any, c: Any, angular: bool) -> Any:
    """One feature's part of a dot product or of a squared distance."""
    return x * c if angular else (x - c) * (x - c)


@inline
def group_of(picks: Any, first: int, count: int) -> tuple[int, int, int, int]:
    """A GROUP of `picks[first:count]`. The last stands in for any that are missing."""
    a, b = simd.item(picks, first), simd.item(picks, min(first + 1, count - 1))
    c, d = simd.item(picks, min(first + 2, count - 1)), simd.item(picks, min(first + 3, count - 1))
    return a, b, c, d


@routine
def compare_strip(
    strip: Any, centers: Any, picks: Any, count: int, angular: bool, out: Any
) -> None:
    """Set `out[i]` to the strip's squared distances to, or dot products with, center `picks[i]`.

    `out` needs room for `count` rounded up to a whole GROUP.
    """
    for i in range(0, count, GROUP):
        a, b, c, d = group_of(picks, i, count)
        to_a = to_b = to_c = to_d = simd.fill(0, np.float64, STRIP)
        for feature in range(centers.shape[1]):
            x = simd.load(strip, (feature, 0), STRIP)
            to_a += term(x, simd.item(centers, (a, feature)), angular)
            to_b += term(x, simd.item(centers, (b, feature)), angular)
            to_c += term(x, simd.item(centers, (c, feature)), angular)
            to_d += term(x, simd.item(centers, (d, feature)), angular)
        simd.store(out, (i, 0), to_a)
        simd.store(out, (i + 1, 0), to_b)
        simd.store(out, (i + 2, 0), to_c)
        simd.store(out, (i + 3, 0), to_d)


@inline
def nearest_in_strip(
    strip: Any, centers: Any, picks: Any, count: int, angular: bool, sums: Any
) -> Any:
    """Each row's label, out of `picks[:count]`, by the contract. `sums` is scratch."""
    compare_strip(strip, centers, picks, count, angular, sums)
    sign, best = -1 if angular else 1, simd.fill(np.inf, np.float64, STRIP)
    for i in range(count):
        best = min(best, simd.load(sums, (i, 0), STRIP) * sign)
    winners = simd.fill(len(centers) - 1, np.int64, STRIP)
    for i in range(count):
        is_best = simd.load(sums, (i, 0), STRIP) == best * sign
        winners = simd.where(is_best, min(winners, picks[i]), winners)
    return simd.convert(winners, np.int32)


@inline
def squared_lengths(strip: Any, n_features: int) -> Any:
    """Of a strip's rows."""
    total = simd.fill(0, np.float64, STRIP)
    for feature in range(n_features):
        x = simd.load(strip, (feature, 0), STRIP)
        total += x * x
    return total


@inline
def add_to_total(row: int, distance: float, weights: Any, total: Any, distances: Any) -> None:
    """Add a row's weighted distance to an exact total. Empty arrays stand for absent ones."""
    if len(distances):
        distances[row] = distance
    limb, low, middle, high = exact.total_digits(
        distance * weights[row] if len(weights) else distance
    )
    total[np.uint64(limb)] += low
    total[np.uint64(limb + 1)] += middle
    total[np.uint64(limb + 2)] += high


def new_measure_scratch(n_features: int) -> tuple[Any, Any]:
    """Room for 8 rows that cannot be read in place, and for where 8 rows and 8 centers are."""
    return new_lines(n_features), np.empty((2, STRIP), np.int64)


def padded_copy(centers: Any) -> Any:
    """The centers in float64, followed by zeros up to a whole number of vectors each."""
    copy = aligned((len(centers), round_up(centers.shape[1], STRIP)), np.float64)
    copy[:, : centers.shape[1]] = centers
    return copy


@inline
def _add_in_order(total: Any, terms: Any) -> Any:
    """Add 8 terms of each of 8 rows to those rows' sums."""
    a, b, c, d, e, f, g, h = simd.columns(terms)
    return total + a + b + c + d + e + f + g + h


@inline
def _compare_to_own(
    rows: Rows, indices: Any, centers: Any, labels: Any, angular: bool, scratch: Any
) -> tuple[Any, Any]:
    """Compare 8 rows with a center each. If `angular`, also return their squared lengths."""
    room, offsets = scratch
    addresses, is_narrow = locate_rows(rows, indices, room)
    simd.store(offsets, (0, 0), addresses)
    simd.store(offsets, (1, 0), labels * centers.strides[0])
    ahead = simd.lane(addresses, 0) + max(STRIP * rows.row_stride, LEAST_LOOKAHEAD)
    sums = lengths = simd.fill(0, np.float64, STRIP)
    for feature in range(0, rows.n_features, STRIP):
        simd.prefetch(ahead + STRIP * rows.itemsize * feature, STRIP)
        if is_narrow:
            floats = simd.load_each(4 * feature, offsets[0], np.float32, STRIP, STRIP)
            x = simd.convert(floats, np.float64)
        else:
            x = simd.load_each(8 * feature, offsets[0], np.float64, STRIP, STRIP)
        if rows.n_features - feature < STRIP:
            x = simd.where(simd.ramp(SQUARE) & (STRIP - 1) < rows.n_features - feature, x, 0)
        c = simd.load_each(centers.ctypes.data + 8 * feature, offsets[1], np.float64, STRIP, STRIP)
        sums = _add_in_order(sums, term(x, c, angular))
        if angular:
            lengths = _add_in_order(lengths, x * x)
    return sums, lengths


@kernel
def measure_pieces(
    pieces: Any,
    rows: Rows,
    weights: Any,
    labels: Any,
    centers: Any,
    starts: Any,
    metric: int,
    scratch: Any,
    totals: Any,
    distances: Any,
) -> None:
    """Total each piece's weighted distances to its labeled centers, from `padded_copy`."""
    angular = metric != rules.EUCLIDEAN
    for p in range(len(pieces)):
        total, base = totals[pieces[p, NUMBER]], starts[pieces[p, PROBLEM]]
        for first in range(pieces[p, START], pieces[p, STOP], STRIP):
            count = min(STRIP, pieces[p, STOP] - first)
            own = (
                simd.convert(max(simd.load_first(labels, first, STRIP, count), 0), np.int64) + base
            )
            indices = consecutive(first, count)
            sums, lengths = _compare_to_own(rows, indices, centers, own, angular, scratch)
            for lane in range(count):
                distance = simd.lane(sums, lane)
                if angular:
                    distance = rules.angular_distance(metric, simd.lane(lengths, lane), distance)
                add_to_total(first + lane, distance, weights, total, distances)


@kernel
def transform_pieces(
    pieces: Any, rows: Rows, centers: Any, picks: Any, metric: int, scratch: Any, out: Any
) -> None:
    """Write the distance from each row to each center. `picks` counts the centers."""
    strip, sums, lengths = scratch
    angular = metric != rules.EUCLIDEAN
    for p in range(len(pieces)):
        for first in range(pieces[p, START], pieces[p, STOP], STRIP):
            count = min(STRIP, pieces[p, STOP] - first)
            load_strip(rows, consecutive(first, count), strip)
            compare_strip(strip, centers, picks, len(picks), angular, sums)
            if angular:
                simd.store(lengths, 0, squared_lengths(strip, rows.n_features))
            for lane in range(count):
                for j in range(len(picks)):
                    out[first + lane, j] = plain_distance(metric, lengths[lane], sums[j, lane])


@inline
def plain_distance(metric: int, squared_length: float, comparison: float) -> float:
    """What `transform` reports, given a squared distance or a dot product."""
    if metric == rules.EUCLIDEAN:
        return math.sqrt(comparison)
    return rules.angular_distance(metric, squared_length, comparison)
