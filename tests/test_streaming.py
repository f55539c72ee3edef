"""Streamed fits have the bits of fits in memory, keep to their limit, and fail clearly."""

import gc
import os
import warnings
import weakref
from contextlib import contextmanager
from tempfile import TemporaryFile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from sklearn.exceptions import ConvergenceWarning

from flashkm_numba import KMeans, assign, batched_kmeans, seeding, sources, validate
from flashkm_numba.cpu.backend import CpuBackend
from flashkm_numba.sources import budget, partitions, spilled
from flashkm_numba.sources.budget import Plan
from flashkm_numba.sources.streamed import StreamedSource
from reference import contract, datasets
from tests.memory import peak_bytes

ROOMY = 2**40


@contextmanager
def streamed(chunk_rows, n_resident=0, labels_travel=True, spare_bytes=0):
    """Cut any array this way, whatever its size; with None for `chunk_rows`, not at all."""
    with pytest.MonkeyPatch.context() as patch:
        plan = chunk_rows and Plan(chunk_rows, n_resident, labels_travel, spare_bytes)
        patch.setattr(budget, "plan_chunks", lambda *_: plan)
        yield


def fit(points, weights=None, **parameters):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(**{"random_state": 0} | parameters).fit(points, sample_weight=weights)


def check_same_fit(model, other):
    contract.check_same_bits(model, other)
    np.testing.assert_array_equal(model.cluster_sizes_, other.cluster_sizes_, strict=True)
    np.testing.assert_array_equal(model.history_, other.history_)


