"""From sums to new centers, and the stop test: the end of an iteration."""

import math
from typing import Any

import numpy as np

from flashkm_numba import exact, rules
from flashkm_numba.bits import float64_bits
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.jit import inline, kernel, routine
from flashkm_numba.cpu.rows import STRIP
from flashkm_numba.cpu.threads import PROBLEM, START, STOP

WARP = 32  # the partial sums of lane order; see `interface.Backend.move`
_HALF_LIMB = 1 << (exact.LIMB_BITS - 1)


@routine
def lane_sum(terms: Any) -> float:
    """The sum in lane order."""
    partial = simd.fill(0, np.float64, WARP)
    for first in range(0, len(terms), WARP):
        partial += simd.load_first(terms, first, WARP, len(terms) - first)
    return simd.total(partial)


@inline
def _to_float_pairs(limbs: Any, column: int, count: int, low: int) -> tuple[Any, Any]:
    """`exact.to_float_pair` for up to 8 neighboring columns at once."""
    head = tail = simd.fill(0, np.float64, STRIP)
    carry = simd.fill(0, np.int64, STRIP)
    for limb in range(len(limbs) + 2):
        if limb < len(limbs):
            carry += simd.load_first(limbs, (limb, column), STRIP, count)
        digit = ((carry + _HALF_LIMB) & (2 * _HALF_LIMB - 1)) - _HALF_LIMB
        carry = (carry - digit) >> exact.LIMB_BITS
        magic = exact.rounder(low, limb)
        term = simd.reinterpret(digit + float64_bits(magic), np.float64) - magic
        total = term + head
        tail += head - (total - term)
        head = total
    return head, tail


@routine
def _find_means(limbs: Any, lows: Any, means: Any) -> bool:
    """`exact.quotient` of one cluster's sums, 8 features at a time. False if it has no weight."""
    n_features = limbs.shape[1] - 1
    heads, tails = _to_float_pairs(limbs, n_features, 1, lows[1])
    weight, weight_tail = simd.total(heads), simd.total(tails)
    if not weight > 0:
        return False
    lift = 2.0**100 if weight < 2.0**-900 else 1.0
    bottom = weight * lift
    inverse = 1.0 / bottom
    for first in range(0, n_features, STRIP):
        count, mean = n_features - first, simd.fill(0, np.float64, STRIP)
        bits = simd.fill(0, np.int64, STRIP)
        for limb in range(len(limbs)):
            bits = bits | simd.load_first(limbs, (limb, first), STRIP, count)
        if simd.bit_set(bits == 0) != 0xFF:  # the sums of sparse rows are mostly zero
            head, tail = _to_float_pairs(limbs, first, count, lows[0])
            top = head * lift
            guess = top * inverse
            rest = simd.fused(guess, -weight_tail, tail)
            rest = simd.fused(rest, lift, simd.fused(guess, -bottom, top))
            mean = simd.fused(rest, inverse, guess)
        simd.store(means, first, mean)
    return True


@kernel
def find_starved(starts: Any, sums: Any, progress: Any) -> None:
    """A cluster of no weight holds its problem up."""
    for problem in range(len(progress)):
        if progress[problem, rules.STATE] != rules.RUNNING:
            continue
        for center in range(starts[problem], starts[problem + 1]):
            carry, empty = 0, True
            for limb in range(sums.shape[1]):  # limbs may cancel without being zero
                carry += sums[center, limb, -1]
                empty &= carry & (2 * _HALF_LIMB - 1) == 0
                carry >>= exact.LIMB_BITS
            if empty and carry == 0:
                progress[problem, rules.STATE] = rules.STARVED


@kernel
def move_centers(
    pieces: Any,
    progress: Any,
    state: int,
    sums: Any,
    lows: Any,
    angular: bool,
    centers: Any,
    shifts: Any,
    means: Any,
) -> None:
    """Move the centers of the problems in this state. `means` is zero-padded to a whole WARP."""
    n_features = centers.shape[1]
    for p in range(len(pieces)):
        problem = pieces[p, PROBLEM]
        if progress[problem, rules.STATE] != state:
            continue
        for center in range(pieces[p, START], pieces[p, STOP]):
            length = 1.0 if _find_means(sums[center], lows[problem], means) else 0.0
            if angular and length > 0:
                squares = simd.fill(0, np.float64, WARP)
                for first in range(0, n_features, WARP):
                    squares += simd.load(means, first, WARP) * simd.load(means, first, WARP)
                length = math.sqrt(simd.total(squares))
            squares = simd.fill(0, np.float64, WARP)
            for first in range(0, n_features if length > 0 else 0, WARP):
                index, count, mean = (
                    (center, first),
                    n_features - first,
                    simd.load(means, first, WARP),
                )
                if angular:
                    mean = mean / length
                old, new = (
                    simd.load_first(centers, index, WARP, count),
                    simd.convert(mean, centers.dtype),
                )
                simd.store_first(centers, index, new, count)
                step = simd.convert(new, np.float64) - simd.convert(old, np.float64)
                squares += step * step
            shifts[center] = simd.total(squares)


@kernel
def close_iterations(
    starts: Any,
    shifts: Any,
    thresholds: Any,
    max_iter: int,
    state: int,
    progress: Any,
    journal: Any,
) -> None:
    """Apply the stop rules to the problems in this state."""
    for p in range(len(progress)):
        if progress[p, rules.STATE] == state:
            shift = lane_sum(shifts[starts[p] : starts[p + 1]])
            rules.close_iteration(progress[p], journal[p], shift, thresholds[p], max_iter)
