"""What the screen derives from the centers: a rounded copy, and the frames to round in."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.bits import bits_float64, float64_bits
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.bounds import Limits
from flashkm_numba.cpu.jit import inline, kernel, routine
from flashkm_numba.cpu.packing import (
    BLUR,
    N_FACTS,
    NORM,
    SPAN,
    TILE,
    Tiles,
    count_words,
    pack_tile,
)
from flashkm_numba.cpu.rows import STRIP, Rows, describe, load_row
from flashkm_numba.cpu.screen import Scratch, new_scratch
from flashkm_numba.cpu.threads import (
    PROBLEM,
    START,
    STOP,
    PerWorker,
    count_rows,
    cut,
    select,
    share,
)
from flashkm_numba.interface import Indices

HAZE = N_FACTS  # a fact that only centers have; see `bounds.Limits`
N_SAMPLES = 9


class Codebook(NamedTuple):
    """The centers of a batch as of the last labeling."""

    starts: Any
    frames: Any  # float64 [n_problems, 2 * n_words + 1]; see `packing.pack_tile`
    exact: Any  # float64 [all centers, n_features]
    words: Any  # int32 [all centers, n_words]
    facts: Any  # float32 [all centers, N_FACTS + 1]
    moved: Any  # int8 [all centers]: whether it differs from the labeling before


def new_codebook(starts: Indices, n_features: int) -> Codebook:
    """Room for the centers of a batch."""
    n_centers, n_words = int(starts[-1]), count_words(n_features)
    return Codebook(
        starts,
        np.zeros((len(starts) - 1, 2 * n_words + 1)),
        np.full((n_centers, n_features), np.nan),
        np.empty((n_centers, n_words), np.int32),
        np.empty((n_centers, N_FACTS + 1), np.float32),
        np.zeros(n_centers + TILE, np.int8),
    )


@kernel
def copy_centers(pieces: Any, centers: Rows, exact: Any, moved: Any, buffer: Any) -> None:
    """Bring the float64 copy of the centers up to date, and note which ones have moved."""
    for p in range(len(pieces)):
        for center in range(pieces[p, START], pieces[p, STOP]):
            load_row(centers, center, buffer)
            moved[center] = 0
            for feature in range(0, centers.n_features, STRIP):
                index, count = (center, feature), centers.n_features - feature
                new = simd.load(buffer, (feature // STRIP, 0), STRIP)
                if simd.bit_set(new == simd.load_first(exact, index, STRIP, count)) != 0xFF:
                    simd.store_first(exact, index, new, count)
                    moved[center] = 1


@inline
def _median(a: float, b: float, c: float) -> float:
    return max(min(a, b), min(max(a, b), c))


@kernel
def choose_frames(book: Codebook, row_starts: Any, labels: Any, angular: bool, picks: Any) -> None:
    """Center each frame on a median of medians of nine centers, which ignores outliers.

    Any frame gives the same labels; a good one leaves fewer rows undecided. Once rows have labels
    they choose the nine, which favors large clusters.
    """
    for problem in range(len(book.frames)):
        first, n_clusters = book.starts[problem], book.starts[problem + 1] - book.starts[problem]
        n_points = row_starts[problem + 1] - row_starts[problem]
        for i in range(N_SAMPLES):
            label = -1
            if len(labels):
                label = labels[row_starts[problem] + (2 * i + 1) * n_points // (2 * N_SAMPLES)]
            picks[i] = first + (label if label >= 0 else i * n_clusters // N_SAMPLES)
        size, x = 0.0, book.exact
        for f in range(x.shape[1]):
            a = _median(x[picks[0], f], x[picks[3], f], x[picks[6], f])
            b = _median(x[picks[1], f], x[picks[4], f], x[picks[7], f])
            c = _median(x[picks[2], f], x[picks[5], f], x[picks[8], f])
            book.frames[problem, f] = _median(a, b, c)
            size = max(size, _median(abs(a), abs(b), abs(c)))
        if size == 0:
            for center in range(first, first + n_clusters):
                for f in range(x.shape[1]):
                    size = max(size, abs(x[center, f]))
        exponent = 0 if angular or size == 0 else (float64_bits(size) >> 52) - 1023
        book.frames[problem, -1] = bits_float64((1023 - max(exponent, -500)) << 52)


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
def round_centers(
    pieces: Any, centers: Rows, book: Codebook, angular: bool, scratch: Scratch, tile: Tiles
) -> None:
    """Fill in the words and facts of the centers that have moved. Pieces are a tile long."""
    words, facts = tile.words[0], tile.facts[0]
    for p in range(len(pieces)):
        frame, count = book.frames[pieces[p, PROBLEM]], 0
        for center in range(pieces[p, START], pieces[p, STOP]):
            if book.moved[center]:
                scratch.indices[count] = center
                count += 1
        pack_tile(centers, scratch.indices, count, frame, False, scratch.strip, words, facts)
        for lane in range(count):
            center = scratch.indices[lane]
            for word in range(words.shape[1]):
                book.words[center, word] = words[lane // SPAN, word, lane % SPAN]
            for fact in range(N_FACTS):
                book.facts[center, fact] = facts[fact, lane]
            book.facts[center, HAZE] = _haze(book.exact[center], frame[-1], angular)


@routine
def find_limits(center_facts: Any) -> Limits:
    """The worst case among these centers."""
    norm = blur = haze = np.float32(0)
    for label in range(len(center_facts)):
        norm = max(norm, center_facts[label, NORM])
        blur = max(blur, center_facts[label, BLUR])
        haze = max(haze, center_facts[label, HAZE])
    return Limits(norm, blur, haze)


class CodebookKeeper:
    """Keeps a `Codebook` in step with some centers, and owns the threads' scratch memory."""

    def __init__(self, starts: Indices, n_features: int, angular: bool) -> None:
        self.book, self.pieces = new_codebook(starts, n_features), cut(starts, TILE)
        self.most_clusters = most = int((starts[1:] - starts[:-1]).max())
        self.scratch = PerWorker(lambda: new_scratch(most, n_features))
        self._angular = angular
        self._guides: tuple[Indices, Any] | None = starts, np.zeros(0, np.int32)

    def reframe(self, row_starts: Indices, labels: NDArray[np.int32]) -> None:
        """Have the next update choose new frames, guided by these labels."""
        self._guides = row_starts, labels
        self.book.exact[:, 0] = np.nan  # every center will count as moved

    def update(self, centers: NDArray[Any], wanted: Any = None) -> None:
        """Take in the centers of the problems that are wanted."""
        book, rows, scratch = self.book, describe(centers), self.scratch
        pieces = self.pieces if self._guides else select(self.pieces, wanted)
        cost = count_rows(pieces) * (30 + 3 * rows.n_features)

        def copy(some: Indices, worker: int) -> None:
            copy_centers(some, rows, book.exact, book.moved, scratch[worker][0].strip)

        def round_off(some: Indices, worker: int) -> None:
            round_centers(some, rows, book, self._angular, *scratch[worker][::2])

        share(pieces, cost / 4, copy)
        if self._guides:
            choose_frames(book, *self._guides, self._angular, scratch[0][0].indices)
        share(pieces, cost, round_off)
        if self._guides and wanted is not None and not wanted.all():
            # The other problems were only framed. No row is labeled by these centers of theirs.
            book.exact[np.repeat(~wanted, np.diff(book.starts)), 0] = np.nan
        self._guides = None
