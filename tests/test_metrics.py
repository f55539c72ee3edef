"""The angular metrics, "cosine" and "dot"."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from flashkm_numba import KMeans, assign
from reference import contract, datasets, oracle

pytestmark = pytest.mark.parametrize("metric", ["cosine", "dot"])


def of_mixed_lengths(n_points, n_features, dtype=np.float32):
    lengths = 10.0 ** np.random.default_rng(1).uniform(-3, 3, (n_points, 1))
    return (datasets.gaussian(n_points, n_features) * lengths).astype(dtype)


@pytest.mark.parametrize("n_features, dtype", [(3, np.float64), (20, np.float32)])
def test_an_iteration_moves_the_centers_to_the_unit_means(target, metric, n_features, dtype):
    points = of_mixed_lengths(target.size(3000, 50), n_features, dtype)
    weights = np.random.default_rng(0).random(len(points))
    init = KMeans.from_centers(points[: target.size(40, 4)], metric=metric).cluster_centers_
    model = target.fit_and_predict(points, weights=weights, init=init, metric=metric, max_iter=1)
    contract.check_update(points, init, model.cluster_centers_, weights, metric)


def test_a_whole_fit_ends_where_the_oracle_does(target, metric):
    points = datasets.blobs(target.size(2000, 40), 3, dtype=np.float64)
    init = points[:4] / oracle.lengths(points[:4])[:, None]
    model = target.fit(points, init=7 * init, metric=metric)
    expected = oracle.lloyd(points, init, tol=1e-4, metric=metric)
    assert_array_equal(model.labels_, expected.labels)
    assert model.n_iter_ == expected.n_iter


def test_nearly_parallel_points(target, metric):
    points = datasets.far_from_origin(target.size(2000, 40), 20, offset=1e4)
    target.fit_and_predict(points, target.size(30, 3), metric=metric, max_iter=2)


def test_zero_rows_get_label_0_and_no_say(target, metric):
    points = of_mixed_lengths(target.size(300, 20), 3)
    padded = np.vstack([np.zeros((5, 3), np.float32), points])
    options = {"init": points[:3], "metric": metric, "max_iter": 2}
    model, other = target.fit(points, **options), target.fit(padded, **options)
    assert not other.labels_[:5].any()
    assert not other.transform(padded[:5]).any()
    other.labels_ = other.labels_[5:]
    contract.check_same_bits(model, other)


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("n_nonzero", [0, 2])
def test_seeding_among_zero_rows_gives_unit_centers(target, metric, init, n_nonzero):
    points = np.zeros((12, 2))
    points[:n_nonzero] = np.array([[0, 3], [-2, 0]])[:n_nonzero]
    model = target.fit(points, 2, init=init, n_init=1, metric=metric)
    assert_array_equal(oracle.lengths(model.cluster_centers_), 1)
    assert model.inertia_ == 0


def test_a_center_whose_points_cancel_stays(target, metric):
    model = target.fit(np.array([[1.0, 0], [-1, 0]]), init=np.array([[0.0, 5]]), metric=metric)
    assert model.cluster_centers_.tolist() == [[0, 1]]


def test_assign_and_transform(target, metric):
    points, centers = np.array([[3.0, 4], [0, -2], [1, 1]]), np.array([[1e-200, 0], [0, 1e100]])
    table = np.array([[2, 1], [2, 4], [2**0.5 - 1] * 2])
    table /= oracle.lengths(points)[:, None] if metric == "cosine" else 1
    labels, distances = assign(points, centers, metric=metric, device=target.device)
    assert labels.tolist() == [1, 0, 0]
    assert_allclose(distances, table.min(axis=1), rtol=1e-15)
    model = KMeans.from_centers(centers, metric=metric, device=target.device)
    assert_allclose(model.transform(points), table, rtol=1e-15)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fitted_centers_are_not_scaled_again(cpu, metric, dtype):
    points = of_mixed_lengths(400, 300, dtype)
    centers = cpu.fit(points, 50, metric=metric, max_iter=1).cluster_centers_
    assert_array_equal(KMeans.from_centers(centers, metric=metric).cluster_centers_, centers)


def test_sparse_equals_dense(cpu, metric):
    points = np.random.default_rng(0).poisson(0.1, (300, 30))
    fits = (cpu.fit(x, 6, metric=metric) for x in (points, scipy.sparse.csr_array(points)))
    contract.check_same_bits(*fits)


def test_a_zero_center_is_refused(metric):
    centers = np.array([[1.0, 0], [0, 0]])
    for call in (
        lambda: assign(centers, centers, metric=metric),
        lambda: KMeans.from_centers(centers, metric=metric),
        lambda: KMeans(2, init=centers, metric=metric).fit(centers),
    ):
        with pytest.raises(ValueError, match="zero row"):
            call()
