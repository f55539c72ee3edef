"""The launches that label rows: screen, certify, settle. Each class prepares its rows once."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.gpu import plan, schedule
from flashkm_numba.gpu.kernels.certify import certify
from flashkm_numba.gpu.kernels.common import THREADS, Batch
from flashkm_numba.gpu.kernels.direct import direct_kernel
from flashkm_numba.gpu.kernels.doubts import N_HARD, Doubts, Hard
from flashkm_numba.gpu.kernels.pack import (
    TALLY_COLUMNS,
    pack_centers_kernel,
    pack_rows_kernel,
    transpose_centers,
)
from flashkm_numba.gpu.kernels.screen import Operands
from flashkm_numba.gpu.kernels.screen_hopper import hopper_kernel
from flashkm_numba.gpu.kernels.screen_mma import mma_kernel
from flashkm_numba.gpu.kernels.settle import scan_kernel, settle_kernel
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.runtime import Launch, as_int32, storage_of
from flashkm_numba.interface import Array, Indices, Model


class Assigner(Protocol):
    def launches(self, model: Model, progress: Array, labels: Array) -> list[Launch]:
        """Label the rows of the problems that `progress` shows as running."""


def make_assigner(rows: Rows, model: Model) -> Assigner:
    choice = plan.choose_assign(rows.count, rows.n_features, rows.runtime.device)
    if isinstance(choice, plan.Screen):
        return TensorCoreAssigner(rows, model.metric, choice)
    if isinstance(choice, plan.Direct):
        return DirectAssigner(rows, model, choice)
    return ScanAssigner(rows)


def _panel_starts(center_starts: Indices, width: int) -> NDArray[np.int32]:
    return as_int32(schedule.piece_starts(center_starts, width))


def _panel_owners(center_starts: Indices, width: int) -> NDArray[np.int32]:
    return schedule.owners(schedule.piece_starts(center_starts, width))


def _batch(rows: Rows, model: Model, progress: Array, width: int) -> tuple[Batch, Array]:
    """The batch with its centers in panels of this width, and each panel's problem."""
    table = rows.runtime.table
    batch = Batch(table(as_int32, model.starts), table(_panel_starts, model.starts, width), progress)
    return batch, table(_panel_owners, model.starts, width)


def _scan(rows: Rows, model: Model, batch: Batch, hard: Hard, labels: Array) -> Launch:
    device = rows.runtime.device
    threads = plan.scan_threads(int(np.diff(model.starts).max()), rows.n_features, device)
    blocks = 2 if device.small else device.n_multiprocessors * 1024 // threads
    arguments = rows.points, model.centers, batch, hard, labels, model.metric
    return rows.runtime.bind(scan_kernel(rows.storage, storage_of(model.centers)), blocks, threads, *arguments)


def _scratch(rows: Rows) -> tuple[Hard, Array, Launch]:
    """The list of hard rows, the tallies, and one launch that empties both."""
    xp, n_problems = rows.runtime.xp, len(rows.starts) - 1
    counters = xp.empty((n_problems + 1, TALLY_COLUMNS), np.int32)
    hard = Hard(xp.empty((rows.count, 2), np.int32), counters[n_problems])
    return hard, counters, rows.runtime.filler(counters, 0)


def _every_row(starts: Indices) -> NDArray[np.int32]:
    return as_int32(np.stack([schedule.owners(starts), np.arange(starts[-1])], axis=1))


def _hard_count(count: int) -> NDArray[np.int32]:
    return as_int32(count * (np.arange(2) == N_HARD))


class ScanAssigner:
    """For a handful of rows, preparing a screen would cost more than it saves."""

    def __init__(self, rows: Rows) -> None:
        table = rows.runtime.table
        self.rows = rows
        self.hard = Hard(table(_every_row, rows.starts), table(_hard_count, rows.count))

    def launches(self, model: Model, progress: Array, labels: Array) -> list[Launch]:
        starts = self.rows.runtime.table(as_int32, model.starts)
        return [_scan(self.rows, model, Batch(starts, starts, progress), self.hard, labels)]


