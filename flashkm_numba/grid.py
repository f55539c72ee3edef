"""From a survey of the rows to the fixed-point grid of their sums, or to a refusal."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import exact, rules
from flashkm_numba.interface import Array, Grid, Model, Source

# For each float type: its mantissa bits, and the exponent of its smallest number.
_FLOATS = {"float16": (11, -24), "bfloat16": (8, -133), "float32": (24, -149)}
_FLOAT64 = (53, -1074)
_SMALLEST_SQUARABLE = 2.0**-511


def center_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32 for float32 and the narrower floats; float64 for all else."""
    return np.dtype(np.float32 if dtype.kind in "fV" and dtype.itemsize <= 4 else np.float64)


def largest_allowed(n_features: int) -> float:
    """Beyond this size of a value, a squared distance can overflow float64."""
    return float(2.0**511 / n_features**0.5)


def refuse(bad: NDArray[np.bool_], complaint: str) -> None:
    """Raise for the first bad problem, naming it if there are several."""
    if np.count_nonzero(bad):
        where = f"Problem {bad.argmax()}: " if len(bad) > 1 else ""
        raise ValueError(where + complaint)


def checked_survey(source: Source, centers: Array | None = None) -> NDArray[np.float64]:
    """The source's survey, unless it shows values whose distances float64 cannot hold.

    `centers` are given if they stay put. Tiny rows then have distances if some center is not tiny.
    """
    survey = source.survey()
    largest, limit = survey[:, 1], largest_allowed(source.n_features)
    sizes = largest.tolist()  # for a few problems, NumPy would take far longer to look
    if not sum(sizes) < limit:
        refuse(np.isnan(largest), "X contains NaN. Drop or impute the missing values.")
        refuse(np.isinf(largest), "X contains infinity.")
        refuse(
            largest >= limit,
            f"X has values beyond {limit:.1e}, so squared distances overflow float64. Rescale it.",
        )
    if min(sizes) < _SMALLEST_SQUARABLE:
        if centers is not None:
            largest = np.maximum(largest, float(abs(centers).max()))
        refuse(
            (largest > 0) & (largest < _SMALLEST_SQUARABLE),
            f"All of X is under {_SMALLEST_SQUARABLE:.1e}, so squared distances underflow float64. "
            "Rescale it.",
        )
    return survey


def choose_grid(source: Source, metric: int) -> Grid:
    """A grid that holds every term of every sum exactly. It depends on no order or chunking."""
    # 2**(exponent - 1) <= value < 2**exponent; zero and infinity give 0.
    exponents = np.frexp(checked_survey(source))[1]
    return _grid(exponents.tobytes(), source.dtype, source.n_features, source.weighted, metric)


@lru_cache(maxsize=4)
def _grid(
    packed: bytes, dtype: np.dtype[Any], n_features: int, weighted: bool, metric: int
) -> Grid:
    """Remembered, since it would take a good part of a small fit."""
    exponents = np.frombuffer(packed, np.intc).reshape(-1, 4).astype(np.int64)
    least, highs = exponents[:, ::2], exponents[:, 1::2]  # of the features, and of the weights
    if metric == rules.COSINE:
        least[:, 0] -= highs[:, 0] + n_features.bit_length() + 1
        highs[:, 0] = 1
    if weighted:
        least[:, 0] += least[:, 1] - 1
        highs[:, 0] += highs[:, 1]
    rounded = weighted or metric == rules.COSINE  # a term is a float64 product
    bits, floor = _FLOAT64 if rounded else _FLOATS.get(dtype.name, _FLOAT64)
    lows = np.maximum(least - bits, 0 if dtype.kind in "biu" and not rounded else floor)
    if not weighted:
        lows[:, 1] = 0
    span = (highs - lows).max() + 1
    return Grid(lows, max(1, -(-int(span) // exact.LIMB_BITS)))


def refuse_underflow(source: Source, model: Model, inertia: NDArray[np.float64]) -> None:
    """Raise if a fit could tell no rows apart because they differ only by tiny values.

    The survey misses this when an ordinary constant column stands beside the tiny ones.
    """
    tiny = np.ldexp(1.0, model.grid.lows[:, 0] + _FLOAT64[0]) < _SMALLEST_SQUARABLE
    suspect = tiny & (inertia == 0) & (np.diff(model.starts) > 1)
    if suspect.any():
        sizes = source.backend.download(source.sizes(model))
        largest = np.maximum.reduceat(sizes, model.starts[:-1])
        refuse(
            suspect & (largest == np.diff(source.starts)),
            "The rows of X differ so little that all squared distances underflow float64. "
            "Rescale it.",
        )
