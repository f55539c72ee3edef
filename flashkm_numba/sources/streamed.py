"""Rows that are too many for one block, as a `Source` for the Lloyd loop.

Each pass makes a block of one chunk after another, gives it that chunk's labels, and lets it go.
Sums are exact, so all chunks add into the same model, and the cuts leave no trace.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import arrays, exact, rules
from flashkm_numba.grid import center_dtype
from flashkm_numba.interface import (
    EMPTY_SURVEY,
    Array,
    Backend,
    Indices,
    Loan,
    Model,
    Source,
    Strays,
)
from flashkm_numba.sources.budget import Plan, sample_bytes
from flashkm_numba.sources.directions import plus_plus_by_angle
from flashkm_numba.sources.feeds import Feed, InPlace, device_dtype, on_device
from flashkm_numba.sources.merging import (
    ChunkedSource,
    merge_strays,
    merge_surveys,
    shifted,
)
from flashkm_numba.validate import Rows
from flashkm_numba.weights import as_weights

if TYPE_CHECKING:
    from flashkm_numba.sources.skipping import Skipper

_POOL_UNIT = 512  # bytes; CuPy rounds sizes up to this


class Chunk(NamedTuple):
    """A range of rows, which is a batch of its own: parts of some consecutive problems."""

    rows: slice
    problems: slice
    starts: Indices  # of those parts, within the chunk

    @classmethod
    def of(cls, rows: slice, row_starts: Indices) -> "Chunk":
        first = int(np.searchsorted(row_starts, rows.start, side="right")) - 1
        end = int(np.searchsorted(row_starts, rows.stop))
        starts = np.clip(row_starts[first : end + 1], rows.start, rows.stop) - rows.start
        return cls(rows, slice(first, end), starts)

    def centers(self, model: Model) -> slice:
        return slice(int(model.starts[self.problems.start]), int(model.starts[self.problems.stop]))

    def view(self, model: Model) -> Model:
        return model.part(self.problems)


def _open_feed(rows: Rows, backend: Backend, chunks: list[slice], plan: Plan) -> Feed:
    if backend.name == "cpu" or not isinstance(rows.points, np.ndarray):
        return InPlace(backend, rows.points, rows.weights, chunks)
    from flashkm_numba.gpu.streaming import Buffered

    weights = None if rows.weights is None else as_weights(rows.weights)
    points, dtype = rows.points, device_dtype(rows.points.dtype, backend.name)
    return Buffered(backend, points, dtype, weights, chunks, plan.n_resident, plan.labels_travel)


class StreamedSource(ChunkedSource):
    """See `interface.Source` for the methods."""

    def __init__(self, rows: Rows, backend: Backend, plan: Plan) -> None:
        n_points, step = len(rows.points), plan.chunk_rows
        ranges = [slice(first, min(first + step, n_points)) for first in range(0, n_points, step)]
        super().__init__(rows, backend, len(ranges))
        self.dtype = device_dtype(rows.points.dtype, backend.name)
        self._rows, self._points, self._plan = rows, rows.points, plan
        self._chunks = [Chunk.of(each, rows.starts) for each in ranges]
        self._feed = _open_feed(rows, backend, ranges, plan)
        # CuPy's pool gets one block, and cuts all arrays from that. Given a block for each, it
        # would put small arrays in idle large blocks, and then need those again.
        backend.zeros((plan.pooled_bytes // _POOL_UNIT * _POOL_UNIT,), np.uint8)
        self._labels: Array = None  # until a pass needs them
        self._skipper: Skipper | None = None  # if the labels are its work

    @property
    def labels(self) -> Array:
        if self._skipper:
            self._skipper.untag(self._labels)
        return self._labels

    @labels.setter
    def labels(self, labels: Array) -> None:
        self._labels, self._skipper = labels, None

    def _pass(self, work: Callable[[Chunk, Source], None], saves_labels: bool = False) -> None:
        """Call `work` on every chunk, as a block that has the chunk's labels."""

        def visit(
            new_block: Any, number: int, points: Array, weights: Array | None, labels: Array | None
        ) -> None:
            chunk = self._chunks[number]
            block = new_block(points, weights, chunk.starts)
            if labels is not None:
                block.labels = labels
            work(chunk, block)
            if self.on_chunk:
                self.on_chunk()

        arrays.check_file(self._points)
        if saves_labels and self._labels is None:
            self._labels = self._feed.new_labels()
        if saves_labels and self._skipper:
            with self._skipper.passing(self.backend) as new_block:
                self._feed.run(partial(visit, new_block), self._labels, True)
        else:
            self._feed.run(partial(visit, self.backend.block), self.labels, saves_labels)

    def close(self) -> None:
        del self._feed
        self.forget()

    def forget(self) -> None:
        self.labels = None

    def copy_labels(self, labels: Array) -> None:
        """Go on from these labels, which may be on either device."""
        self.labels = self._feed.new_labels()
        on_host = isinstance(self.labels, np.ndarray)
        self.labels[:] = arrays.to_host(labels) if on_host else on_device(labels, self.backend)

    def survey(self) -> NDArray[np.float64]:
        survey = np.tile(EMPTY_SURVEY, (len(self.starts) - 1, 1))

        def work(chunk: Chunk, block: Source) -> None:
            survey[chunk.problems] = merge_surveys(survey[chunk.problems], block.survey())

        self._pass(work)
        return survey

    def _relabel(self, model: Model, work: Callable[[Source, Model], None]) -> None:
        if self._skipper and self._skipper.model is not model:
            self._skipper.untag(self._labels)
            self._skipper = None
        self._pass(lambda chunk, block: work(block, chunk.view(model)), saves_labels=True)

    def sweep(self, model: Model) -> None:
        if self._skipper and model.progress[0, rules.STATE] != rules.RUNNING:
            return  # it would take in centers that no row then meets
        is_one_fit = model.max_iter > 1 and len(model.starts) == 2
        if self._labels is None and self.backend.name == "cpu" and is_one_fit:
            from flashkm_numba.sources.skipping import Skipper

            first_row = on_device(self._points[:1], self.backend)
            self._skipper = Skipper(model, first_row, self._plan.chunk_rows)
        self._relabel(model, lambda block, view: block.sweep(view))

    def label(self, model: Model) -> None:
        self._relabel(model, lambda block, view: block.label(view))

    def measure(self, model: Model, distances: NDArray[np.float64] | None = None) -> Indices:
        """`distances` is on the host, since it has an entry for every row.

        If there are no labels, each chunk is labeled on the way, and its labels are not kept.
        """
        totals = np.zeros((len(self.starts) - 1, exact.TOTAL_LIMBS), np.int64)

        def work(chunk: Chunk, block: Source) -> None:
            if self._labels is None:
                block.label(chunk.view(model))
            if distances is None:
                totals[chunk.problems] += block.measure(chunk.view(model))
            else:
                own = self.backend.zeros(block.labels.shape, np.float64)
                block.measure(chunk.view(model), own)
                distances[chunk.rows] = self.backend.download(own)

        self._pass(work)
        return totals

    def distances(self, model: Model) -> NDArray[np.float64]:
        distances = np.empty(len(self._points))
        self.measure(model, distances)
        return distances

    def sizes(self, model: Model) -> Indices:
        backend, sizes = self.backend, np.zeros(len(model.centers), np.int64)
        for chunk in self._chunks:
            # Counting needs no points, so a byte stands in for each.
            stand_ins = backend.zeros((int(chunk.starts[-1]), 1), np.uint8)
            block = backend.block(stand_ins, None, chunk.starts)
            block.labels = on_device(self.labels[chunk.rows], backend)
            sizes[chunk.centers(model)] += backend.download(block.sizes(chunk.view(model)))
        return sizes

    def strays(self, model: Model, counts: dict[int, int]) -> dict[int, Strays]:
        found: dict[int, Strays] = {}

        def work(chunk: Chunk, block: Source) -> None:
            first, end = chunk.problems.start, chunk.problems.stop
            if not (wanted := {p - first: n for p, n in counts.items() if first <= p < end}):
                return
            for part, strays in block.strays(chunk.view(model), wanted).items():
                p = first + part
                strays = shifted(strays, max(chunk.rows.start - self.starts[p], 0))
                found[p] = merge_strays(found[p], strays, counts[p]) if p in found else strays

        self._pass(work)
        return found

    def lend(self, model: Model, loan: Loan) -> None:
        """Between passes there is room for a chunk, or on the CPU for a part of the centers."""
        step = min(self._plan.chunk_rows, -(-len(model.centers) // 4))
        for first in range(0, len(loan.rows), step):
            piece = Loan._make(column[first : first + step] for column in loan)
            self._lend_copies(model, piece, self.take(piece.rows))

    def take(self, indices: Indices) -> Array:
        return on_device(self._points[indices], self.backend)

    def plus_plus(
        self,
        sample: Indices | None,
        sample_starts: Indices,
        draws: Any,
        starts: Indices,
        angular: bool = False,
    ) -> Indices:
        """On a copy of the sample if there is room for one."""
        backend, n_sampled = self.backend, int(sample_starts[-1])
        spare_bytes = self._plan.spare_bytes
        if sample_bytes(self._rows, backend, n_sampled, int(starts[-1]), angular) > spare_bytes:
            from flashkm_numba.sources import spilled

            arguments = sample, sample_starts, draws, starts, angular
            return spilled.plus_plus(self._rows, *arguments, spare_bytes)
        rows = np.arange(n_sampled) if sample is None else sample
        weights = None if self._rows.weights is None else self._rows.weights[rows]
        if angular:
            points = backend.upload(self._points[rows], center_dtype(self.dtype))
            return rows[plus_plus_by_angle(backend, points, weights, sample_starts, draws, starts)]
        weights = None if weights is None else on_device(weights, backend)
        copy = backend.block(self.take(rows), weights, sample_starts)
        return rows[copy.plus_plus(None, sample_starts, draws, starts)]
