"""The state of labeling one dense block by one model, from sweep to sweep."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.cpu import shortlist
from flashkm_numba.cpu.assign import assign_by_screen
from flashkm_numba.cpu.codebook import CodebookKeeper
from flashkm_numba.cpu.costs import fetch_cost, pack_cost, picking_cost, score_cost
from flashkm_numba.cpu.gaps import FEWEST_TO_SHORTLIST, NO_GAPS, new_gaps, refresh_gaps
from flashkm_numba.cpu.packing import new_tiles
from flashkm_numba.cpu.resting import NO_FLOORS, new_floors
from flashkm_numba.cpu.rows import Rows
from flashkm_numba.cpu.shortlist import Layout
from flashkm_numba.cpu.sums import Changes, new_changes
from flashkm_numba.cpu.threads import NUMBER, count_rows, cut, select, share
from flashkm_numba.interface import Indices, Model

_NO_INDICES, _NO_FLOATS = np.zeros(0, np.int64), np.zeros(0, np.float32)
_UNSORTED = Layout(_NO_INDICES, np.zeros(0, np.int32), _NO_FLOATS, _NO_INDICES, _NO_FLOATS)
_LEAST_COST_FOR_FLOORS = 32  # cycles to score a row against all centers
_LEAST_TO_SORT = 300_000  # cycles to a sweep
_SAMPLE, _LEAST_STEP = 64, 64  # rows, and how far apart they must be to be worth screening twice
_FEWEST_SWEEPS_AHEAD = 12  # a guess at how long a sort will go on paying


class Screening:
    """Labels rows by the screen. If it `stores`, it rounds them once, at two bytes an element."""

    def __init__(
        self, rows: Rows, starts: Indices, pieces: Indices, model: Model, stores: bool
    ) -> None:
        self._rows, self._starts, self._pieces, self._model = rows, starts, pieces, model
        self._angular = model.metric != rules.EUCLIDEAN
        self._keeper = keeper = CodebookKeeper(model.centers, model.starts, self._angular)
        self._is_current = False  # whether the keeper has the centers of the next labeling
        self._tiles = new_tiles(rows.n_features, pieces) if stores else None
        self._layout, self._gaps, self._n_labelings = _UNSORTED, NO_GAPS, 0
        self._n_points = n_points = int(starts[-1])
        self._row_cost = keeper.most_clusters * score_cost(rows.n_features)
        self._floors = NO_FLOORS
        if stores and self._row_cost >= _LEAST_COST_FOR_FLOORS:
            self._floors = new_floors(n_points, len(pieces))
        sweep_cost = n_points * self._row_cost
        # Sorting must save at least its own cost, and what looking into it costs.
        if stores and keeper.most_clusters >= FEWEST_TO_SHORTLIST and sweep_cost > _LEAST_TO_SORT:
            self._gaps = new_gaps(np.diff(starts), np.diff(model.starts))
        if len(self._gaps.table):
            radii, n_scores = np.zeros(n_points, np.float32), np.zeros(len(pieces), np.int64)
            self._layout = _UNSORTED._replace(radii=radii, n_scores=n_scores)

    def label(self, labels: NDArray[np.int32], wanted: Any, changes: Changes) -> None:
        """Label the rows of the problems that are wanted; None is all."""
        keeper, pieces, done = self._keeper, select(self._pieces, wanted), self._n_labelings
        # Rows whose centers have not moved since the last update are skipped, so a problem must be
        # updated exactly once for each of its labelings.
        if not self._is_current:
            keeper.update(wanted)
        self._is_current = False
        # After 1, 2, 4, 8, ... sweeps, see whether sorting the rows (again) would pay.
        is_due = len(self._gaps.table) and len(changes.rows) and done and not done & (done - 1)
        if is_due or len(self._layout.order):
            refresh_gaps(keeper, self._gaps, wanted)
        if is_due and self._sorting_pays(pieces, labels):
            self._sort(labels)
        common = self._rows, labels, self._angular, keeper.book, self._gaps, self._layout
        n_features = self._rows.n_features

        def work(some: Indices, worker: int) -> None:
            desk = keeper.desks[worker]
            assign_by_screen(some, *common, self._floors, self._tiles or desk.tile, changes, desk)

        reading = 2 * fetch_cost(n_features) if done and self._tiles else pack_cost(n_features)
        n_rows = self._n_points if wanted is None else count_rows(pieces)
        share(pieces, n_rows * (self._row_cost + reading), work)
        self._n_labelings += 1

    def n_settled(self) -> float:
        """What settling takes in an average labeling, counted in float64 distances.

        Before the first, evenly spaced rows of a large problem are screened to foretell it.
        """
        if self._n_labelings:
            return self._keeper.effort() / self._n_labelings
        step = self._n_points // _SAMPLE
        if step < _LEAST_STEP or len(self._starts) > 2:
            return 0
        keeper, self._is_current = self._keeper, True
        keeper.update()
        rows = self._rows._replace(row_stride=step * self._rows.row_stride)
        common = rows, np.zeros(_SAMPLE, np.int32), self._angular, keeper.book, NO_GAPS, _UNSORTED
        piece, desk = cut(np.array([0, _SAMPLE])), keeper.desks[0]
        assign_by_screen(piece, *common, NO_FLOORS, desk.tile, new_changes(0, 1), desk)
        return step * keeper.effort()

    def _sorting_pays(self, pieces: Indices, labels: NDArray[np.int32]) -> bool:
        layout, n_features, n_rows = self._layout, self._rows.n_features, count_rows(pieces)
        slot_labels = layout.labels if len(layout.order) else labels
        ideal = shortlist.estimate_scores(
            pieces, self._model.starts, self._gaps, slot_labels, layout.radii
        )
        # A tile's shortlist is longer than a row's, and making it costs as some more scores do.
        expected = 1.25 * ideal + n_rows * (4 + 3 / score_cost(n_features))
        saved = (layout.n_scores[pieces[:, NUMBER]].sum() - expected) * score_cost(n_features)
        n_ahead = min(
            max(_FEWEST_SWEEPS_AHEAD, self._n_labelings), self._model.max_iter - self._n_labelings
        )
        outlay = 52 + 2 * pack_cost(n_features) + picking_cost(self._rows)
        return bool(saved * n_ahead > self._n_points * outlay)

    def _sort(self, labels: NDArray[np.int32]) -> None:
        if not len(self._layout.order):
            self._layout = self._layout._replace(
                order=np.arange(len(labels)), labels=np.empty_like(labels)
            )
        self._floors = NO_FLOORS
        spare = np.empty(len(labels), np.int64)

        def work(problems: Indices, _: int) -> None:
            counts = np.empty(shortlist.RADIUS_CLASSES + self._keeper.most_clusters, np.int64)
            shortlist.sort_rows(problems, self._starts, labels, self._layout, spare, counts)

        share(np.arange(len(self._starts) - 1), 20 * len(labels), work)
        if self._tiles:
            self._tiles.filled[:] = False
