"""A block of dense rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.cpu import move, threads
from flashkm_numba.cpu.block import Block
from flashkm_numba.cpu.crew import Crew, new_crew
from flashkm_numba.cpu.dense_trials import DenseTrials, screen_pays
from flashkm_numba.cpu.direct import NO_EXTREMES
from flashkm_numba.cpu.distances import (
    GROUP,
    measure_pieces,
    new_measure_scratch,
    padded_copy,
    transform_pieces,
)
from flashkm_numba.cpu.iterate import Moving, Sweeping, iterate_problems
from flashkm_numba.cpu.jit import round_up
from flashkm_numba.cpu.labeler import Labeler
from flashkm_numba.cpu.plus_plus import Seeding
from flashkm_numba.cpu.rows import STRIP, describe, new_strip
from flashkm_numba.cpu.sums import Changes, new_tables, shift_dense_rows
from flashkm_numba.cpu.survey import survey_array
from flashkm_numba.cpu.threads import count_rows, longest, select, share
from flashkm_numba.interface import Indices, Model

if TYPE_CHECKING:
    from flashkm_numba.cpu.backend import CpuBackend


class DenseBlock(Block):
    """Dense rows of any real dtype and strides.

    A fit, which begins with `forget`, stores the rows rounded once that promises to pay. Any other
    labeling, such as that of `predict` or of a streamed chunk, keeps nothing.
    """

    def __init__(self, backend: "CpuBackend", points: Any, weights: Any, starts: Indices) -> None:
        super().__init__(backend, points, weights, starts)
        self._rows, self._backlog = describe(points), backend.backlog
        self._extremes: NDArray[np.float64] | None = None  # by piece, if labeling surveyed
        self._labeler: Labeler | None = None
        self._tables: dict[int, Any] = {}  # by worker, for the sums of the present model

    @property
    def _row_cost(self) -> float:
        return self.n_features / 2

    def take(self, indices: Indices) -> NDArray[Any]:
        return np.ascontiguousarray(self.points[indices])

    def forget(self) -> None:
        super().forget()
        self._labeler = self._changes = None
        self._tables = {}

    def bursts(self, model: Model) -> tuple[int, int]:
        """As many as take a moment. A batch has no progress bar, and gains by long bursts."""
        cost = len(self.points) * (self.n_features + 8) * (1 + len(model.centers) / 16)
        n_iterations = int(threads.LONGEST_CALL // cost) if len(self.starts) == 2 else math.inf
        burst = int(max(1, min(n_iterations, rules.JOURNAL_LENGTH - 1)))
        return burst, burst  # those behind a problem's last cost nothing

    def stepper(self, model: Model) -> Callable[[], None]:
        """The iterations of small problems are queued until the next download; see `iterate`."""
        backlog, step = self._backlog, super().stepper(model)

        def advance() -> None:
            is_first, labeler = self._labeled_by is not model, self._labeler
            if backlog:
                backlog.append(backlog[0])
            elif not is_first and labeler and labeler.runs_whole:
                backlog.append(partial(self._iterate, model, labeler))
            elif is_first or rules.RUNNING in model.progress[:, rules.STATE].tolist():
                step()

        return advance

    def _iterate(self, model: Model, labeler: Labeler, count: int) -> None:
        running = model.progress[:, rules.STATE] == rules.RUNNING
        problems = select(labeler.problems, running)
        firsts = np.searchsorted(self.pieces[:, threads.START], self.starts)
        _, shifts, marks = move.workspace_of(model)
        assert self._changes
        sweeping = Sweeping(
            self._rows, self.weights, self.labels, self._changes, labeler.leads, self.pieces,
            firsts, labeler.centers, model.starts, np.ascontiguousarray(model.grid.lows),
            model.metric,
        )  # fmt: skip
        moving = Moving(model.centers, model.sums, model.progress, shifts, marks)

        def work(n_iterations: int, crew: Crew, hand: int, some: Indices, worker: int) -> None:
            scratch = labeler.rooms[worker], NO_EXTREMES, self._tables_for(model, worker)
            for_moves = move.new_move_scratch(self.n_features)
            iterate_problems(some, n_iterations, crew, hand, sweeping, moving, scratch, for_moves)

        def alone(n_iterations: int, some: Indices, worker: int) -> None:
            work(n_iterations, new_crew(0, 1, model.sums, 0), 0, some, worker)

        def together(n_iterations: int, crew: Crew, hands: range, worker: int) -> None:
            work(n_iterations, crew, hands[0], problems, worker)

        n_hands = labeler.count_hands() if len(problems) else 0
        for run in threads.rounds(range(count), count * labeler.longest_sweep):
            cost = len(problems) * len(run) * labeler.longest_sweep
            if n_hands:  # the leader's call is the first to be taken
                crew = new_crew(n_hands, len(self.pieces), model.sums, labeler.longest_sweep)
                share(range(1 + n_hands), cost, partial(together, len(run), crew))
            else:
                share(problems, cost, partial(alone, len(run)))

    def transform(self, centers: NDArray[Any], metric: int, out: NDArray[Any]) -> None:
        """Write the distance from each row to each center."""
        exact, picks = np.array(centers, np.float64, order="C"), np.arange(len(centers))
        room = round_up(len(centers), GROUP)

        def work(some: Indices, worker: int) -> None:
            scratch = new_strip(self.n_features), np.empty((room, STRIP)), np.zeros(STRIP)
            transform_pieces(some, self._rows, exact, picks, metric, scratch, out)

        share(self.pieces, out.size * (4 + self.n_features / 4), work)

    def _survey_points(self) -> NDArray[np.float64]:
        return survey_array(self.points, self.pieces) if self._extremes is None else self._extremes

    def _assign(self, model: Model, wanted: NDArray[np.bool_] | None, changes: Changes) -> None:
        is_known, is_fit = model is self._labeled_by, self._labels is None and len(changes.rows) > 0
        self._labeled_by = None  # until the labels are whole again
        if not is_known or self._labeler is None:
            self._labeler = Labeler(self._rows, self.starts, self.pieces, model, is_fit)
            self._tables.clear()
        self._extremes = self._labeler.label(self.labels, wanted, changes)
        self._labeled_by = model

    def _shift_rows(self, model: Model, worker: int, *arguments: Any) -> None:
        shift_dense_rows(*arguments, self._rows, self._tables_for(model, worker))

    def _tables_for(self, model: Model, worker: int) -> Any:
        if worker not in self._tables:
            n_points = len(self.points) // (len(self.starts) - 1)
            sizes = n_points, longest(model.starts), self.n_features, model.grid.n_limbs
            self._tables[worker] = new_tables(*sizes)
        return self._tables[worker]

    def _measure(self, model: Model, pieces: Indices, totals: Indices, distances: Any) -> None:
        common = (
            self._rows,
            self.weights,
            self.labels,
            padded_copy(model.centers),
            model.starts,
            model.metric,
        )

        def work(some: Indices, _: int) -> None:
            measure_pieces(some, *common, new_measure_scratch(self.n_features), totals, distances)

        share(pieces, count_rows(pieces) * (15 + self.n_features / 2), work)

    def _trials(self, seeding: Seeding, starts: Indices) -> DenseTrials:
        return DenseTrials(self.points, seeding, screen_pays(seeding, starts, self.n_features))
