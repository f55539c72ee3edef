"""Sparse rows and centers, and the distances between them.

Where a row and a center are both zero, the contract's sum adds nothing. Merging their nonzeros
therefore gives the very bits that the dense rows would.
"""

from typing import Any, NamedTuple

import numpy as np

from flashkm_numba.cpu import simd
from flashkm_numba.cpu.jit import inline, kernel, routine
from flashkm_numba.cpu.packing import TILE
from flashkm_numba.cpu.rows import STRIP, Rows, load_row
from flashkm_numba.cpu.threads import NUMBER, START, STOP

_DEEPEST_CANCELLATION = 2.0**-30  # what a pair of floats can lose and still be good to 1e-12


class Csr(NamedTuple):
    """A CSR matrix with sorted, distinct columns in each row."""

    indptr: Any
    columns: Any
    values: Any
    squares: Any  # float64 [n_points]: each row's squared length, as the contract sums it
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
def get_row(csr: Csr, row: int) -> tuple[Any, Any]:
    """The columns and values of a row."""
    start, stop = csr.indptr[row], csr.indptr[row + 1]
    return csr.columns[start:stop], csr.values[start:stop]


@inline
def get_center(book: SparseBook, slot: int) -> tuple[Any, Any]:
    """The columns and values of a center's nonzeros."""
    return book.columns[slot][: book.counts[slot]], book.values[slot][: book.counts[slot]]


@inline
def _add_exactly(head: Any, tail: Any, term: Any) -> tuple[Any, Any]:
    """Add to a pair of floats; the tail takes the head's rounding error."""
    total = head + term
    taken = total - head
    return total, tail + ((head - (total - taken)) + (term - taken))


@kernel
def measure_rows(pieces: Any, csr: Csr) -> None:
    """Fill in `csr.squares`."""
    for p in range(len(pieces)):
        for row in range(pieces[p, START], pieces[p, STOP]):
            total = 0.0
            for value in get_row(csr, row)[1]:
                total += np.float64(value) * np.float64(value)
            csr.squares[row] = total


@routine
def merged_distance(left: Any, right: Any) -> float:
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
def dot_strips(row: Any, strips: Any, out: Any) -> None:
    """The contract's dot products of a sparse row with strips of centers, two strips at a time."""
    for s in range(0, len(strips), 2):
        dots = more = simd.fill(0, np.float64, STRIP)
        other = min(s + 1, len(strips) - 1)
        for i in range(len(row[0])):
            dots += simd.load(strips, (s, row[0][i], 0), STRIP) * row[1][i]
            more += simd.load(strips, (other, row[0][i], 0), STRIP) * row[1][i]
        simd.store(out, s * STRIP, dots)
        simd.store(out, other * STRIP, more)


@inline
def slack_of(squares: Any, n_features: int) -> Any:
    """How far the expanded form can be from the contract's distance, given |x|^2 + |c|^2."""
    return (squares * 2.0**-50 + 2.0**-1020) * (n_features + 4)


@kernel
def describe_centers(pieces: Any, centers: Rows, book: SparseBook, line: Any) -> None:
    """Bring the book up to date, given a piece of centers for each strip.

    Beyond one look at each center, this costs what the nonzeros cost. `line` is zero-padded.
    """
    for p in range(len(pieces)):
        strip = book.strips[pieces[p, NUMBER]]
        for lane in range(pieces[p, STOP] - pieces[p, START]):
            slot = pieces[p, NUMBER] * STRIP + lane
            columns, count, head, tail = book.columns[slot], 0, 0.0, 0.0
            for column in columns[: book.counts[slot]]:
                strip[column, lane] = 0
            load_row(centers, pieces[p, START] + lane, line)
            for first in range(0, centers.n_features, TILE):
                nonzero = ~simd.bit_set(simd.load(line, first, TILE) == 0)
                count = simd.list_bits(nonzero, first, columns, count)
            for i in range(count):
                book.values[slot, i] = strip[columns[i], lane] = value = line[columns[i]]
                head, tail = _add_exactly(head, tail, value * value)
            book.counts[slot], book.squares[0, slot], book.squares[1, slot] = count, head, tail


@routine
def compare_row(row: Any, book: SparseBook, slot: int, count: int, angular: bool, out: Any) -> None:
    """A row's dot products with centers of one strip, or its squared distances to about 1e-12.

    They are written to the lanes of `out` that the slots `slot:slot + count` have in their strip.
    """
    (columns, values), strip, base = row, slot // STRIP, slot - slot % STRIP
    if angular:
        dot_strips(row, book.strips[strip : strip + 1], out)
        return
    head, tail = (
        simd.load(book.squares, (0, base), STRIP),
        simd.load(book.squares, (1, base), STRIP),
    )
    total = simd.fill(0, np.float64, STRIP)
    for i in range(len(columns)):  # leave in the pair only the columns where the row is zero
        center = simd.load(book.strips, (strip, columns[i], 0), STRIP)
        head, tail = _add_exactly(head, tail, 0 - center * center)
        total += (center - values[i]) * (center - values[i])
    simd.store(out, 0, total + (head + tail))
    for each in range(slot, slot + count):
        if not out[each - base] > book.squares[0, each] * _DEEPEST_CANCELLATION:
            out[each - base] = merged_distance(row, get_center(book, each))
