"""A block of dense rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.cpu.assign import Layout, assign_pieces, sort_by_label
from flashkm_numba.cpu.block import Block, survey_array
from flashkm_numba.cpu.codebook import CodebookKeeper
from flashkm_numba.cpu.dense_trials import DenseTrials
from flashkm_numba.cpu.distances import GROUP, measure_pieces, transform_pieces
from flashkm_numba.cpu.gaps import Gaps, measure_gaps, new_gaps
from flashkm_numba.cpu.jit import round_up
from flashkm_numba.cpu.packing import Store
from flashkm_numba.cpu.plus_plus import Seeding
from flashkm_numba.cpu.rows import STRIP, describe, new_strip
from flashkm_numba.cpu.sums import Changes, shift_dense_rows
from flashkm_numba.cpu.threads import PerWorker, count_rows, select, share
from flashkm_numba.interface import Backend, Indices, Model

_FEWEST_ROWS_TO_STORE = 192  # in an average problem; with fewer, tiles are mostly padding
_FEWEST_CENTERS_TO_SCREEN = 6  # in k-means++; with fewer, rounding the rows does not pay

_NO_LAYOUT = Layout(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, np.int64))
_NO_GAPS = Gaps(np.zeros(0, np.int16), np.zeros(0, np.int64))


def _is_mapped(array: Any) -> bool:
    return isinstance(array, np.memmap) or (
        isinstance(array, np.ndarray) and _is_mapped(array.base)
    )


class DenseBlock(Block):
    """Dense rows of any real dtype and strides.

    The first labeling by a model rounds each tile on the fly and keeps nothing, which is all that
    `predict` and a streamed chunk need. A second sweep by the same model sorts the rows by label and
    stores them rounded, at two bytes an element.
    """

    def __init__(self, backend: Backend, points: Any, weights: Any, starts: Indices) -> None:
        super().__init__(backend, points, weights, starts)
        self.seeds_from_copy = not _is_mapped(points)  # may k-means++ store its sample, rounded?
        self._rows = describe(points)
        self._strips = PerWorker(lambda: new_strip(points.shape[1]))
        self._keeper: CodebookKeeper
        self._store: Store | None = None
        self._layout, self._gaps = _NO_LAYOUT, _NO_GAPS

    @property
    def _row_cost(self) -> float:
        return self.n_features / 2

    def take(self, indices: Indices) -> NDArray[Any]:
        return np.ascontiguousarray(self.points[indices])

    def transform(self, centers: NDArray[Any], metric: int, out: NDArray[Any]) -> None:
        """Write the distance from each row to each center."""
        exact, picks = np.array(centers, np.float64, order="C"), np.arange(len(centers))
        room = round_up(len(centers), GROUP)

        def work(some: Indices, worker: int) -> None:
            indices, sums = np.empty(STRIP, np.int64), np.empty((room, STRIP))
            scratch = self._strips[worker], indices, sums, np.zeros(STRIP)
            transform_pieces(some, self._rows, exact, picks, metric, scratch, out)

        share(self.pieces, out.size * (4 + self.n_features / 4), work)

    def _survey_points(self) -> NDArray[np.float64]:
        return survey_array(self.points, self.pieces)

    def _assign(self, model: Model, wanted: NDArray[np.bool_] | None, changes: Changes) -> None:
        angular = model.metric != rules.EUCLIDEAN
        if model is not self._labeled_by:
            self._keeper = CodebookKeeper(model.starts, self.n_features, angular)
            self._store, self._layout, self._gaps = None, _NO_LAYOUT, _NO_GAPS
            self._keeper.update(model.centers, wanted)
        elif self._store is None and wanted is not None and self._is_worth_storing(self.starts):
            self._sort_and_store(model, wanted, angular)
        else:
            self._keeper.update(model.centers, wanted)
        self._labeled_by = None  # until the labels are whole again
        keeper, store, pieces = self._keeper, self._store, select(self.pieces, wanted)
        if len(self._gaps.table):
            self._measure_gaps(wanted)
        common = self._rows, self.labels, angular, keeper.book, self._gaps, self._layout

        def work(some: Indices, worker: int) -> None:
            scratch, bench, tile = keeper.scratch[worker]
            assign_pieces(some, *common, store.tiles if store else tile, changes, scratch, bench)

        per_row = (keeper.most_clusters + (0 if store else 100)) * (self.n_features + 12) / 64
        share(pieces, count_rows(pieces) * per_row, work)

    @staticmethod
    def _is_worth_storing(starts: Indices) -> bool:
        return bool(starts[-1] >= _FEWEST_ROWS_TO_STORE * (len(starts) - 1))

    def _sort_and_store(self, model: Model, wanted: NDArray[np.bool_], angular: bool) -> None:
        keeper, labels = self._keeper, self.labels
        keeper.reframe(self.starts, labels)
        keeper.update(model.centers, wanted)
        self._store = store = Store(self.pieces, self.n_features)
        self._layout = Layout(
            np.empty(len(labels), np.int64), np.empty_like(labels), store.first_tiles
        )
        self._gaps = new_gaps(np.diff(self.starts), np.diff(model.starts))

        def sort(problems: Indices, _: int) -> None:
            sort_by_label(problems, self.starts, model.starts, labels, places, self._layout)

        places = np.zeros(len(model.centers), np.int64)
        share(np.arange(len(self.starts) - 1), 8 * len(labels), sort)
        store.fill(self._rows, self._layout.order, keeper.book.frames, angular)

    def _measure_gaps(self, wanted: NDArray[np.bool_] | None) -> None:
        keeper, gaps = self._keeper, self._gaps
        tabled = gaps.starts[1:] > gaps.starts[:-1]
        pieces = select(keeper.pieces, tabled if wanted is None else tabled & wanted)
        cost = count_rows(pieces) * keeper.most_clusters * (self.n_features + 40) / 64
        share(
            pieces,
            cost,
            lambda some, w: measure_gaps(some, keeper.book, gaps, *keeper.scratch[w][::2]),
        )

    def _shift_rows(self, worker: int, *arguments: Any) -> None:
        shift_dense_rows(*arguments, self._rows, self._strips[worker])

    def _measure(self, model: Model, pieces: Indices, totals: Indices, distances: Any) -> None:
        common = self._rows, self.weights, self.labels, describe(model.centers), model.starts

        def work(some: Indices, worker: int) -> None:
            strips = self._strips[worker], new_strip(self.n_features)
            scratch = *strips, np.empty(2 * STRIP, np.int64), np.empty((2, STRIP))
            measure_pieces(some, *common, model.metric, scratch, totals, distances)

        share(pieces, count_rows(pieces) * (20 + 1.5 * self.n_features), work)

    def _trials(self, seeding: Seeding, starts: Indices) -> DenseTrials:
        pays = starts[-1] >= _FEWEST_CENTERS_TO_SCREEN * (len(starts) - 1)
        screens = pays and self.seeds_from_copy and self._is_worth_storing(seeding.starts)
        return DenseTrials(self.points, seeding, bool(screens))
