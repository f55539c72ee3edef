"""The launches that bring the sums up to date with the labels, and those that move the centers."""

import numpy as np

from flashkm_numba import rules
from flashkm_numba.gpu import plan, schedule
from flashkm_numba.gpu.kernels.buckets import buckets_kernel
from flashkm_numba.gpu.kernels.common import THREADS, Batch
from flashkm_numba.gpu.kernels.move import close_iterations, find_starved, move_centers
from flashkm_numba.gpu.kernels.segments import Sums, segments_kernel
from flashkm_numba.gpu.kernels.sort import BUNDLE, Sort, place_buckets, place_moves, rank_moves
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.runtime import Launch, Runtime, as_int32, same
from flashkm_numba.interface import Array, Model


def update_launches(rows: Rows, model: Model, labels: Array, previous: Array) -> list[Launch]:
    """Move the rows whose `labels` differ from `previous`, and bring that up to date."""
    runtime, n_limbs = rows.runtime, model.grid.n_limbs
    center_starts = runtime.table(as_int32, model.starts)
    batch = Batch(center_starts, center_starts, model.progress)
    lows, owners = (
        runtime.table(same, model.grid.lows),
        runtime.table(schedule.owners, model.starts),
    )
    sums = Sums(model.sums, lows, owners, *rows.facts(model.metric)[2:])
    most_clusters = schedule.longest(model.starts)
    capacity = plan.choose_buckets(rows.count, most_clusters, rows.n_features, n_limbs)
    if capacity is None:
        return _sort_inverse(rows, batch, sums, labels, previous)
    arguments = rows.points, rows.spans, batch, labels, previous, sums, model.sums.ravel()
    kernel = buckets_kernel(rows.storage.dtype, capacity)
    return [runtime.bind(kernel, len(rows.spans), THREADS, *arguments)]


def _sort_inverse(
    rows: Rows, batch: Batch, sums: Sums, labels: Array, previous: Array
) -> list[Launch]:
    runtime, empty = rows.runtime, rows.runtime.xp.empty
    n_centers, n_limbs, n_columns = sums.limbs.shape
    replicas = plan.choose_replicas(n_centers, runtime.device)
    n_buckets = n_centers * replicas
    n_bundles = 2 * rows.count // BUNDLE + n_buckets
    sort = Sort(
        labels=labels,
        previous=previous,
        changes=empty((4, rows.count), np.int32),
        change_ends=empty(len(rows.spans), np.int32),
        counts=runtime.xp.zeros(n_buckets + 1, np.int32),
        offsets=empty(n_buckets, np.int32),
        moves=empty(BUNDLE * n_bundles, np.int32),
        clusters=empty(n_bundles, np.int32),
        replicas=replicas,
    )
    kernel = segments_kernel(rows.storage.dtype, max(2, plan.power_of_two(n_limbs)))
    blocks = max(plan.filling_blocks(runtime.device), plan.ceil_div(n_columns, THREADS))
    return [
        runtime.bind(rank_moves, len(rows.spans), THREADS, rows.spans, batch, sort),
        runtime.bind(place_buckets, plan.ceil_div(n_buckets, THREADS), THREADS, sort),
        runtime.bind(place_moves, len(rows.spans), THREADS, rows.spans, batch, sort),
        runtime.bind(kernel, blocks, THREADS, rows.points, sort, sums),
    ]


def move_launches(runtime: Runtime, model: Model, state: int) -> list[Launch]:
    """Finish the iteration of the problems in this state."""
    n_centers, n_problems = len(model.centers), len(model.starts) - 1
    lows, owners = (
        runtime.table(same, model.grid.lows),
        runtime.table(schedule.owners, model.starts),
    )
    shifts = runtime.xp.empty(n_centers, np.float64)
    sums = model.sums, lows, owners, model.progress
    threads = plan.move_threads(n_centers, model.centers.shape[1], runtime.device)
    launches = [
        runtime.bind(
            move_centers, n_centers, threads,
            *sums, state, model.metric, model.centers, shifts,
        ),
        runtime.bind(
            close_iterations, n_problems, 32, runtime.table(as_int32, model.starts), shifts,
            model.thresholds, model.max_iter, state, model.progress, model.journal,
        ),
    ]  # fmt: skip
    if state == rules.RUNNING:
        launches.insert(0, runtime.bind(find_starved, plan.ceil_div(n_centers, 64), 64, *sums))
    return launches
