"""What a user of scikit-learn expects of `KMeans`, and what it offers besides."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from flashkm_numba import KMeans, assign, devices
from reference import contract, datasets, oracle
from tests.memory import peak_bytes

POINTS = datasets.blobs(200, 3, 4)
POINTS.flags.writeable = False


def test_in_a_pipeline_in_a_parallel_grid_search():
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [1, 4]}, cv=2, n_jobs=2).fit(POINTS)
    assert search.best_params_ == {"kmeans__n_clusters": 4}


def test_mixed_column_names_are_refused_before_the_fit():
    frame = pytest.importorskip("pandas").DataFrame(POINTS, columns=["a", "b", 0])
    with pytest.raises(TypeError, match="string names"):
        KMeans(2, init=lambda *_, **__: pytest.fail("seeded")).fit(frame)


def test_a_long_fit_in_memory_can_be_continued_after_ctrl_c(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = KMeans(20, init=POINTS[:20], max_iter=2, tol=0, device="cpu")
    expected = model.fit(POINTS).cluster_centers_
    monkeypatch.setattr("flashkm_numba.progress._SECONDS_BETWEEN_COPIES", 0)
    monkeypatch.setattr("flashkm_numba.exact.totals_to_floats", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        model.fit(POINTS)
    assert caught.value.n_iter == 2
    assert_array_equal(caught.value.centers, expected)


def test_pandas_output():
    frame = pytest.importorskip("pandas").DataFrame(POINTS, index=range(7, 207))
    model = KMeans(2, random_state=0).set_output(transform="pandas")
    for table in (model.fit_transform(frame), model.transform(frame)):
        assert table.columns.tolist() == ["kmeans0", "kmeans1"]
        assert table.index.equals(frame.index)


def test_a_callable_init_sees_the_points_as_they_are():
    seen = []

    def init(points, n_clusters, random_state):
        seen.append(points)
        return points[random_state.permutation(len(points))[:n_clusters]]

    KMeans(3, init=init, random_state=0).fit(POINTS)
    assert len(seen) == 10
    assert all(points is POINTS for points in seen)


def test_history_has_every_iteration(target):
    points = np.arange(target.size(1000.0, 12.0))[:, None]
    init = points[: target.size(10, 2)]
    model = target.fit(points, init=init, tol=0)
    first = oracle.lloyd(points, init, max_iter=1)
    assert len(model.history_) == model.n_iter_ > target.size(64, 2)
    assert model.history_[0].tolist() == (len(points), ((first.centers - init) ** 2).sum())
    assert model.history_["n_changed"][1] == (first.labels != oracle.nearest(points, init)).sum()
    assert model.history_[-1].tolist() == (0, 0)


def test_a_progress_bar_only_when_verbose(capsys):
    quiet = KMeans(4, n_init=2, random_state=0).fit(POINTS)
    assert capsys.readouterr() == ("", "")
    contract.check_same_bits(quiet, KMeans(4, n_init=2, random_state=0, verbose=1).fit(POINTS))
    assert "k-means 2/2: 100%" in capsys.readouterr().err


def test_from_centers(target):
    centers = POINTS[:4].copy()
    model = KMeans.from_centers(centers, device=target.device)
    centers[:] = 0
    contract.check_labels(POINTS, POINTS[:4], model.predict(POINTS))
    assert (model.n_clusters, model.n_features_in_) == (4, 3)
    model.set_params(max_iter=1).fit(POINTS)
    contract.check_update(POINTS, POINTS[:4], model.cluster_centers_)


@pytest.mark.parametrize(
    "options, category",
    [
        ({"n_clusters": 3}, ConvergenceWarning),
        ({"n_clusters": 1, "algorithm": "elkan"}, RuntimeWarning),
        ({"n_clusters": 1, "init": [[0]], "n_init": 2}, RuntimeWarning),
    ],
)
def test_warnings_have_scikit_learns_types_and_point_at_the_caller(options, category):
    with pytest.warns(category) as caught:
        KMeans(**options).fit([[0], [0], [1]])
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "options, weights, cause",
    [
        ({"n_clusters": 0}, None, "'n_clusters' parameter"),
        ({"tol": -1}, None, "'tol' parameter"),
        ({"device": "gpu"}, None, "'device' parameter"),
        ({"metric": "manhattan"}, None, "'metric' parameter"),
        ({"memory_limit": 0}, None, "'memory_limit' parameter"),
        ({"random_state": np.random.default_rng(0)}, None, "'random_state' parameter"),
        ({"init": POINTS[:3]}, None, "number of clusters"),
        ({"init": POINTS[:2, :2]}, None, "number of features"),
        ({"init": POINTS[:2] * np.nan}, None, "init contains NaN"),
        ({"init": np.full((2, 3), 1e100)}, None, "too large for float32"),
        ({}, np.ones(3), "sample_weight has shape"),
        ({}, np.zeros(200), "non-zero"),
        ({}, np.nan, "sample_weight contains NaN"),
        ({}, 1e308, "Rescale sample_weight"),
    ],
)
def test_a_refused_fit_names_the_cause_and_changes_nothing(options, weights, cause):
    model = KMeans.from_centers(np.eye(2)).set_params(**{"init": "k-means++", **options})
    with pytest.raises(ValueError, match=cause):
        model.fit(POINTS, sample_weight=weights)
    assert (model.n_features_in_, model.cluster_centers_.tolist()) == (2, [[1, 0], [0, 1]])


@pytest.mark.parametrize("method", ["predict", "transform", "score"])
def test_bad_points_after_a_fit(target, method):
    with pytest.raises(NotFittedError):
        getattr(target.kmeans(2), method)(POINTS)
    call = getattr(KMeans.from_centers(np.eye(2), device=target.device), method)
    with pytest.raises(ValueError, match="X has 3 features, but KMeans is expecting 2"):
        call(POINTS)
    with pytest.raises(ValueError, match="NaN"):
        call([[0, np.nan]])


@pytest.mark.parametrize("value, cause", [(np.inf, "infinity"), (1e200, "overflow")])
def test_bad_centers(target, value, cause):
    with pytest.raises(ValueError, match=cause):
        assign([[0.0]], [[1.0], [value]], device=target.device)


def test_sparse_rows_are_put_in_order_in_a_copy(cpu):
    parts = np.array([1.0, 2, 3, 4]), np.array([1, 0, 1, 0]), np.array([0, 3, 4])
    points = scipy.sparse.csr_array(parts)
    assert cpu.fit(points, 1).cluster_centers_.tolist() == [[3, 2]]
    assert points.indices.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_points_stay_sparse(metric):
    rng = np.random.default_rng(0)
    where = np.arange(2000).repeat(10), rng.integers(100_000, size=20_000)
    points = scipy.sparse.coo_array((rng.random(20_000), where), (2000, 100_000))
    model = KMeans(3, max_iter=2, random_state=0, metric=metric)
    assert peak_bytes(lambda: model.fit(points).predict(points)) < 8 * 2000 * 100_000 / 20


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_dense_points_are_not_copied(dtype):
    points = np.asfortranarray(datasets.photo_patches(50_000, dtype))
    model = KMeans(40, max_iter=2, random_state=0, device="cpu")
    assert peak_bytes(lambda: model.fit(points)) < 3.5 * points.size


def test_a_pickle_holds_plain_arrays_and_opens_without_a_gpu(gpu_target, monkeypatch):
    model = gpu_target.fit(POINTS[:30], 2, max_iter=1)
    stored = pickle.dumps(model)
    names = {name for _, name, _ in pickletools.genops(stored) if isinstance(name, str)}
    assert {name for name in names if "flashkm" in name} == {"flashkm_numba.estimator"}
    monkeypatch.setattr(devices, "gpu_problem", lambda device_id=None: "There is none.")
    monkeypatch.delattr(devices, "open_gpu")
    assert_array_equal(pickle.loads(stored).predict(POINTS[:30]), model.labels_)


def test_a_pickle_from_version_0_1_0_still_opens():
    model = pickle.loads((Path(__file__).parent / "data" / "kmeans-0.1.0.pickle").read_bytes())
    points = np.array([[0.0, 0], [0, 2], [10, 0], [10, 2]])
    assert model.cluster_centers_.tolist() == [[0, 1], [10, 1]]
    assert (model.predict(points).tolist(), model.score(points)) == ([0, 0, 1, 1], -4)
    assert model.fit(points).inertia_ == 4


def test_from_centers_takes_a_models_parameters():
    model = KMeans(4, random_state=0).fit(POINTS)
    twin = KMeans.from_centers(model.cluster_centers_, **model.get_params())
    assert_array_equal(twin.predict(POINTS), model.labels_)
    with pytest.raises(ValueError, match="4 centers, but n_clusters=5"):
        KMeans.from_centers(model.cluster_centers_, n_clusters=5)


def test_a_memory_limit_set_after_the_fit_is_checked():
    model = KMeans.from_centers(POINTS[:2]).set_params(memory_limit="1GB")
    with pytest.raises(ValueError, match="'memory_limit' parameter"):
        model.predict(POINTS)
