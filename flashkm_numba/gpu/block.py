"""Rows that are on the GPU, as a `Source` for the Lloyd loop."""

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import exact, rules
from flashkm_numba.gpu import plan, schedule
from flashkm_numba.gpu.assign import Assignment, DirectAssignment, OnlyCenter, ScanAssignment
from flashkm_numba.gpu.kernels.common import THREADS
from flashkm_numba.gpu.kernels.measure import measure_kernel
from flashkm_numba.gpu.kernels.sort import count_labels
from flashkm_numba.gpu.kernels.survey import INFINITY_BITS, survey_kernel
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.runtime import Launch, Runtime, as_int32, run_all, storage_of
from flashkm_numba.gpu.screening import ScreenedAssignment
from flashkm_numba.gpu.seed import plus_plus
from flashkm_numba.gpu.strays import find_strays
from flashkm_numba.gpu.update import update_launches
from flashkm_numba.interface import Array, Backend, Indices, Model, Strays

_UNLABELED = 0xFF  # as every byte of an int32, -1


def _new_assignment(rows: Rows, model: Model, labels: Array) -> Assignment:
    if len(model.centers) == len(model.starts) - 1:
        return OnlyCenter(rows, model, labels)
    choice = plan.choose_assign(
        rows.count, rows.n_features, schedule.longest(model.starts), rows.runtime.device
    )
    if isinstance(choice, plan.Screen):
        return ScreenedAssignment(rows, model, labels, choice)
    if isinstance(choice, plan.Direct):
        return DirectAssignment(rows, model, labels, choice)
    return ScanAssignment(rows, model, labels)


class GpuBlock:
    """See `interface.Source` for the methods."""

    _labels: Array | None  # None until a launch needs them

    def __init__(
        self,
        backend: Backend,
        runtime: Runtime,
        points: Array,
        weights: Array | None,
        starts: Indices,
    ) -> None:
        self.backend, self.runtime, self.starts = backend, runtime, starts
        self.points, self.n_features, self.dtype = points, points.shape[1], points.dtype
        self.weighted = weights is not None
        self.rows = Rows(runtime, points, weights, starts)
        self.forget()

    @property
    def labels(self) -> Array:
        if self._labels is None:
            self._labels = self.runtime.xp.empty(self.rows.count, np.int32)
            self.runtime.filler(self._labels, _UNLABELED)()
        return self._labels

    @labels.setter
    def labels(self, labels: Array | None) -> None:
        self._labels = labels
        self._assignment: Assignment | None = None
        self._update: list[Launch] = []

    def forget(self) -> None:
        self.labels = None

    def survey(self) -> NDArray[np.float64]:
        rows = self.rows
        extremes = self.runtime.xp.zeros((len(self.starts) - 1, 4), np.int64)
        team_bits = min(5, ((rows.n_features - 1) // 4).bit_length())
        arguments = rows.points, rows.weights, rows.spans, team_bits, extremes
        self.runtime.bind(survey_kernel(rows.storage), len(rows.spans), THREADS, *arguments)()
        bits = self.runtime.download(extremes)
        bits[:, ::2] = INFINITY_BITS - bits[:, ::2]
        return bits.view(np.float64)

    def _assign(self, model: Model) -> Assignment:
        """The launches that label by this model, which are kept for the next call."""
        if self._assignment is None or self._assignment.model is not model:
            self._assignment, self._update = None, []  # frees their buffers first
            self._assignment = _new_assignment(self.rows, model, self.labels)
        return self._assignment

    def sweep(self, model: Model) -> None:
        assignment = self._assign(model)
        previous = None if self._update else self.runtime.upload(self.labels)
        run_all(assignment.launches)
        self._update = self._update or update_launches(self.rows, model, self.labels, previous)
        run_all(self._update)

    def label(self, model: Model) -> None:
        assignment, self._update = self._assign(model), []
        if not model.grid.n_limbs:  # a model that only labels never stops
            run_all(assignment.launches)
            return
        # The launches skip problems that are not running, so all pass for running meanwhile.
        progress = self.runtime.upload(model.progress)
        self.runtime.filler(model.progress, rules.RUNNING)()
        run_all(assignment.launches)
        self.runtime.copy(model.progress, progress)

    def measure(self, model: Model, distances: Array | None = None) -> Indices:
        return self.runtime.download(self._launch_measure(model, distances))

    def _launch_measure(self, model: Model, distances: Array | None) -> Array:
        rows, runtime = self.rows, self.runtime
        totals = runtime.xp.zeros((len(self.starts) - 1, exact.TOTAL_LIMBS), np.int64)
        runtime.bind(
            measure_kernel(rows.storage, storage_of(model.centers), rows.slab, model.metric),
            len(rows.spans), THREADS,
            rows.points, rows.weights, rows.facts(model.metric)[0], rows.spans, model.centers,
            runtime.table(as_int32, model.starts), self.labels,
            rows.one[:0] if distances is None else distances, totals,
        )()  # fmt: skip
        return totals

    def sizes(self, model: Model) -> Indices:
        runtime, spans = self.runtime, self.rows.spans
        replicas = plan.choose_replicas(len(model.centers), runtime.device)
        counts = runtime.xp.zeros(replicas * len(model.centers), np.int32)
        arguments = spans, runtime.table(as_int32, model.starts), self.labels, replicas, counts
        runtime.bind(count_labels, len(spans), THREADS, *arguments)()
        return np.asarray(
            runtime.download(counts).reshape(-1, replicas).sum(axis=1, dtype=np.int64)
        )

    def strays(self, model: Model, counts: dict[int, int]) -> dict[int, Strays]:
        distances = self.runtime.xp.empty(self.rows.count, np.float64)
        self._launch_measure(model, distances)
        return find_strays(self.rows, self.labels, distances, counts)

    def take(self, indices: Indices) -> Array:
        return self.points[self.runtime.upload(indices)]

    def plus_plus(
        self,
        sample: Indices | None,
        sample_starts: Indices,
        draws: NDArray[np.float64],
        starts: Indices,
    ) -> Indices:
        return plus_plus(self.rows, sample, sample_starts, draws, starts)

    def burst(self, model: Model) -> int:
        shape = self.rows.count, self.n_features, schedule.longest(model.starts)
        return plan.burst(*shape, self.runtime.device)

    def replayable(self, step: Launch) -> Launch:
        replay, n_steps = self.runtime.replayable(step), 0

        def tended() -> None:
            nonlocal replay, n_steps
            if self._assignment and self._assignment.tend(n_steps):
                replay = self.runtime.replayable(step)
            replay()
            n_steps += 1

        return tended
