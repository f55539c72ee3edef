"""The jobs that stages do: their inputs, and what counts as a right answer.

Every assign stage is `assign(gpu, points, centers) -> labels`, and every update stage is
`update(gpu, points, labels, n_clusters) -> (sums, counts)`, on float32 and int32 device arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from reference import oracle

ROUNDOFF = 2.0**-24  # the largest relative error of one float32 operation
MAX_VERIFIED_ROWS = 512


class WrongAnswer(Exception):
    """A stage's output is not what the oracle says."""


class Case(NamedTuple):
    """A problem's size, and the kind of its data."""

    n_points: int
    n_features: int
    n_clusters: int
    data: str = "gaussian"
    seed: int = 0

    def __str__(self) -> str:
        return f"N={self.n_points:,} D={self.n_features:,} K={self.n_clusters:,} ({self.data})"


class Problem(NamedTuple):
    """A stage's arguments after `gpu`, and a test of its outputs that raises `WrongAnswer`."""

    inputs: tuple[Any, ...]
    verify: Callable[..., None]


@dataclass(frozen=True)
class Task:
    """One job. Stages whose tasks share a `ladder` are timed against each other."""

    ladder: str
    exactness: str
    pose: Callable[[Case], Problem]
    cases: tuple[Case, ...]  # for the grader, smallest first
    count_case: Case  # for the emulator's counts in the bench
    bench_cases: tuple[Case, ...]
    flops: Callable[[Case], int]  # the useful work, however a stage goes about it
    traffic: Callable[[Case], int]  # the bytes that any stage must move


@lru_cache(maxsize=2)
def _rows(n_rows: int, n_features: int, data: str, seed: int) -> NDArray[np.float32]:
    rng, shape = np.random.default_rng(seed), (n_rows, n_features)
    if data == "ties":
        return rng.integers(-1, 2, shape).astype(np.float32)
    if data not in ("gaussian", "skewed", "far"):
        raise ValueError(f"Unknown kind of data: {data!r}.")
    rows = rng.standard_normal(shape, np.float32)
    # Off the origin, so that a cluster's sum is large beside its rounding error.
    rows += 1000 if data == "far" else 1
    return rows


def make_points(case: Case) -> NDArray[np.float32]:
    """Points around 1 ("gaussian", "skewed"), around 1000 ("far"), or of -1, 0, 1 ("ties")."""
    data = "gaussian" if case.data == "skewed" else case.data
    return _rows(case.n_points, case.n_features, data, 2 * case.seed)


def make_centers(case: Case) -> NDArray[np.float32]:
    """Centers that are spread as the points are."""
    return _rows(case.n_clusters, case.n_features, case.data, 2 * case.seed + 1)


def make_labels(case: Case) -> NDArray[np.int32]:
    """Random labels: equally likely, or for "skewed" data as 1 / rank**2 (61% or more are 0)."""
    odds = np.arange(1.0, case.n_clusters + 1) ** (-2 if case.data == "skewed" else 0)
    rng = np.random.default_rng(case.seed)
    return rng.choice(case.n_clusters, case.n_points, p=odds / odds.sum()).astype(np.int32)


def expect_array(name: str, array: Any, shape: tuple[int, ...], kinds: str) -> None:
    """Raise `WrongAnswer` unless `array` has this shape and a dtype of one of these kinds."""
    if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype.kind not in kinds:
        got = f"{array.dtype} of shape {array.shape}" if isinstance(array, np.ndarray) else array
        wanted = "floats" if kinds == "f" else "integers"
        raise WrongAnswer(f"{name} should be {wanted} of shape {shape}, not {got}.")


