"""What the screen derives from the centers: a rounded copy, and the frames to round in."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.bits import bits_float64, float64_bits
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.bounds import Limits
from flashkm_numba.cpu.jit import inline, kernel, routine
from flashkm_numba.cpu.packing import BLUR, N_FACTS, NORM, SPAN, TILE, Tiles, count_words, pack_tile
from flashkm_numba.cpu.rows import STRIP, Rows, describe, load_row, new_line
from flashkm_numba.cpu.screen import new_desk
from flashkm_numba.cpu.threads import (
    PROBLEM,
    START,
    STOP,
    PerWorker,
    count_rows,
    cut,
    longest,
    select,
    share,
)
from flashkm_numba.interface import Indices

HAZE = N_FACTS  # a fact that only centers have; see `bounds.Limits`
_FACT_LANES = 8
N_SAMPLES = 9  # the centers that a frame's median looks at
_MOST_AVERAGED = 64


class Codebook(NamedTuple):
    """The centers of a batch as of the last labeling."""

    starts: Any
    frames: Any  # float64 [n_problems, n_features + 1]; see `packing.pack_tile`
    exact: Any  # float64 [all centers, n_features]
    words: Any  # int32 [all centers, n_words]
    facts: Any  # float32 [all centers, _FACT_LANES]; all zero until the center is first seen
    moved: Any  # int8 [all centers]: whether it differs from the labeling before


@inline
def _median(a: float, b: float, c: float) -> float:
    return max(min(a, b), min(max(a, b), c))


@routine
def _ninther(x: Any) -> float:
    """A median of three medians of three, which ignores up to three outliers."""
    return _median(_median(x[0], x[3], x[6]), _median(x[1], x[4], x[7]), _median(x[2], x[5], x[8]))


@routine
def _farthest_feature(row: Any, middle: Any) -> float:
    farthest = 0.0
    for feature in range(len(middle)):
        farthest = max(farthest, abs(row[feature] - middle[feature]))
    return farthest


@kernel
def _choose_frames(centers: Rows, starts: Any, angular: bool, frames: Any, room: Any) -> None:
    """Center each frame on the mean of those centers that are no outliers.

    Any frame gives the same labels; a good one leaves fewer rows undecided.
    """
    (samples, nine), n_features = room, centers.n_features
    middle, row = samples[N_SAMPLES][:n_features], samples[0]
    for problem in range(len(frames)):
        first, n_clusters = starts[problem], starts[problem + 1] - starts[problem]
        for i in range(N_SAMPLES):
            load_row(centers, first + (2 * i + 1) * n_clusters // (2 * N_SAMPLES), samples[i])
        size = 0.0
        for feature in range(n_features):
            for i in range(N_SAMPLES):
                nine[i] = samples[i, feature]
            frames[problem, feature] = middle[feature] = _ninther(nine)
            size = max(size, abs(middle[feature]))
        for i in range(N_SAMPLES):
            nine[i] = _farthest_feature(samples[i], middle)
        usual, count, widest = _ninther(nine), 1, 0.0
        for center in range(first, first + n_clusters, 1 + n_clusters // _MOST_AVERAGED):
            load_row(centers, center, row)
            distance = _farthest_feature(row, middle)
            widest = max(widest, distance)
            if distance <= 3 * usual:
                count += 1
                for feature in range(n_features):
                    frames[problem, feature] += row[feature]
        for feature in range(n_features):
            frames[problem, feature] /= count
        size = size + usual if size + usual > 0 else widest
        exponent = 0 if angular or size == 0 else (float64_bits(size) >> 52) - 1023
        frames[problem, n_features] = bits_float64((1023 - max(exponent, -500)) << 52)


@inline
def _take_in(row: Any, book: Codebook, center: int) -> bool:
    """Bring the float64 copy of a center up to date. Return whether it has moved."""
    moved, n_features = book.facts[center, NORM] == 0, book.exact.shape[1]
    for feature in range(0, n_features, STRIP):
        index, count, new = (center, feature), n_features - feature, simd.load(row, feature, STRIP)
        moved |= simd.bit_set(new == simd.load_first(book.exact, index, STRIP, count)) != 0xFF
        if moved:
            simd.store_first(book.exact, index, new, count)
    return moved


@inline
def _haze(center: Any, scale: float, angular: bool) -> float:
    """How far the contract's own comparison of centers can stray from true distances."""
    if not angular:  # squares underflow
        return 2.0**-100 + (len(center) * 2.0**-536 * scale) * (2.0**-536 * scale)
    square = 0.0  # the highest dot product is the least distance only at equal lengths
    for feature in range(len(center)):
        square += center[feature] * center[feature]
    return 2.001 * abs(square - 1) + (len(center) + 4) * 2.0**-48


