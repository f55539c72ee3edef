"""Comparing a panel with centers by direct differences in float32, and how far that can err.

The error is a share of each distance, so this resolves groups that are too tight for the screen.
`docs/cpu.md` derives the bounds.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from flashkm_numba.cpu import simd
from flashkm_numba.cpu.codebook import haze_of
from flashkm_numba.cpu.distances import GROUP
from flashkm_numba.cpu.jit import inline, round_up
from flashkm_numba.cpu.panels import FEATURE_LINES, PANEL
from flashkm_numba.cpu.rows import STRIP, Rows, load_line

_LARGEST = float(np.finfo(np.float32).max)
_LOG_PANEL = PANEL.bit_length() - 1

# For each row of a panel: its least squared distance, the next least, the label of the least, and
# its squared distance to the first center.
Ranking = tuple[Any, Any, Any, Any]


class Rivals(NamedTuple):
    """One problem's centers."""

    exact: Any  # float64 [n_clusters, n_features]
    rough: Any  # float32: those less `origin`, and then centers at infinity up to a whole GROUP
    origin: Any  # float64 [n_features]: zeros, or the first center if anything is `rounded`
    rounded: bool  # whether the rows or the centers lose bits on the way to float32
    growth: float  # the largest ratio of two computed distances that could truly be equal
    haze: float  # what underflow and the contract's own arithmetic can add to a squared distance


def new_rivals_room(n_clusters: int, n_features: int) -> tuple[Any, Any, Any]:
    """Room for `take_rivals`."""
    size = round_up(n_clusters, GROUP) * n_features + STRIP
    return np.empty(size), np.empty(size, np.float32), np.zeros(n_features + STRIP)


@inline
def take_rivals(
    centers: Rows, first: int, count: int, rounded: bool, angular: bool, room: Any
) -> Rivals:
    """Copy `count` of the centers, which are in C order."""
    (wide, narrow, zeros), n_features = room, centers.n_features
    origin, height = wide if rounded else zeros, (count + GROUP - 1) // GROUP * GROUP
    load_line(centers, centers.address + first * centers.row_stride, count * n_features, wide)
    for label in range(height):
        for feature in range(0, n_features, STRIP):  # the next center overwrites what spills over
            place, values = label * n_features + feature, simd.fill(np.inf, np.float64, STRIP)
            if label < count:
                values = simd.load(wide, place, STRIP) - simd.load(origin, feature, STRIP)
            simd.store(narrow, place, simd.convert(values, np.float32))
    exact = simd.array_at(wide.ctypes.data, (count, n_features), np.float64)
    rough = simd.array_at(narrow.ctypes.data, (height, n_features), np.float32)
    growth, haze = math.exp((n_features + 16) * 1.001 * 2.0**-23), n_features * 2.0**-120
    for label in range(count if angular else 0):
        haze = max(haze, haze_of(exact[label], 1.0, angular))
    return Rivals(exact, rough, origin, rounded, growth, haze)


@inline
def _add_square(total: Any, difference: Any) -> Any:
    return simd.multiply_add(difference, difference, total)


@inline
def rank_panel(panel: Any, centers: Any, ahead: Any, pace: int) -> Ranking:
    """Compare a panel with all centers.

    Meanwhile memory is fetched from each of the addresses `ahead` in turn, `pace` bytes a round.
    """
    best = second = to_first = simd.fill(np.inf, np.float32, PANEL)
    winners, step = simd.fill(0, np.int32, PANEL), 0
    for label in range(0, len(centers), GROUP):
        to_a = to_b = to_c = to_d = simd.fill(0, np.float32, PANEL)
        for feature in range(centers.shape[1]):
            address = simd.item(ahead, step & (PANEL - 1)) + (step >> _LOG_PANEL) * pace
            simd.prefetch(address, FEATURE_LINES)
            x, step = simd.load(panel, (feature, 0), PANEL), step + 1
            to_a = _add_square(to_a, x - simd.item(centers, (label, feature)))
            to_b = _add_square(to_b, x - simd.item(centers, (label + 1, feature)))
            to_c = _add_square(to_c, x - simd.item(centers, (label + 2, feature)))
            to_d = _add_square(to_d, x - simd.item(centers, (label + 3, feature)))
        best, second, winners = simd.keep_two(best, second, winners, to_a, label)
        best, second, winners = simd.keep_two(best, second, winners, to_b, label + 1)
        best, second, winners = simd.keep_two(best, second, winners, to_c, label + 2)
        best, second, winners = simd.keep_two(best, second, winners, to_d, label + 3)
        to_first = to_first if label else to_a
    return best, second, winners, to_first


@inline
def limit_of(best: Any, to_first: Any, rivals: Rivals) -> Any:
    """A center whose computed squared distance exceeds this has lost to the one at `best`."""
    limit = best * rivals.growth + rivals.haze
    if not rivals.rounded:
        return limit
    length = simd.sqrt(to_first)  # the first center is the origin
    distance = simd.sqrt(limit) + length * (rivals.growth * 2.0**-22)
    return distance * distance


@inline
def lead_of(second: Any, limit: Any, rivals: Rivals) -> Any:
    """The best center is nearer than any other by at least this; see `leads`."""
    return simd.sqrt(min(_LARGEST, second)) * (1 / rivals.growth) - simd.sqrt(limit)
