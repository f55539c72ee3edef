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
from flashkm_numba.cpu.jit import aligned, inline, routine
from flashkm_numba.cpu.rows import STRIP, Rows, load_strip, new_strip, pick, prefetch_row
from flashkm_numba.cpu.threads import START, STOP
from flashkm_numba.interface import Indices

TILE = 64
SPAN = 64 if simd.REGISTER_LANES == 16 else 16  # AVX-512 has twice as many registers, twice as wide

# The facts kept about each rounded vector; see `bounds`.
STEP, NORM, SQUARE, BLUR = 0, 1, 2, 3
N_FACTS = 4

_LARGEST_ENTRY = 32766.0
_LARGEST_LENGTH = 46300.0  # its square fits in an int32, and so does any dot product
_ROUNDER = 1.5 * 2.0**23  # adding this rounds to an integer and leaves it in the low bits
_SHORTEST_DIRECTION = 2.0**-900  # of a squared length; under it, dot products may underflow


class Tiles(NamedTuple):
    """Rounded rows: either a tile for every 64 rows of some pieces, or a single tile to reuse."""

    words: Any  # int32 [n_tiles, TILE // SPAN, n_words, SPAN]
    facts: Any  # float32 [n_tiles, N_FACTS, TILE]
    filled: Any  # bool [n_tiles]; empty for the single tile
    firsts: Any  # int64 [n_pieces]: the first tile of each piece; empty for the single tile


def count_words(n_features: int) -> int:
    """The words in one rounded vector."""
    return (n_features + 1) // 2


def new_tiles(n_features: int, pieces: Indices | None = None) -> Tiles:
    """Room for the rows of these pieces, or for a single tile."""
    n_tiles, filled, firsts = 1, np.zeros(0, bool), np.zeros(0, np.int64)
    if pieces is not None:
        counts = -((pieces[:, START] - pieces[:, STOP]) // TILE)
        ends = counts.cumsum()
        n_tiles, filled, firsts = int(ends[-1]), np.zeros(ends[-1], bool), ends - counts
    words = aligned((n_tiles, TILE // SPAN, count_words(n_features), SPAN), np.int32)
    return Tiles(words, aligned((n_tiles, N_FACTS, TILE), np.float32), filled, firsts)


def new_packing_room(n_features: int) -> tuple[Any, Any]:
    """A strip, and SPAN rows of float32, transposed, with a zero feature to fill the last word."""
    return new_strip(n_features), aligned((2 * count_words(n_features), SPAN), np.float32)


@inline
def first_bits(count: int) -> int:
    """A bit for each of a tile's first `count` rows."""
    return -1 if count >= TILE else (1 << count) - 1


@routine
def _enter_frame(
    rows: Rows,
    indices: Any,
    first: int,
    count: int,
    frame: Any,
    normalize: bool,
    strip: Any,
    staged: Any,
) -> None:
    """Write `indices[first:count]`, up to SPAN of them, to `staged` as float32 within the frame."""
    scale = frame[len(frame) - 1]
    for lane in range(first, min(count, first + SPAN), STRIP):
        for ahead in range(lane + STRIP, min(count, lane + 2 * STRIP)):
            if indices[ahead] != indices[ahead - 1] + 1:
                prefetch_row(rows, indices[ahead])
        load_strip(rows, pick(indices, lane, count - lane), strip)
        unit = simd.fill(1, np.float64, STRIP)
        if normalize:
            length = compare_lanes(strip, strip, rows.n_features, normalize)
            # A row with no usable direction becomes a clamped one, which nothing trusts.
            unit = simd.where(length < _SHORTEST_DIRECTION, np.nan, 1 / simd.sqrt(length))
        for feature in range(rows.n_features):
            x = (simd.load(strip, (feature, 0), STRIP) * unit - frame[feature]) * scale
            simd.store(staged, (feature, lane - first), simd.convert(x, np.float32))


@inline
def _clamped(staged: Any, feature: int) -> Any:
    return min(max(simd.load(staged, (feature, 0), SPAN), -CLAMP), CLAMP)  # NaN gives -CLAMP


@routine
def pack_tile(
    rows: Rows,
    indices: Any,
    count: int,
    frame: Any,
    normalize: bool,
    room: Any,
    words: Any,
    facts: Any,
) -> None:
    """Round the rows `indices[:count]` into one tile, first scaled to unit length if asked.

    `frame` holds the shift of each feature and then the scale. `room` is from `new_packing_room`.
    """
    (strip, staged), n_words = room, words.shape[1]
    excess = math.exp(n_words * 2.0**-22)  # the most by which a float32 sum falls short
    longest = (_LARGEST_LENGTH - math.sqrt(n_words)) / excess  # rounding can add to the length
    zeros = simd.fill(0, np.float32, SPAN)
    for lane in range(0, count, SPAN):
        _enter_frame(rows, indices, lane, count, frame, normalize, strip, staged)
        square, peak = zeros, zeros + SMALLEST_NORM
        for feature in range(rows.n_features):
            x = _clamped(staged, feature)
            simd.store(staged, (feature, 0), x)
            square, peak = simd.multiply_add(x, x, square), max(peak, simd.absolute(x))
        step = max(simd.sqrt(square) * (1 / longest), peak * (1 / _LARGEST_ENTRY))

        inverse, error, squares = 1 / step, zeros, simd.fill(0, np.int32, SPAN)
        for word in range(n_words):
            x = simd.load(staged, (2 * word, 0), SPAN) * inverse
            y = simd.load(staged, (2 * word + 1, 0), SPAN) * inverse
            low, high = x + _ROUNDER, y + _ROUNDER
            pair = (simd.reinterpret(low, np.int32) & 0xFFFF) | (
                simd.reinterpret(high, np.int32) << 16
            )
            simd.store(words, (lane // SPAN, word, 0), pair)
            squares = simd.add_pair_products(squares, pair, pair)
            x, y = x - (low - _ROUNDER), y - (high - _ROUNDER)
            error = simd.multiply_add(x, x, simd.multiply_add(y, y, error))

        length = max(simd.sqrt(simd.convert(squares, np.float32)), 1)
        exact_step = simd.convert(step, np.float64)
        square = simd.convert(
            simd.convert(squares, np.float64) * exact_step * exact_step, np.float32
        )
        simd.store(facts, (STEP, lane), step)
        simd.store(facts, (NORM, lane), max(length * step, SMALLEST_NORM))
        simd.store(facts, (SQUARE, lane), square)
        simd.store(facts, (BLUR, lane), simd.sqrt(error) * excess / length + 2.0**-22)


@inline
def locate_tile(tiles: Tiles, piece: int, offset: int) -> tuple[Any, Any, bool]:
    """The words and facts of the tile at this offset in a piece, and if it is yet to be packed."""
    if not len(tiles.firsts):
        return tiles.words[0], tiles.facts[0], True
    tile = tiles.firsts[piece] + offset // TILE
    was_filled, tiles.filled[tile] = tiles.filled[tile], True
    return tiles.words[tile], tiles.facts[tile], not was_filled
