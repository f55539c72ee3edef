"""The steps that bring the sums up to date with the labels, and those that move the centers."""

import numpy as np

from flashkm_numba import rules
from flashkm_numba.gpu import occupancy, plan, schedule
from flashkm_numba.gpu.kernels.changes import LINES, Changes
from flashkm_numba.gpu.kernels.common import THREADS, Batch
from flashkm_numba.gpu.kernels.move import Ending, close_iterations, find_starved, move_centers
from flashkm_numba.gpu.kernels.segments import (
    Sums,
    resident_blocks,
    segments_kernel,
    threads_per_run,
)
from flashkm_numba.gpu.kernels.sort import BUNDLE, Sort, place_buckets, place_moves
from flashkm_numba.gpu.kernels.update import update_kernel
from flashkm_numba.gpu.recipe import Duplicate, Fill, Recipe, Slot, Step, Steps, call
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.interface import Indices

_UNLABELED = 0xFF  # as every byte of an int32, -1


def sums_of(rows: Rows, center_starts: Indices, limbs: Slot, lows: Slot) -> Sums:
    """`Model.sums`, with what it takes to add these rows to them."""
    owners = rows.recipe.table(schedule.owners(center_starts))
    return Sums(limbs.flat(), limbs.shape[1], lows, owners, rows.factors, rows.masses)


def update_steps(
    rows: Rows,
    center_starts: Indices,
    labels: Slot,
    progress: Slot,
    limbs: Slot,
    lows: Slot,
    fresh: bool,
) -> list[Step]:
    """Move the rows whose labels have changed since the set-up, or since the last update.

    `fresh` labels hold nothing yet, and count as -1.
    """
    recipe, empty, (n_centers, n_limbs, _) = rows.recipe, rows.recipe.empty, limbs.shape
    starts = recipe.table(center_starts)
    batch = Batch(starts, starts, progress)
    sums = sums_of(rows, center_starts, limbs, lows)
    changes = Changes(labels, empty(rows.count, np.int32), empty((LINES, rows.count), np.int32))
    recipe.setup.append(
        Fill(changes.previous, _UNLABELED) if fresh else Duplicate(changes.previous, labels)
    )
    n_blocks, threads = occupancy.update_blocks(len(center_starts) - 1, recipe.device)
    pieces = schedule.spans(rows.starts, n_blocks, 32)
    spans, span = recipe.table(pieces), int((pieces[:, 2] - pieces[:, 1]).max())
    most_clusters = schedule.longest(center_starts)
    choice = plan.choose_update(
        rows.count, rows.n_features, most_clusters, n_limbs, span, recipe.device
    )
    sorts, private = choice.most_unsorted < span, choice.most_scattered < choice.most_unsorted
    n_buckets = n_centers * sorts
    n_bundles = 2 * rows.count // BUNDLE * sorts + n_buckets
    sort = Sort(
        ends=empty(len(spans), np.int32),
        counts=(recipe.zeros if sorts else empty)(n_buckets + 1, np.int32),
        offsets=empty(n_buckets, np.int32),
        moves=empty(BUNDLE * n_bundles, np.int32),
        clusters=empty(n_bundles, np.int32),
    )
    most_limbs = n_limbs if n_limbs <= 4 else plan.power_of_two(n_limbs)
    n_words = most_clusters * (2 * limbs.size // n_centers if private else sorts)
    update = call(
        update_kernel(rows.storage.dtype, most_limbs), len(spans), threads,
        rows.points, spans, batch, changes, sort, sums, choice,
        shared=4 * min(n_words, plan.shared_words(recipe.device)),
    )  # fmt: skip
    if not sorts:
        return [update]
    fewest_blocks = plan.ceil_div(threads_per_run(rows.n_features), THREADS)
    resident = occupancy.filling_blocks(recipe.device, resident_blocks(rows.storage, most_limbs))
    blocks = max(resident, fewest_blocks)
    return [
        update,
        call(place_buckets, plan.ceil_div(n_buckets, THREADS), THREADS, sort),
        call(place_moves, len(spans), threads, spans, batch, changes, sort),
        call(segments_kernel(rows.storage, most_limbs), blocks, THREADS, rows.points, sort, sums),
    ]


def moves(
    recipe: Recipe, starts: Indices, metric: int, max_iter: int, centers: Slot, limbs: Slot,
    lows: Slot, thresholds: Slot, progress: Slot, journal: Slot,
) -> tuple[Steps, Steps]:  # fmt: skip
    """`interface.Backend.move` for the running problems, and for the starved ones."""
    n_centers, owners = len(centers), recipe.table(schedule.owners(starts))
    ending = Ending(
        shifts=recipe.empty(n_centers, np.float64),
        tickets=recipe.zeros(len(starts) - 1, np.int32),
        thresholds=thresholds,
        max_iter=max_iter,
        journal=journal,
    )
    threads = occupancy.move_threads(n_centers, centers.shape[1], recipe.device)
    table, n_problems = recipe.table(starts), len(starts) - 1
    batch = Batch(table, table, progress)
    alone = occupancy.moves_alone(n_centers, schedule.longest(starts), recipe.device)
    arguments = limbs, lows, owners, batch, ending, centers, metric

    def moving(state: int) -> list[Step]:
        move = call(move_centers, n_centers, threads, *arguments, state, int(alone))
        return (
            [move]
            if alone
            else [move, call(close_iterations, n_problems, 32, batch, ending, state)]
        )

    look = call(find_starved, plan.ceil_div(n_centers, 64), 64, limbs, owners, progress)
    return Steps([look] * (not alone) + moving(rules.RUNNING)), Steps(moving(rules.STARVED))