@kernel
def _round_centers(
    pieces: Any,
    centers: Rows,
    book: Codebook,
    angular: bool,
    line: Any,
    indices: Any,
    room: Any,
    tile: Tiles,
) -> None:
    """Round the centers that have moved. Pieces are a tile long."""
    words, facts = tile.words[0], tile.facts[0]
    for p in range(len(pieces)):
        frame, count = book.frames[pieces[p, PROBLEM]], 0
        for center in range(pieces[p, START], pieces[p, STOP]):
            load_row(centers, center, line)
            book.moved[center], indices[count] = _take_in(line, book, center), center
            count += book.moved[center]
        pack_tile(centers, indices, count, frame, False, room, words, facts)
        for lane in range(count):
            center = indices[lane]
            for word in range(words.shape[1]):
                book.words[center, word] = words[lane // SPAN, word, lane % SPAN]
            for fact in range(N_FACTS):
                book.facts[center, fact] = facts[fact, lane]
            book.facts[center, HAZE] = _haze(book.exact[center], frame[-1], angular)


@inline
def find_limits(center_facts: Any) -> Limits:
    """The worst case among these centers."""
    worst = simd.fill(0, np.float32, _FACT_LANES)
    for label in range(len(center_facts)):
        worst = max(worst, simd.load(center_facts, (label, 0), _FACT_LANES))
    return Limits(simd.lane(worst, NORM), simd.lane(worst, BLUR), simd.lane(worst, HAZE))


class CodebookKeeper:
    """Keeps a `Codebook` in step with an array of centers, and owns the threads' working memory."""

    def __init__(self, centers: NDArray[Any], starts: Indices, angular: bool) -> None:
        n_centers, n_features = centers.shape
        self.centers, self._rows, self._angular = centers, describe(centers), angular
        self.book = Codebook(
            starts,
            np.empty((len(starts) - 1, n_features + 1)),
            np.empty((n_centers, n_features)),
            np.empty((n_centers, count_words(n_features)), np.int32),
            np.zeros((n_centers, _FACT_LANES), np.float32),
            np.zeros(n_centers + TILE, np.int8),
        )
        self.pieces = cut(starts, TILE)
        self.most_clusters = most = longest(starts)
        self.desks = PerWorker(lambda: new_desk(most, n_features))
        self._lines = PerWorker(lambda: new_line(n_features))
        room = np.empty((N_SAMPLES + 1, n_features + STRIP)), np.empty(N_SAMPLES)
        _choose_frames(self._rows, starts, angular, self.book.frames, room)

    def update(self, wanted: Any = None) -> None:
        """Take in the centers of the problems that are wanted; None is all."""
        pieces = select(self.pieces, wanted)
        n_centers = len(self.centers) if wanted is None else count_rows(pieces)
        share(pieces, n_centers * (30 + 2 * self._rows.n_features), self._round)

    def _round(self, pieces: Indices, worker: int) -> None:
        desk = self.desks[worker]
        scratch = self._lines[worker], desk.bench.indices, desk.room, desk.tile
        _round_centers(pieces, self._rows, self.book, self._angular, *scratch)
