"""Rows that are on the GPU, as a `Source` for the Lloyd loop."""

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import exact, rules
from flashkm_numba.gpu import passes, plan, schedule, seed, strays, tending
from flashkm_numba.gpu.rows import MAX_ROWS
from flashkm_numba.gpu.runtime import Apart, Launch, Program, Runtime
from flashkm_numba.gpu.sweep import sweeps
from flashkm_numba.interface import Array, Backend, Indices, Loan, Model, Scattered, Strays

_FIRST_BURST = 3  # launches that are queued behind a problem's last iteration are wasted
_STEPS_THAT_RELOCATE = 3  # after one that had to; another few launches cost less than a wait


def lows_of(runtime: Runtime, model: Model) -> Array:
    """The grid's exponents on the device. Views of some of its problems share the workspace."""
    workspace = model.workspace = model.workspace or {}
    key = model.grid.lows.tobytes()
    if key not in workspace:
        workspace[key] = runtime.upload(model.grid.lows)
    return workspace[key]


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
        self.forget()

    @property
    def labels(self) -> Array:
        if self._labels is None:
            self._labels = self.runtime.xp.full(self.n_rows, -1, np.int32)
        return self._labels

    @labels.setter
    def labels(self, labels: Array | None) -> None:
        self._labels = labels
        self._sweeps: tuple[Model, Program] | None = None
        self._tactics = tending.Tactics()
        self._relocation: Program | None = None
        self._n_relocating = 0  # of the coming steps

    def forget(self) -> None:
        self.labels = None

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

    def program(self, model: Model) -> Program:
        """The program that labels by this model, which is kept for the next call."""
        if self._sweeps is None or self._sweeps[0] is not model:
            self._sweeps = self._relocation = None  # frees the buffers first
            self._tactics = tending.Tactics(blinding=self._tactics.blinding)
            self._sweeps = model, self._new_program(model)
        return self._sweeps[1]

    def _new_program(self, model: Model) -> Program:
        if fresh := self._labels is None:
            self._labels = self.runtime.xp.empty(self.n_rows, np.int32)
        blinding, n_frames, orders, _ = self._tactics
        inputs = [*self._rows(model.metric), model.centers, self._labels]
        if model.grid.n_limbs:
            inputs += model.progress, model.sums, lows_of(self.runtime, model)
            inputs += (orders.place_labels, orders.rows) if orders else ()
        facts = self.starts, model.starts, model.metric, fresh, blinding, n_frames
        return Program(self.runtime, sweeps, facts, *inputs)

    def sweep(self, model: Model) -> None:
        program = self.program(model)
        program.run(program.parts.sweep)

    def label(self, model: Model) -> None:
        program = self.program(model)
        program.run(program.parts.label)

    def measure(self, model: Model, distances: Array | None = None) -> Array:
        totals = self.runtime.xp.empty((len(self.starts) - 1, exact.TOTAL_LIMBS), np.int64)
        Program(
            self.runtime, passes.measure, (self.starts, model.starts, model.metric),
            *self._rows(model.metric), model.centers, self.labels, distances, totals,
        )  # fmt: skip
        return totals

    def sizes(self, model: Model) -> Array:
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
            *self._rows(model.metric), model.sums, lows_of(self.runtime, model),
            self.runtime.upload(strays.as_lines(loan)),
        )  # fmt: skip

    def relocate(self, model: Model) -> None:
        """This only queues launches, which pass over the problems that are not starved."""
        self._n_relocating = _STEPS_THAT_RELOCATE
        self._queue_relocation(model)

    def _queue_relocation(self, model: Model) -> None:
        program = self._relocation = self._relocation or Program(
            self.runtime, strays.relocation, (self.starts, model.starts, model.metric),
            *self._rows(model.metric), model.centers, self.labels, model.progress, model.sums,
            lows_of(self.runtime, model),
        )  # fmt: skip
        program.run(program.parts.lend)
        self.backend.move(model, starved=True)
        program.run(program.parts.repay)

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
        shape = self.n_rows, self.n_features, schedule.longest(model.starts)
        return _FIRST_BURST, plan.burst(*shape, self.runtime.device)

    def replayable(self, step: Launch) -> Launch:
        replay, n_steps, looks = self.runtime.replayable(step), 0, {*tending.LOOKS}

        def tended() -> None:
            nonlocal replay, n_steps
            if n_steps in looks and self.tend(n_steps):
                replay = self.runtime.replayable(step)
                if self._tactics.on_trial:
                    looks.add(n_steps + 1)
            replay()
            n_steps += 1
            if self._n_relocating and self._sweeps:
                self._n_relocating -= 1
                self._queue_relocation(self._sweeps[0])

        return tended

    def tend(self, n_done: int) -> bool:
        """After a sweep, suit the plan to what it showed. Is the program new?"""
        assert self._sweeps
        model, earlier = self._sweeps[0], self._tactics
        rows = self._rows(model.metric)
        tactics = tending.revised(earlier, self._sweeps[1], model, rows, self.labels, n_done)
        if tactics.orders:
            distances = self.runtime.xp.empty(self.n_rows, np.float64)
            self.measure(model, distances)
            tactics.orders.sort_rows(self.runtime, len(model.centers), self.labels, distances)
            del distances
        if tactics is not earlier:
            self.replan(model, tactics)
        return tactics is not earlier

    def replan(self, model: Model, tactics: tending.Tactics) -> None:
        """Go on with a new program."""
        self._sweeps, self._tactics = None, tactics  # frees the buffers first
        self._sweeps = model, self._new_program(model)
