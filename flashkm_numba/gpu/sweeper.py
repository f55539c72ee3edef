"""The passes of one model over one block of rows, by a plan that may change on the way."""

from collections.abc import Callable
from operator import attrgetter

import numpy as np

from flashkm_numba.gpu import passes, strays, tending
from flashkm_numba.gpu.recipe import Steps
from flashkm_numba.gpu.runtime import Program, Runtime
from flashkm_numba.gpu.sweep import Sweeps, sweeps
from flashkm_numba.gpu.tending import Tactics
from flashkm_numba.interface import Array, Indices, Model

LABEL, SWEEP, ITERATION = map(attrgetter, ("label", "sweep", "iteration"))

_STEPS_THAT_RELOCATE = 3  # after one that had to; another few launches cost less than a wait


class Sweeper:
    """`rows` are the inputs of a `rows.Rows`. `fresh` labels hold nothing yet, and count as -1.

    Only the sweeper of a `whole_fit` can step, count and measure, and only its plan changes. A
    chunk or a lone pass would lose too much by waiting to look.
    """

    def __init__(
        self, runtime: Runtime, starts: Indices, rows: tuple[Array, ...], labels: Array,
        fresh: bool, model: Model, whole_fit: bool,
    ) -> None:  # fmt: skip
        self.whole_fit = whole_fit
        self.runtime, self.rows, self.labels, self.model = runtime, rows, labels, model
        self._facts = starts, model.starts, model.metric
        self._sizes = runtime.xp.empty(len(model.centers), np.int64) if whole_fit else None
        self._relocation: Program | None = None
        self._n_steps = self._n_relocating = 0  # those so far, and those of the coming ones
        self._looks = [*tending.LOOKS]
        self._plan(Tactics(on_trial=whole_fit), None if fresh else labels)

    def _plan(self, tactics: Tactics, summed: Array | None) -> None:
        """The model's sums stand for the labels `summed`."""
        model, (blinding, n_frames, orders, _) = self.model, tactics
        self.tactics, self._is_fresh = tactics, summed is None
        inputs = [*self.rows, model.centers, self.labels]
        if model.grid.n_limbs:
            inputs += model.progress, model.sums, self._sizes, summed
            inputs += (orders.place_labels, orders.rows) if orders else ()
        self.program = Program(self.runtime, sweeps, (*self._facts, blinding, n_frames), *inputs)

    def replan(self, tactics: Tactics) -> None:
        """Go on with a new program, after a sweep."""
        del self.program  # frees its buffers first
        self._plan(tactics, self.labels)

    def run(self, part: Callable[[Sweeps], Steps]) -> None:
        """`part` is LABEL, SWEEP or ITERATION."""
        if self.tactics.on_trial and self.program.parts.n_before_scan:
            self._run_on_trial(part)
        else:
            self.program.run(part(self.program.parts))

    def _run_on_trial(self, part: Callable[[Sweeps], Steps]) -> None:
        """Stop before the scan, and start over by other tactics if that would take too long."""
        summed = None if self._is_fresh else self.runtime.upload(self.labels)
        while n_before_scan := self.program.parts.n_before_scan:
            screening, rest = part(self.program.parts).cut(n_before_scan)
            self.program.run(screening)
            if not (better := tending.after_trial(self.tactics, self.program, self._subject)):
                self.program.run(rest)
                self.tactics = self.tactics._replace(on_trial=False)
                return
            del self.program
            self._plan(better, summed)
        self.run(part)

    @property
    def _subject(self) -> tending.Subject:
        return tending.Subject(self.model, self.rows, self.labels)

    def step(self) -> None:
        """See `interface.Source.stepper`."""
        if self._n_steps in self._looks and self.tend(self._n_steps):
            self._looks = [n for n in self._looks if n > self._n_steps][1:]  # give the change time
        self.run(ITERATION)
        self._n_steps += 1
        if self._relocation and self._n_relocating:
            self._n_relocating -= 1
            self._relocation.run(self._relocation.parts[0])

    def tend(self, n_done: int) -> bool:
        """After a sweep, suit the plan to what it showed. Is the program new?"""
        parts = self.program.parts
        awaits_trial = self.tactics.on_trial and parts.n_before_scan  # so it has not run yet
        if awaits_trial or not (parts.worth_a_look or parts.may_skip):
            return False
        better = tending.revised(self.tactics, self.program, self._subject, n_done)
        if better and better.orders:
            n_clusters = len(self.model.centers)
            better.orders.sort_rows(self.runtime, n_clusters, self.labels, self._distances())
        if better:
            self.replan(better)
        return better is not None

    def _distances(self) -> Array:
        distances = self.runtime.xp.empty(len(self.labels), np.float64)
        inputs = *self.rows, self.model.centers, self.labels, distances
        Program(self.runtime, passes.measure, self._facts, *inputs)
        return distances

    def sizes(self) -> Array:
        """See `interface.Source.sizes`."""
        self.program.run(self.program.parts.counting)
        return self._sizes

    def measure(self) -> Indices:
        """See `interface.Source.measure`."""
        self.program.run(self.program.parts.measure)
        return self.program.fetch(self.program.parts.totals)

    def relocate(self) -> None:
        """This only queues launches, which pass over the problems that are not starved."""
        model, self._n_relocating = self.model, _STEPS_THAT_RELOCATE
        self._relocation = self._relocation or Program(
            self.runtime, strays.relocation, self._facts,
            *self.rows, model.centers, self.labels, model.progress, model.sums,
        )  # fmt: skip
        self._relocation.run(self._relocation.parts[0])
        if self.tactics.blinding:  # centers that were one and the same have now spread out
            self.replan(Tactics(on_trial=True))
