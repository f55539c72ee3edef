"""Kernels for CSR rows, which cost what their nonzeros cost and give the labels of dense rows.

The screen is the expanded form |c|^2 - 2 x.c in float64. Rows in doubt are settled by merging their
nonzeros with the center's: where both are zero, the contract's sum adds nothing.
"""

from typing import Any, NamedTuple

import numpy as np

from flashkm_numba import rules
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.distances import plain_distance, record
from flashkm_numba.cpu.jit import inline, kernel, routine
from flashkm_numba.cpu.plus_plus import Seeding, close_run, offer, open_run
from flashkm_numba.cpu.rows import STRIP, Rows, consecutive, load_strip
from flashkm_numba.cpu.sums import Changes, note_change, owned, shift_value
from flashkm_numba.cpu.threads import NUMBER, PROBLEM, START, STOP

_SHORT_MERGE = 256  # a center with few more nonzeros than the row is measured by the contract's sum
_DEEPEST_CANCELLATION = 2.0**-30  # what a pair of floats can lose and still be good to 1e-12


class Csr(NamedTuple):
    """A CSR matrix with sorted, distinct columns in each row."""

    indptr: Any
    columns: Any
    values: Any
    n_features: int


class SparseBook(NamedTuple):
    """The centers of a batch. Each problem's are padded to whole strips; a *slot* counts those."""

    strip_starts: Any  # of each problem
    strips: Any  # float64 [n_strips, n_features padded, STRIP]
    squares: Any  # float64 [2, slots]: |c|^2 as head and tail
    counts: Any  # int64 [slots]: how many nonzeros
    columns: Any  # int64 [slots, n_features]: where they are
    values: Any  # float64 [slots, n_features]: what they are


@inline
def _row(csr: Csr, row: int) -> tuple[Any, Any]:
    start, stop = csr.indptr[row], csr.indptr[row + 1]
    return csr.columns[start:stop], csr.values[start:stop]


@inline
def _nonzeros(book: SparseBook, slot: int) -> tuple[Any, Any]:
    return book.columns[slot][: book.counts[slot]], book.values[slot][: book.counts[slot]]


@inline
def _add_exactly(head: Any, tail: Any, term: Any) -> tuple[Any, Any]:
    """Add to a pair of floats; the tail takes the head's rounding error."""
    total = head + term
    taken = total - head
    return total, tail + ((head - (total - taken)) + (term - taken))


@routine
def _squared_length(values: Any) -> float:
    total = 0.0
    for i in range(len(values)):
        total += np.float64(values[i]) * np.float64(values[i])
    return total


@routine
def _merged_distance(left: Any, right: Any) -> float:
    """The contract's distance between two sparse vectors, each given as (columns, values)."""
    total, i, j = 0.0, 0, 0
    while i < len(left[0]) and j < len(right[0]):
        here, there = left[0][i] <= right[0][j], right[0][j] <= left[0][i]
        difference = np.float64(left[1][i]) * here - np.float64(right[1][j]) * there
        total += difference * difference
        i, j = i + here, j + there
    for rest in range(i, len(left[0])):
        total += np.float64(left[1][rest]) * np.float64(left[1][rest])
    for rest in range(j, len(right[0])):
        total += np.float64(right[1][rest]) * np.float64(right[1][rest])
    return total


@inline
def _dots(row: Any, strip: Any) -> Any:
    """The contract's dot products of a sparse row with a strip of centers."""
    dots = simd.fill(0, np.float64, STRIP)
    for i in range(len(row[0])):
        dots += simd.load(strip, (row[0][i], 0), STRIP) * row[1][i]
    return dots


@inline
def _slack(squares: Any, n_features: int) -> Any:
    """How far the expanded form can be from the contract's distance, given |x|^2 + |c|^2."""
    return (squares * 2.0**-50 + 2.0**-1020) * (n_features + 4)


@kernel
def describe_centers(pieces: Any, centers: Rows, book: SparseBook) -> None:
    """Fill in the book, given a piece of centers for each strip."""
    for p in range(len(pieces)):
        count, slot = pieces[p, STOP] - pieces[p, START], pieces[p, NUMBER] * STRIP
        strip = book.strips[pieces[p, NUMBER]]
        for lane in range(count):
            book.counts[slot + lane] = 0
        load_strip(centers, consecutive(pieces[p, START], count), strip)
        head = tail = simd.fill(0, np.float64, STRIP)
        for feature in range(centers.n_features):
            values = simd.load(strip, (feature, 0), STRIP)
            head, tail = _add_exactly(head, tail, values * values)
            nonzero = ~simd.bit_set(values == 0) & ((1 << count) - 1)
            while nonzero:
                lane = simd.lowest_bit(nonzero)
                nonzero &= nonzero - 1
                place = slot + lane, book.counts[slot + lane]
                book.columns[place], book.values[place] = feature, strip[feature, lane]
                book.counts[slot + lane] += 1
        simd.store(book.squares, (0, slot), head)
        simd.store(book.squares, (1, slot), tail)


