"""Choosing how to label one dense block by one model, from sweep to sweep."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.cpu import costs, direct, few, threads
from flashkm_numba.cpu.gaps import can_shortlist
from flashkm_numba.cpu.leads import measure_drifts, new_leads
from flashkm_numba.cpu.packing import TILE, fills_tiles
from flashkm_numba.cpu.panels import PANEL
from flashkm_numba.cpu.rows import Rows, describe
from flashkm_numba.cpu.screening import Screening
from flashkm_numba.cpu.sums import Changes
from flashkm_numba.cpu.threads import PerWorker, count_rows, cut, longest, select, share
from flashkm_numba.interface import Indices, Model

_NO_PIECES = np.zeros((0, 4), np.int64)
_NO_LEADS = new_leads(0, np.zeros((0, 0)), 0, 0, 0.0)
_SHORT_FIT, _LONG_FIT = 3, 24  # labelings
_TRIAL = 6  # labelings, after which a fit keeps to its way
_PYTHON_COST = 100_000  # cycles, to set the screen up or to call the kernels of a sweep or a move
_LONGEST_CREW_SWEEP = 100 * _PYTHON_COST
_MOST_CREW_SUMS = 2**14  # one thread gathers them, and moves the centers


class Labeler:
    """Labels rows directly or by the screen, whichever promises to be the quicker.

    A fit with few centers begins directly, since it may end soon, or most of its rows may fall
    asleep. It takes the screen up if the sweeps to come should repay rounding the rows, and puts it
    down for good if too many have to be settled.
    """

    def __init__(
        self, rows: Rows, starts: Indices, pieces: Indices, model: Model, is_fit: bool
    ) -> None:
        self._rows, self._starts, self._pieces, self._model = rows, starts, pieces, model
        self._angular, self._n_labelings = model.metric != rules.EUCLIDEAN, 0
        self._is_fit = is_fit and model.max_iter > 1
        self._stores = self._is_fit and fills_tiles(starts)
        self.screening: Screening | None = None
        self.leads, self._share_awake = _NO_LEADS, 1.0
        self.centers, most = describe(model.centers), longest(model.starts)
        self.problems = _NO_PIECES
        self.rooms = PerWorker(lambda: direct.new_room(most, rows.n_features))

        n_points, n_problems = int(starts[-1]), len(starts) - 1
        self._n_clusters = n_clusters = -(-len(model.centers) // n_problems)
        self.row_cost = costs.direct_cost(n_clusters, rows, self._angular)
        self._picking = costs.picking_cost(rows)
        self._directly = (n_points + PANEL * n_problems) * self.row_cost
        self.longest_sweep = longest(starts) * costs.direct_cost(most, rows, self._angular)
        lonely = n_points * costs.lone_cost(n_clusters, rows.n_features)
        self._are_few = n_problems == 1 and lonely < self._directly

        self._shortlists = self._stores and can_shortlist(n_points // n_problems, n_clusters)
        packing = costs.pack_cost(rows.n_features) + costs.read_cost(rows, self._angular)
        screening = costs.screen_cost(n_clusters, rows.n_features, self._shortlists)
        self._screened = (n_points + TILE * n_problems) * screening
        self._screened += (2 * len(model.centers) + TILE * n_problems) * packing
        self._outlay = n_points * packing + _PYTHON_COST
        if most * rows.n_features > direct.MOST_VALUES and len(pieces) > 1:
            self._screened = -np.inf
        self._may_screen = n_clusters > 1 and self._screen_pays(_LONG_FIT)

    @property
    def runs_whole(self) -> bool:
        """Whether this fit is, by now, one for `iterate.iterate_problems`."""
        return not self._may_screen and len(self.problems) > 0 and self._is_small()

    def label(
        self, labels: NDArray[np.int32], wanted: Any, changes: Changes
    ) -> NDArray[np.float64] | None:
        """Label the problems that are wanted; None is all. Return a survey, if one came cheap."""
        if self._may_screen and self._n_labelings <= _TRIAL + 1:
            self._reconsider()
        self._n_labelings += 1
        centers = self._model.centers
        if self.screening:
            self.screening.label(labels, wanted, changes)
        elif self._n_clusters == 1:
            direct.assign_to_one(select(self._pieces, wanted), labels, changes)
        elif self._are_few and not (self._is_fit or len(changes.rows)):
            scratch = few.new_scratch(*centers.shape)
            few.assign_few(self._rows, labels, self._angular, centers, *scratch)
        else:
            return self._label_directly(labels, wanted, changes)
        return None

    def _label_directly(
        self, labels: NDArray[np.int32], wanted: Any, changes: Changes
    ) -> NDArray[np.float64] | None:
        model, pieces = self._model, select(self._pieces, wanted)
        if self._is_fit and not len(self.problems):
            self.problems = cut(model.starts, len(model.centers))
            most_awake = self.row_cost / (self.row_cost + self._picking)
            sizes = len(self.problems), len(self._pieces)
            self.leads = new_leads(len(labels), model.centers, *sizes, most_awake)
        elif self._is_fit:
            measure_drifts(select(self.problems, wanted), model.centers, self._angular, self.leads)
        surveys = self._n_labelings == 1 and not len(changes.rows)
        extremes = np.empty((len(pieces), 2)) if surveys else direct.NO_EXTREMES
        common = self._rows, labels, self._angular, self.centers, model.starts, changes, self.leads

        def work(some: Indices, worker: int) -> None:
            direct.assign_directly(some, *common, extremes, self.rooms[worker])

        # Calls must stay short even if every row wakes.
        cost = count_rows(pieces) * self.row_cost
        share(pieces, cost if cost > threads.LONGEST_CALL else cost * self._share_of_work(), work)
        if self._is_fit and self._n_labelings > 1:
            self._share_awake = int(self.leads.n_awake.sum()) / len(labels)
        return extremes if surveys else None

    def _share_of_work(self, hope: int = 1) -> float:
        """What sleeping rows leave of a direct sweep. A higher `hope` expects more to sleep."""
        each = 1 + self._share_awake**hope * (self.row_cost + self._picking)
        return min(1, each / self.row_cost)

    def count_hands(self) -> int:
        """The further threads that pay for a fit that `runs_whole`; see `crew`."""
        if not self._suits_a_crew():
            return 0
        n_threads = threads.threads_for(_SHORT_FIT * self._directly * self._share_of_work())
        return min(n_threads, len(self._pieces)) - 1

    def _suits_a_crew(self) -> bool:
        is_short = self._directly <= _LONGEST_CREW_SWEEP and len(self._starts) == 2
        return is_short and self._model.sums.size <= _MOST_CREW_SUMS

    def _is_small(self) -> bool:
        """Whether each problem needs only one thread or a crew, and only one call for a sweep."""
        if self._suits_a_crew():
            return True
        n_threads = threads.threads_for(self._directly * self._share_of_work() - 3 * _PYTHON_COST)
        return self.longest_sweep <= min(self._directly / n_threads, threads.LONGEST_CALL)

    def _saving(self) -> float:
        """What the screen should save on each labeling to come."""
        hope = 32 if self._n_labelings == _SHORT_FIT else 2  # rows fall asleep fast, or not at all
        saving = self._directly * self._share_of_work(hope) - self._screened
        return saving - (2 * _PYTHON_COST if self._is_fit and self._is_small() else 0)

    def _screen_pays(self, n_ahead: int) -> bool:
        n_left = self._model.max_iter + 1 - self._n_labelings if self._stores else 1
        return min(n_ahead, n_left) * self._saving() > self._outlay

    def _reconsider(self) -> None:
        n_ahead = _LONG_FIT
        if self._n_labelings < _SHORT_FIT:
            n_ahead = _SHORT_FIT if self._shortlists else 1
        if not self.screening and self._screen_pays(n_ahead):
            self.leads, self.problems, self._share_awake = _NO_LEADS, _NO_PIECES, 1.0
            self.screening = Screening(
                self._rows, self._starts, self._pieces, self._model, self._stores
            )
        if self.screening:
            settling = self.screening.n_settled() * costs.exact_cost(self._rows.n_features)
            if settling > self._directly - self._screened + self._outlay / 4:
                self.screening, self._may_screen = None, False
        elif self._n_labelings >= _TRIAL:
            self._may_screen = False
