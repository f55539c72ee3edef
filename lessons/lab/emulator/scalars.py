"""Casts and bit operations with the GPU's semantics."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np


@cache
def cast_to(dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    """A C cast. Integers come out as Python's, which mix with any other without surprises."""
    if dtype.kind == "b":
        return bool
    if dtype.kind not in "iu":
        return dtype.type  # type: ignore[no-any-return]
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    mask = high - low

    def cast(value: Any) -> int:
        if type(value) is not int:
            if isinstance(value, float | np.floating):
                # The GPU saturates when it converts a float.
                return 0 if math.isnan(value) else int(min(max(float(value), low), high))
            value = int(value)
        return value if low <= value <= high else ((value - low) & mask) + low  # type: ignore[no-any-return]

    # With this attribute NumPy accepts the cast wherever it accepts a dtype.
    cast.dtype = dtype  # type: ignore[attr-defined]
    return cast


def fma(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once; in float32 if all three are."""
    if type(a) is type(b) is type(c) is np.float32:
        product, addend = float(a) * float(b), float(c)  # 48 bits: exact
        total = product + addend
        part = total - product
        lost = (product - (total - part)) + (addend - part)
        if lost and math.isfinite(total) and not int(total / math.ulp(total)) & 1:
            # Rounding to odd first keeps the second rounding from breaking a false tie.
            total = math.nextafter(total, math.copysign(math.inf, lost))
        return np.float32(total)
    plain = np.float64(a) * np.float64(b) + np.float64(c)
    if c == 0 or not math.isfinite(plain):
        return plain
    return np.float64(Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)))


def _width(value: int) -> int:
    """A Python integer has no width, so take the narrower of 32 and 64 bits that holds it."""
    return 32 if -(2**31) <= value < 2**32 else 64


def popc(value: int) -> int:
    """The number of set bits."""
    return (int(value) % (1 << _width(value))).bit_count()


def clz(value: int) -> int:
    """The number of leading zero bits."""
    return _width(value) - (int(value) % (1 << _width(value))).bit_length()


def ffs(value: int) -> int:
    """The position of the lowest set bit, from 1; 0 if there is none."""
    return (int(value) & -int(value)).bit_length()


# `math` turns float32 into float64 and raises on bad input; the GPU does neither.
MATH = {
    math.sqrt: np.sqrt,
    math.fabs: np.fabs,
    math.exp: np.exp,
    math.log: np.log,
    math.log2: np.log2,
    math.ldexp: np.ldexp,
    math.copysign: np.copysign,
}
