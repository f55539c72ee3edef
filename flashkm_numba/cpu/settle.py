"""Settle: decide the rows that the screen could not, in float64."""

from typing import Any

from flashkm_numba.cpu import bounds, simd
from flashkm_numba.cpu.bounds import Limits
from flashkm_numba.cpu.codebook import Centers
from flashkm_numba.cpu.distances import nearest_in_strip
from flashkm_numba.cpu.jit import routine
from flashkm_numba.cpu.packing import BLUR, NORM
from flashkm_numba.cpu.rows import STRIP, Rows, load_strip, pick, prefetch_row
from flashkm_numba.cpu.screen import Bench, Scratch


@routine
def _gather_rivals(
    lane: int,
    facts: Any,
    center_facts: Any,
    n_listed: int,
    limits: Limits,
    scratch: Scratch,
    rivals: Any,
    count: int,
) -> int:
    """Add to `rivals[:count]` the centers that may win this row, judged by their own lengths.

    Return the new count, or -1 if the row's screened winner turns out to have no rival.
    """
    norm, blur = simd.load(facts, (NORM, lane), 1), simd.load(facts, (BLUR, lane), 1)
    radius, best, winner = (
        simd.load(scratch.radii, lane, 1),
        scratch.best[lane],
        scratch.winners[lane],
    )
    own = simd.load(center_facts, (winner, NORM), 1)
    widest = simd.total(
        bounds.margin(own + min(norm + radius, limits.norm), radius, norm, blur, limits)
    )
    contested = False
    for i in range(n_listed):
        lag = scratch.scores[i, lane] - best
        if lag > widest or scratch.listed[i] == winner:
            continue
        label = scratch.listed[i]
        norms = own + center_facts[label, NORM]
        if not lag > simd.total(bounds.margin(norms, radius, norm, blur, limits)):
            contested = True
            rivals[count] = label
            count += 1 - scratch.marks[label]
            scratch.marks[label] = 1
    if not contested:
        return -1
    rivals[count] = winner
    count += 1 - scratch.marks[winner]
    scratch.marks[winner] = 1
    return count


@routine
def settle_tile(
    undecided: int,
    members: Any,
    rows: Rows,
    centers: Centers,
    angular: bool,
    facts: Any,
    n_listed: int,
    limits: Limits,
    scratch: Scratch,
    bench: Bench,
    strip: Any,
) -> None:
    """Decide a tile's undecided rows by the contract's own arithmetic, a strip at a time."""
    n_benched = n_rivals = 0
    while undecided:
        lane = simd.lowest_bit(undecided)
        undecided &= undecided - 1
        count = _gather_rivals(
            lane, facts, centers.facts, n_listed, limits, scratch, bench.rivals, n_rivals
        )
        if count >= 0:
            bench.lanes[n_benched], bench.indices[n_benched] = lane, members[lane]
            prefetch_row(rows, bench.indices[n_benched])
            n_benched, n_rivals = n_benched + 1, count
        if n_benched == STRIP or (n_benched and not undecided):
            load_strip(rows, pick(bench.indices, 0, n_benched), strip)
            winners = nearest_in_strip(
                strip, centers.exact, bench.rivals, n_rivals, angular, bench.sums
            )
            for i in range(n_benched):
                scratch.winners[bench.lanes[i]] = simd.lane(winners, i)
            for i in range(n_rivals):
                scratch.marks[bench.rivals[i]] = 0
            n_benched = n_rivals = 0
