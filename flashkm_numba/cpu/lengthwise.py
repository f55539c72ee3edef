"""`differences` for long, contiguous rows: a vector runs along the features.

The bounds hold for any order of a sum. Turning rows into a panel would cost more than comparing
them with a few centers, so a *band* of rows is read as it lies, a register from each.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from flashkm_numba.cpu import simd
from flashkm_numba.cpu.differences import Ranking, Rivals
from flashkm_numba.cpu.jit import inline, routine
from flashkm_numba.cpu.panels import PANEL, SHORTEST_DIRECTION, Loader
from flashkm_numba.cpu.rows import FLOAT32, FLOAT64, LEAST_LOOKAHEAD, Rows, load_line, prefetch_row

RUN = simd.REGISTER_LANES  # features
BAND = RUN // 2  # rows; their sums for two centers fill half of the registers, or all
_LINES = max(1, 4 * BAND * RUN // 64)  # the cache lines in a run of each row
_LOOKAHEAD = 2 * LEAST_LOOKAHEAD
_BEST, _SECOND, _TO_FIRST, _WINNERS = range(4)  # the lines of `ranks`; the last holds int32


@register_jitable
def suits(rows: Rows, n_clusters: int) -> bool:
    """Whether `rank_rows` is the quicker way."""
    fewest_features = RUN * (4 if n_clusters <= 4 else 8)
    is_long = rows.stride == rows.itemsize and rows.n_features >= fewest_features
    return is_long and (rows.kind == FLOAT32 or rows.kind == FLOAT64) and n_clusters <= 6


@routine
def _round_row(rows: Rows, row: int, origin: Any, normalize: bool, line: Any, out: Any) -> None:
    """As `panels.convert_rows`. The last run overlaps the one before."""
    address, last = rows.address + row * rows.row_stride, rows.n_features - RUN
    if rows.kind == FLOAT64:
        line = simd.array_at(address, (rows.n_features,), np.float64)
    else:
        load_line(rows, address, rows.n_features, line)
    unit = 1.0
    if normalize:
        squares = simd.fill(0, np.float64, RUN)
        for feature in range(0, rows.n_features, RUN):
            x = simd.load_first(line, feature, RUN, rows.n_features - feature)
            squares += x * x
        length = simd.total(squares)
        unit = np.nan if length < SHORTEST_DIRECTION else 1 / np.sqrt(length)
    for feature in range(0, rows.n_features, RUN):
        at = min(feature, last)
        simd.prefetch(address + rows.itemsize * at + 2 * _LOOKAHEAD, 2)
        x = simd.load(line, at, RUN) * unit - simd.load(origin, at, RUN)
        simd.store(out, at, simd.convert(x, np.float32))


@inline
def _gaps(addresses: Any, centers: Any, label: int, feature: int) -> tuple[Any, Any]:
    """From a run of each of the band's rows to this center and the next."""
    x = simd.load_each(4 * feature, addresses, np.float32, BAND, RUN)
    first = simd.repeat(simd.load(centers, (label, feature), RUN), BAND)
    return x - first, x - simd.repeat(simd.load(centers, (label + 1, feature), RUN), BAND)


@inline
def _distances(addresses: Any, centers: Any, label: int, ahead: int) -> tuple[Any, Any]:
    """Of a band's rows, squared, to this center and the next.

    Unless `ahead` is 0, a band's worth of memory is fetched from there.
    """
    last = centers.shape[1] - RUN
    a, b = _gaps(addresses, centers, label, last)
    overlaps = simd.repeat(simd.ramp(RUN), BAND) < -last % RUN  # with the loop's last run
    a, b = simd.where(overlaps, 0, a), simd.where(overlaps, 0, b)
    to_a, to_b = a * a, b * b
    for feature in range(0, last, RUN):
        if ahead:
            simd.prefetch(ahead + 4 * BAND * feature, _LINES)
        a, b = _gaps(addresses, centers, label, feature)
        to_a, to_b = simd.multiply_add(a, a, to_a), simd.multiply_add(b, b, to_b)
    return simd.totals(to_a, BAND), simd.totals(to_b, BAND)


@inline
def _locate_band(rows: Rows, band: Any, rivals: Rivals, angular: bool, loader: Loader) -> None:
    """Replace the numbers of a band's rows by where each lies in float32, as a copy if need be."""
    strip, panel, _ = loader
    line = simd.array_at(strip.ctypes.data, (strip.size,), np.float64)
    copies = simd.array_at(panel.ctypes.data, (PANEL, len(panel)), np.float32)
    for i in range(BAND):
        if rivals.rounded:
            _round_row(rows, band[i], rivals.origin, angular, line, copies[i])
            band[i] = copies[i].ctypes.data
        else:
            band[i] = rows.address + band[i] * rows.row_stride


@inline
def rank_rows(
    rows: Rows, picks: Any, count: int, rivals: Rivals, angular: bool, loader: Loader, ranks: Any
) -> Ranking:
    """As `differences.rank_panel`, for the first `count` of a vector of rows."""
    winners = simd.array_at(ranks[_WINNERS].ctypes.data, (PANEL,), np.int32)
    in_order = simd.lane(picks, PANEL - 1) - simd.lane(picks, 0) == PANEL - 1
    simd.store(loader.slots, 0, picks)
    for first in range(0, min(count, PANEL), BAND):
        band, ahead = loader.slots[first:], 0
        if not in_order:
            for row in band[BAND : 2 * BAND]:
                prefetch_row(rows, row)
        _locate_band(rows, band, rivals, angular, loader)
        if in_order and not rivals.rounded:  # rounding fetches its own rows
            ahead = band[0] + max(BAND * rows.row_stride, _LOOKAHEAD)
        best = second = simd.fill(np.inf, np.float32, BAND)
        labels = simd.fill(0, np.int32, BAND)
        for label in range(0, len(rivals.exact), 2):
            to_a, to_b = _distances(band, rivals.rough, label, 0 if label else ahead)
            best, second, labels = simd.keep_two(best, second, labels, to_a, label)
            best, second, labels = simd.keep_two(best, second, labels, to_b, label + 1)
            if label == 0:
                simd.store(ranks, (_TO_FIRST, first), to_a)
        simd.store(ranks, (_BEST, first), best)
        simd.store(ranks, (_SECOND, first), second)
        simd.store(winners, first, labels)
    return (
        simd.load(ranks, (_BEST, 0), PANEL),
        simd.load(ranks, (_SECOND, 0), PANEL),
        simd.load(winners, 0, PANEL),
        simd.load(ranks, (_TO_FIRST, 0), PANEL),
    )
