"""A piece of data on the device, and what kernels work out about it once."""

import numpy as np

from flashkm_numba import rules
from flashkm_numba.gpu import plan, schedule
from flashkm_numba.gpu.kernels.common import THREADS
from flashkm_numba.gpu.kernels.frame import Frame, frame_kernel
from flashkm_numba.gpu.kernels.measure import lengths_kernel
from flashkm_numba.gpu.kernels.pack import pack_rows_kernel
from flashkm_numba.gpu.runtime import Launch, Runtime, as_int32, as_stored, ones, storage_of
from flashkm_numba.interface import Array, Indices

MAX_ROWS = 2**30 - 2**24  # kernels number rows, and two moves for each, in int32


class Rows:
    """The rows of a batch as kernels take them."""

    def __init__(
        self, runtime: Runtime, points: Array, weights: Array | None, starts: Indices
    ) -> None:
        self.count, self.n_features = points.shape
        if self.count > MAX_ROWS:
            raise ValueError(
                f"X has {self.count:,} rows on the GPU, and at most {MAX_ROWS:,} can be there at "
                "once. Pass a host array or a np.memmap, which is streamed."
            )
        self.runtime, self.starts, self.given = runtime, starts, points
        self.points, self.storage = as_stored(points), storage_of(points)
        self.one = runtime.table(ones, 1)
        self.weights = self.one if weights is None else runtime.xp.ascontiguousarray(weights)
        self.row_starts = runtime.table(as_int32, starts)
        self.span_rows = plan.span_rows(self.count, self.n_features, runtime.device)
        self.spans = runtime.table(schedule.pieces, starts, self.span_rows)
        self.slab = min(16, max(4, plan.power_of_two(self.n_features)))
        self._facts: dict[int, Array] = {}
        self._rounded: dict[int, tuple[Frame, Array, Array]] = {}

    def facts(self, metric: int) -> tuple[Array, Array, Array, Array]:
        """Per row: the squared length, the inverse length, and both parts of `rules.pull`."""
        if metric == rules.EUCLIDEAN:
            return self.one, self.one, self.weights, self.weights
        if metric not in self._facts:
            self._facts[metric] = facts = self.runtime.xp.empty((4, self.count), np.float64)
            kernel = lengths_kernel(self.storage, self.slab)
            arguments = self.points, self.weights, self.spans, metric, facts
            self.runtime.bind(kernel, len(self.spans), THREADS, *arguments)()
        squared_lengths, inverse_lengths, factors, masses = self._facts[metric]
        return squared_lengths, inverse_lengths, factors, masses

    def packing(self, frame: Frame, screen: plan.Screen) -> tuple[Launch, Array, Array]:
        """A launch that rounds the rows to float16, and the two arrays that it writes."""
        n_words = plan.ceil_div(self.n_features, screen.depth) * screen.depth // 2
        words = self.runtime.xp.empty((self.count, n_words), np.uint32)
        row_info = self.runtime.xp.empty((self.count, 2), np.float32)
        kernel = pack_rows_kernel(self.storage, 4 if screen.depth == 16 else 8)
        arguments = self.points, self.spans, frame, words, row_info
        return self.runtime.bind(kernel, len(self.spans), THREADS, *arguments), words, row_info

    def rounded(self, metric: int, screen: plan.Screen) -> tuple[Frame, Array, Array]:
        """The float16 copy, which all runs on these rows share."""
        if metric not in self._rounded:
            frame = self.frame(metric, shifted=True)
            pack, words, row_info = self.packing(frame, screen)
            pack()
            self._rounded[metric] = frame, words, row_info
        return self._rounded[metric]

    def frame(self, metric: int, shifted: bool) -> Frame:
        xp, n_problems = self.runtime.xp, len(self.starts) - 1
        shifts = xp.empty((n_problems, self.n_features), np.float64)
        frame = Frame(shifts, xp.zeros((n_problems, 2), np.int64), self.facts(metric)[1])
        threads = 32 if self.runtime.device.small else THREADS
        blocks = plan.ceil_div(32 * shifts.size, threads)
        arguments = self.points, self.row_starts, frame, int(shifted)
        self.runtime.bind(frame_kernel(self.storage.dtype), blocks, threads, *arguments)()
        return frame
