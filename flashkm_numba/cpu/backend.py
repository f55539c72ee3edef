"""The CPU as an `interface.Backend`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.cpu import move
from flashkm_numba.cpu.dense import DenseBlock
from flashkm_numba.cpu.direct import MOST_VALUES
from flashkm_numba.cpu.distances import GROUP
from flashkm_numba.cpu.gaps import SPARE_ENTRIES
from flashkm_numba.cpu.jit import round_up
from flashkm_numba.cpu.packing import TILE
from flashkm_numba.cpu.rows import STRIP
from flashkm_numba.cpu.sparse import SparseBlock
from flashkm_numba.cpu.sums import MOST_PRIVATE_SUMS
from flashkm_numba.cpu.survey import largest_magnitude
from flashkm_numba.cpu.threads import share, thread_count
from flashkm_numba.exact import MAX_ROWS
from flashkm_numba.interface import USUAL_LIMBS, Indices, Model

_LISTS = 2**16 + 2**15  # bytes, of a thread's lists of the rows of a piece


class CpuBackend:
    """Rows and models in NumPy arrays, and Numba kernels on a pool of threads."""

    name = "cpu"
    most_rows = MAX_ROWS

    @cached_property
    def backlog(self) -> list[Callable[[int], None]]:
        """An entry for each iteration that is queued; any entry can run a number of them."""
        return []

    def free_bytes(self) -> int:
        """Half of what is available; the rest is for the outputs and the page cache."""
        return int(psutil.virtual_memory().available) // 2

    def block_bytes(
        self, n_points: int, n_centers: int, n_features: int, n_problems: int = 1, n_limbs: int = 0
    ) -> int:
        per_row = self.bytes_per_row(n_features, None)
        return n_points * per_row + self.fixed_bytes(n_centers, n_features, n_limbs)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        return np.zeros(shape, dtype)

    def upload(self, array: Any, dtype: Any = None) -> NDArray[Any]:
        return np.array(array, dtype, order="C")

    def download(self, array: Any) -> NDArray[Any]:
        if self.backlog:  # all of one fit, and cheaper to do together
            iterate, count = self.backlog[0], len(self.backlog)
            self.backlog.clear()
            iterate(count)
        return np.asarray(array)

    def block(self, points: Any, weights: Any, starts: Indices) -> DenseBlock | SparseBlock:
        """A source for a NumPy array or a SciPy CSR matrix."""
        kind = DenseBlock if isinstance(points, np.ndarray) else SparseBlock
        return kind(self, points, weights, starts)

    def adopt(self, centers: Any, dtype: Any, will_move: bool) -> tuple[NDArray[Any], float]:
        with np.errstate(over="ignore"):
            own = np.array(centers, dtype, order="C", copy=will_move or None)
        own = np.require(own, requirements=["A", "W"])
        return own, largest_magnitude(own)

    def move(self, model: Model, starved: bool = False) -> None:
        state = rules.STARVED if starved else rules.RUNNING
        if not starved:
            move.find_starved(model.starts, model.sums, model.progress)
        (pieces, shifts, marks), progress = move.workspace_of(model), model.progress
        lows, angular = np.ascontiguousarray(model.grid.lows), model.metric != rules.EUCLIDEAN

        def work(some: Indices, _: int) -> None:
            scratch = move.new_move_scratch(model.centers.shape[1])
            move.move_centers(
                some,
                progress,
                state,
                model.sums,
                lows,
                angular,
                model.centers,
                shifts,
                marks,
                scratch,
            )

        share(pieces, 2 * model.sums.size, work)
        move.close_iterations(model.starts, shifts, state, progress)

    def transform(self, points: Any, centers: NDArray[Any], metric: int) -> NDArray[Any]:
        """[n_points, n_clusters] distances, not squared, in the centers' dtype."""
        out = np.empty((points.shape[0], len(centers)), centers.dtype)
        self.block(points, None, np.array([0, len(out)])).transform(centers, metric, out)
        return out

    @staticmethod
    def bytes_per_row(n_features: int, dtype: Any) -> int:
        """The most working memory that a dense block takes for each row, besides the row itself.

        That is the rounded copy and a few words, whatever the dtype: rows are never converted.
        """
        return 2 * round_up(n_features, 2) + 96

    @staticmethod
    def fixed_bytes(n_centers: int, n_features: int, n_limbs: int) -> int:
        """The most working memory that a model and a dense block take, however few the rows."""
        width, height = round_up(n_features + 1, STRIP), round_up(n_centers + 1, TILE)
        model = n_centers * (8 * (n_limbs * (n_features + 1) + n_features) + 64)
        codebook = n_centers * (26 * width + 64) + 2 * min(n_centers * height, SPARE_ENTRIES)
        desk = width * (3 * 8 * STRIP + 6 * TILE + 32) + height * (4 * TILE + 8 * STRIP + 57)
        n_tails = n_centers * max(n_limbs, USUAL_LIMBS)
        tails = 8 * max(n_tails * STRIP, min(n_tails * width, MOST_PRIVATE_SUMS))
        tails += 8 * min(n_tails * width, MOST_PRIVATE_SUMS)  # a private copy of the sums
        room = 12 * min((n_centers + GROUP) * width, MOST_VALUES) + 200 * width + 72 * height
        each_thread = desk + tails + room + _LISTS
        return model + codebook + 2 * TILE * width + thread_count() * each_thread
