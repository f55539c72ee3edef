"""A copy of a small array by rows. A DataFrame's lie by columns, so each spans many cache lines."""

from typing import Any

import numpy as np

from flashkm_numba.cpu import simd
from flashkm_numba.cpu.jit import kernel
from flashkm_numba.cpu.rows import SQUARE, STRIP, Rows, consecutive, describe, load_strip, new_strip
from flashkm_numba.cpu.threads import SHORT_PIECE_ROWS, START, STOP, cut, share

MOST_BYTES = 2**24
_FEWEST_FEATURES = 16


@kernel
def _copy_pieces(pieces: Any, rows: Rows, strip: Any, out: Any) -> None:
    """`out` needs room for whole strips."""
    for p in range(len(pieces)):
        for first in range(pieces[p, START], pieces[p, STOP], STRIP):
            load_strip(rows, consecutive(first, pieces[p, STOP] - first), strip)
            for feature in range(0, rows.n_features, STRIP):
                at = min(feature, rows.n_features - STRIP)  # the last square overlaps
                square = simd.convert(simd.load(strip, (at, 0), SQUARE), out.dtype)
                simd.store_down(out, (first, at), simd.columns(square))


def by_rows(points: Any) -> Any:
    """The points with contiguous rows, if a fit would repay copying them and the copy is small."""
    if type(points) is not np.ndarray or points.strides[1] == points.itemsize:
        return points
    n_points, n_features = points.shape
    if (
        n_features < _FEWEST_FEATURES
        or points.nbytes > MOST_BYTES
        or points.dtype not in ("f4", "f8")
    ):
        return points
    rows, out = describe(points), np.empty((n_points + STRIP, n_features), points.dtype)
    pieces = cut(np.array([0, n_points]), SHORT_PIECE_ROWS)
    share(pieces, points.size, lambda some, _: _copy_pieces(some, rows, new_strip(n_features), out))
    return out[:n_points]
