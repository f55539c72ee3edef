"""How far a score can be from the truth. `docs/cpu.md` derives each formula.

A score stands for |c|^2 - 2 x.c, where x and c are the row and the center after rounding to int16.
Arguments are float32 vectors over rows, in the units of the problem's frame:

- `norm` and `square`: the rounded row's length, and that squared;
- `blur`: the length of the row's rounding error, as a share of `norm`;
- `limits`: the worst case among the problem's centers.
"""

from typing import Any, NamedTuple

import numpy as np

from flashkm_numba.cpu import simd
from flashkm_numba.cpu.jit import inline

CLAMP = 2.0**50  # coordinates are cut off here, so that squares fit in float32
SMALLEST_NORM = 2.0**-55
_TRUSTED = 2.0**45  # no clamped vector is within this reach of a row this short
_ROUNDOFF = 2.0**-24
_SAFETY = 1 + 2.0**-12  # covers the float32 rounding of these formulas themselves


class Limits(NamedTuple):
    """The largest of each of these among a problem's centers."""

    norm: float
    blur: float
    haze: float  # by how much squared distance the contract's winner may trail the nearest center


@inline
def reach(score: Any, norm: Any, square: Any, blur: Any, limits: Limits) -> Any:
    """No center that ties or beats the one with this score is farther from the row than this."""
    rounded = simd.sqrt(max(square + score, 0) + square * (17 * _ROUNDOFF) + limits.haze)
    radius = (rounded + 2 * (blur + limits.blur) * norm) * (_SAFETY + 4 * limits.blur)
    return simd.where(radius + norm < _TRUSTED, radius, np.inf)


@inline
def margin(norms: Any, radius: Any, norm: Any, blur: Any, limits: Limits) -> Any:
    """A center whose score trails the best by more than this has lost.

    `norms` is at least the sum of the two centers' lengths, and `radius` is the best's `reach`.
    """
    from_centers = norms * radius * (2 * limits.blur)
    from_row = 2 * blur * norm * min(norms, 2 * radius)
    from_floats = (2 * norms * (norms + 4 * norm) + radius * radius) * _ROUNDOFF
    return (from_centers + from_row + from_floats + limits.haze) * _SAFETY


@inline
def widest_margin(radius: Any, norm: Any, blur: Any, limits: Limits) -> Any:
    """The `margin` for any two centers within this radius."""
    return margin(2 * min(norm + radius, limits.norm), radius, norm, blur, limits)


@inline
def least_distance(score: Any, norm: Any, square: Any, blur: Any, limits: Limits) -> Any:
    """The center with this score is at least this far from the row."""
    rounded = simd.sqrt(max(square + score - square * (18 * _ROUNDOFF) - limits.haze, 0))
    return max(rounded * (1 / _SAFETY - limits.blur) - (blur + limits.blur) * norm * _SAFETY, 0)
