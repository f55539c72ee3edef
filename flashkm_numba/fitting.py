"""From checked arguments to a finished fit: open the rows, seed, iterate, and restart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from flashkm_numba import arrays, lloyd, rules, seeding, sources
from flashkm_numba.given import given_centers
from flashkm_numba.grid import center_dtype, choose_grid, refuse_underflow
from flashkm_numba.interface import Array, Backend, Grid, Indices, Source
from flashkm_numba.progress import watching
from flashkm_numba.validate import Rows

_USUAL_ITERATIONS = 30  # a guess, for choosing the device

# Restarts share one batch while their copies of the rows hold at most this many values. Beyond
# that, one run keeps the device busy by itself.
_MOST_TILED_VALUES = {"cpu": 2**19, "cuda": 2**24}


@dataclass
class Settings:
    """How to fit a batch."""

    starts: Indices  # of each problem's centers
    init: str | Callable[[np.random.RandomState], Array] | Array
    max_iter: int
    tol: float
    metric: int
    random_state: Any
    memory_limit: int | None = None
    n_runs: int = 1
    verbose: bool = False

    @property
    def n_passes(self) -> int:
        """About how many times the whole job compares every point with every center."""
        return min(self.max_iter + 1, _USUAL_ITERATIONS) * self.n_runs


class Run(NamedTuple):
    """The outcome of one start on one problem."""

    centers: Array
    labels: Array
    sizes: Indices
    inertia: float
    n_iter: int
    converged: bool
    history: list[list[float]]


class _Fitter:
    """What all runs on one source share."""

    def __init__(self, rows: Rows, source: Source, settings: Settings, grid: Grid) -> None:
        self.rows, self.source, self.settings, self.grid = rows, source, settings, grid
        self.thresholds = lloyd.stop_thresholds(source, self.grid, settings.metric, settings.tol)

    def run(self, centers: Array, title: str = "k-means", keep_history: bool = True) -> lloyd.Fit:
        source, settings = self.source, self.settings
        source.forget()  # or the last run's model would last beside the new one
        model = lloyd.new_model(
            source.backend,
            centers,
            settings.starts,
            settings.metric,
            self.grid,
            settings.max_iter,
            self.thresholds,
        )
        with watching(source, title if settings.verbose else None, model.max_iter) as watch:
            fit = lloyd.run(source, model, watch, keep_history)
        if settings.metric == rules.EUCLIDEAN and not fit.inertia.all():
            refuse_underflow(source, model, fit.inertia)
        fit.inertia = self.rows.in_callers_weights(fit.inertia)
        return fit

    def split(self, fit: lloyd.Fit) -> Iterator[Run]:
        """Each problem of the fit that has just run."""
        sizes, starts, row_starts = self.source.sizes(fit.model), fit.model.starts, self.rows.starts
        for p, history in enumerate(fit.history):
            own = slice(starts[p], starts[p + 1])
            yield Run(
                fit.model.centers[own],
                fit.labels[row_starts[p] : row_starts[p + 1]],
                sizes[own],
                float(fit.inertia[p]),
                int(fit.n_iter[p]),
                bool(fit.converged[p]),
                history,
            )


@contextmanager
def _open_fitter(rows: Rows, backend: Backend, settings: Settings) -> Iterator[_Fitter]:
    """Open and survey the rows; again, if values of a very wide range need room for larger sums."""
    starts, limit = settings.starts, settings.memory_limit
    if backend.name == "cpu" and limit is None:
        from flashkm_numba.cpu.reorder import by_rows

        rows = rows._replace(points=by_rows(rows.points))
    with sources.open_source(rows, backend, starts, limit) as source:
        grid = choose_grid(source, settings.metric)
        if sources.has_room(rows, source, int(starts[-1]), limit, grid.n_limbs):
            yield _Fitter(rows, source, settings, grid)
            return
    del source  # and with it any copy of the rows
    with sources.open_source(rows, backend, starts, limit, grid.n_limbs) as source:
        yield _Fitter(rows, source, settings, grid)


def _starting_points(rows: Rows, source: Source, settings: Settings) -> Iterator[Array]:
    """Fresh initial centers for run after run, all from one stream of random numbers."""
    init, starts, metric = settings.init, settings.starts, settings.metric
    dtype, angular = center_dtype(source.dtype), metric != rules.EUCLIDEAN
    if not (isinstance(init, str) or callable(init)):
        yield given_centers(init, starts, dtype, source.backend, "init", angular)
        return
    rng = check_random_state(settings.random_state)
    for _ in range(settings.n_runs):
        if isinstance(init, str):
            yield seeding.seeds(init, rows, source, starts, metric, rng, settings.memory_limit)
        else:
            yield given_centers(init(rng), starts, dtype, source.backend, "init", angular)


def fit_batch(rows: Rows, backend: Backend, settings: Settings) -> lloyd.Fit:
    """One run of every problem."""
    with _open_fitter(rows, backend, settings) as fitter:
        centers = next(_starting_points(rows, fitter.source, settings))
        return fitter.run(centers, keep_history=False)


def fit_best(rows: Rows, backend: Backend, settings: Settings) -> Run:
    """The best of `settings.n_runs` runs on one problem, by scikit-learn's rule."""
    with _open_fitter(rows, backend, settings) as fitter:
        runs = _together(fitter) if _worth_tiling(rows, backend, settings) else _in_turn(fitter)
        best = next(runs)
        for run in runs:
            if run.inertia < best.inertia and not _same_partition(run, best):
                best = run
            del run  # or its labels would last through the next run
        return best


