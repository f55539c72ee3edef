"""The one Lloyd loop, for any back end, source of rows and batch of problems."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import exact, rules
from flashkm_numba.grid import center_dtype, refuse
from flashkm_numba.interface import Array, Backend, Grid, Indices, Model, Source

MOST_PROBLEMS_WITH_HISTORY = 64

# Iterations that are queued behind a problem's last, or behind a starved one, are wasted.
_FIRST_BURST, _STARVED_BURST = 3, 4
_CALM = 1 / 500  # with fewer of the labels changing, a fit may stop soon


@dataclass
class Fit:
    """The outcome for a batch. Centers and labels stay where the source keeps them."""

    model: Model
    labels: Array
    inertia: NDArray[np.float64]
    n_iter: Indices
    converged: NDArray[np.bool_]
    history: list[list[list[float]]]  # if kept; [problem][iteration]: labels changed, shift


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
    n_problems = len(starts) - 1
    zeros: Callable[..., Array] = backend.zeros if grid else np.zeros  # for what only moves use
    grid = grid or Grid(np.zeros((n_problems, 2), np.int64), 0)
    keeps_history = n_problems <= MOST_PROBLEMS_WITH_HISTORY
    return Model(
        centers=centers,
        starts=starts,
        grid=grid,
        max_iter=min(int(max_iter), 2**63 - 1),
        metric=metric,
        sums=zeros((len(centers), grid.n_limbs, centers.shape[1] + 1), np.int64),
        thresholds=(
            zeros((n_problems,), np.float64) if thresholds is None else backend.upload(thresholds)
        ),
        progress=backend.zeros((n_problems, rules.PROGRESS_COLUMNS), np.int64),
        journal=zeros((n_problems, rules.JOURNAL_LENGTH if keeps_history else 1, 2), np.float64),
    )


def inertia(source: Source, model: Model, distances: Array | None = None) -> NDArray[np.float64]:
    """Each problem's weighted sum of distances to the labeled centers."""
    totals = exact.totals_to_floats(source.measure(model, distances))
    refuse(np.isinf(totals), "The sum of squared distances overflows float64. Rescale X.")
    return totals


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
    source.sweep(whole)
    backend.move(whole)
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
    keep_history: bool = True,
) -> Fit:
    """Iterate until every problem has stopped, then label the rows by the final centers.

    `watch(model, n_iter)` is called whenever the host has seen iterations finish.
    """
    backend = source.backend

    def iterate() -> None:
        source.sweep(model)
        backend.move(model)

    source.forget()
    step = source.replayable(iterate)
    history: list[list[list[float]]] = [[] for _ in model.starts[1:]] if keep_history else []
    longest_burst = min(source.burst(model), rules.JOURNAL_LENGTH)
    burst = longest_burst if backend.name == "cpu" else _FIRST_BURST  # the CPU wastes nothing
    n_steps = _next_burst(burst, longest_burst, model.max_iter)
    starved = False
    n_unread = 0  # the most entries that a journal can have gained since it was read
    while True:
        if starved:
            source.relocate(model)  # this finishes an iteration, and so counts as a step
        else:
            step()
        for _ in range(n_steps - 1):
            step()
        progress = backend.download(model.progress)
        state, n_iter = progress[:, rules.STATE], progress[:, rules.N_ITER].copy()
        n_in_state = np.bincount(state, minlength=rules.N_STATES).tolist()
        starved = n_in_state[rules.STARVED] > 0
        if watch and n_iter.any():
            watch(model, n_iter)
        n_unread += n_steps * keep_history
        if not (starved or n_in_state[rules.RUNNING]):
            break
        n_left = model.max_iter - int(n_iter[state < rules.FIRST_FINAL].min())
        is_calm = progress[:, rules.LAST_CHANGED].sum() < _CALM * source.starts[-1]
        burst = _STARVED_BURST if starved else (2 if is_calm else 8) * n_steps
        n_steps = _next_burst(burst, longest_burst, n_left)
        if n_unread + n_steps > rules.JOURNAL_LENGTH:
            _extend_history(history, backend, model, n_iter)
            n_unread = 0
    if n_in_state[rules.STILL] < len(state):
        source.label(model)
    converged, inertias = state != rules.EXHAUSTED, inertia(source, model)
    if keep_history:
        _extend_history(history, backend, model, n_iter)
    return Fit(model, source.labels, inertias, n_iter, converged, history)


def _next_burst(wanted: int, longest: int, n_left: int) -> int:
    """A few iterations at the end are not worth another wait."""
    return min(n_left if n_left <= wanted + 2 else wanted, longest)


def _extend_history(
    history: list[list[list[float]]], backend: Backend, model: Model, n_iter: Indices
) -> None:
    if len(history) <= MOST_PROBLEMS_WITH_HISTORY:
        rings = backend.download(model.journal)
        for entries, ring, count in zip(history, rings, n_iter.tolist(), strict=True):
            entries += ring.take(np.arange(len(entries), count), axis=0, mode="wrap").tolist()
