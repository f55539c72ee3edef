"""Rough counts of the cycles that one row takes, by which a way to label is chosen."""

from flashkm_numba.cpu import lengthwise
from flashkm_numba.cpu.distances import GROUP
from flashkm_numba.cpu.jit import round_up
from flashkm_numba.cpu.rows import FLOAT32, Rows
from flashkm_numba.cpu.simd import REGISTER_LANES

SORT_COST = 12  # to give a row a slot among those of its cluster
_CACHED_BYTES = 2**24  # more rows come from memory, whose pace no way of reading them can beat
_SHORTLIST = 64  # a hope for the centers that a sorted tile meets, beyond an eighth of all


def read_cost(rows: Rows, angular: bool) -> float:
    """To bring a row into a panel."""
    is_plain = rows.kind == FLOAT32 and rows.stride == rows.itemsize and not angular
    if is_plain:
        return 2 + 0.3 * rows.n_features
    return 4 + (1.3 if angular else 1.0) * rows.n_features


def picking_cost(rows: Rows) -> float:
    """What it adds to read a row out of order."""
    return 8 + (0 if rows.stride == rows.itemsize else 2 * rows.n_features)


def exact_cost(n_features: int) -> float:
    """Of one float64 distance."""
    return 2 * (n_features + 3) / REGISTER_LANES


def direct_cost(n_clusters: int, rows: Rows, angular: bool) -> float:
    """To read a row and label it by direct differences."""
    if lengthwise.suits(rows, n_clusters) and rows.end - rows.address <= _CACHED_BYTES:
        reading = 0.05 if rows.kind == FLOAT32 and not angular else 0.4
        return 10 + rows.n_features * (reading + 0.8 * round_up(n_clusters, 2) / REGISTER_LANES)
    each = 0.8 * (rows.n_features + 2) / REGISTER_LANES
    return read_cost(rows, angular) + round_up(n_clusters, GROUP) * each


def lone_cost(n_clusters: int, n_features: int) -> float:
    """To label one of a few rows."""
    return n_clusters * (20 + 4 * n_features / REGISTER_LANES)


def pack_cost(n_features: int) -> float:
    """To round a row."""
    return 14 + n_features


def score_cost(n_features: int) -> float:
    """To score a rounded row against one center."""
    return (n_features + 12) / (4 * REGISTER_LANES)


def fetch_cost(n_features: int) -> float:
    """To bring in a rounded row, however few centers it meets."""
    return 4 + n_features / 8


def screen_cost(n_clusters: int, n_features: int, shortlists: bool) -> float:
    """To label a rounded row."""
    n_met = min(n_clusters, _SHORTLIST + n_clusters // 8) if shortlists else n_clusters
    return fetch_cost(n_features) + 1.2 * round_up(n_met, GROUP) * score_cost(n_features)
