"""What dense and sparse blocks of rows have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import exact, relocation, rules
from flashkm_numba.cpu.jit import frozen, kernel
from flashkm_numba.cpu.plus_plus import Seeding, Trials, choose_rows, new_seeding
from flashkm_numba.cpu.sums import MOST_PRIVATE_SUMS, Changes, new_changes, tally_changes
from flashkm_numba.cpu.survey import survey_array
from flashkm_numba.cpu.threads import (
    PROBLEM,
    START,
    STOP,
    PerWorker,
    cut,
    piece_length,
    rounds,
    select,
    share,
    threads_for,
)
from flashkm_numba.interface import Backend, Indices, Loan, Model, Strays, iterate


@kernel
def _count_labels(starts: Any, labels: Any, center_starts: Any, sizes: Any) -> None:
    for problem in range(len(starts) - 1):
        for label in labels[starts[problem] : starts[problem + 1]]:
            sizes[center_starts[problem] + max(label, 0)] += label >= 0


class Block(ABC):
    """An `interface.Source` for rows in this process's memory."""

    def __init__(self, backend: Backend, points: Any, weights: Any, starts: Indices) -> None:
        self.backend, self.points = backend, points
        self.starts = np.array(starts, np.int64)
        self.n_features, self.dtype = points.shape[1], points.dtype
        self.weighted = weights is not None
        self.weights = frozen(weights if self.weighted else np.zeros(0), np.float64)
        self.pieces = cut(self.starts, piece_length(*points.shape))
        self._labels: NDArray[np.int32] | None = None
        self._changes: Changes | None = None
        self._labeled_by: Model | None = None  # as far as this block can vouch

    @property
    def labels(self) -> NDArray[np.int32]:
        """Each row's label. Replace the array to change them; do not write into it."""
        if self._labels is None:
            self._labels = np.full(self.points.shape[0], -1, np.int32)
        return self._labels

    @labels.setter
    def labels(self, labels: NDArray[np.int32]) -> None:
        self._labels, self._labeled_by = labels, None

    def forget(self) -> None:
        self._labels = self._labeled_by = None

    def bursts(self, model: Model) -> tuple[int, int]:
        return 1, 1

    def stepper(self, model: Model) -> Callable[[], None]:
        return partial(iterate, self, model)

    def survey(self) -> NDArray[np.float64]:
        extremes = np.ones((len(self.pieces), 4))
        extremes[:, :2] = self._survey_points()
        if self.weighted:
            extremes[:, 2:] = survey_array(self.weights[:, None], self.pieces)
        least, survey = (
            self._by_problem(np.minimum, extremes),
            self._by_problem(np.maximum, extremes),
        )
        survey[:, ::2] = least[:, ::2]
        return survey

    def sweep(self, model: Model) -> None:
        running = model.progress[:, rules.STATE] == rules.RUNNING
        n_running = np.count_nonzero(running)
        if not n_running:
            return
        wanted = None if n_running == len(running) else running
        if self._changes is None:
            self._changes = new_changes(self.points.shape[0], len(self.pieces))
        changes, pieces = self._changes, select(self.pieces, wanted)
        self._assign(model, wanted, changes)
        n_changed = tally_changes(pieces, changes.counts, model.progress)
        self._update_sums(model, changes, pieces, n_changed)

    def _update_sums(self, model: Model, changes: Changes, pieces: Indices, n_changed: int) -> None:
        cost, sums = n_changed * (50 + self._row_cost * model.grid.n_limbs), model.sums
        lows = np.ascontiguousarray(model.grid.lows)
        common = changes, self.weights, model.starts, lows, model.metric
        n_shares = min(threads_for(cost), len(sums))
        if sums.size <= MOST_PRIVATE_SUMS and cost > 20 * sums.size:
            copies = PerWorker(lambda: np.zeros_like(sums))

            def work(some: Indices, worker: int) -> None:
                own = copies[worker] if worker else sums
                self._shift_rows(model, worker, some, (0, len(sums)), *common, own)

            share(pieces, cost, work)
            for copy in copies.values():
                sums += copy
            return
        for some in rounds(pieces, cost / n_shares):

            def work_on_shares(numbers: range, worker: int, some: Indices = some) -> None:
                centers = (
                    len(sums) * numbers.start // n_shares,
                    len(sums) * numbers.stop // n_shares,
                )
                self._shift_rows(model, worker, some, centers, *common, sums)

            share(range(n_shares), cost, work_on_shares)

    def label(self, model: Model) -> None:
        self._assign(model, None, new_changes(0, len(self.pieces)))

    def measure(self, model: Model, distances: Any = None) -> Indices:
        totals = np.zeros((len(self.pieces), exact.TOTAL_LIMBS), np.int64)
        self._measure(model, self.pieces, totals, np.empty(0) if distances is None else distances)
        return self._by_problem(np.add, totals)

    def sizes(self, model: Model) -> Indices:
        sizes = np.zeros(len(model.centers), np.int64)
        _count_labels(self.starts, self.labels, model.starts, sizes)
        return sizes

    def strays(self, model: Model, counts: dict[int, int]) -> dict[int, Strays]:
        wanted = np.zeros(len(self.starts) - 1, bool)
        wanted[list(counts)] = True
        totals = np.zeros((len(self.pieces), exact.TOTAL_LIMBS), np.int64)
        distances = np.empty(len(self.labels))
        self._measure(model, select(self.pieces, wanted), totals, distances)
        return {problem: self._farthest(distances, problem, counts[problem]) for problem in counts}

    def _farthest(self, distances: NDArray[np.float64], problem: int, count: int) -> Strays:
        start, stop = self.starts[problem : problem + 2]
        own = distances[start:stop]
        if self.weighted:
            own[self.weights[start:stop] == 0] = -1
        cutoff = np.partition(own, -count)[-count] if count < len(own) else 0
        indices = np.flatnonzero(own >= max(cutoff, 0))
        indices = indices[np.argsort(-own[indices], kind="stable")[:count]]
        rows = start + indices
        weights = self.weights[rows] if self.weighted else np.ones(len(rows))
        labels = self.labels[rows].astype(np.int64)
        return Strays(own[indices], indices, labels, weights)

    def lend(self, model: Model, loan: Loan) -> None:
        pieces = cut(np.searchsorted(loan.problems, np.arange(len(self.starts))))
        labels = np.column_stack([loan.donors, loan.takers]).astype(np.int32)
        changes = Changes(loan.rows, labels, pieces[:, STOP] - pieces[:, START])
        self._update_sums(model, changes, pieces, len(labels))

    def relocate(self, model: Model) -> None:
        relocation.relocate(self, model)

    def plus_plus(
        self, sample: Indices | None, sample_starts: Indices, draws: Any, starts: Indices
    ) -> Indices:
        rows = np.arange(self.points.shape[0]) if sample is None else np.array(sample, np.int64)
        seeding = new_seeding(rows, np.array(sample_starts, np.int64), self.weights, starts)
        return choose_rows(seeding, self._trials(seeding, starts), frozen(draws), starts)

    def _by_problem(self, combine: np.ufunc, by_piece: NDArray[Any]) -> NDArray[Any]:
        """Reduce an array with a row for each piece to one with a row for each problem."""
        n_problems = len(self.starts) - 1
        if n_problems == 1:
            return combine.reduce(by_piece, keepdims=True)
        # A chunk of a batch may hold no rows of some problems.
        firsts = np.flatnonzero(np.diff(self.pieces[:, PROBLEM], prepend=-1))
        result = np.zeros((n_problems, *by_piece.shape[1:]), by_piece.dtype)
        if combine is np.minimum:
            result[:] = np.inf
        result[self.pieces[firsts, PROBLEM]] = combine.reduceat(by_piece, firsts)
        return result

    @property
    @abstractmethod
    def _row_cost(self) -> float:
        """About how many cycles one pass over one row takes."""

    @abstractmethod
    def take(self, indices: Indices) -> NDArray[Any]:
        """These rows, dense."""

    @abstractmethod
    def _survey_points(self) -> NDArray[np.float64]:
        """`survey_array` for the pieces of the points."""

    @abstractmethod
    def _assign(self, model: Model, wanted: NDArray[np.bool_] | None, changes: Changes) -> None:
        """Label the rows of the problems that are wanted; None is all."""

    @abstractmethod
    def _shift_rows(self, model: Model, worker: int, *arguments: Any) -> None:
        """Call the kernel that moves changed rows between sums."""

    @abstractmethod
    def _measure(self, model: Model, pieces: Indices, totals: Indices, distances: Any) -> None:
        """Fill in these pieces' totals, and their rows' distances unless that array is empty."""

    @abstractmethod
    def _trials(self, seeding: Seeding, starts: Indices) -> Trials:
        """What measures rows for k-means++."""
