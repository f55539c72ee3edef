"""A Dask array as a `Source` for the Lloyd loop.

The model stays on the client. Each pass is a graph of one task a block (see `tasks`) and a tree of
merges, which runs on whatever scheduler Dask is set to. Rows and labels stay where that puts them.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from numpy.typing import NDArray

from flashkm_numba import arrays, rules
from flashkm_numba.interface import Array, Indices, Loan, Model, Strays
from flashkm_numba.sources import tasks
from flashkm_numba.sources.feeds import device_dtype
from flashkm_numba.sources.graphs import Delayed, blocks_of, merged, opaque, persist_counting, task
from flashkm_numba.sources.merging import ChunkedSource, merge_strays, merge_surveys, shifted
from flashkm_numba.validate import Rows, starts_of
from flashkm_numba.weights import as_weights

# A sweep's labels descend from the last sweep's, and a scheduler keeps that whole chain so that it
# can replay it for a lost worker. But they are also just the nearest of that sweep's centers, so
# labeling by those once more starts a new chain.
_LONGEST_CHAIN = 16


def _weight_blocks(stored: Array, heights: tuple[int, ...]) -> list[Delayed]:
    """The stored weights of each block of rows. Those that the client holds are sent only once."""
    if arrays.is_dask(stored):
        return blocks_of(stored.rechunk((heights,)))
    if stored.strides == (0,):  # one weight for all
        return [opaque(stored[:1])] * len(heights)
    # One by one, so that no message holds them all.
    return [opaque(stored[a:b]).persist() for a, b in pairwise(starts_of(heights))]


class DaskSource(ChunkedSource):
    """One problem, in blocks of whole rows. See `interface.Source` for the methods."""

    def __init__(
        self, rows: Rows, backend: Any, center_starts: Indices, memory_limit: int | None
    ) -> None:
        """`backend` is a `Coordinator`."""
        heights = rows.points.chunks[0]
        super().__init__(rows, backend, len(heights))
        self.dtype, self._points, self._center_starts = (
            rows.points.dtype,
            rows.points,
            center_starts,
        )
        self._blocks, self._block_starts = blocks_of(rows.points), starts_of(heights)
        self._nothing = self._weights = [None] * len(heights)
        self._stored_weights, self._limit, exponent = None, memory_limit, 0
        if rows.weights is not None:
            weights = as_weights(rows.weights)
            self._stored_weights, exponent = weights.stored, weights.exponent
            self._weights = _weight_blocks(weights.stored, heights)
        self._job = partial(
            tasks.Job,
            device=backend.device,
            memory_limit=memory_limit,
            dtype=self.dtype,
            weight_exponent=exponent,
        )
        self.forget()

    def forget(self) -> None:
        self._labels: list[Delayed] = self._nothing
        self._chain_length = 0
        self._lent: tuple[Indices, Array] | None = None
        self._labeled_by: Any = None  # makes a job with the centers that gave the labels

    def close(self) -> None:
        self.forget()
        self._weights = self._nothing

    def _job_for(self, model: Model | None) -> Callable[[tasks.Question], tasks.Job]:
        if model is None:
            return partial(self._job, center_starts=self._center_starts)
        # The loop moves the centers in place, and a task may be run again long after.
        now = {"centers": model.centers.copy(), "metric": model.metric, "grid": model.grid}
        return partial(self._job, center_starts=model.starts, **now)

    def _map(self, job: tasks.Job, labels: list[Delayed]) -> tuple[list[Delayed], list[Delayed]]:
        """For each block, what `tasks.run` finds for its rows, and its answer."""
        run, shared = dask.delayed(tasks.run, nout=2, pure=False), opaque(job)
        inputs = zip(self._blocks, self._weights, labels, strict=True)
        per_row, answers = zip(*(run(shared, *each) for each in inputs), strict=True)
        return list(per_row), list(answers)

    def _ask(self, question: tasks.Question, model: Model | None) -> list[Delayed]:
        return self._map(self._job_for(model)(question), self._labels)[1]

    def _persist(self, wanted: list[Delayed], by_block: list[Delayed]) -> list[Delayed]:
        """Start a pass, of which each of `by_block` is one chunk."""
        if self.on_chunk:
            return persist_counting(wanted, by_block, self.on_chunk)
        return list(dask.persist(*wanted))

    def _total(self, merge: Callable[[Any, Any], Any], answers: list[Delayed]) -> Any:
        total = merged(merge, answers)
        return (self._persist([total], answers)[0] if self.on_chunk else total).compute()

    def _vector(self, parts: list[Delayed], dtype: Any) -> da.Array:
        """An entry for each row, as a Dask array."""
        meta = np.empty_like(self._points._meta, dtype, shape=(0,))
        sized = zip(parts, self._points.chunks[0], strict=True)
        return da.concatenate([da.from_delayed(part, (n,), meta=meta) for part, n in sized])

    @property
    def labels(self) -> Array:
        return self._vector(self._labels, np.int32)

    @labels.setter
    def labels(self, labels: Array) -> None:
        self.forget()
        self._labels = blocks_of(labels.rechunk(self._points.chunks[:1]))

    def survey(self) -> NDArray[np.float64]:
        return np.asarray(self._total(merge_surveys, self._ask(tasks.survey, None)))

    def sweep(self, model: Model) -> None:
        if self._chain_length == _LONGEST_CHAIN:
            self._label(self._labeled_by)
        self._labeled_by = self._job_for(model)
        labels, changes = self._map(self._labeled_by(tasks.sweep), self._labels)
        change, *self._labels = self._persist([merged(np.add, changes), *labels], changes)
        self._chain_length += 1
        change = change.compute()
        model.sums += change[:-1].reshape(model.sums.shape)
        model.progress[0, rules.N_CHANGED] += change[-1]

    def label(self, model: Model) -> None:
        self._label(self._job_for(model))

    def _label(self, job: Callable[[tasks.Question], tasks.Job]) -> None:
        labels, answers = self._map(job(tasks.label), self._nothing)
        self._labels = self._persist(labels, answers)
        self._chain_length = 0

    def measure(self, model: Model, distances: None = None) -> Indices:
        """Rows' own distances stay on the workers, and come from `distances`."""
        return np.asarray(self._total(np.add, self._ask(tasks.measure, model)))

    def distances(self, model: Model) -> Array:
        parts, _ = self._map(self._job_for(model)(tasks.distances), self._labels)
        return self._vector(list(dask.persist(*parts)), np.float64)

    def sizes(self, model: Model) -> Indices:
        counts = [task(tasks.sizes, labels, len(model.centers)) for labels in self._labels]
        return np.asarray(merged(np.add, counts).compute())

    def strays(self, model: Model, counts: dict[int, int]) -> dict[int, Strays]:
        found = self._ask(partial(tasks.strays, count=counts[0]), model)
        found = [task(shifted, *each) for each in zip(found, self._block_starts[:-1], strict=True)]
        return {0: self._total(partial(merge_strays, count=counts[0]), found)}

    def lend(self, model: Model, loan: Loan) -> None:
        """The rows come to the client once for both ways, since their blocks may be costly."""
        if not len(loan.rows):
            return
        if self._lent is None or self._lent[0] is not loan.rows:
            self._lent = loan.rows, self.take(loan.rows)
        self._lend_copies(model, loan, self._lent[1])

    def take(self, indices: Indices) -> Array:
        rows = arrays.gathered(self._points[indices])
        return rows.astype(device_dtype(self.dtype, "cpu"), copy=False)

    def plus_plus(
        self,
        sample: Indices | None,
        sample_starts: Indices,
        draws: Any,
        starts: Indices,
        angular: bool = False,
    ) -> Indices:
        """The sample gathers on one worker."""
        rows, weights = slice(None) if sample is None else sample, None
        (block,) = blocks_of(self._points[rows].rechunk(-1))
        if self._stored_weights is not None:
            (weights,) = _weight_blocks(self._stored_weights[rows], (int(sample_starts[-1]),))
        question = partial(
            tasks.plus_plus, draws=draws, starts=starts, angular=angular, limit=self._limit
        )
        job = opaque(self._job_for(None)(question))
        _, chosen = task(tasks.run, job, block, weights, None).compute()
        return np.asarray(chosen if sample is None else sample[chosen])
