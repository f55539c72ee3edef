"""Centers that the caller gives: checked, and where the back end can use them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import arrays
from flashkm_numba.grid import largest_allowed, refuse
from flashkm_numba.interface import Array, Backend, Indices


def _refuse_centers(bad: NDArray[np.bool_], starts: Indices, complaint: str) -> None:
    refuse(np.logical_or.reduceat(bad, starts[:-1]), complaint)


def check_center_values(centers: Array, starts: Indices, name: str) -> None:
    """Refuse float32 or float64 centers to which a distance would not be finite."""
    limit = largest_allowed(centers.shape[1])
    sizes = abs(centers)
    if not float(sizes.max()) < limit:
        largest = arrays.to_host(sizes.max(axis=1)).astype(np.float64)
        complaint = f"{name} contains NaN, infinity or a value too large for {centers.dtype}."
        _refuse_centers(~np.isfinite(largest), starts, complaint)
        complaint = f"{name} has values beyond {limit:.1e}, so squared distances overflow float64."
        _refuse_centers(largest >= limit, starts, complaint)


def unit_length(centers: NDArray[Any], starts: Indices, name: str) -> NDArray[Any]:
    """Host centers scaled to length 1. Those within 2 eps of it stay, so twice is as once."""
    largest = np.abs(centers).max(axis=1, keepdims=True)
    _refuse_centers(largest[:, 0] == 0, starts, f"{name} has a zero row, which has no direction.")
    exponents = np.frexp(largest)[1]
    scaled = np.ldexp(centers.astype(np.float64), -exponents)  # so that no square underflows
    lengths = np.sqrt((scaled * scaled).sum(axis=1, keepdims=True))
    unit = np.abs(np.ldexp(lengths, exponents) - 1) <= 2 * np.finfo(centers.dtype).eps
    return np.where(unit, centers, (scaled / lengths).astype(centers.dtype))


def given_centers(
    centers: Array,
    starts: Indices,
    dtype: Any,
    backend: Backend,
    name: str,
    normalize: bool,
    will_move: bool = True,
) -> Array:
    """The caller's centers, in `dtype` and on the back end's device; a copy if they will move."""
    centers, largest = backend.adopt(centers, dtype, will_move)
    if not largest < largest_allowed(centers.shape[1]):
        check_center_values(centers, starts, name)
    if normalize:
        centers = backend.upload(unit_length(backend.download(centers), starts, name))
    return centers
