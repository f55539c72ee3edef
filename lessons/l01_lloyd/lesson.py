"""What lesson 1 grades."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flashkm_numba.interface import Array
from lessons.lab.spec import Lesson, Mistake, claim, require
from lessons.lab.tasks import expect_array
from reference import oracle

N_EXAMPLES = 60
# A scale and an offset: whole numbers, which tie; fractions; far from the origin; tiny; huge.
UNITS = ((1, 0), (0.1, 0), (1, 1e7), (1, 1e9), (1e-24, 0), (1e21, 0))


def for_all_problems(test: Callable[[Array, Array], None]) -> str:
    """Have Hypothesis look for points and centers on which `test` raises, and shrink them."""
    # Here, because every command imports every lesson and only this check needs Hypothesis.
    from hypothesis import HealthCheck, Phase, given, settings
    from hypothesis import strategies as st

    rows = st.lists(st.tuples(*[st.integers(-3, 3)] * 3), min_size=1, max_size=6)

    @settings(
        max_examples=N_EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(rows, rows, st.integers(1, 3))
    def search(point_rows: Any, center_rows: Any, n_features: int) -> None:
        for scale, offset in UNITS:
            for dtype in np.float64, np.float32:
                points, centers = (
                    (np.array(given_rows, float)[:, :n_features] * scale + offset).astype(dtype)
                    for given_rows in (point_rows, center_rows)
                )
                with np.errstate(all="ignore"):
                    test(points, centers)

    search()
    return f"Hypothesis found no counterexample in {N_EXAMPLES} problems, each in six units."


def _shown(points: Array, centers: Array) -> str:
    return f"\n  {points.dtype} points {points.tolist()}\n  centers {centers.tolist()}"


def _require_nearest(labels: Any, points: Array, centers: Array) -> None:
    expect_array("labels", labels, (len(points),), "iu")
    wanted = oracle.nearest(points, centers)
    require(
        np.array_equal(labels, wanted),
        f"The labels are {labels.tolist()}, but the oracle's are {wanted.tolist()}, for"
        + _shown(points, centers),
    )


@claim(
    "every label is the nearest center, and the lowest index among equals",
    hint="Convert to float64, then subtract, then square. `argmin` takes the first of equals.",
)
def labels_are_nearest(work: ModuleType) -> str:
    return for_all_problems(lambda *problem: _require_nearest(work.assign(*problem), *problem))


@claim(
    "where only rounding parts two centers, it parts them as the oracle's does",
    hint="`sum` adds long rows in an order of its own. Loop over the features instead.",
)
def features_are_added_in_order(work: ModuleType) -> str:
    rng, n_trials = np.random.default_rng(0), 40
    origin = np.zeros((1, 24))
    for _ in range(n_trials):
        center = rng.random(24)
        centers = np.array([center, center[::-1]])
        label, wanted = work.assign(origin, centers)[0], oracle.nearest(origin, centers)[0]
        distances = oracle.squared_distances(origin, centers)[0].tolist()
        require(
            label == wanted,
            f"Two centers hold the same 24 numbers in opposite orders. In feature order, their "
            f"distances from the origin are {distances}: the label is {wanted}, not {label}.",
        )
    return f"{n_trials} pairs of centers that differ in the last bits or not at all"


@claim(
    "every center moves to its cluster's mean, and that of an empty cluster stays",
    hint="Take the mean in float64, of a copy, and only for the clusters that have a point.",
)
def centers_are_means(work: ModuleType) -> str:
    def test(points: Array, centers: Array) -> None:
        labels, before = oracle.nearest(points, centers), centers.copy()
        means = oracle.means(points, labels, len(centers))
        wanted, got = (
            np.where(np.isnan(means), centers, means),
            work.update(points, labels, centers),
        )
        require(
            np.array_equal(centers, before), "`update` wrote into the centers that it was given."
        )
        expect_array("the new centers", got, centers.shape, "f")
        require(
            np.all(abs(got - wanted) <= 1e-14 * float(abs(points).max())),
            f"The new centers are {got.tolist()}, but should be {wanted.tolist()}, for labels "
            f"{labels.tolist()} and" + _shown(points, centers),
        )

    return for_all_problems(test)


@claim(
    "the labels belong to the returned centers, and inertia falls until nothing changes",
    hint="Each update leaves the labels out of date, so the last step must be an assign.",
)
def the_loop_descends(work: ModuleType) -> str:
    points = np.random.default_rng(3).standard_normal((60, 2))
    start, history = points[:5].copy(), [np.inf]
    for max_iter in 1, 2, 3, 100:
        result = work.lloyd(points, start, max_iter)
        require(isinstance(result, tuple), "`lloyd` should return the centers and the labels.")
        centers, labels = result
        n_stale = np.count_nonzero(labels != oracle.nearest(points, centers))
        require(
            n_stale == 0,
            f"With max_iter={max_iter}, {n_stale} labels are not the nearest returned center.",
        )
        wanted = oracle.lloyd(points, start, max_iter=max_iter)
        history.append(oracle.inertia(points, centers, labels))
        require(
            np.allclose(centers, wanted.centers) and history[-1] <= history[-2],
            f"With max_iter={max_iter} the inertia is {history[-1]:.6g}, but {wanted.n_iter} "
            f"updates give {wanted.inertia:.6g}.",
        )
    return "Inertia after 1, 2, 3 and all updates: " + ", ".join(f"{x:.2f}" for x in history[1:])


_LOOP = (
    "    for feature in range(points.shape[1]):\n"
    "        distances += (points[:, feature, None] - centers[:, feature]) ** 2\n"
)

LESSON = Lesson(
    __file__,
    title="Lloyd's algorithm, and what exact means",
    summary="K-means in NumPy; a definition that a test can hold; and Hypothesis to attack it.",
    claims=[labels_are_nearest, features_are_added_in_order, centers_are_means, the_loop_descends],
    hints=[
        "`points[:, feature, None]` is a column of N numbers and `centers[:, feature]` a row of K. "
        "Their difference broadcasts to N x K.",
        "Convert with `astype(np.float64)` before you subtract. It also makes a copy, which "
        "`update` needs.",
        "`points[labels == center]` is one cluster, and `np.unique(labels)` lists the clusters "
        "that are not empty.",
        "Assign once before the loop. Then each trip is an update followed by an assign, and the "
        "labels are fresh wherever you stop.",
    ],
    mistakes=[
        Mistake(
            "distances in the inputs' precision",
            {"    points, centers = points.astype(np.float64), centers.astype(np.float64)\n": ""},
            symptom="The labels are.*float32 points",
            hint="This fails on float32 input. Is everything float64 before the first subtraction?",
        ),
        Mistake(
            "the square multiplied out",
            {_LOOP: "    distances += (centers**2).sum(axis=1) - 2 * points @ centers.T\n"},
            symptom="The labels are.*float64 points",
        ),
        Mistake(
            "the last of equal centers wins",
            {"np.argmin(distances, axis=1)": "len(centers) - 1 - distances[:, ::-1].argmin(1)"},
            symptom="The labels are",
        ),
        Mistake(
            "NumPy's own order of addition",
            {_LOOP: "    distances += ((points[:, None] - centers) ** 2).sum(axis=2)\n"},
            symptom="opposite orders",
        ),
        Mistake(
            "the mean of an empty cluster",
            {
                "np.unique(labels)": "range(len(centers))",
                ".mean(axis=0, dtype=np.float64)": ".sum(0, float) / (labels == center).sum()",
            },
            symptom="new centers are.*nan",
            hint="A cluster with no points has no mean. Leave its center where it was.",
        ),
        Mistake(
            "the caller's centers are overwritten",
            {"moved = centers.astype(np.float64)": "moved = np.asarray(centers, np.float64)"},
            symptom="wrote into",
        ),
        Mistake(
            "the labels are one update old",
            {"    return centers, labels": "    return centers, previous"},
            symptom="not the nearest returned center",
        ),
    ],
)
