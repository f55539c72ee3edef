"""The contract on inputs that Hypothesis makes up."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from flashkm_numba import assign
from reference import contract, oracle

N_EXAMPLES = {"cpu": 150, "cuda": 40, "emulated": 8}
METRICS = st.sampled_from(["euclidean", "euclidean", "cosine", "dot"])


@st.composite
def problems(draw, target):
    """Points and centers with offsets, extreme scales, mixed units, duplicates and near-ties."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_points = draw(st.integers(1, target.size(600, 40)))
    n_clusters = draw(st.integers(1, min(n_points, target.size(140, 6))))
    # A real GPU compiles kernels for each width.
    n_features = draw(st.integers(1, 70) if target.name == "cpu" else st.sampled_from([3, 20]))
    points = rng.normal(size=(n_points, n_features))
    style = draw(
        st.sampled_from(["plain", "lattice", "duplicates", "midpoints", "units", "outlier"])
    )
    if style == "lattice":
        points = points.round()
    elif style == "duplicates":
        points = points[rng.integers(max(1, n_points // 8), size=n_points)]
    elif style == "midpoints":
        middles = points[rng.integers(n_clusters, size=(2, n_points))].mean(axis=0)
        points[n_clusters:] = (middles + 10.0 ** rng.integers(-16, -2) * points)[n_clusters:]
    elif style == "units":
        points *= 10.0 ** rng.integers(-6, 7, n_features)
    elif style == "outlier":
        points[rng.integers(n_points)] = -9.999e9
    points += draw(st.sampled_from([0, 0, 100, 1e6]))
    points *= draw(st.sampled_from([1, 1, 1e-24, 1e21]))
    points = points.astype(draw(st.sampled_from([np.float32, np.float64])))
    weights = draw(st.sampled_from([None, rng.integers(3, size=n_points), rng.random(n_points)]))
    if weights is not None:
        weights[0] = 1
    return points, points[:n_clusters].copy(), weights


def for_all(target, *strategies):
    """Run the decorated check now, on as many examples as this back end affords."""

    def run(check):
        cases = st.tuples(problems(target), *strategies)
        test = given(cases)(lambda case: check(*case[0], *case[1:]))
        settings(max_examples=N_EXAMPLES[target.name])(test)()

    return run


def test_assign_agrees_with_the_oracle(target):
    @for_all(target)
    def _(points, centers, weights):
        labels, distances = assign(points, centers, device=target.device)
        contract.check_labels(points, centers, labels)
        assert_array_equal(distances, oracle.distances(points, centers, labels))


def test_an_iteration_agrees_with_the_oracle(target):
    @for_all(target)
    def _(points, centers, weights):
        model = target.fit(points, weights=weights, init=centers, max_iter=1, tol=0)
        contract.check_update(points, centers, model.cluster_centers_, weights)


def test_later_iterations_agree_with_the_oracle_and_never_raise_the_inertia(target):
    @for_all(target, st.integers(1, target.size(6, 1)))
    def _(points, centers, weights, n_iter):
        before, after = (
            target.fit(points, weights=weights, init=centers, max_iter=max_iter, tol=0)
            for max_iter in (n_iter, n_iter + 1)
        )
        if after.n_iter_ > before.n_iter_:
            contract.check_update(points, before.cluster_centers_, after.cluster_centers_, weights)
        # Rounding a mean by d adds weight * d^2, and the float64 distances are rounded too.
        rounding = (2 * np.spacing(np.abs(points)).astype(np.float64)) ** 2
        assert after.inertia_ <= before.inertia_ * (1 + 1e-12) + 8 * rounding.sum()


def test_a_seed_gives_the_same_bits_again(target):
    @for_all(target, METRICS)
    def _(points, centers, weights, metric):
        options = {"metric": metric, "max_iter": target.size(20, 1)}
        fits = [target.fit(points, len(centers), weights, **options) for _ in range(2)]
        contract.check_same_bits(*fits)