@st.composite
def problems(draw):
    """Points, weights and parameters. Small integers tie, and repeated centers go empty."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    n_points, n_features = draw(st.integers(8, 300)), draw(st.sampled_from([1, 3, 20]))
    points = rng.normal(size=(n_points, n_features)) * draw(st.sampled_from([1, 2, 1e6]))
    points = points.round() if draw(st.booleans()) else points
    points = points.astype(draw(st.sampled_from([np.float32, np.float64])))
    weights = rng.integers(0, 4, n_points) * rng.random(n_points) if draw(st.booleans()) else None
    if weights is not None:
        weights[0] = 1
    n_clusters = draw(st.integers(1, 8))
    repeated = np.ones((n_clusters, n_features))
    parameters = {
        "n_clusters": n_clusters,
        "init": draw(st.sampled_from(["k-means++", repeated])),
        "tol": draw(st.sampled_from([0, 1e-2])),
        "metric": draw(st.sampled_from(["euclidean", "euclidean", "cosine", "dot"])),
        "max_iter": 6,
        "device": "cpu",
    }
    return points, weights, parameters


@settings(max_examples=60)
@given(problems(), st.integers(7, 310), st.sampled_from([0, ROOMY]))
def test_any_chunk_size_gives_the_same_bits(problem, chunk_rows, spare_bytes):
    points, weights, parameters = problem
    with streamed(chunk_rows, spare_bytes=spare_bytes):
        model = fit(points, weights, **parameters)
    check_same_fit(model, fit(points, weights, **parameters))


@pytest.mark.parametrize(
    ("n_resident", "labels_travel", "weighted", "metric"),
    [(0, True, True, "euclidean"), (2, True, False, "cosine"), (1, False, False, "euclidean")],
)
def test_gpu_buffers(gpu_target, n_resident, labels_travel, weighted, metric):
    n_points, n_features = gpu_target.size((50_001, 20), (45, 2))
    points = datasets.gaussian(n_points, n_features)
    weights = np.arange(n_points) % 3 / 3 if weighted else None
    parameters = {"n_clusters": 3, "init": points[[0, 0, 1]], "max_iter": 2, "metric": metric}
    with streamed(n_points // 4, n_resident, labels_travel):
        model = fit(points, weights, device="cuda", **parameters)
    check_same_fit(model, fit(points, weights, device="cpu", **parameters))


@pytest.mark.parametrize("spare_bytes", [0, ROOMY])
def test_seeding_from_a_sample(target, spare_bytes, monkeypatch):
    monkeypatch.setattr(seeding, "SAMPLE_SIZE", 20)
    monkeypatch.setattr(seeding, "_MOST_ROWS", 20)
    points, weights = datasets.gaussian(50, 2), np.arange(50) % 3
    parameters = {"n_clusters": 3, "max_iter": 1, "tol": 0}
    with streamed(30, 2, False, spare_bytes):
        model = fit(points, weights, device=target.device, **parameters)
    check_same_fit(model, fit(points, weights, device="cpu", **parameters))


@pytest.mark.parametrize("has_folder", [True, False])
def test_seeding_rounds_the_rows_into_a_file_if_it_can(has_folder, tmp_path, monkeypatch):
    points, files = datasets.blobs(20_000, 256, 40), []
    parameters = {"n_clusters": 40, "max_iter": 1, "device": "cpu"}

    def new_file():
        files.append(tmp_path if has_folder else tmp_path / "missing")
        return TemporaryFile(dir=files[-1])

    monkeypatch.setattr(spilled, "TemporaryFile", new_file)
    with streamed(5000, spare_bytes=2 * 10**6 + CpuBackend().block_bytes(0, 40, 256)):
        model = fit(points, **parameters)
    assert len(files) == 1
    check_same_fit(model, fit(points, **parameters))


def test_chunks_cut_through_the_problems_of_a_batch(target):
    sizes = target.size([700, 4, 5, 1500, 300], [14, 4, 5, 20])
    batch = [datasets.gaussian(n, 2, seed=n) * n for n in sizes]
    counts = [2 + p % 2 for p in range(len(batch))]
    init = [points[[0] * k] for points, k in zip(batch, counts, strict=True)]
    options = {"init": init, "max_iter": target.size(50, 2)}
    with streamed(sum(sizes) // 3 - 2, 1):
        result = batched_kmeans(batch, counts, device=target.device, **options)
    whole = batched_kmeans(batch, counts, device="cpu", **options)
    for name in ("labels", "centers", "inertia", "n_iter"):
        for ours, theirs in zip(getattr(result, name), getattr(whole, name), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, ">f4", np.uint8, np.longdouble])
def test_labeling_any_dtype_and_strides(target, dtype):
    points = np.asfortranarray(abs(20 * datasets.gaussian(target.size(5000, 30), 3)).astype(dtype))
    centers = points[:4].astype(np.float32)
    with streamed(len(points) // 3 + 1, 1):
        found = assign(points, centers, device=target.device)
        score = KMeans.from_centers(centers, device=target.device).score(points)
    for ours, theirs in zip(found, assign(points, centers, device="cpu"), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert score == KMeans.from_centers(centers, device="cpu").score(points)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_long_doubles_are_converted_by_the_chunk(metric):
    doubles, limit = datasets.gaussian(60_000, 32, np.float64), 5 * 10**6
    points = doubles.astype(np.longdouble) * (1 + np.longdouble(2) ** -60)
    parameters = {"max_iter": 2, "metric": metric, "device": "cpu"}
    whole = fit(doubles, **parameters)
    check_same_fit(fit(points, **parameters), whole)
    check_same_fit(fit(points, memory_limit=limit, **parameters), whole)
    peak = peak_bytes(lambda: fit(points, memory_limit=limit, **parameters))
    assert peak < limit + whole.labels_.nbytes < doubles.nbytes


def test_restarts_keep_the_best_runs_labels(real_target):
    points = datasets.gaussian(3000, 4)
    parameters = {"n_clusters": 9, "init": "random", "n_init": 4, "max_iter": 3}
    with streamed(700):
        model = fit(points, device=real_target.device, memory_limit=ROOMY, **parameters)
    check_same_fit(model, fit(points, device="cpu", **parameters))


@pytest.fixture
def file(tmp_path):
    np.save(tmp_path / "points.npy", datasets.gaussian(5000, 8))
    return np.load(tmp_path / "points.npy", mmap_mode="r+")


@pytest.mark.parametrize(("n_features", "n_clusters"), [(64, 32), (64, 100), (2, 8), (4, 500)])
def test_a_file_ten_times_the_limit(tmp_path, n_features, n_clusters):
    """Whole numbers tie for the farthest row, and a repeated center starts out empty."""
    limit = 3 * 10**6 + CpuBackend().block_bytes(0, n_clusters, n_features)
    n_points = 10 * limit // (4 * n_features)
    np.save(tmp_path / "points.npy", datasets.gaussian(n_points, n_features).round())
    points = np.load(tmp_path / "points.npy", mmap_mode="r")
    init = points[[0, *range(n_clusters - 1)]]
    parameters = {"n_clusters": n_clusters, "init": init, "max_iter": 3, "device": "cpu"}
    whole = fit(np.array(points), **parameters)
    model = fit(points, memory_limit=limit, **parameters)
    peak = peak_bytes(lambda: fit(points, memory_limit=limit, **parameters))
    assert peak <= limit + model.labels_.nbytes
    check_same_fit(model, whole)


@pytest.mark.parametrize(
    "n_points, weighted, parameters",
    [
        (10**6, False, {}),
        (10**6, True, {}),
        (10**6, True, {"init": "random", "n_init": 1}),
        (10**6, True, {"metric": "cosine"}),
        (2**21 + 1, True, {}),
    ],
    ids=str,
)
def test_the_limit_covers_weights_and_seeding(tmp_path, n_points, weighted, parameters):
    np.save(tmp_path / "weights.npy", np.arange(n_points, dtype=np.int32) % 7)
    weights = np.load(tmp_path / "weights.npy", mmap_mode="r") if weighted else None
    points, limit = datasets.gaussian(n_points, 4), 3 * 10**6 + CpuBackend().block_bytes(0, 2, 4)
    parameters = {"n_clusters": 2, "max_iter": 1, "tol": 0, "device": "cpu", **parameters}
    model = fit(points, weights, memory_limit=limit, **parameters)
    peak = peak_bytes(lambda: fit(points, weights, memory_limit=limit, **parameters))
    assert peak <= limit + model.labels_.nbytes
    check_same_fit(model, fit(points, weights, **parameters))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_limit_covers_seeding_beside_rows_that_are_one_block(metric):
    points, limit = datasets.gaussian(8000, 300, np.float64), 10**7
    parameters = {"n_clusters": 40, "max_iter": 3, "n_init": 2, "metric": metric, "device": "cpu"}
    assert budget.plan_chunks(validate.one_problem(points), CpuBackend(), 40, limit) is None
    assert peak_bytes(lambda: fit(points, memory_limit=limit, **parameters)) <= limit
    check_same_fit(fit(points, memory_limit=limit, **parameters), fit(points, **parameters))


def test_a_score_keeps_nothing_for_each_row():
    points, limit = datasets.gaussian(2 * 10**6, 2), 10**6 + CpuBackend().block_bytes(0, 3, 2)
    model = KMeans.from_centers(points[:3], device="cpu", memory_limit=limit)
    assert peak_bytes(lambda: model.score(points)) <= min(limit, len(points))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, ">f8", np.uint8, bool])
def test_weights_of_any_dtype_are_scaled_as_they_are_read(target, dtype, monkeypatch):
    points = datasets.gaussian(target.size(3000, 30), 2)
    weights = (np.arange(len(points)) % 7).astype(dtype)
    parameters = {"n_clusters": 2, "init": "random", "n_init": 1, "max_iter": 1, "tol": 0}
    whole = fit(points, weights, device="cpu", **parameters)
    monkeypatch.setattr(validate, "PIECE_ROWS", 0)
    with streamed(len(points) // 3, 1):
        check_same_fit(fit(points, weights, device=target.device, **parameters), whole)


@pytest.mark.parametrize("last, complaint", [(np.nan, "NaN"), (-1, "negative"), (0, "non-zero")])
def test_a_bad_weight_in_the_last_chunk(last, complaint):
    weights = np.append(np.zeros(10**5), last)
    with pytest.raises(ValueError, match=f"sample_weight .* {complaint}"):
        fit(weights[:, None], weights)


def test_renamings_are_told_across_pieces(monkeypatch):
    monkeypatch.setattr(partitions, "_PIECE_ROWS", 2)
    labels = np.array([0, 0, 1, 2, 0, 2], np.int32)
    assert sources.is_renaming(labels, (labels + 1) % 3, 4)
    assert not sources.is_renaming(labels, np.array([0, 0, 1, 2, 1, 2], np.int32), 4)
    assert not sources.is_renaming(labels, np.array([0, 1, 1, 2, 0, 2], np.int32), 4)


def test_streams_by_itself_when_memory_is_short(monkeypatch):
    points = np.broadcast_to(np.float32(1), (10**8, 16))
    rows, cpu = validate.one_problem(points), CpuBackend()
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda _: 10**8)
    assert 10**6 < budget.plan_chunks(rows, cpu, 8, None).chunk_rows < 10**8 / 48
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda _: 10**11)
    assert budget.plan_chunks(rows, cpu, 8, None) is None


@pytest.mark.parametrize("limit", [10**8, 10**10, 10**11, 10**13])
def test_gpu_plans_add_up(limit):
    from lessons.lab.runtime import emulated_backend

    gpu, points = emulated_backend(), np.broadcast_to(np.float16(1), (2 * 10**9, 16))
    plan = budget.plan_chunks(validate.one_problem(points), gpu, 256, limit)
    n_bytes = (
        gpu.block_bytes(plan.chunk_rows, 256, 16) + (3 + plan.n_resident) * plan.chunk_rows * 32
    )
    assert n_bytes + (0 if plan.labels_travel else 4 * len(points)) <= limit
    assert plan.chunk_rows <= gpu.most_rows
    assert plan.pooled_bytes <= min(limit - plan.n_resident * plan.chunk_rows * 32, 3 * 10**10)
    assert (plan.n_resident * plan.chunk_rows >= len(points)) == (limit >= 10**11)


def test_nan_in_the_last_chunk(file):
    file[-1, -1] = np.nan
    with streamed(1000), pytest.raises(ValueError, match="X contains NaN"):
        fit(file, device="cpu")


def test_truncated_file(file):
    os.truncate(file.filename, 50_000)
    with pytest.raises(ValueError, match=r"points\.npy is truncated"):
        fit(file[::2], device="cpu")


@pytest.mark.parametrize(
    "use",
    [
        lambda file: KMeans.from_centers(np.ones((1, file.shape[1]))).transform(file),
        lambda file: KMeans.from_centers(file),
        lambda file: KMeans(2).fit(np.ones(file.shape), sample_weight=file[:, 0]),
        lambda file: KMeans(2).fit(np.ma.masked_array(file)),
        lambda file: batched_kmeans([file, file], 2),
    ],
    ids=["transform", "centers", "weights", "wrapped", "batch"],
)
def test_truncated_file_as_any_argument(file, use):
    os.truncate(file.filename, 50_000)
    with pytest.raises(ValueError, match=r"points\.npy is truncated"):
        use(file)


def test_weights_truncated_in_mid_fit(tmp_path):
    np.save(tmp_path / "weights.npy", np.arange(50_000.0))
    weights = np.load(tmp_path / "weights.npy", mmap_mode="r")

    def init(points, n_clusters, random_state):
        os.truncate(weights.filename, 50_000)
        return points[:n_clusters]

    with streamed(20_000), pytest.raises(ValueError, match=r"weights\.npy is truncated"):
        fit(datasets.gaussian(50_000, 2), weights, init=init, n_init=1, device="cpu")


def test_limit_too_small_for_the_centers(target, file):
    with pytest.raises(ValueError, match=r"memory_limit=1,000 is too small: 8 centers .* need"):
        fit(file, memory_limit=1000, device=target.device)


def test_progress_counts_chunks(file, capsys):
    with streamed(1000):
        fit(file, verbose=1, max_iter=2, device="cpu")
    assert "0/5 [00:00<?, ?chunk/s]" in capsys.readouterr().err


def interrupt_in_sweep(monkeypatch, n_sweeps):
    """Press Ctrl-C after the first chunk of that sweep. Returns weak references to the feeds."""
    sweep, feeds = StreamedSource.sweep, []

    def press():
        raise KeyboardInterrupt

    def interrupted(source, model):
        feeds.append(weakref.ref(source._feed))
        if len(feeds) == n_sweeps:
            source.on_chunk = press
        sweep(source, model)

    monkeypatch.setattr(StreamedSource, "sweep", interrupted)
    return feeds


def test_continuing_after_ctrl_c(real_target, file, monkeypatch):
    parameters = {"tol": 0, "device": real_target.device}
    feeds = interrupt_in_sweep(monkeypatch, 4)
    with streamed(1000, 1):
        with pytest.raises(KeyboardInterrupt) as caught:
            fit(file, max_iter=7, **parameters)
        gc.collect()
        assert feeds[0]() is None
        assert caught.value.n_iter == 3
        continued = fit(file, init=caught.value.centers, max_iter=4, **parameters)
    whole = fit(file, max_iter=7, **parameters)
    np.testing.assert_array_equal(continued.cluster_centers_, whole.cluster_centers_)
    np.testing.assert_array_equal(continued.labels_, whole.labels_)
