"""Sums that do not depend on the order of their terms.

A float64 is cut into integer *digits* on a grid: digit `i` counts units of
`2 ** (low + LIMB_BITS * i)`. Digits add up in int64 *limbs* without rounding, so threads, chunks
and workers may add them in any order, and a row can be taken out of a sum again. Only the way
back to a float rounds, and it depends on the sum's value alone.

The scalar functions here are compiled into both back ends.
"""

import math
from itertools import compress, repeat
from operator import add, lshift
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from flashkm_numba.bits import bits_float64, float64_bits, fma

LIMB_BITS = 30
MAX_ROWS = 2**34 - 1  # digits are at most 2**29 in size, so this many fit in an int64
_HIGHEST_UNIT = 970  # the exponent beyond which a `rounder` would overflow

# A *total* (an inertia) has limbs for the whole float64 range, so it needs no survey of its terms.
TOTAL_LOW = -1074
TOTAL_LIMBS = 72
_OVERFLOW = 2**1024 - 2**970  # the least number that rounds to infinity


@register_jitable
def product(a: float, b: float) -> float:
    """a * b, rounded now: the GPU compiler would fuse a plain product into the next addition."""
    return fma(a, b, 0.0)


@register_jitable
def rounder(low: int, limb: int) -> float:
    """1.5 * 2**52 units of this limb: adding it rounds a smaller number to whole units."""
    exponent = min(low + LIMB_BITS * limb, _HIGHEST_UNIT) + 52
    return bits_float64(((exponent + 1023) << 52) | (1 << 51))


@register_jitable
def split(value: float, magic: float) -> tuple[int, float]:
    """Take one digit off `value`, given its limb's `rounder`. Go from the top limb down."""
    rounded = value + magic
    return float64_bits(rounded) - float64_bits(magic), value - (rounded - magic)


@register_jitable
def to_float_pair(limbs: Any, low: int) -> tuple[float, float]:
    """The value of a vector of limbs as head + tail, good to about 100 bits."""
    if len(limbs) == 1 and abs(limbs[0]) < 1 << 51:  # the same result, in far fewer steps
        magic = rounder(low, 0)
        return bits_float64(float64_bits(magic) + limbs[0]) - magic, 0.0
    head, tail, carry = 0.0, 0.0, 0
    half = 1 << (LIMB_BITS - 1)
    for limb in range(len(limbs) + 2):
        # Carrying makes the digits unique, however the limbs came about.
        if limb < len(limbs):
            carry += limbs[limb]
        digit = ((carry + half) & (2 * half - 1)) - half
        carry = (carry - digit) >> LIMB_BITS
        if digit != 0:
            magic = rounder(low, limb)
            term = bits_float64(float64_bits(magic) + digit) - magic
            total = term + head
            tail += head - (total - term)
            head = total
    return head, tail


@register_jitable
def quotient(numerator: tuple[float, float], denominator: tuple[float, float]) -> float:
    """Divide two float pairs, with an error of barely half an ulp."""
    lift = 2.0**100 if denominator[0] < 2.0**-900 else 1.0  # keeps the inverse finite
    top, bottom = product(numerator[0], lift), product(denominator[0], lift)
    inverse = 1.0 / bottom
    guess = product(top, inverse)
    rest = fma(fma(-guess, denominator[1], numerator[1]), lift, fma(-guess, bottom, top))
    return fma(rest, inverse, guess)


@register_jitable
def total_digits(value: float) -> tuple[int, int, int, int]:
    """Cut a non-negative float64 for a total: its lowest limb, then three digits upwards."""
    bits = float64_bits(value)
    exponent = (bits >> 52) & 0x7FF
    mantissa = (bits & ((1 << 52) - 1)) | (min(exponent, 1) << 52)
    position = max(exponent, 1) - 1
    limb = position // LIMB_BITS
    offset = position - limb * LIMB_BITS
    mask = (1 << LIMB_BITS) - 1
    upper = mantissa >> (LIMB_BITS - offset)
    return limb, (mantissa & (mask >> offset)) << offset, upper & mask, upper >> LIMB_BITS


def totals_to_floats(totals: NDArray[np.int64]) -> list[float]:
    """Round each row of `TOTAL_LIMBS` limbs, once; too large a sum gives inf."""
    used = [*compress(range(TOTAL_LIMBS), np.bitwise_or.reduce(totals).tolist())]
    lowest = min([*used, -TOTAL_LOW // LIMB_BITS])  # so that Python's integers stay short
    columns, counts = totals.view(np.uint64).T, [0] * len(totals)
    for limb in used:
        terms = map(lshift, columns[limb].tolist(), repeat(LIMB_BITS * (limb - lowest)))
        counts = [*map(add, counts, terms)]
    one = 1 << -(TOTAL_LOW + LIMB_BITS * lowest)
    limit = _OVERFLOW * one
    return [count / one if count < limit else math.inf for count in counts]


def digits(terms: NDArray[np.float64], lows: Any, n_limbs: int) -> NDArray[np.int64]:
    """`split` for arrays: terms [..., n] give [..., n_limbs, n]. `lows` is broadcast to them."""
    result = np.empty((*terms.shape[:-1], n_limbs, terms.shape[-1]), np.int64)
    for limb in reversed(range(n_limbs)):
        magics = np.ldexp(1.5, np.minimum(lows + LIMB_BITS * limb, _HIGHEST_UNIT) + 52)
        rounded = terms + magics
        result[..., limb, :] = rounded.view(np.int64) - magics.view(np.int64)
        terms = terms - (rounded - magics)
    return result
