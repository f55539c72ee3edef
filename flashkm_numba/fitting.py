"""From checked arguments to a finished fit: open the rows, seed, iterate, and restart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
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
    sizes: Array
    inertia: float
    n_iter: int
    state: int  # a final one; `rules` lists them
    history: NDArray[Any]


class _Fitter:
    """What all runs on one source share."""

    def __init__(self, rows: Rows, source: Source, settings: Settings, grid: Grid) -> None:
        self.rows, self.source, self.settings, self.grid = rows, source, settings, grid
        self.thresholds = lloyd.stop_thresholds(source, self.grid, settings.metric, settings.tol)

    def run(self, centers: Array, title: str = "k-means", detailed: bool = True) -> lloyd.Fit:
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
            fit = lloyd.run(source, model, watch, detailed)
        if settings.metric == rules.EUCLIDEAN and 0 in fit.inertia.tolist():
            refuse_underflow(source, model, fit.inertia)
        fit.inertia = self.rows.in_callers_weights(fit.inertia)
        return fit


def _split(fit: lloyd.Fit, row_starts: Indices) -> Iterator[Run]:
    """Each problem of a detailed fit, in arrays that are its own."""
    numbers = fit.inertia.tolist(), fit.n_iter.tolist(), fit.states, fit.history
    return map(
        Run,
        _parts(fit.model.centers, fit.model.starts),
        _parts(fit.labels, row_starts),
        _parts(fit.sizes, fit.model.starts),
        *numbers,
    )


def _parts(array: Array, starts: Indices) -> Iterator[Array]:
    if len(starts) == 2:
        yield array
    else:
        yield from (array[start:stop].copy() for start, stop in pairwise(starts.tolist()))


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
        return fitter.run(centers, detailed=False)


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
        yield from _split(fitter.run(centers, f"k-means {i}/{n_runs}"), fitter.rows.starts)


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
        yield from _split(fitter.run(centers), copies.starts)


def _same_partition(run: Run, other: Run) -> bool:
    """Whether the labels are the other's under new names, so that only rounding differs."""
    both = arrays.to_host(run.sizes), arrays.to_host(other.sizes)
    ours, theirs = (np.sort(sizes[sizes > 0]) for sizes in both)
    if len(ours) == len(theirs) and (ours != theirs).any():
        return False  # which spares fetching the labels from a GPU or a cluster
    return sources.is_renaming(run.labels, other.labels, len(run.sizes))
