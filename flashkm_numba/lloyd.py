"""The one Lloyd loop, for any back end, source of rows and batch of problems."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import exact, rules
from flashkm_numba.grid import center_dtype, refuse
from flashkm_numba.interface import Array, Backend, Grid, Indices, Model, Source

MOST_PROBLEMS_WITH_HISTORY = 64

_STARVED_BURST = 4  # iterations that are queued behind a starved one are wasted
_CALM = 1 / 500  # with fewer of the labels changing, a fit may stop soon


@dataclass
class Fit:
    """The outcome for a batch. Centers, labels and sizes stay where the source keeps them."""

    model: Model
    labels: Array
    inertia: NDArray[np.float64]
    n_iter: Indices
    converged: NDArray[np.bool_]
    # Only a detailed fit has these two.
    sizes: Array | None
    history: list[list[list[float]]]  # [problem][iteration]: labels changed, shift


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


def inertia(source: Source, model: Model) -> NDArray[np.float64]:
    """Each problem's weighted sum of distances to the labeled centers."""
    return _rounded(source.backend.download(source.measure(model)))


def _rounded(totals: Indices) -> NDArray[np.float64]:
    sums = exact.totals_to_floats(totals)
    refuse(np.isinf(sums), "The sum of squared distances overflows float64. Rescale X.")
    return sums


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
    detailed: bool = True,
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
    history: list[list[list[float]]] = [[] for _ in range(len(model.starts) - 1) if detailed]
    burst, longest_burst = source.bursts(model)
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
        n_unread += n_steps * detailed
        if not (starved or n_in_state[rules.RUNNING]):
            break
        n_left = model.max_iter - int(n_iter[state < rules.FIRST_FINAL].min())
        is_calm = progress[:, rules.LAST_CHANGED].sum() < _CALM * source.starts[-1]
        burst = _STARVED_BURST if starved else (2 if is_calm else 8) * n_steps
        n_steps = _next_burst(burst, longest_burst, n_left)
        if n_unread + n_steps > rules.JOURNAL_LENGTH:
            _extend_history(history, backend.download(model.journal), n_iter)
            n_unread = 0
    # The last passes are all queued before any is waited for, and the host works meanwhile.
    journal = backend.download(model.journal) if detailed else ()
    if n_in_state[rules.STILL] < len(state):
        source.label(model)
    totals = source.measure(model)
    sizes = source.sizes(model) if detailed else None
    _extend_history(history, journal, n_iter)
    converged, inertias = state != rules.EXHAUSTED, _rounded(backend.download(totals))
    return Fit(model, source.labels, inertias, n_iter, converged, sizes, history)


def _next_burst(wanted: int, longest: int, n_left: int) -> int:
    """A few iterations at the end are not worth another wait."""
    return min(n_left if n_left <= wanted + 2 else wanted, longest, rules.JOURNAL_LENGTH)


def _extend_history(history: list[list[list[float]]], journal: Any, n_iter: Indices) -> None:
    if 0 < len(history) <= MOST_PROBLEMS_WITH_HISTORY:
        for entries, ring, count in zip(history, journal, n_iter.tolist(), strict=True):
            entries += ring.take(np.arange(len(entries), count), axis=0, mode="wrap").tolist()
