"""The one Lloyd loop, for any back end, source of rows and batch of problems."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import exact, rules
from flashkm_numba.grid import center_dtype, refuse
from flashkm_numba.interface import Array, Backend, Grid, Indices, Model, Source

MOST_PROBLEMS_WITH_HISTORY = 64

_ENTRY_BYTES = rules.HISTORY.itemsize
_STARVED_BURST = 4  # iterations that are queued behind a starved one are wasted
_CALM = 1 / 500  # with fewer of the labels changing, a fit may stop soon


@dataclass
class Fit:
    """The outcome for a batch. Centers, labels and sizes stay where the source keeps them."""

    model: Model
    labels: Array
    inertia: NDArray[np.float64]
    n_iter: Indices
    states: list[int]  # final ones; `rules` lists them
    # Only a detailed fit has these two.
    sizes: Array | None
    history: list[NDArray[Any]]  # for each problem, a `rules.HISTORY` entry an iteration


def new_model(
    backend: Backend,
    centers: Array,
    starts: Indices,
    metric: int,
    grid: Grid | None = None,
    max_iter: int = 1,
    thresholds: NDArray[np.float64] | None = None,
) -> Model:
    """A model around `centers`, which it will overwrite. Without a grid it can only label."""
    n_problems, max_iter = len(starts) - 1, min(int(max_iter), 2**63 - 1)
    n_entries = rules.JOURNAL_LENGTH if n_problems <= MOST_PROBLEMS_WITH_HISTORY else 1
    progress = np.zeros((n_problems, rules.JOURNAL + 2 * n_entries), np.int64)
    if grid is None:
        no_grid = Grid(progress[:, rules.LOWS : rules.JOURNAL], 0)
        no_sums = np.empty((len(centers), 0, centers.shape[1] + 1), np.int64)
        return Model(centers, starts, no_grid, max_iter, metric, no_sums, progress)
    progress[:, rules.MAX_ITER] = max_iter
    progress[:, rules.LOWS : rules.JOURNAL] = grid.lows
    if thresholds is not None:
        progress[:, rules.THRESHOLD] = thresholds.view(np.int64)
    sums = backend.zeros((len(centers), grid.n_limbs, centers.shape[1] + 1), np.int64)
    return Model(centers, starts, grid, max_iter, metric, sums, backend.upload(progress))


def inertia(source: Source, model: Model) -> NDArray[np.float64]:
    """Each problem's weighted sum of distances to the labeled centers."""
    sums = exact.totals_to_floats(source.measure(model))
    if math.inf in sums:
        refuse(np.isinf(sums), "The sum of squared distances overflows float64. Rescale X.")
    return np.array(sums)


def stop_thresholds(
    source: Source, grid: Grid, metric: int, tol: float
) -> NDArray[np.float64] | None:
    """`tol` times the mean weighted variance of the features; centers of unit length have 1 / D."""
    if tol == 0:
        return None
    backend, n_problems = source.backend, len(source.starts) - 1
    if metric != rules.EUCLIDEAN:
        return np.full(n_problems, tol / source.n_features)
    # The variance is the inertia of a single cluster, so it is as repeatable as a fit.
    origins = backend.zeros((n_problems, source.n_features), center_dtype(source.dtype))
    whole = new_model(backend, origins, np.arange(n_problems + 1), metric, grid)
    source.forget()
    source.stepper(whole)()
    spread = inertia(source, whole)
    weights = np.diff(source.starts).astype(np.float64)
    if source.weighted:
        limbs = backend.download(whole.sums[:, :, -1]).tolist()
        lows = grid.lows[:, 1].tolist()
        weights = np.array(
            [exact.to_float_pair(*pair)[0] for pair in zip(limbs, lows, strict=True)]
        )
    return np.asarray(tol * (spread / weights / source.n_features))


def run(
    source: Source,
    model: Model,
    watch: Callable[[Model, Indices], None] | None = None,
    detailed: bool = True,
) -> Fit:
    """Iterate until every problem has stopped, then label the rows by the final centers.

    `watch(model, n_iter)` is called whenever the host has seen iterations finish.
    """
    source.forget()
    step = source.stepper(model)
    burst, longest_burst = source.bursts(model)
    n_steps = _next_burst(burst, longest_burst, model.max_iter)
    n_problems = len(model.starts) - 1
    has_history = detailed and n_problems <= MOST_PROBLEMS_WITH_HISTORY
    history = [bytearray() for _ in range(n_problems if has_history else 0)]
    starved = False
    while True:
        if starved:
            source.relocate(model)  # this finishes an iteration, and so counts as a step
        else:
            step()
        for _ in range(n_steps - 1):
            step()
        progress = source.backend.download(model.progress)
        states, n_iter = progress[:, rules.STATE].tolist(), progress[:, rules.N_ITER].copy()
        starved = rules.STARVED in states
        _extend_history(history, progress, n_iter)
        if watch and any(n_iter.tolist()):
            watch(model, n_iter)
        if not (starved or rules.RUNNING in states):
            break
        n_left = model.max_iter - int(n_iter[progress[:, rules.STATE] < rules.FIRST_FINAL].min())
        is_calm = progress[:, rules.LAST_CHANGED].sum() < _CALM * source.starts[-1]
        burst = _STARVED_BURST if starved else (2 if is_calm else 8) * n_steps
        n_steps = _next_burst(burst, longest_burst, n_left)
    if states.count(rules.STILL) < n_problems:
        source.label(model)
    sizes = source.sizes(model) if detailed else None
    entries = [np.frombuffer(each, rules.HISTORY) for each in history]
    return Fit(model, source.labels, inertia(source, model), n_iter, states, sizes, entries)


def _next_burst(wanted: int, longest: int, n_left: int) -> int:
    """A few iterations at the end are not worth another wait."""
    return min(n_left if n_left <= wanted + 2 else wanted, longest, rules.JOURNAL_LENGTH)


def _extend_history(history: list[bytearray], progress: Indices, n_iter: Indices) -> None:
    """A burst adds at most a whole ring of entries to a journal."""
    for problem, entries in enumerate(history):
        ring = progress[problem, rules.JOURNAL :].tobytes()
        first, n_new = len(entries) % len(ring), int(n_iter[problem]) * _ENTRY_BYTES - len(entries)
        entries += (ring + ring)[first : first + n_new]