@routine
def _nearest(
    row: Any,
    book: SparseBook,
    first: int,
    n_clusters: int,
    n_features: int,
    angular: bool,
    lows: Any,
) -> int:
    """The label of a row, among the centers from strip `first` on."""
    square, ceiling = _squared_length(row[1]), simd.fill(np.inf, np.float64, STRIP)
    for label in range(0, n_clusters, STRIP):  # spare lanes repeat the last center
        dots = _dots(row, book.strips[first + label // STRIP])
        squares = simd.load(book.squares, (0, first * STRIP + label), STRIP)
        low = high = 0 - dots
        if not angular:
            score, slack = squares - 2 * dots, _slack(squares + square, n_features)
            low, high = score - slack, score + slack
        simd.store(lows, label, low)
        ceiling = min(ceiling, high)
    highest, winner, least = simd.lowest(ceiling), -1, -1.0
    for label in range(n_clusters):
        if lows[label] > highest:
            continue
        if winner < 0:
            winner = label
        elif not angular:
            if least < 0:
                least = _merged_distance(row, _nonzeros(book, first * STRIP + winner))
            distance = _merged_distance(row, _nonzeros(book, first * STRIP + label))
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
            label = _nearest(_row(csr, row), book, first, n_clusters, csr.n_features, angular, lows)
            if label != labels[row]:
                note_change(changes, start + n_changed, row, labels[row], label)
                labels[row] = label
                n_changed += 1
        changes.counts[pieces[p, NUMBER]] = n_changed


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
) -> None:
    """Apply the listed changes to this thread's share of the sums."""
    for p in range(len(pieces)):
        problem, start = pieces[p, PROBLEM], pieces[p, START]
        for change in range(start, start + changes.counts[pieces[p, NUMBER]]):
            row = changes.rows[change]
            source = owned(share, starts[problem], changes.labels[change, 0])
            target = owned(share, starts[problem], changes.labels[change, 1])
            if source < 0 and target < 0:
                continue
            columns, values = _row(csr, row)
            weight = weights[row] if len(weights) else 1.0
            factor, weight = rules.pull(metric, weight, _squared_length(values))
            shift_value(sums, source, target, csr.n_features, weight, lows[problem, 1])
            for i in range(len(columns)):
                shift_value(
                    sums, source, target, np.int64(columns[i]), factor * values[i], lows[problem, 0]
                )


@routine
def _compare(row: Any, book: SparseBook, slot: int, angular: bool) -> float:
    """A row's dot product with a center, or its squared distance to about 1e-12 of that."""
    (columns, values), strip, lane = row, book.strips[slot // STRIP], slot % STRIP
    total = 0.0
    if angular:
        for i in range(len(columns)):
            total += values[i] * strip[columns[i], lane]
        return total
    if book.counts[slot] > len(columns) + _SHORT_MERGE:
        head, tail = book.squares[0, slot], book.squares[1, slot]
        for i in range(len(columns)):  # leave in the pair only the columns where the row is zero
            center = strip[columns[i], lane]
            head, tail = _add_exactly(head, tail, -center * center)
            total += (values[i] - center) * (values[i] - center)
        total += head + tail
        if total > book.squares[0, slot] * _DEEPEST_CANCELLATION:
            return total
    return _merged_distance(row, _nonzeros(book, slot))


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
) -> None:
    """Total each piece's weighted distances to its labeled centers."""
    angular = metric != rules.EUCLIDEAN
    for p in range(len(pieces)):
        first = book.strip_starts[pieces[p, PROBLEM]] * STRIP
        for index in range(pieces[p, START], pieces[p, STOP]):
            row = _row(csr, index)
            distance = _compare(row, book, first + max(labels[index], 0), angular)
            if angular:
                distance = rules.angular_distance(metric, _squared_length(row[1]), distance)
            record(index, distance, weights, totals[pieces[p, NUMBER]], distances)


@kernel
def transform_sparse(pieces: Any, csr: Csr, book: SparseBook, metric: int, out: Any) -> None:
    """Write the distance from each row to each center."""
    for p in range(len(pieces)):
        for index in range(pieces[p, START], pieces[p, STOP]):
            row = _row(csr, index)
            square = _squared_length(row[1])
            for label in range(out.shape[1]):
                comparison = _compare(row, book, label, metric != rules.EUCLIDEAN)
                out[index, label] = plain_distance(metric, square, comparison)


@routine
def _scatter(csr: Csr, candidates: Any, factor: float, strips: Any, squares: Any) -> None:
    """Write the candidates, times 1 or times 0, into otherwise empty strips."""
    for t in range(len(candidates)):
        columns, values = _row(csr, candidates[t])
        squares[t] = _squared_length(values)
        for i in range(len(columns)):
            strips[t // STRIP, columns[i], t % STRIP] = values[i] * factor


@kernel
def try_sparse(pieces: Any, seeding: Seeding, commit: bool, csr: Csr, scratch: Any) -> None:
    """Try or commit k-means++ candidates; see `plus_plus.Trials`."""
    trial, strips, squares = scratch
    for p in range(len(pieces)):
        problem, stop = pieces[p, PROBLEM], pieces[p, STOP]
        winner, candidates = seeding.winners[problem], seeding.candidates[problem]
        tried = candidates[winner : winner + 1] if commit else candidates[: seeding.counts[problem]]
        _scatter(csr, tried, 1.0, strips, squares)
        for first in range(pieces[p, START], stop, rules.SEED_RUN):
            count = min(rules.SEED_RUN, stop - first)
            open_run(seeding, first, count, len(tried), trial)
            for i in range(count):
                row = _row(csr, seeding.sample[first + i])
                wanted = (seeding.closer[first + i] >> winner) & 1 if commit else 0
                for t in range(0, 0 if commit else len(tried), STRIP):
                    both = simd.load(squares, t, STRIP) + _squared_length(row[1])
                    low = both - 2 * _dots(row, strips[t // STRIP]) - _slack(both, csr.n_features)
                    wanted |= (simd.bit_set(low > seeding.nearest[first + i]) ^ 0xFF) << t
                for t in range(len(tried)):
                    if wanted >> t & 1:
                        distance = _merged_distance(row, _row(csr, tried[t]))
                        offer(seeding, first, i, t, distance, commit, trial)
            close_run(seeding, problem, first, count, len(tried), commit, trial)
        _scatter(csr, tried, 0.0, strips, squares)
