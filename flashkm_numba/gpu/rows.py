"""A batch's rows in a recipe, and the steps that prepare them for a screen."""

from dataclasses import replace

import numpy as np

from flashkm_numba import rules
from flashkm_numba.gpu import occupancy, plan, schedule
from flashkm_numba.gpu.costs import Work
from flashkm_numba.gpu.kernels.common import THREADS, Directory, Storage
from flashkm_numba.gpu.kernels.frame import Frame, frame_kernel
from flashkm_numba.gpu.kernels.pack import pack_rows_kernel
from flashkm_numba.gpu.recipe import Call, Recipe, Slot, call
from flashkm_numba.gpu.tiles import Screen
from flashkm_numba.interface import Indices

MAX_ROWS = 2**30 - 2**24  # kernels number rows, and two moves for each, in int32


def as_stored(points: Slot) -> Slot | Directory:
    """The rows as kernels take them: types that Numba lacks are viewed as integers."""
    if points.dtype.kind in "fV" and points.dtype.itemsize == 2:
        points = points.view(np.uint16)
    elif points.dtype.kind == "b":
        points = points.view(np.uint8)
    if not points.n_entries:
        return points
    entries = Slot(points.base, points.offset, (points.n_entries, 3), (24, 8), np.dtype(np.int64))
    return Directory(entries, replace(points, strides=(0, 0)))


def storage_of(array: Slot) -> Storage:
    size, (step, unit) = array.dtype.itemsize, array.strides
    whole = array.shape[1] % 4 == 0 and unit == size
    aligned = array.offset % (4 * size) == 0 and step % (4 * size) == 0
    return Storage(array.dtype.name, whole and aligned)


class Rows:
    """The rows as kernels take them. `facts` is None, or what `passes.lengths` wrote."""

    def __init__(
        self,
        recipe: Recipe,
        starts: Indices,
        points: Slot,
        weights: Slot | None = None,
        facts: Slot | None = None,
    ) -> None:
        self.recipe, self.starts = recipe, starts
        self.count, self.n_features = int(starts[-1]), points.shape[1]
        self.points, self.storage = as_stored(points), storage_of(points)
        self.itemsize = points.dtype.itemsize
        one = recipe.table([1], np.float64)
        self.weights, self.scaled = weights or one, bool(weights or facts)
        # The last two are the parts of `rules.pull`.
        self.squared_lengths, self.inverse_lengths, self.factors, self.masses = (
            facts.lines() if facts else (one, one, self.weights, self.weights)
        )
        self.row_starts = recipe.table(starts)
        granule = THREADS if self.n_features <= 256 else 32
        self.spans = recipe.table(
            schedule.spans(starts, occupancy.span_blocks(recipe.device), granule)
        )
        self.slab = min(
            16 if self.storage.aligned else 8, max(4, plan.power_of_two(self.n_features))
        )

    def work(self, center_starts: Indices, metric: int) -> Work:
        """An assign of these rows, for the planner."""
        sizes = self.count, self.n_features, schedule.longest(center_starts), len(self.starts) - 1
        return Work(*sizes, self.itemsize, angular=metric != rules.EUCLIDEAN)

    def by_spans(self, kernel: object, *arguments: object) -> Call:
        """A launch with a block for each span."""
        return call(kernel, len(self.spans), THREADS, *arguments)

    def thread_spans(self) -> Slot:
        """Spans for a kernel that has a thread a row. Few rows are spread over the card."""
        device = self.recipe.device
        share = plan.power_of_two(self.count // device.n_multiprocessors)
        granule = max(32, min(THREADS, share))
        return self.recipe.table(
            schedule.spans(self.starts, occupancy.span_blocks(device), granule)
        )

    def frame(self, shifted: bool) -> Frame:
        """A frame that the set-up finds."""
        recipe, n_problems = self.recipe, len(self.starts) - 1
        shifts = recipe.empty((n_problems, self.n_features), np.float64)
        spreads = recipe.zeros((n_problems, 2), np.int64)
        frame = Frame(shifts, spreads, self.inverse_lengths, order=recipe.empty(0, np.int32))
        threads = 32 if recipe.device.small else THREADS
        kernel, blocks = frame_kernel(self.storage.dtype), plan.ceil_div(32 * shifts.size, threads)
        arguments = self.points, self.row_starts, frame, int(shifted)
        recipe.setup.append(call(kernel, blocks, threads, *arguments))
        return frame

    def packing(
        self, frame: Frame, spans: Slot, screen: Screen, plain: bool
    ) -> tuple[Call, Slot, Slot]:
        """A launch that rounds the rows to float16, and the two arrays that it writes."""
        n_words = plan.ceil_div(self.n_features, screen.depth) * screen.depth // 2
        words = self.recipe.empty((self.count, n_words), np.uint32)
        row_info = self.recipe.empty((self.count, 2), np.float32)
        kernel = pack_rows_kernel(self.storage, plan.packing_team(n_words), plain)
        pack = call(kernel, len(spans), THREADS, self.points, spans, frame, words, row_info)
        return pack, words.flat(), row_info
