"""The launches that label rows without tensor cores, and what all ways of labeling share."""

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.gpu import plan, schedule
from flashkm_numba.gpu.kernels.common import Batch
from flashkm_numba.gpu.kernels.direct import direct_kernel
from flashkm_numba.gpu.kernels.doubts import N_HARD, Hard
from flashkm_numba.gpu.kernels.pack import TALLY_COLUMNS, Panels, transpose_centers
from flashkm_numba.gpu.kernels.settle import scan_kernel
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.runtime import Launch, as_int32, storage_of
from flashkm_numba.interface import Array, Indices, Model


class Assignment:
    """Launches that write `labels` for the model's running problems."""

    launches: list[Launch]

    def __init__(self, rows: Rows, model: Model, labels: Array) -> None:
        self.rows, self.runtime, self.model, self.labels = rows, rows.runtime, model, labels

    def tend(self, n_iter: int) -> bool:
        """Adapt to the data after this many iterations. True if `launches` have changed."""
        return False

    def _batch(self, width: int) -> tuple[Batch, Array, Array]:
        """The batch in panels of this width, each panel's problem, and each place's label."""
        table, starts = self.runtime.table, self.model.starts
        batch = Batch(
            table(as_int32, starts), table(_panel_starts, starts, width), self.model.progress
        )
        return (
            batch,
            table(_panel_owners, starts, width),
            table(schedule.place_labels, starts, width),
        )

    def _scratch(self) -> tuple[Hard, Array, Launch]:
        """The list of hard rows, the tallies, and one launch that empties both."""
        empty, n_problems = self.runtime.xp.empty, len(self.rows.starts) - 1
        counters = empty((n_problems + 1, TALLY_COLUMNS), np.int32)
        hard = Hard(empty((self.rows.count, 2), np.int32), counters[n_problems])
        return hard, counters, self.runtime.filler(counters, 0)

    def _scan(self, batch: Batch, hard: Hard) -> Launch:
        rows, model, device = self.rows, self.model, self.runtime.device
        threads = plan.scan_threads(schedule.longest(model.starts), rows.n_features, device)
        blocks = 2 if device.small else device.n_multiprocessors * 1024 // threads
        kernel = scan_kernel(rows.storage, storage_of(model.centers))
        arguments = rows.points, model.centers, batch, hard, self.labels, model.metric
        return self.runtime.bind(kernel, blocks, threads, *arguments)


def _panel_starts(center_starts: Indices, width: int) -> NDArray[np.int32]:
    return as_int32(schedule.piece_starts(center_starts, width))


def _panel_owners(center_starts: Indices, width: int) -> NDArray[np.int32]:
    return schedule.owners(schedule.piece_starts(center_starts, width))


def _every_row(starts: Indices) -> NDArray[np.int32]:
    return as_int32(np.stack([schedule.owners(starts), np.arange(starts[-1])], axis=1))


def _hard_count(count: int) -> NDArray[np.int32]:
    return as_int32(count * (np.arange(2) == N_HARD))


class OnlyCenter(Assignment):
    """Each problem has one center."""

    def __init__(self, rows: Rows, model: Model, labels: Array) -> None:
        super().__init__(rows, model, labels)
        self.launches = [self.runtime.filler(labels, 0)]


class ScanAssignment(Assignment):
    """For a handful of rows, preparing a screen would cost more than it saves."""

    def __init__(self, rows: Rows, model: Model, labels: Array) -> None:
        super().__init__(rows, model, labels)
        table = self.runtime.table
        starts = table(as_int32, model.starts)
        hard = Hard(table(_every_row, rows.starts), table(_hard_count, rows.count))
        self.launches = [self._scan(Batch(starts, starts, model.progress), hard)]


class DirectAssignment(Assignment):
    """Direct differences in float32, and an exact scan for the near-ties."""

    def __init__(self, rows: Rows, model: Model, labels: Array, direct: plan.Direct) -> None:
        super().__init__(rows, model, labels)
        runtime = self.runtime
        plain = rows.storage.narrow and model.centers.dtype == np.float32
        plain = plain and model.metric == rules.EUCLIDEAN
        frame = rows.frame(model.metric, shifted=not plain)
        hard, tallies, reset = self._scratch()
        batch, owners, place_labels = self._batch(plan.DIRECT_PANEL)
        depth = direct.depth * plan.ceil_div(rows.n_features, direct.depth)
        values = runtime.xp.empty((len(owners), depth, plan.DIRECT_PANEL), np.float32)
        panels = Panels(values, owners, place_labels, center_info=0, discounts=0)
        tiles = runtime.table(schedule.pieces, rows.starts, direct.tile_rows, model.starts)
        self.launches = [
            reset,
            runtime.bind(
                transpose_centers, plan.ceil_div(len(place_labels), 64), 64,
                model.centers, batch, frame, panels, tallies,
            ),
            runtime.bind(
                direct_kernel(rows.storage, plain, direct), len(tiles), direct.threads,
                rows.points, tiles, batch, frame, values.ravel(), tallies, hard, labels,
                model.metric,
            ),
            self._scan(batch, hard),
        ]  # fmt: skip
