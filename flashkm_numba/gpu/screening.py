"""The launches that label rows on tensor cores: screen, certify, screen the doubts, settle."""

import numpy as np

from flashkm_numba import rules
from flashkm_numba.gpu import plan, schedule, skipping
from flashkm_numba.gpu.assign import Assignment
from flashkm_numba.gpu.kernels.certify import certify
from flashkm_numba.gpu.kernels.common import THREADS
from flashkm_numba.gpu.kernels.doubts import Doubts
from flashkm_numba.gpu.kernels.pack import Panels, pack_centers_kernel
from flashkm_numba.gpu.kernels.reach import list_visits, measure_moves
from flashkm_numba.gpu.kernels.screen import BEST, CANDIDATES, GAPS, Operands
from flashkm_numba.gpu.kernels.screen_hopper import hopper_kernel
from flashkm_numba.gpu.kernels.screen_mma import mma_kernel
from flashkm_numba.gpu.kernels.settle import settle_kernel
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.runtime import Launch, nothing, storage_of
from flashkm_numba.interface import Array, Model

_LOOKS = (2, 8, 32, 128)  # after these iterations, rows are sorted by cluster if that will pay
_HUGE = 0x7F  # as every byte of a float32, 3e38


class ScreenedAssignment(Assignment):
    def __init__(self, rows: Rows, model: Model, labels: Array, screen: plan.Screen) -> None:
        super().__init__(rows, model, labels)
        self.screen, self.drift = screen, screen.drift(rows.n_features)
        runtime, empty, n_problems = self.runtime, self.runtime.xp.empty, len(rows.starts) - 1
        self.frame, words, row_info = rows.rounded(model.metric, screen)
        self.hard, tallies, self.reset = self._scratch()
        self.batch, owners, place_labels = self._batch(screen.width)
        n_chunks = plan.ceil_div(rows.n_features, screen.depth)
        self.panels = Panels(
            values=empty(len(owners) * n_chunks * screen.stage_words, np.uint32),
            owners=owners,
            labels=place_labels,
            center_info=empty((len(place_labels), 2), np.float32),
            discounts=runtime.xp.zeros(n_problems, np.float32),
        )
        tiles = runtime.table(schedule.pieces, rows.starts, screen.tile_rows, model.starts)
        self.operands = Operands(
            words=words.ravel(),
            row_info=row_info,
            panels=self.panels.values,
            n_chunks=n_chunks,
            tiles=tiles,
            results=empty((rows.count, 4), np.int32),
            order=runtime.table(nothing, "int32", 1),
            visits=runtime.table(nothing, "int16", 2),
        )
        self.doubts = Doubts(
            queue=empty((rows.count, 3), np.int32),
            rechecks=empty((len(tiles), 3), np.int32),
            candidates=empty(plan.candidate_capacity(len(tiles) * screen.tile_rows), np.int32),
            counts=self.hard.counts,
            tallies=tallies,
        )
        self.launches = self._bind([], radii=runtime.table(nothing, "float32", 1))

    def _pass(self, kind: int, operands: Operands) -> Launch:
        screen = self.screen
        kernel = (hopper_kernel if screen.kind == "wgmma" else mma_kernel)(screen, kind)
        blocks = self.runtime.device.n_multiprocessors * screen.blocks_per_multiprocessor
        arguments = operands, self.doubts, self.batch
        return self.runtime.bind(
            kernel, blocks, screen.threads, *arguments, shared=screen.shared_bytes
        )

    def _bind(self, before_the_screen: list[Launch], radii: Array) -> list[Launch]:
        rows, model, screen, bind = self.rows, self.model, self.screen, self.runtime.bind
        batch, panels, doubts, operands = self.batch, self.panels, self.doubts, self.operands
        return [
            self.reset,
            bind(
                pack_centers_kernel(screen), len(panels.labels) * 32 // THREADS, THREADS,
                model.centers, batch, self.frame, operands.n_chunks, panels, doubts.tallies,
            ),
            *before_the_screen,
            self._pass(BEST, operands),
            bind(
                certify, len(rows.spans), THREADS,
                rows.spans, rows.row_starts, batch, self.frame, operands.results, operands.row_info,
                panels, doubts, self.hard, self.labels, radii, self.drift, model.metric,
                screen.tile_rows, screen.width,
            ),
            self._pass(CANDIDATES, operands),
            bind(
                settle_kernel(rows.storage, storage_of(model.centers)),
                plan.filling_blocks(self.runtime.device), THREADS,
                rows.points, model.centers, batch, doubts, self.hard, panels.labels, self.labels,
                model.metric, screen.tile_rows, screen.width,
            ),
            self._scan(batch, self.hard),
        ]  # fmt: skip

    def tend(self, n_iter: int) -> bool:
        if n_iter not in _LOOKS or len(self.rows.starts) > 2:
            return False
        starting = len(self.operands.order) == 0
        if starting and not self._worth_skipping():
            return False
        if starting:
            self._start_skipping()
        xp, labels = self.runtime.xp, self.panels.labels[: len(self.model.centers)]
        self.operands.order[...] = xp.argsort(xp.argsort(labels).astype(np.int32)[self.labels])
        return starting

    def _worth_skipping(self) -> bool:
        rows, model, download = self.rows, self.model, self.runtime.download
        shape = rows.count, rows.n_features, len(model.centers)
        return (
            plan.may_skip(*shape, self.screen, self.runtime.device)
            and download(self.panels.discounts)[0] == 0  # else the clusters are wide and close
            and download(model.progress)[0, rules.STATE] in (rules.RUNNING, rules.STARVED)
            and skipping.is_clustered(rows, model, self.labels)
        )

    def _start_skipping(self) -> None:
        """Put neighboring centers in one panel, and list each tile's visits before each pass."""
        runtime, centers, screen, empty = (
            self.runtime,
            self.model.centers,
            self.screen,
            self.runtime.xp.empty,
        )
        n_panels, n_tiles = len(self.panels.owners), len(self.operands.tiles)
        place_labels = np.full(len(self.panels.labels), -1, np.int32)
        place_labels[: len(centers)] = skipping.neighborly_order(
            self.rows, self.model, screen.width
        )
        self.panels = self.panels._replace(labels=runtime.upload(place_labels))

        as_rows = Rows(runtime, centers, None, self.model.starts)
        frame = self.frame._replace(inverse_lengths=as_rows.one)
        pack, words, row_info = as_rows.packing(frame, screen)
        of_centers = self.operands._replace(
            words=words.ravel(),
            row_info=row_info,
            tiles=runtime.table(schedule.pieces, as_rows.starts, screen.tile_rows),
            results=empty((len(centers), n_panels), np.int32),
        )
        self.operands = self.operands._replace(
            order=empty(self.rows.count, np.int32), visits=empty((n_tiles, 1 + n_panels), np.int16)
        )
        radii, moves = empty(self.rows.count, np.float32), empty(len(centers), np.float32)
        runtime.filler(radii, _HUGE)()
        earlier = runtime.upload(centers)
        planning = [
            pack,
            self._pass(GAPS, of_centers),
            runtime.bind(
                measure_moves, len(centers), 32, centers, earlier, self.batch, frame, moves
            ),
            runtime.bind(
                list_visits, n_tiles, 32 * plan.ceil_div(screen.tile_rows, 32),
                self.batch, frame, self.operands, of_centers, self.doubts.tallies, self.labels,
                radii, moves, self.drift, self.model.metric,
            ),
        ]  # fmt: skip
        self.launches = self._bind(planning, radii)
