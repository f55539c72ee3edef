"""What a Dask worker does with one block of rows.

A task depends on its arguments alone and changes none of them, so Dask may run it anywhere, and
again if its result is lost. Nothing here imports Dask.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flashkm_numba import arrays, devices, lloyd, rules, validate
from flashkm_numba.interface import Array, Grid, Indices, Model, Source, Strays
from flashkm_numba.sources import local
from flashkm_numba.validate import Rows
from flashkm_numba.weights import Weights

# What to find out about a block: something for each row, which stays on the worker, and something
# small for the client. Either may be None. It is given the model, or the rows if there is none.
Question = Callable[[Source, Any], tuple[Array | None, Any]]


@dataclass(frozen=True)
class Job:
    """What all blocks of a pass share."""

    question: Question
    device: str
    memory_limit: int | None
    dtype: np.dtype[Any]
    weight_exponent: int
    center_starts: Indices
    centers: Array | None = None
    metric: int = rules.EUCLIDEAN
    grid: Grid | None = None


def run(job: Job, block: Array, weights: Array | None, labels: Array | None) -> tuple[Any, Any]:
    """Answer the job's question. What there is for each row comes in the block's kind of array."""
    if block.dtype != job.dtype:  # the grid of the sums was chosen for the declared one
        raise ValueError(f"X is declared as {job.dtype}, but has a block of {block.dtype}.")
    with devices.following(block, job.device) as kind:
        n_points = block.shape[0]
        if weights is not None:
            stored = np.broadcast_to(arrays.to_host(weights), n_points)
            weights = Weights(stored, job.weight_exponent)
        rows = Rows(validate.matrix(block, kind), np.array([0, n_points]), weights)
        n_limbs = job.grid.n_limbs if job.grid else 0
        with (
            devices.backend_for(job.device, kind, rows.points, 0) as backend,
            local.open_local(rows, backend, job.center_starts, job.memory_limit, n_limbs) as source,
        ):
            model: Model | Rows = rows
            if job.centers is not None:
                centers = backend.upload(job.centers)
                model = lloyd.new_model(backend, centers, job.center_starts, job.metric, job.grid)
            if labels is not None:
                local.give_labels(source, arrays.unwrap(labels, kind))
            per_row, answer = job.question(source, model)
            return None if per_row is None else arrays.wrap(per_row, kind), answer


def survey(source: Source, _: Rows) -> tuple[None, Array]:
    return None, source.survey()


def sweep(source: Source, model: Model) -> tuple[Array, Indices]:
    """The new labels, and a vector: the change in the sums, then the number of changed labels."""
    source.sweep(model)
    sums, progress = map(source.backend.download, (model.sums, model.progress))
    return source.labels, np.append(sums, progress[0, rules.N_CHANGED])


def label(source: Source, model: Model) -> tuple[Array, None]:
    source.label(model)
    return source.labels, None


def measure(source: Source, model: Model) -> tuple[None, Indices]:
    return None, source.measure(model)


def distances(source: Source, model: Model) -> tuple[Array, None]:
    return local.distances(source, model), None


def strays(source: Source, model: Model, count: int) -> tuple[None, Strays]:
    return None, source.strays(model, {0: count})[0]


def plus_plus(
    source: Source, rows: Rows, draws: Array, starts: Indices, angular: bool, limit: int | None
) -> tuple[None, Indices]:
    return None, local.plus_plus(source, rows, None, rows.starts, draws, starts, angular, limit)


def sizes(labels: Array, n_clusters: int) -> Indices:
    """How many of these labels name each center. NumPy hands CuPy's arrays on to CuPy."""
    return np.asarray(arrays.to_host(np.bincount(labels, minlength=n_clusters)), np.int64)