def assign_problem(points: NDArray[Any], centers: NDArray[Any], exact: bool = False) -> Problem:
    """Labels must be the oracle's; unless `exact`, or those of a float32 near-tie."""
    n_points, n_features = points.shape
    rows = np.unique(np.linspace(0, n_points - 1, min(n_points, MAX_VERIFIED_ROWS)).astype(int))
    table = cache(lambda: oracle.squared_distances(points[rows], centers))
    # float32 adds up the squares of small integers without error, so ties must go as they should.
    exact = exact or all(np.isin(a, (-1, 0, 1)).all() for a in (centers, points[rows]))
    slack = 2 * (n_features + 3) * ROUNDOFF

    def verify(labels: Any = None, *_: Any) -> None:
        expect_array("labels", labels, (n_points,), "iu")
        for row in np.flatnonzero((labels < 0) | (labels >= len(centers)))[:1]:
            raise WrongAnswer(f"labels[{row}] is {labels[row]}, which is no center's index.")
        distances, got = table(), labels[rows]
        best, chosen = distances.argmin(axis=1), distances[np.arange(len(rows)), got]
        wrong = got != best if exact else chosen > distances.min(axis=1) * (1 + slack)
        for i in np.flatnonzero(wrong)[:1]:
            tie = chosen[i] == distances[i, best[i]]
            raise WrongAnswer(
                f"labels[{rows[i]}] is {got[i]}, at squared distance {chosen[i]:.9g}, but center "
                f"{best[i]} is at {distances[i, best[i]]:.9g}"
                + (": a tie goes to the lower index." if tie else ".")
            )

    return Problem((points, centers), verify)


def update_problem(points: NDArray[Any], labels: NDArray[Any], n_clusters: int) -> Problem:
    """Counts must be exact, and sums right to the rounding of float32 additions in any order."""

    @cache
    def expected() -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        n_points = len(points)
        members = csr_array((np.ones(n_points), (labels, range(n_points))), (n_clusters, n_points))
        counts, wide = np.bincount(labels, minlength=n_clusters), points.astype(np.float64)
        sums = members @ wide
        # n roundings at worst; in a large cluster that would excuse real errors, and they cancel.
        roundings = np.minimum(counts, 32 * np.sqrt(counts))[:, None] + 1
        return sums, counts, roundings * ROUNDOFF * (members @ np.abs(wide, out=wide))

    def verify(sums: Any = None, counts: Any = None, *_: Any) -> None:
        true_sums, true_counts, slack = expected()
        expect_array("sums", sums, true_sums.shape, "f")
        expect_array("counts", counts, true_counts.shape, "iu")
        for k in np.flatnonzero(counts != true_counts)[:1]:
            raise WrongAnswer(f"counts[{k}] is {counts[k]}, but should be {true_counts[k]}.")
        for k, d in np.argwhere(~(abs(sums - true_sums) <= slack))[:1]:
            raise WrongAnswer(
                f"sums[{k}, {d}] is {sums[k, d]:.7g}, but should be {true_sums[k, d]:.7g}."
            )

    return Problem((points, labels, n_clusters), verify)


def _pose_assign(case: Case, exact: bool = False) -> Problem:
    return assign_problem(make_points(case), make_centers(case), exact)


def _pose_update(case: Case) -> Problem:
    return update_problem(make_points(case), make_labels(case), case.n_clusters)


# Each size in turn passes a likely tile size, while the others keep the case cheap.
ASSIGN = Task(
    ladder="assign",
    exactness="the nearest center up to float32 rounding",
    pose=_pose_assign,
    cases=(
        Case(1, 1, 1),
        Case(19, 2, 11, "ties"),
        Case(261, 3, 3),
        Case(9, 37, 5, "far"),
        Case(35, 3, 70),
    ),
    count_case=Case(64, 32, 32),
    bench_cases=(Case(262_144, 128, 1024),),
    flops=lambda case: 2 * case.n_points * case.n_clusters * case.n_features,
    traffic=lambda case: 4 * ((case.n_points + case.n_clusters) * case.n_features + case.n_points),
)
EXACT_ASSIGN = replace(
    ASSIGN, exactness="exactly the oracle's labels", pose=partial(_pose_assign, exact=True)
)
UPDATE = Task(
    ladder="update",
    exactness="exact counts, and sums up to float32 rounding",
    pose=_pose_update,
    cases=(
        Case(1, 1, 1),
        Case(19, 2, 3, "ties"),
        Case(530, 3, 5, "skewed"),
        Case(21, 37, 4, "far"),
        Case(45, 2, 70),
    ),
    count_case=Case(512, 32, 8, "skewed"),
    bench_cases=(Case(1_048_576, 128, 1024), Case(1_048_576, 128, 8, "skewed")),
    flops=lambda case: case.n_points * case.n_features,
    traffic=ASSIGN.traffic,
)
