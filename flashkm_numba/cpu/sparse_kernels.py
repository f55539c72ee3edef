"""Kernels for CSR rows, which cost what their nonzeros cost and give the labels of dense rows.

The screen is the expanded form |c|^2 - 2 x.c in float64; `csr.merged_distance` settles.
"""

from typing import Any

import numpy as np

from flashkm_numba import exact, rules
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.csr import (
    Csr,
    SparseBook,
    compare_row,
    dot_strips,
    get_center,
    get_row,
    merged_distance,
    slack_of,
)
from flashkm_numba.cpu.distances import add_to_total, plain_distance
from flashkm_numba.cpu.jit import inline, kernel, routine
from flashkm_numba.cpu.packing import TILE, first_bits
from flashkm_numba.cpu.plus_plus import Seeding, close_run, offer, open_run
from flashkm_numba.cpu.rows import STRIP
from flashkm_numba.cpu.sums import Changes, note_change, own_labels, owned
from flashkm_numba.cpu.threads import NUMBER, PROBLEM, START, STOP

_SHORT_MERGE = 256  # a center with few more nonzeros than the row is measured by the contract's sum


@inline
def _nearest(
    row: Any, square: float, book: SparseBook, first: int, n_clusters: int, angular: bool, lows: Any
) -> int:
    """The label of a row, among the centers from strip `first` on."""
    dot_strips(row, book.strips[first : first + (n_clusters + STRIP - 1) // STRIP], lows)
    ceiling = simd.fill(np.inf, np.float64, STRIP)
    for label in range(0, n_clusters, STRIP):
        low = high = 0 - simd.load(lows, label, STRIP)
        if not angular:
            squares = simd.load(book.squares, (0, first * STRIP + label), STRIP)
            score, slack = squares + 2 * low, slack_of(squares + square, book.values.shape[1])
            low, high = score - slack, score + slack
        simd.store(lows, label, low)
        ceiling = min(ceiling, simd.where(simd.below(n_clusters - label, STRIP), high, np.inf))
    highest, winner, least = simd.lowest(ceiling), -1, -1.0
    for base in range(0, n_clusters, TILE):
        rivals = ~simd.bit_set(simd.load(lows, base, TILE) > highest) & first_bits(
            n_clusters - base
        )
        while rivals:
            label = base + simd.lowest_bit(rivals)
            rivals &= rivals - 1
            if winner < 0:
                winner = label
            elif not angular:  # dot products are already the contract's
                if least < 0:
                    least = merged_distance(row, get_center(book, first * STRIP + winner))
                distance = merged_distance(row, get_center(book, first * STRIP + label))
                if distance < least:
                    winner, least = label, distance
    return winner


@kernel
def assign_sparse(
    pieces: Any,
    csr: Csr,
    labels: Any,
    starts: Any,
    book: SparseBook,
    angular: bool,
    changes: Changes,
    lows: Any,
) -> None:
    """Label the rows of these pieces, and list the changes if `changes` has room for them."""
    for p in range(len(pieces)):
        problem, start, n_changed = pieces[p, PROBLEM], pieces[p, START], 0
        first, n_clusters = book.strip_starts[problem], starts[problem + 1] - starts[problem]
        for row in range(start, pieces[p, STOP]):
            label = _nearest(
                get_row(csr, row), csr.squares[row], book, first, n_clusters, angular, lows
            )
            if label != labels[row]:
                note_change(changes, start + n_changed, row, labels[row], label)
                labels[row] = label
                n_changed += 1
        changes.counts[pieces[p, NUMBER]] = n_changed


@inline
def _shift_value(sums: Any, source: int, target: int, column: int, value: float, low: int) -> None:
    """Take one value out of a label's sums and add it to another's. -1 is no label."""
    for limb in range(sums.shape[1] - 1, -1, -1):
        digit, value = exact.split(value, exact.rounder(low, limb))
        if source >= 0:
            sums[source, limb, column] -= digit
        if target >= 0:
            sums[target, limb, column] += digit


@kernel
def shift_sparse_rows(
    pieces: Any,
    share: tuple[int, int],
    changes: Changes,
    weights: Any,
    starts: Any,
    lows: Any,
    metric: int,
    sums: Any,
    csr: Csr,
    marks: Any,
) -> None:
    """Apply the listed changes to this thread's share of the sums, and mark what they touch."""
    for p in range(len(pieces)):
        problem, start = pieces[p, PROBLEM], pieces[p, START]
        own, (low, high) = sums[starts[problem] :], own_labels(share, starts, problem)
        for change in range(start, start + changes.counts[pieces[p, NUMBER]]):
            row = changes.rows[change]
            source = owned(changes.labels[change, 0], low, high)
            target = owned(changes.labels[change, 1], low, high)
            if source < 0 and target < 0:
                continue
            columns, values = get_row(csr, row)
            weight = weights[row] if len(weights) else 1.0
            factor, weight = rules.pull(metric, weight, csr.squares[row])
            _shift_value(own, source, target, csr.n_features, weight, lows[problem, 1])
            for i in range(len(columns)):
                for label in source, target:  # a sum that was zero may change either way
                    if label >= 0:
                        marks[starts[problem] + label, columns[i] // STRIP] = 1
                _shift_value(
                    own, source, target, np.int64(columns[i]), factor * values[i], lows[problem, 0]
                )


@kernel
def measure_sparse(
    pieces: Any,
    csr: Csr,
    weights: Any,
    labels: Any,
    book: SparseBook,
    metric: int,
    totals: Any,
    distances: Any,
    lanes: Any,
) -> None:
    """Total each piece's weighted distances to its labeled centers."""
    angular = metric != rules.EUCLIDEAN
    for p in range(len(pieces)):
        first = book.strip_starts[pieces[p, PROBLEM]] * STRIP
        for index in range(pieces[p, START], pieces[p, STOP]):
            row, slot = get_row(csr, index), first + max(labels[index], 0)
            if not angular and book.counts[slot] <= len(row[0]) + _SHORT_MERGE:
                distance = merged_distance(row, get_center(book, slot))
            else:
                compare_row(row, book, slot, 1, angular, lanes)
                distance = lanes[slot % STRIP]
            if angular:
                distance = rules.angular_distance(metric, csr.squares[index], distance)
            add_to_total(index, distance, weights, totals[pieces[p, NUMBER]], distances)


@kernel
def transform_sparse(
    pieces: Any, csr: Csr, book: SparseBook, metric: int, out: Any, lanes: Any
) -> None:
    """Write the distance from each row to each center."""
    for p in range(len(pieces)):
        for index in range(pieces[p, START], pieces[p, STOP]):
            for label in range(0, out.shape[1], STRIP):
                count = min(STRIP, out.shape[1] - label)
                compare_row(
                    get_row(csr, index), book, label, count, metric != rules.EUCLIDEAN, lanes
                )
                for lane in range(count):
                    out[index, label + lane] = plain_distance(
                        metric, csr.squares[index], lanes[lane]
                    )


@routine
def _scatter(csr: Csr, candidates: Any, factor: float, strips: Any, squares: Any) -> None:
    """Write the candidates, times 1 or times 0, into otherwise empty strips."""
    for t in range(len(candidates)):
        columns, values = get_row(csr, candidates[t])
        squares[t] = csr.squares[candidates[t]]
        for i in range(len(columns)):
            strips[t // STRIP, columns[i], t % STRIP] = values[i] * factor


@kernel
def try_sparse(pieces: Any, seeding: Seeding, commit: bool, csr: Csr, scratch: Any) -> None:
    """Try or commit k-means++ candidates; see `plus_plus.Trials`."""
    trial, strips, squares, dots, distances, member = scratch
    for p in range(len(pieces)):
        problem, stop = pieces[p, PROBLEM], pieces[p, STOP]
        winner, candidates = seeding.winners[problem], seeding.candidates[problem]
        tried = candidates[winner : winner + 1] if commit else candidates[: seeding.counts[problem]]
        _scatter(csr, tried, 1.0, strips, squares)
        for first in range(pieces[p, START], stop, rules.SEED_RUN):
            count = min(rules.SEED_RUN, stop - first)
            open_run(seeding, first, count, len(tried), trial)
            for i in range(count):
                index, wanted = seeding.sample[first + i], seeding.closer[first + i] >> winner & 1
                row = get_row(csr, index)
                if not commit:
                    dot_strips(row, strips, dots)
                    for t in range(0, len(tried), STRIP):
                        both = simd.load(squares, t, STRIP) + csr.squares[index]
                        low = both - 2 * simd.load(dots, t, STRIP) - slack_of(both, csr.n_features)
                        wanted |= (simd.bit_set(low > seeding.nearest[first + i]) ^ 0xFF) << t
                if wanted & first_bits(len(tried)):
                    member[0] = i
                    for t in range(len(tried)):
                        distances[t, 0] = np.inf
                        if wanted >> t & 1:
                            distances[t, 0] = merged_distance(row, get_row(csr, tried[t]))
                    offer(seeding, first, member, 1, distances, len(tried), commit, trial)
            close_run(seeding, problem, first, count, len(tried), commit, trial)
        _scatter(csr, tried, 0.0, strips, squares)
