"""The steps that bring the sums up to date with the labels, and those that move the centers."""

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.gpu import occupancy, plan, schedule
from flashkm_numba.gpu.kernels.changes import LINES, Changes
from flashkm_numba.gpu.kernels.common import Batch
from flashkm_numba.gpu.kernels.move import Ending, close_iterations, find_starved, move_centers
from flashkm_numba.gpu.kernels.regroup import MOST_STRIPS
from flashkm_numba.gpu.kernels.segments import SUMMING_WORDS, segments_kernel
from flashkm_numba.gpu.kernels.sort import (
    COUNTERS,
    LOOKS,
    MOST_SORTED_CLUSTERS,
    SORTING_WORDS,
    THREADS_A_BIN,
    Sort,
)
from flashkm_numba.gpu.kernels.totals import Sums
from flashkm_numba.gpu.kernels.update import update_kernel
from flashkm_numba.gpu.recipe import Duplicate, Fill, Recipe, Slot, Step, Steps, call
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.interface import Indices

_UNLABELED = 0xFF  # as every byte of an int32, -1


def sums_of(rows: Rows, center_starts: Indices, limbs: Slot, progress: Slot) -> Sums:
    """`Model.sums`, with what it takes to add these rows to them."""
    owners = rows.recipe.table(schedule.owners(center_starts))
    return Sums(limbs.flat(), limbs.shape[1], progress, owners, rows.factors, rows.masses)


def _spans(rows: Rows, n_blocks: int, longest: int) -> NDArray[np.int32]:
    """For whole waves of blocks, and so short that several make a stack of `longest` rows."""
    return schedule.spans(
        rows.starts, n_blocks * plan.ceil_div(4 * rows.count, n_blocks * longest), 32
    )


def _most_sorted_clusters(threads: int) -> int:
    """A move must hold its label, and half of the threads must have the counters for a bin."""
    return min(MOST_SORTED_CLUSTERS, threads // THREADS_A_BIN * COUNTERS * threads // 2)


def _lay_out_sort(
    rows: Rows, span_starts: Indices, threads: int, most_clusters: int, sorts: bool
) -> Sort:
    recipe, strip_rows, n_bins = rows.recipe, LOOKS * threads, threads // THREADS_A_BIN
    strips = schedule.pieces(span_starts, strip_rows)[:, 1]
    return Sort(
        strips=recipe.table(strips),
        strip_starts=recipe.table(schedule.piece_starts(span_starts, strip_rows)),
        ends=recipe.empty((len(strips), n_bins * sorts), np.int32),
        moves=recipe.empty(2 * rows.count * sorts, np.int32),
        bin_bits=((most_clusters - 1) // n_bins).bit_length(),
    )


def update_steps(
    rows: Rows, center_starts: Indices, labels: Slot, progress: Slot, limbs: Slot,
    summed: Slot | None,
) -> list[Step]:  # fmt: skip
    """Move the rows whose labels have changed since the last update.

    At the set-up, the sums stand for the labels `summed`, or for none.
    """
    recipe, empty, (n_centers, n_limbs, _) = rows.recipe, rows.recipe.empty, limbs.shape
    device, starts = recipe.device, recipe.table(center_starts)
    batch, sums = Batch(starts, starts, progress), sums_of(rows, center_starts, limbs, progress)
    changes = Changes(labels, empty(rows.count, np.int32), empty((LINES, rows.count), np.int32))
    recipe.setup.append(
        Duplicate(changes.previous, summed) if summed else Fill(changes.previous, _UNLABELED)
    )
    n_blocks, threads = occupancy.update_blocks(len(center_starts) - 1, device)
    strip_rows, most_strips = LOOKS * threads, 8 if device.small else min(MOST_STRIPS, threads // 2)
    spans = _spans(rows, n_blocks, strip_rows * most_strips)
    span_starts = np.append(spans[:, 1], rows.count)
    most_clusters, span = schedule.longest(center_starts), schedule.longest(span_starts)
    choice = plan.choose_update(
        rows.count, rows.n_features, most_clusters, n_limbs, span, strip_rows, device
    )
    if most_clusters > _most_sorted_clusters(threads):
        choice = choice._replace(most_unsorted=strip_rows)
    sorts, private = choice.most_unsorted < strip_rows, choice.most_scattered < span
    sort = _lay_out_sort(rows, span_starts, threads, most_clusters, sorts)
    most_limbs = n_limbs if n_limbs <= 4 else plan.power_of_two(n_limbs)
    table_words = 2 * most_clusters * limbs.size // n_centers
    update = call(
        update_kernel(rows.storage.dtype, most_limbs), len(spans), threads,
        rows.points, recipe.table(spans), batch, changes, sort, sums, choice,
        shared=4 * max(table_words * private, SORTING_WORDS * threads * sorts),
    )  # fmt: skip
    if not sorts:
        return [update]
    strip_starts = schedule.piece_starts(span_starts, strip_rows)
    shares = recipe.table(schedule.shares(spans[:, 0], center_starts, strip_starts, most_strips))
    bundle = plan.bundle(rows.itemsize, most_limbs)
    add_up = call(
        segments_kernel(rows.storage, most_limbs, rows.scaled, bundle), len(spans), threads // 2,
        rows.points, shares, sort, sums, shared=4 * SUMMING_WORDS * threads // 2,
    )  # fmt: skip
    return [update, add_up]


def moves(
    recipe: Recipe, starts: Indices, metric: int, centers: Slot, limbs: Slot, progress: Slot
) -> tuple[Steps, Steps]:
    """`interface.Backend.move` for the running problems, and for the starved ones."""
    n_centers, owners = len(centers), recipe.table(schedule.owners(starts))
    ending = Ending(
        shifts=recipe.empty(n_centers, np.float64),
        tickets=recipe.zeros(len(starts) - 1, np.int32),
    )
    threads = occupancy.move_threads(n_centers, centers.shape[1], recipe.device)
    table, n_problems = recipe.table(starts), len(starts) - 1
    batch = Batch(table, table, progress)
    alone = occupancy.moves_alone(n_centers, schedule.longest(starts), recipe.device)
    arguments = limbs, owners, batch, ending, centers, metric

    def moving(state: int) -> list[Step]:
        move = call(move_centers, n_centers, threads, *arguments, state, int(alone))
        return (
            [move]
            if alone
            else [move, call(close_iterations, n_problems, 32, batch, ending, state)]
        )

    look = call(find_starved, plan.ceil_div(n_centers, 64), 64, limbs, owners, progress)
    return Steps([look] * (not alone) + moving(rules.RUNNING)), Steps(moving(rules.STARVED))
