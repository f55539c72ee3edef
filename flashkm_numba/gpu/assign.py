"""The steps that label rows without tensor cores, and what all ways of labeling share."""

import numpy as np

from flashkm_numba import rules
from flashkm_numba.gpu import occupancy, plan, schedule
from flashkm_numba.gpu.kernels.by_cells import by_cells_kernel
from flashkm_numba.gpu.kernels.cells import LIST_LENGTH, Cells, count_bricks, map_cells
from flashkm_numba.gpu.kernels.common import THREADS, Batch
from flashkm_numba.gpu.kernels.direct import direct_kernel
from flashkm_numba.gpu.kernels.doubts import N_COUNTS, N_HARD, TALLY_COLUMNS, Hard
from flashkm_numba.gpu.kernels.few import few_kernel
from flashkm_numba.gpu.kernels.pack import Panels, transpose_centers
from flashkm_numba.gpu.kernels.settle import scan_kernel
from flashkm_numba.gpu.recipe import Call, Fill, Slot, Step, call
from flashkm_numba.gpu.rows import Rows, storage_of
from flashkm_numba.gpu.tiles import DIRECT_PANEL, Direct, Few
from flashkm_numba.interface import Indices


class Assignment:
    """A way to write `labels`. Making one lays out its buffers, and adds to the set-up."""

    def __init__(
        self, rows: Rows, center_starts: Indices, metric: int, centers: Slot, labels: Slot
    ) -> None:
        self.rows, self.recipe, self.device = rows, rows.recipe, rows.recipe.device
        self.starts, self.metric, self.centers, self.labels = center_starts, metric, centers, labels
        self.work = rows.work(center_starts, metric)
        self.center_starts = self.panel_starts = self.recipe.table(center_starts)

    def steps(self, progress: Slot) -> list[Step]:
        """Label the rows of the problems that `progress` shows as running."""
        raise NotImplementedError

    def _batch(self, progress: Slot) -> Batch:
        return Batch(self.center_starts, self.panel_starts, progress)

    def _cut_into_panels(self, width: int) -> tuple[Slot, Slot]:
        """Each panel's problem, and each place's label."""
        table, panel_starts = self.recipe.table, schedule.piece_starts(self.starts, width)
        self.panel_starts = table(panel_starts)
        return table(schedule.owners(panel_starts)), table(
            schedule.place_labels(self.starts, width)
        )

    def _lists(self) -> tuple[Hard, Slot]:
        """The list of hard rows, and the tallies. `books` has the list's counts, and then those."""
        recipe, n_problems = self.recipe, len(self.starts) - 1
        self.books = recipe.zeros((1 + n_problems, TALLY_COLUMNS), np.int32)  # for one fetch
        counts, tallies = self.books.split(1)
        return Hard(recipe.empty((self.rows.count, 2), np.int32), counts.flat()), tallies

    def _scan(self, batch: Batch, hard: Hard) -> Call:
        rows, device = self.rows, self.device
        threads = occupancy.scan_threads(self.work.n_clusters, rows.n_features, device)
        blocks = 2 if device.small else device.n_multiprocessors * 1024 // threads
        return call(
            scan_kernel(rows.storage, storage_of(self.centers), plan.settling(rows.n_features)),
            min(blocks, rows.count), threads,
            rows.points, self.centers, batch, hard, self.labels, self.metric,
        )  # fmt: skip


class OnlyCenter(Assignment):
    """Each problem has one center."""

    def steps(self, progress: Slot) -> list[Step]:
        return [Fill(self.labels, 0)]


class ScanAssignment(Assignment):
    """For a handful of rows, preparing a screen would cost more than it saves."""

    def steps(self, progress: Slot) -> list[Step]:
        rows, table = self.rows, self.recipe.table
        every_row = np.stack([schedule.owners(rows.starts), np.arange(rows.count)], axis=1)
        hard = Hard(table(every_row), table(rows.count * (np.arange(N_COUNTS) == N_HARD)))
        return [self._scan(self._batch(progress), hard)]


