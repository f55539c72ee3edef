"""Rounding rows to int16, in the layout that the screen reads.

A problem's *frame* is a shift and a power-of-two scale that bring its data near the origin and near
unit size. Within the frame each vector has a step of its own, so an outlier blurs only itself.
A *word* is an int32 that holds two neighboring features. A *tile* is 64 rows, stored as
[span, word, lane] so that one load brings one word of SPAN rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from flashkm_numba.cpu import simd
from flashkm_numba.cpu.bounds import CLAMP, SMALLEST_NORM
from flashkm_numba.cpu.distances import compare_lanes
from flashkm_numba.cpu.jit import aligned, inline, kernel, routine
from flashkm_numba.cpu.rows import STRIP, Rows, load_strip, new_strip
from flashkm_numba.cpu.threads import (
    NUMBER,
    PROBLEM,
    START,
    STOP,
    PerWorker,
    count_rows,
    select,
    share,
)
from flashkm_numba.interface import Indices

TILE = 64
SPAN = 64 if simd.REGISTER_LANES == 16 else 16  # AVX-512 has twice as many registers, twice as wide

# The facts kept about each rounded vector; see `bounds`.
STEP, NORM, SQUARE, BLUR = 0, 1, 2, 3
N_FACTS = 4

_LARGEST_ENTRY = 32766.0
_LARGEST_LENGTH = 46339.0  # its square fits in an int32, and so does any dot product
_ROUNDER = 1.5 * 2.0**52  # adding this rounds to an integer and leaves it in the low bits
_SHORTEST_DIRECTION = 2.0**-900  # of a squared length; under it, dot products may underflow


class Tiles(NamedTuple):
    """Rounded rows."""

    words: Any  # int32 [n_tiles, TILE // SPAN, n_words, SPAN]
    facts: Any  # float32 [n_tiles, N_FACTS, TILE]


def count_words(n_features: int) -> int:
    """The words in one rounded vector."""
    return (n_features + 1) // 2


def new_tiles(n_tiles: int, n_features: int) -> Tiles:
    """Room for this many tiles."""
    words = aligned((n_tiles, TILE // SPAN, count_words(n_features), SPAN), np.int32)
    return Tiles(words, aligned((n_tiles, N_FACTS, TILE), np.float32))


@inline
def first_bits(count: int) -> int:
    """A bit for each of a tile's first `count` rows."""
    return -1 if count >= TILE else (1 << count) - 1


@routine
def pack_tile(
    rows: Rows,
    indices: Any,
    count: int,
    frame: Any,
    normalize: bool,
    strip: Any,
    words: Any,
    facts: Any,
) -> None:
    """Round the rows `indices[:count]` into one tile, first scaled to unit length if asked.

    `frame` holds the shift of each feature, zero-padded to whole words, and then the scale.
    """
    n_words, scale = words.shape[1], frame[len(frame) - 1]
    longest = _LARGEST_LENGTH - math.sqrt(n_words)  # rounding can add to the length
    zeros = simd.fill(0, np.float64, STRIP)
    for lane in range(0, count, STRIP):
        load_strip(rows, indices, lane, count - lane, strip)
        length = unit = zeros + 1
        if normalize:
            length = compare_lanes(strip, strip, rows.n_features, normalize)
            unit = 1 / simd.sqrt(max(length, _SHORTEST_DIRECTION))

        square = peak = zeros
        for feature in range(2 * n_words):
            x = (simd.load(strip, (feature, 0), STRIP) * unit - frame[feature]) * scale
            x = min(max(x, -CLAMP), CLAMP)
            simd.store(strip, (feature, 0), x)
            square += x * x
            peak = max(peak, simd.absolute(x))
        step = max(
            simd.sqrt(square) * (1 / longest), max(peak, SMALLEST_NORM) * (1 / _LARGEST_ENTRY)
        )
        step = simd.convert(simd.convert(step, np.float32), np.float64)

        inverse, square, error = 1 / step, zeros, zeros
        for word in range(n_words):
            x = simd.load(strip, (2 * word, 0), STRIP) * inverse
            y = simd.load(strip, (2 * word + 1, 0), STRIP) * inverse
            low, high = x + _ROUNDER, y + _ROUNDER
            pair = (simd.reinterpret(low, np.int64) & 0xFFFF) | (
                simd.reinterpret(high, np.int64) << 16
            )
            simd.store(words, (lane // SPAN, word, lane % SPAN), simd.convert(pair, np.int32))
            low, high = low - _ROUNDER, high - _ROUNDER
            square += low * low + high * high
            error += (x - low) * (x - low) + (y - high) * (y - high)

        norm = max(simd.sqrt(simd.convert(square, np.float32)), 1)
        blur = simd.sqrt(simd.convert(error, np.float32)) / norm + 2.0**-48
        norm = max(norm * simd.convert(step, np.float32), SMALLEST_NORM)
        # A row with no usable direction is passed off as a clamped one, which nothing trusts.
        norm = simd.where(length < _SHORTEST_DIRECTION, CLAMP, norm)
        simd.store(facts, (STEP, lane), simd.convert(step, np.float32))
        simd.store(facts, (NORM, lane), norm)
        simd.store(facts, (SQUARE, lane), simd.convert(square * step * step, np.float32))
        simd.store(facts, (BLUR, lane), blur)


@kernel
def pack_pieces(
    pieces: Any,
    rows: Rows,
    order: Any,
    frames: Any,
    normalize: bool,
    tiles: Tiles,
    first_tiles: Any,
    strip: Any,
) -> None:
    """Round the rows `order[START:STOP]` of each piece into its tiles."""
    for p in range(len(pieces)):
        tile, stop, frame = (
            first_tiles[pieces[p, NUMBER]],
            pieces[p, STOP],
            frames[pieces[p, PROBLEM]],
        )
        for slot in range(pieces[p, START], stop, TILE):
            words, facts = tiles.words[tile], tiles.facts[tile]
            pack_tile(
                rows, order[slot:], min(TILE, stop - slot), frame, normalize, strip, words, facts
            )
            tile += 1


class Store:
    """A rounded copy of the rows of some pieces, or of none."""

    def __init__(self, pieces: Indices | None, n_features: int) -> None:
        self.pieces = np.zeros((0, 4), np.int64) if pieces is None else pieces
        counts = -((self.pieces[:, START] - self.pieces[:, STOP]) // TILE)
        self.first_tiles = np.cumsum(counts) - counts
        self.tiles = new_tiles(int(counts.sum()), n_features)

    def fill(
        self, rows: Rows, order: Indices, frames: Any, normalize: bool, wanted: Any = None
    ) -> None:
        """Round the rows, in this order, of the problems that are wanted."""
        pieces, strips = select(self.pieces, wanted), PerWorker(lambda: new_strip(rows.n_features))

        def work(some: Indices, worker: int) -> None:
            pack_pieces(
                some, rows, order, frames, normalize, self.tiles, self.first_tiles, strips[worker]
            )

        share(pieces, count_rows(pieces) * (20 + 2 * rows.n_features), work)
