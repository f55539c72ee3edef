"""Rows that are on the GPU, as a `Source` for the Lloyd loop."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.gpu import passes, seed, strays
from flashkm_numba.gpu.rows import MAX_ROWS
from flashkm_numba.gpu.runtime import Apart, Program, Runtime
from flashkm_numba.gpu.sweeper import LABEL, SWEEP, Sweeper
from flashkm_numba.interface import Array, Backend, Indices, Loan, Model, Scattered, Strays

_FIRST_BURST = 3  # launches that are queued behind a problem's last iteration are wasted


class GpuBlock:
    """See `interface.Source` for the methods."""

    _labels: Array | None = None  # until a launch needs them
    _sweeper: Sweeper | None = None

    def __init__(
        self,
        backend: Backend,
        runtime: Runtime,
        points: Array,
        weights: Array | None,
        starts: Indices,
    ) -> None:
        if points.shape[0] > MAX_ROWS:
            raise ValueError(
                f"X has {points.shape[0]:,} rows on the GPU, and at most {MAX_ROWS:,} can be there "
                "at once. Pass a host array or a np.memmap, which is streamed."
            )
        self.backend, self.runtime, self.starts = backend, runtime, starts
        (self.n_rows, self.n_features), self.dtype = points.shape, points.dtype
        scattered = isinstance(points, Scattered)
        self.points: Array = Apart.of(runtime, points, starts) if scattered else points
        self.weighted = weights is not None
        self.weights = None if weights is None else runtime.xp.ascontiguousarray(weights)
        self._facts: dict[int, Array | None] = {rules.EUCLIDEAN: None}

    @property
    def labels(self) -> Array:
        if self._labels is None:
            self._labels = self.runtime.xp.full(self.n_rows, -1, np.int32)
        return self._labels

    @labels.setter
    def labels(self, labels: Array | None) -> None:
        self._labels, self._sweeper = labels, None

    def forget(self) -> None:
        self._labels = self._sweeper = None

    def _rows(self, metric: int) -> tuple[Array, Array | None, Array | None]:
        """The inputs of a `rows.Rows`."""
        if metric not in self._facts:
            self._facts[metric] = facts = self.runtime.xp.empty((4, self.n_rows), np.float64)
            inputs = self.points, self.weights, facts
            Program(self.runtime, passes.lengths, (self.starts, metric), *inputs)
        return self.points, self.weights, self._facts[metric]

    def survey(self) -> NDArray[np.float64]:
        inputs = self.points, self.weights
        return Program(self.runtime, passes.survey, (self.starts,), *inputs).result()

    def sweeper(self, model: Model, whole_fit: bool = False) -> Sweeper:
        """The first call with a model makes it, and later ones get the same."""
        if not (self._sweeper and self._sweeper.model is model):
            self._sweeper = None  # frees its buffers first
            if fresh := self._labels is None:
                self._labels = self.runtime.xp.empty(self.n_rows, np.int32)
            inputs = self.starts, self._rows(model.metric), self._labels
            self._sweeper = Sweeper(self.runtime, *inputs, fresh, model, whole_fit)
        return self._sweeper

    def sweep(self, model: Model) -> None:
        self.sweeper(model).run(SWEEP)

    def label(self, model: Model) -> None:
        self.sweeper(model).run(LABEL)

    def stepper(self, model: Model) -> Callable[[], None]:
        self._sweeper = None
        return self.sweeper(model, whole_fit=True).step

    def relocate(self, model: Model) -> None:
        self.sweeper(model).relocate()

    def _fitting(self, model: Model) -> Sweeper | None:
        """This model's sweeper, if it is a fit's, which measures and counts with no new program."""
        sweeper = self._sweeper
        return sweeper if sweeper and sweeper.model is model and sweeper.whole_fit else None

    def measure(self, model: Model, distances: Array | None = None) -> Indices | None:
        if distances is None and (sweeper := self._fitting(model)):
            return sweeper.measure()
        program = Program(
            self.runtime, passes.measure, (self.starts, model.starts, model.metric),
            *self._rows(model.metric), model.centers, self.labels, distances,
        )  # fmt: skip
        return program.result() if distances is None else None

    def sizes(self, model: Model) -> Array:
        if sweeper := self._fitting(model):
            return sweeper.sizes()
        sizes = self.runtime.xp.empty(len(model.centers), np.int64)
        Program(self.runtime, passes.count, (self.starts, model.starts), self.labels, sizes)
        return sizes

    def strays(self, model: Model, counts: dict[int, int]) -> dict[int, Strays]:
        wanted = np.zeros(len(self.starts) - 1, np.int32)
        wanted[[*counts]] = [*counts.values()]
        lines = Program(
            self.runtime, strays.search, (self.starts, model.starts, model.metric),
            *self._rows(model.metric), model.centers, self.labels, self.runtime.upload(wanted),
        ).result()  # fmt: skip
        return {
            p: strays.as_strays(lines[model.starts[p] : model.starts[p + 1]], self.starts[p])
            for p in counts
        }

    def lend(self, model: Model, loan: Loan) -> None:
        Program(
            self.runtime, strays.given_loan, (self.starts, model.starts),
            *self._rows(model.metric), model.sums, model.progress,
            self.runtime.upload(strays.as_lines(loan)),
        )  # fmt: skip

    def take(self, indices: Indices) -> Array:
        wanted = np.stack([np.searchsorted(self.starts, indices, "right") - 1, indices], axis=1)
        taken = self.runtime.xp.empty((len(indices), self.n_features), self.dtype)
        if len(indices):
            Program(self.runtime, passes.take, (), self.points, self.runtime.upload(wanted), taken)
        return taken

    def plus_plus(
        self,
        sample: Indices | None,
        sample_starts: Indices,
        draws: NDArray[np.float64],
        starts: Indices,
    ) -> Indices:
        arguments = self.points, self.weights, sample, sample_starts, draws, starts
        return seed.plus_plus(self.runtime, *arguments)

    def bursts(self, model: Model) -> tuple[int, int]:
        return _FIRST_BURST, self.sweeper(model).program.parts.longest_burst
