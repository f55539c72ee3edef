"""A Dask array as a `Source` for the Lloyd loop.

The model stays on the client. Each pass is a graph of one task a block (see `tasks`) and a tree of
merges, which runs on whatever scheduler Dask is set to. Rows and labels stay where that puts them.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from numpy.typing import NDArray

from flashkm_numba import arrays, rules
from flashkm_numba.interface import Array, Indices, Model, Strays
from flashkm_numba.sources import tasks
from flashkm_numba.sources.feeds import device_dtype
from flashkm_numba.sources.merging import ChunkedSource, merge_strays, merge_surveys, shifted
from flashkm_numba.validate import Rows, starts_of

Delayed = Any

_FAN_IN = 8

# A sweep's labels descend from the last sweep's, and a scheduler keeps that whole chain so that it
# can replay it for a lost worker. But they are also just the nearest of that sweep's centers, so
# labeling by those once more starts a new chain.
_LONGEST_CHAIN = 16


def _opaque(value: Any) -> Delayed:
    """One node of a graph, however many tasks take it."""
    return dask.delayed(value, traverse=False, pure=False)


def _blocks(array: da.Array) -> list[Delayed]:
    return list(array.to_delayed().ravel())


def _merged(merge: Callable[[Any, Any], Any], answers: list[Delayed]) -> Delayed:
    merge_group = dask.delayed(partial(reduce, merge), name="merge", pure=False)
    while len(answers) > 1:
        answers = [merge_group(answers[i : i + _FAN_IN]) for i in range(0, len(answers), _FAN_IN)]
    return answers[0]


class DaskSource(ChunkedSource):
    """One problem, in blocks of whole rows. See `interface.Source` for the methods."""

    def __init__(
        self, rows: Rows, backend: Any, center_starts: Indices, memory_limit: int | None
    ) -> None:
        """`backend` is a `Coordinator`."""
        super().__init__(rows, backend)
        self.dtype, self._points, self._all_weights = rows.points.dtype, rows.points, rows.weights
        self._job = partial(
            tasks.Job, device=backend.device, memory_limit=memory_limit, dtype=self.dtype
        )
        self._center_starts = center_starts
        self._blocks, self._block_starts = _blocks(rows.points), starts_of(rows.points.chunks[0])
        self._nothing = self._weights = [None] * len(self._blocks)
        if rows.weights is not None:
            parts = [_opaque(rows.weights[a:b]) for a, b in pairwise(self._block_starts)]
            self._weights = list(dask.persist(*parts))
        self.forget()

    def forget(self) -> None:
        self._labels: list[Delayed] = self._nothing
        self._chain_length = 0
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
        run, shared = dask.delayed(tasks.run, nout=2, pure=False), _opaque(job)
        inputs = zip(self._blocks, self._weights, labels, strict=True)
        per_row, answers = zip(*(run(shared, *each) for each in inputs), strict=True)
        return list(per_row), list(answers)

    def _ask(self, question: tasks.Question, model: Model | None) -> list[Delayed]:
        return self._map(self._job_for(model)(question), self._labels)[1]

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
        self._labels = _blocks(labels.rechunk(self._points.chunks[:1]))

    def survey(self) -> NDArray[np.float64]:
        return np.asarray(_merged(merge_surveys, self._ask(tasks.survey, None)).compute())

    def sweep(self, model: Model) -> None:
        if self._chain_length == _LONGEST_CHAIN:
            self._label(self._labeled_by)
        self._labeled_by = self._job_for(model)
        labels, changes = self._map(self._labeled_by(tasks.sweep), self._labels)
        change, *self._labels = dask.persist(_merged(np.add, changes), *labels)
        self._chain_length += 1
        change = change.compute()
        model.sums += change[:-1].reshape(model.sums.shape)
        model.progress[0, rules.N_CHANGED] += change[-1]

    def label(self, model: Model) -> None:
        self._label(self._job_for(model))

    def _label(self, job: Callable[[tasks.Question], tasks.Job]) -> None:
        self._labels = list(dask.persist(*self._map(job(tasks.label), self._nothing)[0]))
        self._chain_length = 0

    def measure(self, model: Model, distances: None = None) -> Indices:
        """Rows' own distances stay on the workers, and come from `distances`."""
        return np.asarray(_merged(np.add, self._ask(tasks.measure, model)).compute())

    def distances(self, model: Model) -> Array:
        parts, _ = self._map(self._job_for(model)(tasks.distances), self._labels)
        return self._vector(list(dask.persist(*parts)), np.float64)

    def sizes(self, model: Model) -> Indices:
        count = dask.delayed(tasks.sizes, pure=False)
        counts = [count(labels, len(model.centers)) for labels in self._labels]
        return np.asarray(_merged(np.add, counts).compute())

    def strays(self, model: Model, counts: dict[int, int]) -> dict[int, Strays]:
        found = self._ask(partial(tasks.strays, count=counts[0]), model)
        shift = dask.delayed(shifted, pure=False)
        found = [shift(*each) for each in zip(found, self._block_starts[:-1], strict=True)]
        return {0: _merged(partial(merge_strays, count=counts[0]), found).compute()}

    def take(self, indices: Indices) -> Array:
        rows = arrays.gathered(self._points[indices])
        return rows.astype(device_dtype(self.dtype, "cpu"), copy=False)

    def plus_plus(
        self, sample: Indices | None, sample_starts: Indices, draws: Any, starts: Indices
    ) -> Indices:
        """The sample gathers on one worker."""
        rows = slice(None) if sample is None else sample
        (block,) = _blocks(self._points[rows].rechunk(-1))
        weights = None if self._all_weights is None else _opaque(self._all_weights[rows])
        job = self._job_for(None)(partial(tasks.plus_plus, draws=draws, starts=starts))
        task = dask.delayed(tasks.run, pure=False)(_opaque(job), block, weights, None)
        _, chosen = task.compute()
        return np.asarray(chosen if sample is None else sample[chosen])
