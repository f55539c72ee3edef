"""Inputs that break other k-means libraries, each with its right result, on every back end."""

from contextlib import nullcontext

import numba
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from flashkm_numba import KMeans, batched_kmeans, devices
from reference import contract, oracle

f4 = np.float32


def col(*values):
    return np.array(values, float)[:, None]


def rng():
    return np.random.default_rng(0)


def centers_of(model):
    return sorted(model.cluster_centers_[:, 0].tolist())


def test_large_offset(target):
    model = target.fit_and_predict(f4(1e5 + col(0, 1, 4, 5)), 2)
    assert (centers_of(model), model.inertia_) == ([1e5 + 0.5, 1e5 + 4.5], 1)


def test_large_offset_as_csr(cpu):
    model = cpu.fit_and_predict(scipy.sparse.csr_array(f4(1e5 + col(0, 1, 4, 5))), 2)
    assert (centers_of(model), model.inertia_) == ([1e5 + 0.5, 1e5 + 4.5], 1)


def test_one_city(target):
    points = f4(np.array([48.85, 2.35]) + rng().normal(0, 0.02, (target.size(5000, 100), 2)))
    target.fit_and_predict(points, target.size(20, 5), max_iter=target.size(300, 3))


def test_distance_cancellation(target):
    points = 1e9 + col(0, 1, 4, 5)
    table = np.sort(target.fit_and_predict(points, 2).transform(points))
    assert table.tolist() == [[0.5, 4.5], [0.5, 3.5], [0.5, 3.5], [0.5, 4.5]]


@pytest.mark.parametrize("scale", [1e20, 1e-25])
@pytest.mark.parametrize("n_features", [1, 20])
def test_range_ends(target, scale, n_features):
    model = target.fit_and_predict(f4(scale * col(0, 1, 4, 5)).repeat(n_features, axis=1), 2)
    assert model.labels_.tolist() in ([0, 0, 1, 1], [1, 1, 0, 0])
    assert model.inertia_ / scale**2 == pytest.approx(n_features)


@pytest.mark.parametrize("scale, cause", [(1e200, "overflow"), (1e-200, "underflow")])
def test_beyond_float64(target, scale, cause):
    with pytest.raises(ValueError, match=cause):
        target.kmeans(2).fit(scale * col(0, 1, 4, 5))


def test_tiny_rows_need_centers_that_are_not_tiny(target):
    points = 1e-200 * col(0, 5)
    model = KMeans.from_centers(1e-200 * col(1, 4), device=target.device)
    for method in (model.predict, model.transform, model.score):
        with pytest.raises(ValueError, match="underflow"):
            method(points)
    assert KMeans.from_centers(col(4, 1), device=target.device).predict(points).tolist() == [1, 1]


def test_bright_float16(target):
    points = np.float16(rng().integers(200, 256, (target.size(4096, 300), 3)))
    model = target.fit_and_predict(points, 4, max_iter=target.size(300, 1))
    assert model.cluster_centers_.min() >= 200


def test_uint8(target):
    model = target.fit_and_predict(np.uint8([[0] * 3, [10] * 3, [245] * 3, [255] * 3]), 2)
    assert (centers_of(model), model.inertia_) == ([5, 250], 300)


@pytest.mark.parametrize(
    "points, n_clusters, weights, cause",
    [
        (col(0, 1, np.nan, 3), 2, None, "NaN"),
        (col(0, 1, np.inf, 3), 2, None, "infinity"),
        (np.float16(col(0, 1, -np.inf, 3)), 2, None, "infinity"),
        (np.eye(3), 4, None, "n_samples=3 should be >= n_clusters=4"),
        (np.empty((0, 3)), 2, None, "empty"),
        (np.arange(6.0), 2, None, "1-D"),
        (col(0, 1, 10, 11), 2, [1, -0.5, 1, 1], "sample_weight contains negative"),
    ],
)
def test_refusals_name_the_cause_and_leave_the_device_usable(
    target, points, n_clusters, weights, cause
):
    with pytest.raises(ValueError, match=cause):
        target.kmeans(n_clusters).fit(points, sample_weight=weights)
    assert target.fit(col(0, 2), init=col(0)).inertia_ == 2


def test_zero_weight_does_not_inflate_tol(target):
    weights = np.array([1] * 100 + [0])
    model = target.fit_and_predict(col(*range(100), 1e6), weights=weights, init=col(0, 1))
    assert (centers_of(model), model.inertia_, model.n_iter_) == ([24.5, 74.5], 20_825, 8)


@pytest.mark.parametrize(
    "points, weights",
    [(col(10, 11, 20, 23), None), (col(10, 11, 20, 23, 50), np.array([1, 1, 1, 1, 0]))],
)
def test_empty_cluster(target, points, weights):
    model = target.fit_and_predict(points, weights=weights, init=col(10, 21, 99))
    assert (centers_of(model), model.inertia_) == ([10.5, 20, 23], 0.5)


def test_weighted_inertia(target):
    model = target.fit_and_predict(col(0, 2, 10, 14), 2, np.array([3, 3, 5, 5]))
    assert (centers_of(model), model.inertia_) == ([1, 12], 46)


def test_transform_is_not_squared(target):
    assert target.fit(np.array([[0.0, 0], [6, 8]]), 2).transform([[3, 4]]).tolist() == [[5, 5]]


def test_early_stop(target):
    model = target.fit_and_predict(col(*range(10)), init=col(0, 1), max_iter=1)
    assert (centers_of(model), model.inertia_, model.converged_) == ([0, 5], 40, False)
    assert model.cluster_sizes_.tolist() == [3, 7]


