"""The contract's float64 distances and dot products.

Each must be summed in feature order, so the lanes of a vector are rows, never features.
"""

import math
from typing import Any

import numpy as np

from flashkm_numba import exact, rules
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.jit import inline, kernel, routine
from flashkm_numba.cpu.rows import STRIP, Rows, consecutive, load_strip, pick
from flashkm_numba.cpu.threads import NUMBER, PROBLEM, START, STOP

GROUP = 4  # centers that share one pass over the rows, to keep the adders busy


@inline
def _term(x: Any, c: Any, angular: bool) -> Any:
    return x * c if angular else (x - c) * (x - c)


@routine
def compare_strip(
    strip: Any, centers: Any, picks: Any, count: int, angular: bool, out: Any
) -> None:
    """Set `out[i]` to the strip's squared distances to, or dot products with, center `picks[i]`.

    `out` needs room for `count` rounded up to a whole GROUP.
    """
    for i in range(0, count, GROUP):
        a, b = picks[i], picks[min(i + 1, count - 1)]
        c, d = picks[min(i + 2, count - 1)], picks[min(i + 3, count - 1)]
        to_a = to_b = to_c = to_d = simd.fill(0, np.float64, STRIP)
        for feature in range(centers.shape[1]):
            x = simd.load(strip, (feature, 0), STRIP)
            to_a += _term(x, centers[a, feature], angular)
            to_b += _term(x, centers[b, feature], angular)
            to_c += _term(x, centers[c, feature], angular)
            to_d += _term(x, centers[d, feature], angular)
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
def compare_lanes(strip: Any, other: Any, n_features: int, angular: bool) -> Any:
    """The squared distance, or the dot product, of two strips, lane by lane."""
    total = simd.fill(0, np.float64, STRIP)
    for feature in range(n_features):
        x, c = simd.load(strip, (feature, 0), STRIP), simd.load(other, (feature, 0), STRIP)
        total += _term(x, c, angular)
    return total


@inline
def add_to_total(row: int, distance: float, weights: Any, total: Any, distances: Any) -> None:
    """Add a row's weighted distance to an exact total. Empty arrays stand for absent ones."""
    if len(distances):
        distances[row] = distance
    limb, low, middle, high = exact.total_digits(
        distance * weights[row] if len(weights) else distance
    )
    total[limb] += low
    total[limb + 1] += middle
    total[limb + 2] += high


@kernel
def measure_pieces(
    pieces: Any,
    rows: Rows,
    weights: Any,
    labels: Any,
    centers: Rows,
    starts: Any,
    metric: int,
    scratch: Any,
    totals: Any,
    distances: Any,
) -> None:
    """Total each piece's weighted distances to its labeled centers."""
    strip, other = scratch
    angular = metric != rules.EUCLIDEAN
    for p in range(len(pieces)):
        total = totals[pieces[p, NUMBER]]
        for first in range(pieces[p, START], pieces[p, STOP], STRIP):
            count = min(STRIP, pieces[p, STOP] - first)
            own = simd.convert(max(pick(labels, first, count), 0), np.int64)
            load_strip(rows, consecutive(first, count), strip)
            load_strip(centers, own + starts[pieces[p, PROBLEM]], other)
            sums = lengths = compare_lanes(strip, other, rows.n_features, angular)
            if angular:
                lengths = compare_lanes(strip, strip, rows.n_features, angular)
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
                simd.store(lengths, 0, compare_lanes(strip, strip, rows.n_features, angular))
            for lane in range(count):
                for j in range(len(picks)):
                    out[first + lane, j] = plain_distance(metric, lengths[lane], sums[j, lane])


@inline
def plain_distance(metric: int, squared_length: float, comparison: float) -> float:
    """What `transform` reports, given a squared distance or a dot product."""
    if metric == rules.EUCLIDEAN:
        return math.sqrt(comparison)
    return rules.angular_distance(metric, squared_length, comparison)