def _in_turn(fitter: _Fitter) -> Iterator[Run]:
    n_runs = fitter.settings.n_runs
    for i, centers in enumerate(_starting_points(fitter.rows, fitter.source, fitter.settings), 1):
        yield from fitter.split(fitter.run(centers, f"k-means {i}/{n_runs}"))


def _worth_tiling(rows: Rows, backend: Backend, settings: Settings) -> bool:
    n_points, n_features = rows.points.shape
    return (
        1 < settings.n_runs <= lloyd.MOST_PROBLEMS_WITH_HISTORY
        and n_points <= seeding.SAMPLE_SIZE  # no sample is drawn between two runs' seeds
        and n_points * n_features * settings.n_runs <= _MOST_TILED_VALUES[backend.name]
        and (isinstance(rows.points, np.ndarray) or arrays.kind_of(rows.points).library == "cupy")
        and settings.memory_limit is None
        and not settings.verbose
    )


def _together(single: _Fitter) -> Iterator[Run]:
    """All runs as one batch of copies of the problem. They end as they would in turn."""
    rows, settings, backend = single.rows, single.settings, single.source.backend
    steps = np.arange(settings.n_runs + 1)
    copies = rows._replace(
        points=np.tile(sources.on_device(rows.points, backend), (settings.n_runs, 1)),
        starts=steps * rows.starts[1],
        weights=None if rows.weights is None else np.tile(rows.weights, settings.n_runs),
    )
    batch = replace(settings, starts=steps * settings.starts[1], n_runs=1)
    with _open_fitter(copies, backend, batch) as fitter:
        if settings.init == "k-means++":  # its batch draws in the order of its runs
            centers = next(_starting_points(copies, fitter.source, batch))
        else:
            centers = np.concatenate(list(_starting_points(rows, single.source, settings)))
        for run in fitter.split(fitter.run(centers)):
            yield run._replace(centers=run.centers.copy(), labels=run.labels.copy())


def _same_partition(run: Run, other: Run) -> bool:
    """Whether the labels are the other's under new names, so that only rounding differs."""
    ours, theirs = (np.sort(each.sizes[each.sizes > 0]) for each in (run, other))
    if len(ours) == len(theirs) and (ours != theirs).any():
        return False  # which spares fetching the labels from a GPU or a cluster
    return sources.is_renaming(run.labels, other.labels, len(run.sizes))
