"""Totals round once, as a sum of fractions would."""

import math
import sys
from fractions import Fraction

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from flashkm_numba import exact

LARGEST = sys.float_info.max
TERMS = st.lists(st.floats(0, LARGEST), max_size=6)


def rounded(terms):
    try:
        return float(sum(map(Fraction, terms)))
    except OverflowError:
        return math.inf


@given(st.lists(TERMS, min_size=1, max_size=4))
@example([[LARGEST, 2.0**969], [LARGEST, 2.0**970], [], [5e-324] * 3])
@example([[2.0**53, 1.0], [2.0**53, 1.0, 5e-324]])
def test_a_total_is_the_rounded_sum_of_its_terms(problems):
    totals = np.zeros((len(problems), exact.TOTAL_LIMBS), np.int64)
    for total, terms in zip(totals, problems, strict=True):
        for limb, *digits in map(exact.total_digits, terms):
            total[limb : limb + 3] += digits
    assert exact.totals_to_floats(totals) == [*map(rounded, problems)]


def test_a_limb_of_a_total_has_no_sign():
    totals = np.zeros((1, exact.TOTAL_LIMBS), np.int64)
    totals[0, 36] = -(2**63)
    assert exact.totals_to_floats(totals) == [2.0 ** (63 + 36 * exact.LIMB_BITS + exact.TOTAL_LOW)]
