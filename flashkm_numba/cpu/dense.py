"""A block of dense rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.cpu.assign import assign_directly, assign_to_one
from flashkm_numba.cpu.block import Block, survey_array
from flashkm_numba.cpu.dense_trials import DenseTrials
from flashkm_numba.cpu.distances import GROUP, measure_pieces, transform_pieces
from flashkm_numba.cpu.jit import record, round_up
from flashkm_numba.cpu.plus_plus import Seeding
from flashkm_numba.cpu.rows import STRIP, describe, new_strip
from flashkm_numba.cpu.screening import Screening, pack_cost, score_cost
from flashkm_numba.cpu.sums import Changes, new_tables, shift_dense_rows
from flashkm_numba.cpu.threads import PerWorker, count_rows, longest, select, share
from flashkm_numba.interface import Backend, Indices, Model

_FEWEST_ROWS_TO_STORE = 192  # in an average problem; with fewer, tiles are mostly padding
_FEWEST_CENTERS_TO_SCREEN = 6  # in k-means++; with fewer, rounding the rows does not pay
_FEWEST_VALUES_TO_SCREEN = 2**17  # likewise
_SCREENING_OVERHEAD = 100_000  # cycles of Python


def _fills_tiles(starts: Indices) -> bool:
    return bool(starts[-1] >= _FEWEST_ROWS_TO_STORE * (len(starts) - 1))


def _direct_cost(n_clusters: float, n_features: int) -> float:
    """About how many cycles it takes to label one row without the screen."""
    return 5 + n_features / 3 + (n_clusters + 1) * (n_features + 3) / STRIP


def _is_running(model: Model) -> bool:
    return bool(model.progress[0, rules.STATE] == rules.RUNNING)


def _is_mapped(array: Any) -> bool:
    return isinstance(array, np.memmap) or (
        isinstance(array, np.ndarray) and _is_mapped(array.base)
    )


class DenseBlock(Block):
    """Dense rows of any real dtype and strides.

    A fit, which begins with `forget`, stores the rows rounded. Any other labeling, such as that of
    `predict` or of a streamed chunk, rounds each tile on the fly and keeps nothing.
    """

    def __init__(self, backend: Backend, points: Any, weights: Any, starts: Indices) -> None:
        super().__init__(backend, points, weights, starts)
        self.seeding_stores = not _is_mapped(points)  # may k-means++ keep its sample, rounded?
        self._rows = describe(points)
        self._strips = PerWorker(lambda: new_strip(points.shape[1]))
        self._tables: dict[int, tuple[Any, Any, Any]] = {}  # by worker, for the present model
        self._screening: Screening | None = None

    @property
    def _row_cost(self) -> float:
        return self.n_features / 2

    def take(self, indices: Indices) -> NDArray[Any]:
        return np.ascontiguousarray(self.points[indices])

    def replayable(self, step: Callable[[], None]) -> Callable[[], None]:
        """In a small fit Python takes longer than the kernels, so their calls are replayed."""
        if len(self.starts) > 2:
            return step
        calls: list[Callable[[], Any]] = []

        def replay() -> None:
            model = self._labeled_by
            if model is None or not (self._screening and self._screening.is_monotonous):
                step()
            elif not calls:
                calls.extend(record(step) if _is_running(model) else ())
            elif _is_running(model):
                for call in calls:
                    call()

        return replay

    def transform(self, centers: NDArray[Any], metric: int, out: NDArray[Any]) -> None:
        """Write the distance from each row to each center."""
        exact, picks = np.array(centers, np.float64, order="C"), np.arange(len(centers))
        room = round_up(len(centers), GROUP)

        def work(some: Indices, worker: int) -> None:
            scratch = self._strips[worker], np.empty((room, STRIP)), np.zeros(STRIP)
            transform_pieces(some, self._rows, exact, picks, metric, scratch, out)

        share(self.pieces, out.size * (4 + self.n_features / 4), work)

    def _survey_points(self) -> NDArray[np.float64]:
        return survey_array(self.points, self.pieces)

    def _assign(self, model: Model, wanted: NDArray[np.bool_] | None, changes: Changes) -> None:
        is_known, is_fresh = model is self._labeled_by, self._labels is None
        self._labeled_by = None  # until the labels are whole again
        if not is_known:
            self._tables.clear()
            self._screening = None  # frees the old tiles before new ones are made
            self._screening = self._plan(model, is_fresh and len(changes.rows) > 0)
        if self._screening:
            self._screening.label(self.labels, wanted, changes)
        elif len(model.centers) == len(self.starts) - 1:
            assign_to_one(select(self.pieces, wanted), self.labels, changes)
        else:
            self._assign_directly(model, select(self.pieces, wanted), changes)
        self._labeled_by = model

    def _plan(self, model: Model, starts_fit: bool) -> Screening | None:
        """A screening, unless the contract's own arithmetic is the cheaper way."""
        n_points, n_problems, n_features = len(self.points), len(self.starts) - 1, self.n_features
        n_clusters = len(model.centers) / n_problems
        if n_clusters == 1:
            return None
        stores = starts_fit and model.max_iter > 1 and _fills_tiles(self.starts)
        directly = (n_points + 4 * n_problems) * _direct_cost(n_clusters, n_features)
        screened = (
            (n_points + 32 * n_problems) * n_clusters * score_cost(n_features)
            + (n_points + 3 * len(model.centers)) * pack_cost(n_features)
            + _SCREENING_OVERHEAD
        )
        if stores or screened < directly:
            return Screening(self._rows, self.starts, self.pieces, model, stores)
        return None

    def _assign_directly(self, model: Model, pieces: Indices, changes: Changes) -> None:
        most, centers = longest(model.starts), np.asarray(model.centers, np.float64)
        common = self._rows, self.labels, model.metric != rules.EUCLIDEAN, centers, model.starts

        def work(some: Indices, worker: int) -> None:
            scratch = self._strips[worker], np.arange(most), np.empty((most + GROUP, STRIP))
            assign_directly(some, *common, changes, scratch)

        share(pieces, count_rows(pieces) * _direct_cost(most, self.n_features), work)

    def _shift_rows(self, model: Model, worker: int, *arguments: Any) -> None:
        if worker not in self._tables:
            n_points = len(self.points) // (len(self.starts) - 1)
            sizes = n_points, longest(model.starts), self.n_features, model.grid.n_limbs
            self._tables[worker] = new_tables(*sizes)
        shift_dense_rows(*arguments, self._rows, *self._tables[worker])

    def _measure(self, model: Model, pieces: Indices, totals: Indices, distances: Any) -> None:
        common = self._rows, self.weights, self.labels, describe(model.centers), model.starts

        def work(some: Indices, worker: int) -> None:
            scratch = self._strips[worker], new_strip(self.n_features)
            measure_pieces(some, *common, model.metric, scratch, totals, distances)

        share(pieces, count_rows(pieces) * (20 + 1.5 * self.n_features), work)

    def _trials(self, seeding: Seeding, starts: Indices) -> DenseTrials:
        n_clusters, n_values = starts[-1] / (len(starts) - 1), len(seeding.sample) * self.n_features
        pays = n_clusters >= _FEWEST_CENTERS_TO_SCREEN and n_values >= _FEWEST_VALUES_TO_SCREEN
        screens = bool(pays) and self.seeding_stores and _fills_tiles(seeding.starts)
        return DenseTrials(self.points, seeding, screens)