class DirectAssigner:
    def __init__(self, rows: Rows, model: Model, direct: plan.Direct) -> None:
        self.rows, self.direct = rows, direct
        # Unshifted, float32 coordinates are only scaled by a power of two, which is exact.
        exact = rows.storage.narrow and model.centers.dtype == np.float32
        exact = exact and model.metric == rules.EUCLIDEAN
        self.frame = rows.frame(model.metric, shifted=not exact)
        self.rounding = 0.0 if exact else 1.01 * 2.0**-24
        self.hard, self.tallies, self.reset = _scratch(rows)

    def launches(self, model: Model, progress: Array, labels: Array) -> list[Launch]:
        rows, direct, runtime = self.rows, self.direct, self.rows.runtime
        batch, owners = _batch(rows, model, progress, plan.DIRECT_PANEL)
        depth = direct.depth * plan.ceil_div(rows.n_features, direct.depth)
        panels = runtime.xp.empty((len(owners), depth, plan.DIRECT_PANEL), np.float32)
        tiles = runtime.table(schedule.pieces, rows.starts, direct.tile_rows, model.starts)
        return [
            self.reset,
            runtime.bind(
                transpose_centers, plan.ceil_div(len(owners) * plan.DIRECT_PANEL, 64), 64,
                model.centers, batch, owners, self.frame, panels, self.tallies,
            ),
            runtime.bind(
                direct_kernel(rows.storage.dtype, direct), len(tiles), direct.threads,
                rows.points, tiles, batch, self.frame, panels.ravel(), self.tallies, self.hard,
                labels, self.rounding, model.metric,
            ),
            _scan(rows, model, batch, self.hard, labels),
        ]  # fmt: skip


class TensorCoreAssigner:
    def __init__(self, rows: Rows, metric: int, screen: plan.Screen) -> None:
        self.rows, self.screen, runtime = rows, screen, rows.runtime
        empty = runtime.xp.empty
        self.frame = rows.frame(metric, shifted=True)
        self.n_chunks = plan.ceil_div(rows.n_features, screen.depth)
        self.words = empty((rows.count, self.n_chunks * screen.depth // 2), np.uint32)
        self.row_info = empty((rows.count, 2), np.float32)
        runtime.bind(
            pack_rows_kernel(rows.storage, 4 if screen.depth == 16 else 8), len(rows.spans), THREADS,
            rows.points, rows.spans, self.frame, self.words, self.row_info,
        )()  # fmt: skip
        self.top_two = empty((rows.count, 2), np.int32)
        self.hard, tallies, self.reset = _scratch(rows)
        n_tiles = rows.count // screen.tile_rows + len(rows.starts) - 1  # at most
        self.doubts = Doubts(
            queue=empty((rows.count, 3), np.int32),
            rechecks=empty((n_tiles, 3), np.int32),
            candidates=empty(plan.candidate_capacity(n_tiles * screen.tile_rows), np.int32),
            counts=self.hard.counts,
            tallies=tallies,
        )

    def launches(self, model: Model, progress: Array, labels: Array) -> list[Launch]:
        rows, screen, runtime = self.rows, self.screen, self.rows.runtime
        batch, owners = _batch(rows, model, progress, screen.width)
        panels = runtime.xp.empty(len(owners) * self.n_chunks * screen.stage_words, np.uint32)
        center_info = runtime.xp.empty((len(model.centers), 2), np.float32)
        tiles = runtime.table(schedule.pieces, rows.starts, screen.tile_rows, model.starts)
        operands = Operands(
            self.words.ravel(), self.row_info, panels, self.n_chunks, tiles, self.top_two, labels
        )
        n_multiprocessors = runtime.device.n_multiprocessors
        make_kernel = hopper_kernel if screen.kind == "wgmma" else mma_kernel
        first_pass, second_pass = (
            runtime.bind(
                make_kernel(screen, collecting),
                n_multiprocessors * screen.blocks_per_multiprocessor, screen.threads,
                operands, self.doubts, batch, shared=screen.shared_bytes,
            )
            for collecting in (False, True)
        )  # fmt: skip
        return [
            self.reset,
            runtime.bind(
                pack_centers_kernel(screen), len(owners) * screen.width * 32 // THREADS, THREADS,
                model.centers, batch, owners, self.frame, self.n_chunks, panels, center_info,
                self.doubts.tallies,
            ),
            first_pass,
            runtime.bind(
                certify, len(rows.spans), THREADS,
                rows.spans, rows.row_starts, batch, self.frame, operands, center_info, self.doubts,
                self.hard, screen.drift(rows.n_features), model.metric, screen.tile_rows,
            ),
            second_pass,
            runtime.bind(
                settle_kernel(rows.storage, storage_of(model.centers)),
                plan.filling_blocks(runtime.device), THREADS,
                rows.points, model.centers, batch, self.doubts, self.hard, labels, model.metric,
                screen.tile_rows,
            ),
            _scan(rows, model, batch, self.hard, labels),
        ]  # fmt: skip