class FewAssignment(Assignment):
    """For Euclidean distances to as many centers as shared memory holds."""

    def __init__(
        self, rows: Rows, center_starts: Indices, metric: int, centers: Slot, labels: Slot,
        few: Few,
    ) -> None:  # fmt: skip
        super().__init__(rows, center_starts, metric, centers, labels)
        self.few, self.threads = few, 32 if self.device.small else THREADS
        n_blocks, granule = occupancy.span_blocks(self.device), self.threads // few.team
        self.spans = self.recipe.table(schedule.spans(rows.starts, n_blocks, granule))

    def steps(self, progress: Slot) -> list[Step]:
        rows, centers = self.rows, self.centers
        assign = call(
            few_kernel(rows.storage, storage_of(centers), self.few), len(self.spans), self.threads,
            rows.points, self.spans, self._batch(progress), centers, self.labels,
            shared=self.work.n_clusters * self.few.width * centers.dtype.itemsize,
        )  # fmt: skip
        return [assign]


class MappedAssignment(Assignment):
    """For Euclidean distances in up to three dimensions, by a map of cells."""

    def __init__(
        self, rows: Rows, center_starts: Indices, metric: int, centers: Slot, labels: Slot
    ) -> None:
        super().__init__(rows, center_starts, metric, centers, labels)
        recipe, self.threads = self.recipe, 64 if self.device.small else THREADS
        n_problems, side = self.work.n_problems, plan.cell_side(self.work, self.device)
        self.cells = Cells(
            boxes=recipe.empty((n_problems, 2, 3), np.float64),
            lists=recipe.empty((n_problems * side**rows.n_features, LIST_LENGTH), np.uint16),
            spots=recipe.empty(4 * len(centers), centers.dtype),
            side=side,
            most_shortlisted=min(self.work.n_clusters, plan.most_shortlisted(self.device)),
        )
        self.spans = recipe.table(
            schedule.spans(rows.starts, occupancy.span_blocks(self.device), self.threads)
        )

    def steps(self, progress: Slot) -> list[Step]:
        rows, centers, cells, batch = self.rows, self.centers, self.cells, self._batch(progress)
        n_bricks = len(cells.boxes) * count_bricks(cells.side, rows.n_features, self.threads)
        table_bytes = 4 * self.work.n_clusters * centers.dtype.itemsize
        staged = table_bytes <= 4 * plan.shared_words(self.device)
        kernel = by_cells_kernel(rows.storage, storage_of(centers), rows.n_features, staged)
        return [
            call(
                map_cells, n_bricks, self.threads, centers, batch, cells,
                shared=16 * cells.most_shortlisted,
            ),
            call(
                kernel, len(self.spans), self.threads, rows.points, self.spans, batch, centers,
                self.labels, cells._replace(lists=cells.lists.view(np.uint32)),
                shared=table_bytes * staged,
            ),
        ]  # fmt: skip


class DirectAssignment(Assignment):
    """Direct differences in float32, and an exact scan for the near-ties."""

    def __init__(
        self, rows: Rows, center_starts: Indices, metric: int, centers: Slot, labels: Slot,
        direct: Direct,
    ) -> None:  # fmt: skip
        super().__init__(rows, center_starts, metric, centers, labels)
        recipe, self.direct = self.recipe, direct
        self.plain = rows.storage.narrow and centers.dtype == "f4" and metric == rules.EUCLIDEAN
        self.frame = rows.frame(shifted=not self.plain)
        self.hard, self.tallies = self._lists()
        owners, place_labels = self._cut_into_panels(DIRECT_PANEL)
        depth = direct.depth * plan.ceil_div(rows.n_features, direct.depth)
        values = recipe.empty((len(owners), depth, DIRECT_PANEL), np.float32)
        self.panels = Panels(values, owners, place_labels, center_info=0, discounts=0)
        self.tiles = recipe.table(schedule.pieces(rows.starts, direct.tile_rows, center_starts))

    def steps(self, progress: Slot) -> list[Step]:
        rows, batch, direct = self.rows, self._batch(progress), self.direct
        return [
            call(
                transpose_centers, plan.ceil_div(32 * len(self.panels.labels), 128), 128,
                self.centers, batch, self.frame, self.panels, self.tallies, self.hard.counts,
            ),
            call(
                direct_kernel(rows.storage, self.plain, direct), len(self.tiles), direct.threads,
                rows.points, self.tiles, batch, self.frame, self.panels.values.flat(),
                self.tallies, self.hard, self.labels, self.metric,
            ),
            self._scan(batch, self.hard),
        ]  # fmt: skip
