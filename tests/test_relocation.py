"""Empty clusters: who takes which row, on every back end, and in how much memory."""

import re

import numpy as np
import pytest

from flashkm_numba import batched_kmeans, lloyd, rules
from flashkm_numba.cpu.backend import CpuBackend
from flashkm_numba.grid import choose_grid
from reference import contract, datasets, oracle
from tests.memory import peak_bytes
from tests.test_streaming import check_same_fit, fit, streamed


def tied_rows(n_points, seed=0):
    """Whole numbers, so that many rows are equally far, and weights of which some are zero."""
    rng = np.random.default_rng(seed)
    return (3 * rng.standard_normal((n_points, 2))).round(), rng.integers(0, 3, n_points)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_many_empty_clusters_take_tied_rows_in_order(target, metric):
    points, weights = tied_rows(target.size(50_000, 150))
    init = np.ones((target.size(1500, 4), 2))
    model = target.fit(points, weights=weights, init=init, max_iter=1, metric=metric)
    check_same_fit(model, fit(points, weights, **model.get_params() | {"device": "cpu"}))
    if metric == "euclidean":
        expected = oracle.lloyd(points, init, weights, max_iter=1).centers
        np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-14)


def test_the_farthest_rows_may_all_be_neighbors(target):
    points = np.sort(datasets.gaussian(target.size(300_000, 100), 1, np.float64), axis=0)
    init = np.full((target.size(700, 5), 1), -10.0)
    model = target.fit(points, init=init, max_iter=1)
    np.testing.assert_array_equal(model.cluster_centers_[1:], points[: -len(init) : -1])


def test_more_empty_clusters_than_rows_with_weight(target):
    points, weights = np.arange(40.0)[:, None], np.isin(np.arange(40), (3, 37))
    model = target.fit(points, weights=weights, init=np.zeros((5, 1)), max_iter=1)
    assert model.cluster_centers_.ravel().tolist() == [0, 37, 3, 0, 0]


@pytest.mark.parametrize("chunk_rows", [None, 1700])
def test_problems_starve_in_different_iterations(real_target, chunk_rows):
    batch = [datasets.blobs(n, 40, 30) for n in (900, 3000, 60, 2000, 1000)]
    batch[2][:] = batch[2][0]
    inits = [points[:30] for points in batch]
    inits[3] = inits[3][[0] * 30]
    with streamed(chunk_rows):
        result = batched_kmeans(batch, 30, init=inits, tol=0, device=real_target.device)
    for p, (points, init) in enumerate(zip(batch, inits, strict=True)):
        expected = oracle.lloyd(points, init)
        assert result.n_iter[p] == expected.n_iter
        np.testing.assert_array_equal(result.labels[p], expected.labels)


def test_a_fit_that_starves_in_every_iteration_is_still_watched():
    points = np.repeat(datasets.gaussian(6, 2, np.float64), 50, axis=0)
    block, seen = CpuBackend().block(points, None, np.array([0, 300])), []
    block.bursts = lambda model: (2, 2)
    grid = choose_grid(block, rules.EUCLIDEAN)
    model = lloyd.new_model(
        block.backend, np.zeros((5, 2)), np.array([0, 5]), rules.EUCLIDEAN, grid, max_iter=3
    )
    lloyd.run(block, model, lambda _, n_iter: seen.append((*n_iter, model.progress[0, 0])))
    assert seen[:2] == [(1, rules.STARVED), (2, rules.STARVED)]


def tightest_limit(points, **parameters):
    limit = 1
    while True:
        try:
            fit(points, memory_limit=limit, **parameters)
        except ValueError as error:
            limit = int(re.search(r"need ([\d,]+) bytes", str(error))[1].replace(",", ""))
        else:
            return limit


@pytest.mark.parametrize("tiny", [1, 1e-300], ids=["few limbs", "many limbs"])
@pytest.mark.parametrize(("n_features", "count"), [(500, 400), (100, 30)])
def test_the_limit_holds_when_nearly_all_clusters_are_empty(tiny, n_features, count):
    points = datasets.gaussian(3000, n_features, np.float64)
    points[0, 0] *= tiny
    parameters = {"n_clusters": count, "init": points[[1] * count], "max_iter": 2, "device": "cpu"}
    limit = tightest_limit(points, **parameters)
    model = fit(points, memory_limit=limit, **parameters)
    assert peak_bytes(lambda: fit(points, memory_limit=limit, **parameters)) <= limit
    contract.check_same_bits(model, fit(points, **parameters))