def test_lattice_ties(target):
    points = np.indices((5, 5)).reshape(2, -1).T * 1.0
    model = target.fit_and_predict(points, init=points[[6, 8, 16, 18]])
    assert model.cluster_centers_.tolist() == [[1, 1], [1, 3.5], [3.5, 1], [3.5, 3.5]]
    assert model.inertia_ == 25


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_features", [1, 3, 4096])
def test_few_and_many_features(target, n_features, dtype):
    shape = target.size((500, n_features), (8, min(n_features, 130)))
    target.fit_and_predict(rng().normal(size=shape).astype(dtype), 5, max_iter=target.size(300, 1))


def test_one_cluster_and_one_for_each_point(target):
    one, each = (target.fit_and_predict(col(0, 1, 2, 7), k) for k in (1, 4))
    assert (centers_of(one), one.inertia_, one.n_iter_) == ([2.5], 29, 2)
    assert (centers_of(each), each.inertia_, each.n_iter_) == ([0, 1, 2, 7], 0, 1)


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda b: b[::2, ::2],
        lambda b: b[::-1],
        lambda b: np.broadcast_to(b[:, :1], b.shape),
        lambda b: b.astype(b.dtype.newbyteorder()),
    ],
    ids=["fortran", "strided", "reversed", "broadcast", "byte-swapped"],
)
def test_layout(target, view):
    points = view(rng().normal(size=(target.size(600, 24), 8)))
    plain = np.array(points, np.float64, order="C")
    fits = (target.fit(x, 5, max_iter=target.size(300, 1)) for x in (points, plain))
    contract.check_same_bits(*fits)


def test_dataframe(target):
    frame = pytest.importorskip("pandas").DataFrame(rng().normal(size=(50, 2)), columns=["a", "b"])
    model = target.fit_and_predict(frame, 2)
    assert model.feature_names_in_.tolist() == ["a", "b"]
    assert model.get_feature_names_out().tolist() == ["kmeans0", "kmeans1"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["b", "a"]])
    with pytest.warns(UserWarning, match="feature names"):
        model.predict(frame.to_numpy())


def test_csr_equals_dense(target, cpu):
    points = rng().poisson(0.1, (target.size(200, 40), 30)) * 1.0
    max_iter = target.size(300, 2)
    sparse = cpu.fit_and_predict(scipy.sparse.csr_array(points), 4, max_iter=max_iter)
    contract.check_same_bits(sparse, target.fit(points, 4, max_iter=max_iter))


def test_the_objective_covers_all_rows(target):
    points = f4(rng().normal(size=(target.size(20_000, 60), 2)))
    inertias = [target.fit(points, k, max_iter=target.size(300, 1)).inertia_ for k in (2, 4, 16)]
    assert inertias[0] > inertias[1] > inertias[2]


def test_repeatable_at_any_thread_count(target, monkeypatch):
    points = f4(rng().normal(size=(target.size(20_000, 60), 2)))
    options = {"n_clusters": target.size(50, 4), "max_iter": target.size(300, 2)}
    model = target.fit(points, **options)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    contract.check_same_bits(model, target.fit(points, **options))


def test_long_float32_sum(real_target):
    model = real_target.fit(f4(rng().random((4_000_000, 1))), 1)
    assert model.inertia_ == pytest.approx(333_185.17, abs=0.01)


def test_batch_over_65535(target):
    offsets = np.arange(target.size(65_537.0, 5.0))[:, None, None]
    points = offsets + col(0, 1, 4, 5)
    result = batched_kmeans(points, 2, random_state=0, device=target.device)
    assert_array_equal(np.sort(result.centers, axis=1), offsets + col(0.5, 4.5))
    assert (result.inertia == 1).all()


@pytest.mark.huge
def test_more_than_two_billion_values(real_target):
    points = np.repeat(f4(np.arange(2**21 + 8) >= 2**21)[:, None], 1024, 1)
    model = real_target.kmeans(init=points[[0, -1]]).fit(points)
    assert_array_equal(model.cluster_centers_, points[[0, -1]])
    assert_array_equal(model.labels_, points[:, 0])


def test_cosine_pairs_rows_by_axis(target):
    points = np.array([[1.0, 0], [100, 0], [0, 1], [0, 100]])
    labels = target.fit_and_predict(points, 2, metric="cosine").labels_
    assert labels[0] == labels[1] != labels[2] == labels[3]
    labels = target.fit(points, 2).labels_
    assert labels[0] == labels[2]


@pytest.mark.parametrize("gpu_target", ["emulated"], indirect=True)
@pytest.mark.parametrize("capability", [(7, 0), (7, 5)])
def test_older_gpu(gpu_target, capability, monkeypatch):
    from lessons.lab.runtime import emulated_backend

    monkeypatch.setattr(devices, "open_gpu", lambda _: nullcontext(emulated_backend(capability)))
    points = f4(100 + rng().normal(size=(50, 40)))
    model = gpu_target.fit(points, init=points[:5], max_iter=2, tol=0)
    assert_array_equal(model.labels_, oracle.lloyd(points, points[:5], max_iter=2).labels)


def test_underflow_beside_a_constant_column(target):
    points = np.column_stack([np.ones(4), 1e-170 * np.array([0, 1, 4, 5])])
    with pytest.raises(ValueError, match="underflow"):
        target.fit(points, 2)
    points[2:, 0] = 2
    assert target.fit(points, 2).cluster_sizes_.tolist() == [2, 2]
