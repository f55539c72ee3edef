"""Ragged batches: how they are laid out, how to make one, and what a right answer is."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flashkm_numba.interface import Array
from lessons.lab.tasks import (
    ASSIGN,
    Case,
    Problem,
    Task,
    WrongAnswer,
    assign_problem,
    expect_array,
    make_centers,
    make_points,
)

MOST_PROBLEMS = 200


class Starts(NamedTuple):
    """On the host. Problem p has the points from points[p] up to points[p + 1]; so for centers."""

    points: NDArray[np.int64]
    centers: NDArray[np.int64]


class Batch(NamedTuple):
    """On the GPU: all problems end to end."""

    columns: Array  # the points, feature by feature: [n_features, all points]
    centers: Array  # [all centers, n_features]
    labels: Array
    point_starts: Array
    center_starts: Array


def batch_problem(
    n_points: ArrayLike, n_clusters: ArrayLike, n_features: int, data: str = "gaussian"
) -> Problem:
    """A batch with these numbers of points and centers in its problems."""
    starts = Starts(*(np.append(0, np.cumsum(sizes)) for sizes in (n_points, n_clusters)))
    whole = Case(int(starts.points[-1]), n_features, int(starts.centers[-1]), data)
    points, centers = make_points(whole), make_centers(whole)
    n_problems = len(starts.points) - 1

    def verify(labels: Any = None, *_: Any) -> None:
        expect_array("labels", labels, (len(points),), "iu")
        for problem in range(0, n_problems, -(-n_problems // MOST_PROBLEMS)):
            own_points, own_centers = (slice(*table[problem : problem + 2]) for table in starts)
            try:
                assign_problem(points[own_points], centers[own_centers]).verify(labels[own_points])
            except WrongAnswer as error:
                raise WrongAnswer(f"In problem {problem} of {n_problems}, {error}") from None

    return Problem((np.ascontiguousarray(points.T), centers, starts), verify)


def ragged_sizes(case: Case) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """N points in all, in problems up to 2,000 times apart, each with K / 32 to K centers."""
    rng, n_problems = np.random.default_rng(case.seed), min(MOST_PROBLEMS, -(-case.n_points // 16))
    shares = np.geomspace(1, 2000, n_problems)
    n_points = 1 + ((case.n_points - n_problems) * shares / shares.sum()).astype(np.int64)
    n_points[-1] += case.n_points - n_points.sum()
    n_clusters = np.ceil(case.n_clusters * np.geomspace(1, 1 / 32, n_problems)).astype(np.int64)
    return rng.permutation(n_points), rng.permutation(n_clusters)


RAGGED_ASSIGN = Task(
    ladder="ragged assign",
    exactness=ASSIGN.exactness,
    pose=lambda case: batch_problem(*ragged_sizes(case), case.n_features, case.data),
    cases=(Case(1, 1, 1), Case(40, 2, 7, "ties"), Case(700, 2, 6)),
    count_case=Case(640, 2, 16),
    bench_cases=(Case(5_000_000, 8, 256),),
    flops=lambda case: 2 * case.n_features * int(np.dot(*ragged_sizes(case))),
    traffic=lambda case: ASSIGN.traffic(case._replace(n_clusters=int(ragged_sizes(case)[1].sum()))),
)
