"""Writers of the recipes that are one pass over an array; see `recipe.Recipe`."""

import numpy as np

from flashkm_numba import exact
from flashkm_numba.gpu import occupancy, plan, schedule
from flashkm_numba.gpu.kernels.centers import adopt_kernel, take_rows
from flashkm_numba.gpu.kernels.common import THREADS
from flashkm_numba.gpu.kernels.measure import lengths_kernel, measure_kernel
from flashkm_numba.gpu.kernels.sizes import count_labels
from flashkm_numba.gpu.kernels.survey import survey_kernel
from flashkm_numba.gpu.kernels.transform import TILE, transform_kernel
from flashkm_numba.gpu.recipe import Call, Duplicate, Fill, Recipe, Slot, Steps, call
from flashkm_numba.gpu.rows import Rows, as_stored, storage_of
from flashkm_numba.interface import EMPTY_SURVEY, Indices


def survey(recipe: Recipe, starts: Indices, points: Slot, weights: Slot | None) -> Slot:
    """See `interface.Source.survey`."""
    rows = Rows(recipe, starts, points, weights)
    extremes = recipe.empty((len(starts) - 1, 4), np.float64)
    unseen = recipe.table(np.tile(EMPTY_SURVEY, (len(extremes), 1)), np.float64)
    team_bits = min(5, ((rows.n_features - 1) // 4).bit_length())
    arguments = rows.points, rows.weights, rows.spans, team_bits, extremes.view(np.int64)
    recipe.setup += (
        Duplicate(extremes, unseen),
        rows.by_spans(survey_kernel(rows.storage), *arguments),
    )
    return extremes


def lengths(
    recipe: Recipe, starts: Indices, metric: int, points: Slot, weights: Slot | None, facts: Slot
) -> None:
    """Write what an angular metric needs to know of each row."""
    rows = Rows(recipe, starts, points, weights)
    kernel, spans = lengths_kernel(rows.storage, rows.slab), rows.thread_spans()
    arguments = rows.points, rows.weights, spans, metric, facts
    recipe.setup.append(call(kernel, len(spans), THREADS, *arguments))


def measure(
    recipe: Recipe, starts: Indices, center_starts: Indices, metric: int, points: Slot,
    weights: Slot | None, facts: Slot | None, centers: Slot, labels: Slot, distances: Slot | None,
) -> Slot:  # fmt: skip
    """See `interface.Source.measure`."""
    rows = Rows(recipe, starts, points, weights, facts)
    steps, totals = totaling(rows, center_starts, metric, centers, labels, distances)
    recipe.setup += steps
    return totals


def totaling(
    rows: Rows, center_starts: Indices, metric: int, centers: Slot, labels: Slot,
    distances: Slot | None = None,
) -> tuple[Steps, Slot]:  # fmt: skip
    """The steps of `measure`, and the totals that they write."""
    empty, table = rows.recipe.empty, rows.recipe.table
    totals = empty((len(center_starts) - 1, exact.TOTAL_LIMBS), np.int64)
    outputs = distances or empty(0, np.float64), totals
    launch = measuring(rows, table(center_starts), metric, centers, labels, table([1]), *outputs)
    return Steps([Fill(totals, 0), launch]), totals


def measuring(
    rows: Rows, center_starts: Slot, metric: int, centers: Slot, labels: Slot, wanted: Slot,
    distances: Slot, totals: Slot,
) -> Call:  # fmt: skip
    """A launch of `kernels.measure.measure_kernel`."""
    spans = rows.thread_spans()
    return call(
        measure_kernel(rows.storage, storage_of(centers), rows.slab, metric), len(spans), THREADS,
        rows.points, rows.weights, rows.squared_lengths, spans, centers, center_starts, labels,
        wanted, distances, totals,
    )  # fmt: skip


def count(
    recipe: Recipe, starts: Indices, center_starts: Indices, labels: Slot, sizes: Slot
) -> None:
    """See `interface.Source.sizes`."""
    recipe.setup += counting(recipe, starts, center_starts, labels, sizes)


def counting(
    recipe: Recipe, starts: Indices, center_starts: Indices, labels: Slot, sizes: Slot
) -> Steps:
    """The steps of `count`."""
    n_blocks, threads = occupancy.update_blocks(len(starts) - 1, recipe.device)
    spans = recipe.table(schedule.spans(starts, n_blocks, threads))
    n_words = min(schedule.longest(center_starts), plan.shared_words(recipe.device))
    arguments = spans, recipe.table(center_starts), labels, sizes
    launch = call(count_labels, len(spans), threads, *arguments, shared=4 * n_words)
    return Steps([Fill(sizes, 0), launch])


def adopt(recipe: Recipe, given: Slot, centers: Slot) -> Slot:
    """See `interface.Backend.adopt`."""
    largest = recipe.zeros(1, np.int64)
    blocks = min(plan.ceil_div(centers.size, 4 * THREADS), occupancy.filling_blocks(recipe.device))
    kernel = adopt_kernel(given.dtype.name)
    recipe.setup.append(call(kernel, blocks, THREADS, as_stored(given), centers, largest))
    return largest.view(np.float64)


def take(recipe: Recipe, points: Slot, wanted: Slot, taken: Slot) -> None:
    """See `interface.Source.take`."""
    blocks = plan.ceil_div(taken.size, THREADS)
    recipe.setup.append(
        call(take_rows, blocks, THREADS, as_stored(points), wanted, as_stored(taken))
    )


def transform(recipe: Recipe, metric: int, points: Slot, centers: Slot, distances: Slot) -> None:
    """See `interface.Backend.transform`."""
    blocks = plan.ceil_div(len(points), TILE) * plan.ceil_div(len(centers), TILE)
    kernel = transform_kernel(points.dtype.name, metric)
    recipe.setup.append(call(kernel, blocks, THREADS, as_stored(points), centers, distances))
