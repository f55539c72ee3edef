"""The exactness contract, on every back end."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flashkm_numba import assign
from reference import contract, datasets, oracle

DATA = {
    "gaussian": lambda n: datasets.gaussian(n, 20),
    "blobs": lambda n: datasets.blobs(n, 7),
    "skewed": lambda n: datasets.skewed(n, 20),
    "far": lambda n: datasets.far_from_origin(n, 20),
    "sentinel": lambda n: datasets.with_sentinel(n, 20),
    "pixels": datasets.photo_pixels,
    "patches": datasets.photo_patches,
    "mixed-units": lambda n: datasets.gaussian(n, 20) * np.logspace(-9, 9, 20, dtype=np.float32),
}


def in_dtype(points, name):
    if name == "bfloat16":
        return points.astype(pytest.importorskip("ml_dtypes").bfloat16)
    return points > 127 if name == "bool" else points.astype(name)


@pytest.mark.parametrize("data", DATA)
def test_each_iteration_moves_the_centers_to_the_means(target, data):
    points = DATA[data](target.size(5003, 45))
    init = centers = datasets.initial_centers(points, target.size(37, 5))
    for max_iter in range(1, target.size(5, 3)):
        model = target.fit(points, init=init, max_iter=max_iter, tol=0)
        contract.check_update(points, centers, model.cluster_centers_)
        centers = model.cluster_centers_


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("tol", [0, 1e-2])
def test_a_whole_fit_ends_where_the_oracle_does(target, tol, weighted):
    points = datasets.blobs(target.size(3000, 60), 3, dtype=np.float64)
    weights = np.random.default_rng(0).random(len(points)) * 1e3 if weighted else None
    init = points[: target.size(20, 4)]
    model = target.fit_and_predict(points, weights=weights, init=init, tol=tol)
    expected = oracle.lloyd(points, init, weights, tol=tol)
    assert_array_equal(model.labels_, expected.labels)
    assert_allclose(model.cluster_centers_, expected.centers, rtol=0, atol=1e-13)
    assert (model.n_iter_, model.converged_) == (expected.n_iter, True)
    assert_array_equal(model.cluster_sizes_, np.bincount(expected.labels))


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float64", "uint8", "int16", "int32", "int64", "bool"]
)
def test_every_real_dtype(target, dtype):
    points = in_dtype(datasets.photo_patches(target.size(1500, 40))[:, :20], dtype)
    init = points[:4].astype(np.float32) + np.float32([[0], [0.25], [0.5], [0.75]])
    model = target.fit(points, init=init, max_iter=1)
    contract.check_update(points, init, model.cluster_centers_)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (33, 2, 33), (257, 9, 17), (1025, 65, 129), (700, 130, 300), (2049, 17, 2)]
)
def test_shapes_off_every_tile(real_target, shape):
    n_points, n_features, n_clusters = shape
    points = datasets.gaussian(n_points, n_features)
    model = real_target.fit_and_predict(points, init=points[:n_clusters], max_iter=1)
    contract.check_update(points, points[:n_clusters], model.cluster_centers_)


@pytest.mark.parametrize("n_features", [3, 20])
def test_assign_settles_ties_and_near_ties(target, n_features):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(6, n_features))
    centers[5] = centers[1]
    pairs = rng.integers(6, size=(2, target.size(2000, 50)))
    points = centers[pairs].mean(axis=0)
    points += rng.normal(size=points.shape) * 10.0 ** rng.integers(-18, -2, (len(points), 1))
    labels, distances = assign(points, centers, device=target.device)
    contract.check_labels(points, centers, labels)
    assert_array_equal(distances, oracle.distances(points, centers, labels), strict=True)


@pytest.mark.parametrize("dtypes", [(np.float32, np.float64), (np.float64, np.float32)])
def test_neither_points_nor_centers_are_rounded_to_the_other(target, dtypes):
    fine = np.array([[1 + 2e-12], [1 + 1e-12]])
    points, centers = (np.ones((1, 1)), fine) if dtypes[1] is np.float64 else (fine, [[0], [2]])
    points, centers = np.array(points, dtypes[0]), np.array(centers, dtypes[1])
    assert (assign(points, centers, device=target.device)[0] == 1).all()


def test_an_outlier_does_not_blur_other_clusters(target):
    points = datasets.gaussian(target.size(2000, 40), 3, np.float64) * 1e-20
    points[7] = 1e21
    model = target.fit(points, init=points[5:9], max_iter=1)
    contract.check_update(points, points[5:9], model.cluster_centers_)


def test_empty_clusters_take_the_farthest_points_in_order(target):
    points = np.array([[0.0], [9], [-9], [1], [5], [-1]])
    model = target.fit(points, init=np.array([[100.0], [0], [200], [300]]), max_iter=1)
    assert model.cluster_centers_.ravel().tolist() == [9, 0, -9, 5]


def test_the_order_of_the_rows_changes_no_bit(target):
    points = DATA["mixed-units"](target.size(5000, 50))
    order = np.random.default_rng(0).permutation(len(points))
    model, other = (target.fit(x, init=points[:4], max_iter=3) for x in (points, points[order]))
    other.labels_ = other.labels_[np.argsort(order)]
    contract.check_same_bits(model, other)


@pytest.mark.parametrize("factor", [2.0**-600, 0.5, 2.0**600])
def test_scaling_the_weights_scales_only_the_inertia(target, factor):
    points = datasets.blobs(target.size(500, 30), 2, dtype=np.float64)
    weights = np.random.default_rng(0).random(len(points))
    model, other = (target.fit(points, 3, w, max_iter=2) for w in (weights, weights * factor))
    other.inertia_ /= factor
    contract.check_same_bits(model, other)


def test_transform_comes_from_direct_differences(target):
    points = datasets.far_from_origin(target.size(300, 20), 19, offset=1e4)
    model = target.fit(points, init=points[:3], max_iter=1)
    expected = np.sqrt(oracle.squared_distances(points, model.cluster_centers_))
    assert_array_equal(model.transform(points), expected.astype(np.float32), strict=True)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_gpu_gives_the_bits_of_the_cpu(gpu_target, cpu, metric, weighted):
    points = datasets.photo_patches(gpu_target.size(20_000, 50))[:, :20] - 100
    weights = np.random.default_rng(0).random(len(points)) if weighted else None
    options = {"metric": metric, "max_iter": gpu_target.size(300, 3)}
    n_clusters = gpu_target.size(70, 3)
    model, other = (each.fit(points, n_clusters, weights, **options) for each in (gpu_target, cpu))
    contract.check_same_bits(model, other)
    assert_array_equal(model.history_, other.history_)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make",
    [
        lambda n: datasets.gaussian(n, 128),
        lambda n: datasets.far_from_origin(n, 128),
        datasets.photo_patches,
        lambda n: datasets.photo_patches(n, np.float16),
    ],
    ids=["gaussian", "offset", "patches", "patches-float16"],
)
def test_no_label_is_wrong_where_low_precision_fails(make):
    cupy = pytest.importorskip("cupy")
    points = make(262_144)
    centers = datasets.initial_centers(points, 1024)
    labels, _ = assign(points, centers, device="cuda")
    contract.check_labels(points[::256], centers, labels[::256])
    # The oracle's arithmetic for all rows: each CuPy operation is a kernel, so nothing is fused.
    columns = [cupy.asarray(array.T, np.float64, order="C") for array in (points, centers)]
    total = cupy.zeros((len(points), len(centers)))
    for x, c in zip(*columns, strict=True):
        total += cupy.square(x[:, None] - c)
    assert_array_equal(labels, total.argmin(axis=1).get())


def test_the_checks_can_fail(cpu):
    points = datasets.gaussian(200, 3)
    model = cpu.fit(points, init=points[:4], max_iter=1)
    centers, labels = model.cluster_centers_, model.labels_
    with pytest.raises(AssertionError, match="labels are wrong"):
        contract.check_labels(points, centers, np.r_[labels[:-1], (labels[-1] + 1) % 4])
    with pytest.raises(AssertionError, match="centers are off"):
        contract.check_update(points, points[:4], centers * np.float32(1 + 1e-6))
    with pytest.raises(AssertionError, match="the inertia is"):
        contract.check_inertia(points, centers, labels, np.nextafter(model.inertia_, 0))


def test_long_runs_of_the_largest_digits_do_not_overflow(real_target):
    """On a GPU each block then adds over 2**16 rows to one entry of its private table."""
    n_points = 3 * 10**7 if real_target.name == "cuda" else 10**6
    points = np.full((n_points, 2), (2**29 - 1, 1 - 2**29), np.int32)
    points[::1000] = 1
    model = real_target.kmeans(init=points[:2], max_iter=1).fit(points)
    np.testing.assert_array_equal(model.cluster_centers_, points[:2])
