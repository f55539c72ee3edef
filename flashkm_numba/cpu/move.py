"""From sums to new centers, and the stop test: the end of an iteration."""

import math
from typing import Any, NamedTuple

import numpy as np

from flashkm_numba import exact, rules
from flashkm_numba.bits import float64_bits
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.jit import inline, kernel, round_up, routine
from flashkm_numba.cpu.rows import STRIP
from flashkm_numba.cpu.threads import PROBLEM, START, STOP, cut
from flashkm_numba.interface import Model

WARP = 32  # the partial sums of lane order; see `interface.Backend.move`
_HALF_LIMB = 1 << (exact.LIMB_BITS - 1)
_CENTERS_PER_PIECE = 4
_MARK_LANES = 64


class Workspace(NamedTuple):
    """What `move` keeps with a model. A *run* is 8 neighboring features of one center."""

    pieces: Any
    shifts: Any  # float64 [all centers]
    marks: Any  # int8 [all centers, runs]: 0 if the run and its sums are zero; empty if dense


def workspace_of(model: Model, is_sparse: bool = False) -> Workspace:
    """The model's workspace, made if need be. Sparse rows must mark the runs that they add to."""
    if model.workspace is None:
        pieces, shifts = cut(model.starts, _CENTERS_PER_PIECE), np.zeros(len(model.centers))
        model.workspace = Workspace(pieces, shifts, np.zeros((0, 0), np.int8))
    if is_sparse and not len(model.workspace.marks):
        n_centers, n_features = model.centers.shape  # the sums are still zero
        nonzero = np.zeros((n_centers, round_up(n_features, STRIP * _MARK_LANES)), bool)
        bits = model.centers.view(f"i{model.centers.itemsize}")  # a move must overwrite -0.0 too
        np.not_equal(bits, 0, out=nonzero[:, :n_features])
        marks = (nonzero.view(np.uint64) != 0).view(np.int8)
        model.workspace = model.workspace._replace(marks=marks)
    return model.workspace


def new_move_scratch(n_features: int) -> tuple[Any, Any, Any]:
    """A thread's scratch for `move_centers`."""
    n_runs = -(-n_features // STRIP)
    return np.arange(n_runs), np.empty((n_runs, STRIP)), np.zeros(WARP)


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
def _find_means(limbs: Any, lows: Any, runs: Any, means: Any) -> bool:
    """`exact.quotient` of one cluster's sums in these runs. False if it has no weight."""
    n_features = limbs.shape[1] - 1
    heads, tails = _to_float_pairs(limbs, n_features, 1, lows[1])
    weight, weight_tail = simd.total(heads), simd.total(tails)
    if not weight > 0:
        return False
    lift = 2.0**100 if weight < 2.0**-900 else 1.0
    bottom = weight * lift
    inverse = 1.0 / bottom
    for i in range(len(runs)):
        first = runs[i] * STRIP
        head, tail = _to_float_pairs(limbs, first, n_features - first, lows[0])
        top = head * lift
        guess = top * inverse
        rest = simd.fused(guess, -weight_tail, tail)
        rest = simd.fused(rest, lift, simd.fused(guess, -bottom, top))
        simd.store(means, (i, 0), simd.fused(rest, inverse, guess))
    return True


@inline
def _add_squares(partial: Any, run: int, values: Any) -> None:
    """Add one run's squares to the partial sums of lane order."""
    lane = run * STRIP % WARP
    simd.store(partial, lane, simd.load(partial, lane, STRIP) + values * values)


@inline
def _take_total(partial: Any) -> float:
    total = simd.total(simd.load(partial, 0, WARP))
    simd.store(partial, 0, simd.fill(0, np.float64, WARP))
    return total


@routine
def _list_marked(marks: Any, limbs: Any, center: Any, runs: Any) -> int:
    """List a center's marked runs, and unmark those that have become zero. Return their number."""
    count = kept = 0
    for first in range(0, len(marks), _MARK_LANES):
        count = simd.list_bits(
            simd.bit_set(simd.load(marks, first, _MARK_LANES) > 0), first, runs, count
        )
    for run in runs[:count]:
        first, width = run * STRIP, len(center) - run * STRIP
        values = simd.convert(simd.load_first(center, first, STRIP, width), np.float64)
        zero = simd.reinterpret(values, np.int64) == 0  # which -0.0 is not
        for limb in range(len(limbs)):
            zero = zero & (simd.load_first(limbs, (limb, first), STRIP, width) == 0)
        marks[run], runs[kept] = simd.bit_set(zero) != 0xFF, run
        kept += marks[run]
    return kept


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
    marks: Any,
    scratch: Any,
) -> None:
    """Move the centers of the problems in this state."""
    all_runs, means, partial = scratch
    for p in range(len(pieces)):
        problem = pieces[p, PROBLEM]
        if progress[problem, rules.STATE] != state:
            continue
        for index in range(pieces[p, START], pieces[p, STOP]):
            center, runs = centers[index], all_runs
            if len(marks):
                runs = runs[: _list_marked(marks[index], sums[index], center, runs)]
            length = 1.0 if _find_means(sums[index], lows[problem], runs, means) else 0.0
            if angular and length > 0:
                for i in range(len(runs)):
                    _add_squares(partial, runs[i], simd.load(means, (i, 0), STRIP))
                length = math.sqrt(_take_total(partial))
            for i in range(len(runs) if length > 0 else 0):
                first, mean = runs[i] * STRIP, simd.load(means, (i, 0), STRIP)
                old = simd.load_first(center, first, STRIP, len(center) - first)
                new = simd.convert(mean / length if angular else mean, centers.dtype)
                simd.store_first(center, first, new, len(center) - first)
                _add_squares(
                    partial, runs[i], simd.convert(new, np.float64) - simd.convert(old, np.float64)
                )
            shifts[index] = _take_total(partial)


@kernel
def close_iterations(starts: Any, shifts: Any, state: int, progress: Any) -> None:
    """Apply the stop rules to the problems in this state."""
    for p in range(len(progress)):
        if progress[p, rules.STATE] == state:
            shift = lane_sum(shifts[starts[p] : starts[p + 1]])
            rules.close_iteration(progress[p], shift)
