"""The steps that label rows on tensor cores: screen, certify, screen the doubts, settle."""

import numpy as np

from flashkm_numba import rules
from flashkm_numba.gpu import occupancy, plan, schedule
from flashkm_numba.gpu.assign import Assignment, DirectAssignment
from flashkm_numba.gpu.framing import Layout, local_layout
from flashkm_numba.gpu.kernels.certify import RESIDENT_BLOCKS, certify
from flashkm_numba.gpu.kernels.common import THREADS, Batch
from flashkm_numba.gpu.kernels.doubts import Doubts, hand_over
from flashkm_numba.gpu.kernels.pack import Panels, pack_centers_kernel
from flashkm_numba.gpu.kernels.reach import list_visits, measure_moves
from flashkm_numba.gpu.kernels.screen_hopper import hopper_kernel
from flashkm_numba.gpu.kernels.screen_jobs import BEST, BEST_IN_REACH, CANDIDATES, GAPS, Operands
from flashkm_numba.gpu.kernels.screen_mma import mma_kernel
from flashkm_numba.gpu.kernels.settle import resident_blocks, settle_kernel
from flashkm_numba.gpu.recipe import Call, Duplicate, Fill, Slot, Step, call
from flashkm_numba.gpu.rows import Rows, storage_of
from flashkm_numba.gpu.tiles import Direct, Screen
from flashkm_numba.interface import Indices

_HUGE = 0x7F  # as every byte of a float32, 3e38
_GRANULE = 128  # rows that a warp certifies at a time


class ScreenedAssignment(Assignment):
    def __init__(
        self, rows: Rows, center_starts: Indices, metric: int, centers: Slot, labels: Slot,
        screen: Screen, n_frames: int = 1, stand_in: Direct | None = None,
    ) -> None:  # fmt: skip
        """Only a lone problem whose rows have labels can have more frames than one."""
        super().__init__(rows, center_starts, metric, centers, labels)
        self.screen, self.drift = screen, screen.drift(rows.n_features)
        self.tile_rows = plan.tile_rows(screen, self.work, self.device)
        self._n_blocks = self.device.n_multiprocessors * screen.blocks_per_multiprocessor
        recipe, empty = self.recipe, self.recipe.empty
        self.layout = layout = self._lay_out(n_frames)
        if n_frames > 1:  # each has all centers in panels of its own
            self.starts = len(centers) * np.arange(n_frames + 1)
        plain = rows.storage.narrow and metric == rules.EUCLIDEAN
        pack, words, row_info = rows.packing(layout.frame, layout.packing_spans, screen, plain)
        recipe.setup.append(pack)
        self.hard, tallies = self._lists()
        owners, place_labels = self._cut_into_panels(screen.width)
        n_chunks = plan.ceil_div(rows.n_features, screen.depth)
        self.panels = Panels(
            values=empty(len(owners) * n_chunks * screen.stage_words, np.uint32),
            owners=owners,
            labels=place_labels,
            center_info=empty((len(place_labels), 2), np.float32),
            discounts=recipe.zeros(len(tallies), np.float32),
        )
        tiles = layout.tiles
        self.operands = Operands(
            words=words,
            row_info=row_info,
            panels=self.panels.values,
            n_chunks=n_chunks,
            tile_rows=self.tile_rows,
            tiles=tiles,
            results=empty((rows.count, 4), np.int32),
            order=empty(0, np.int32),
            visits=empty((0, 0), np.int16),
        )
        self.doubts = Doubts(
            queue=empty((rows.count, 3), np.int32),
            rechecks=empty((len(tiles), 3), np.int32),
            candidates=empty(plan.candidate_capacity(len(tiles) * self.tile_rows), np.int32),
            counts=self.hard.counts,
            tallies=tallies,
        )
        self.radii = empty(0, np.float32)
        self.stand_in = stand_in and DirectAssignment(
            rows, center_starts, metric, centers, labels, stand_in
        )

    def _lay_out(self, n_frames: int) -> Layout:
        rows, table = self.rows, self.recipe.table
        n_blocks = RESIDENT_BLOCKS * self.device.n_multiprocessors
        if n_frames > 1:
            span_rows = _GRANULE * plan.ceil_div(rows.count, _GRANULE * max(n_blocks - n_frames, 1))
            return local_layout(
                rows, n_frames, self.centers, self.labels, self.tile_rows, span_rows
            )
        tiles = table(schedule.pieces(rows.starts, self.tile_rows, self.starts))
        spans = table(schedule.spans(rows.starts, n_blocks, _GRANULE))
        return Layout(rows.frame(shifted=True), rows.row_starts, tiles, rows.spans, spans)

    def _pass(self, kind: int, operands: Operands, batch: Batch) -> Call:
        screen = self.screen
        kernel = (hopper_kernel if screen.kind == "wgmma" else mma_kernel)(screen, kind)
        threads, arguments = screen.threads_for(self.tile_rows), (operands, self.doubts, batch)
        return call(kernel, self._n_blocks, threads, *arguments, shared=screen.shared_bytes)

    def steps(self, progress: Slot) -> list[Step]:
        scan = self._scan(self._batch(progress), self.hard)
        return [*self.screening(progress), *self._handing_over(progress), scan]

    def screening(self, progress: Slot) -> list[Step]:
        """The steps that leave only the hard rows."""
        rows, screen, batch = self.rows, self.screen, self._batch(progress)
        panels, doubts, operands = self.panels, self.doubts, self.operands
        frame, spans = self.layout.frame, self.layout.certifying_spans
        lanes = plan.settling(rows.n_features)
        settle = settle_kernel(rows.storage, storage_of(self.centers), lanes)
        n_settling = occupancy.filling_blocks(self.device, 2 * resident_blocks(rows.storage))
        return [
            call(
                pack_centers_kernel(screen), len(panels.labels) * 32 // THREADS, THREADS,
                self.centers, batch, frame, operands.n_chunks, panels, doubts.tallies,
                doubts.counts,
            ),
            *self._visit_planning(batch),
            self._pass(BEST_IN_REACH if len(operands.order) else BEST, operands, batch),
            call(
                certify, len(spans), THREADS,
                spans, self.layout.row_starts, batch, frame, operands.results, operands.row_info,
                panels, doubts, self.hard, self.labels, self.radii, self.drift, self.metric,
                self.tile_rows, screen.width,
            ),
            self._pass(CANDIDATES, operands, batch),
            call(
                settle, n_settling, THREADS,
                rows.points, self.centers, batch, doubts, self.hard, panels.labels, frame.order,
                self.labels, self.metric, self.tile_rows, screen.width,
            ),
        ]  # fmt: skip

    def _handing_over(self, progress: Slot) -> list[Step]:
        """If the screen was blinded, the direct kernel labels all rows again."""
        if not self.stand_in:
            return []
        handed, most_hard = self.recipe.empty(progress.shape, np.int64), plan.most_hard(self.work)
        decide = call(hand_over, 1, 32, self.hard, most_hard, progress, handed)
        return [decide, *self.stand_in.steps(handed)]

    def _visit_planning(self, batch: Batch) -> list[Step]:
        return []


class SkippingAssignment(ScreenedAssignment):
    """For one problem whose rows have labels. Each tile visits only the panels in its reach.

    `skipping.Orders` has the two orders that make that pay.
    """

    def __init__(
        self, rows: Rows, center_starts: Indices, metric: int, centers: Slot, labels: Slot,
        screen: Screen, stand_in: Direct | None, place_labels: Slot, row_order: Slot,
    ) -> None:  # fmt: skip
        super().__init__(rows, center_starts, metric, centers, labels, screen, 1, stand_in)
        recipe, empty, n_panels = self.recipe, self.recipe.empty, len(self.panels.owners)
        self.panels = self.panels._replace(labels=place_labels)
        as_rows = Rows(recipe, center_starts, centers)
        frame = self.layout.frame._replace(inverse_lengths=as_rows.inverse_lengths)
        self.pack_as_rows, words, row_info = as_rows.packing(frame, as_rows.spans, screen, False)
        self.of_centers = self.operands._replace(
            words=words,
            row_info=row_info,
            tiles=recipe.table(
                schedule.triangle(len(centers), self.tile_rows, screen.width, self._n_blocks)
            ),
            order=place_labels,
            results=empty((len(centers), n_panels), np.int32),
        )
        visits = empty((len(self.operands.tiles), 1 + n_panels), np.int16)
        self.operands = self.operands._replace(order=row_order, visits=visits)
        self.radii, self.moves = empty(rows.count, np.float32), empty(len(centers), np.float32)
        self.earlier = empty(centers.shape, centers.dtype)
        recipe.setup += Fill(self.radii, _HUGE), Duplicate(self.earlier, centers)

    def _visit_planning(self, batch: Batch) -> list[Step]:
        centers, frame, operands = self.centers, self.layout.frame, self.operands
        return [
            self.pack_as_rows,
            call(
                measure_moves, plan.ceil_div(len(centers), 4), 4 * 32,
                centers, self.earlier, batch, frame, self.moves, self.of_centers.results,
            ),
            self._pass(GAPS, self.of_centers, batch),
            call(
                list_visits, len(operands.tiles), 32 * plan.ceil_div(operands.tile_rows, 32),
                batch, frame, operands, self.of_centers, self.doubts.tallies, self.labels,
                self.radii, self.moves, self.drift, self.metric,
            ),
        ]  # fmt: skip
