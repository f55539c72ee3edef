"""Work that the CPU skips must never change a label, at any iteration or thread count."""

import threading

import numpy as np
import pytest

from flashkm_numba import KMeans, batched_kmeans, lloyd, rules
from flashkm_numba.cpu import screening, threads
from flashkm_numba.cpu.backend import CpuBackend
from flashkm_numba.grid import choose_grid
from reference import contract, datasets, oracle
from tests.test_cpu_bounds import taking


def unit(centers):
    return (centers / oracle.lengths(centers)[:, None]).astype(centers.dtype)


def start(points, centers, metric="euclidean"):
    backend, code = CpuBackend(), rules.METRICS[metric]
    block = backend.block(points, None, np.array([0, len(points)]))
    starts, grid = np.array([0, len(centers)]), choose_grid(block, code)
    return block, lloyd.new_model(backend, centers.copy(), starts, code, grid, max_iter=100)


def checked_sweep(block, model, metric="euclidean"):
    """Sweep, and check the labels and the count of changes."""
    before = block.labels.copy() if model.progress[0, rules.N_ITER] else -1
    model.progress[0, :4] = rules.RUNNING, 1, 0, 0
    block.sweep(model)
    contract.check_labels(block.points, model.centers, block.labels, metric)
    assert model.progress[0, rules.N_CHANGED] == np.count_nonzero(block.labels != before)


def share_scored(block, model):
    n_scores = block._labeler.screening._layout.n_scores.sum()
    return n_scores / (len(block.points) * len(model.centers))


@pytest.fixture(autouse=True)
def screened():
    with taking("screen"):
        yield


LATTICE = np.indices((90, 90)).reshape(2, -1).T.astype(np.float32)


@pytest.mark.parametrize(
    ("points", "metric"),
    [
        (datasets.gaussian(8000, 3), "euclidean"),
        (datasets.gaussian(8000, 3), "cosine"),
        (datasets.with_sentinel(8000, 2), "euclidean"),
        (LATTICE, "euclidean"),
    ],
    ids=["gaussian", "cosine", "sentinel", "ties"],
)
def test_sorted_rows_skip_far_centers(points, metric):
    centers = datasets.initial_centers(points, 330)
    block, model = start(points, centers if metric == "euclidean" else unit(centers), metric)
    for _ in range(10):
        checked_sweep(block, model, metric)
        block.backend.move(model)
    assert len(block._labeler.screening._layout.order)
    assert share_scored(block, model) < 0.6


@pytest.mark.parametrize("metric", ["euclidean", "dot"])
@pytest.mark.parametrize("whole_numbers", [False, True])
def test_centers_may_rest_wake_jump_and_coincide(metric, whole_numbers, monkeypatch):
    monkeypatch.setattr(screening.Screening, "_sorting_pays", lambda *_: False)
    rng = np.random.default_rng(0)
    points = 2 * datasets.gaussian(3500, 40)
    points = points.round() if whole_numbers else points
    tidy = unit if metric == "dot" else np.round if whole_numbers else np.asarray
    block, model = start(points, tidy(points[:128] / 2), metric)
    shares = []
    for sweep in range(20):
        checked_sweep(block, model, metric)
        shares.append(share_scored(block, model))
        movers = rng.choice(40, 0 if sweep == 12 else 10, replace=False)
        steps = rng.normal(size=(len(movers), 40)) * rng.choice([1e-6, 0.3, 5], (len(movers), 1))
        model.centers[movers] = tidy(model.centers[movers] + steps)
        model.centers[movers[:2]] = model.centers[rng.choice(128, len(movers[:2]))]
    assert np.median(shares) < 0.6


def test_replaced_labels_are_not_trusted():
    points = datasets.gaussian(8000, 3)
    block, model = start(points, datasets.initial_centers(points, 330))
    for _ in range(3):
        checked_sweep(block, model)
    block.labels = np.zeros(len(points), np.int32)
    checked_sweep(block, model)


def test_a_batch_sorts_and_finishes_as_its_problems_do_alone():
    sizes = [(9000, 300), (70, 3), (7000, 100), (400, 30), (5, 5)]
    problems = [datasets.gaussian(n, 2, seed=n) for n, _ in sizes]
    seeds = [points[:k] for points, (_, k) in zip(problems, sizes, strict=True)]
    batch = batched_kmeans(problems, [k for _, k in sizes], init=seeds, tol=1e-3, device="cpu")
    assert len(set(batch.n_iter.tolist())) > 3
    for p, (points, init) in enumerate(zip(problems, seeds, strict=True)):
        alone = KMeans(len(init), init=init, tol=1e-3, device="cpu").fit(points)
        contract.check_labels(points, batch.centers[p], batch.labels[p])
        np.testing.assert_array_equal(batch.centers[p], alone.cluster_centers_)


@pytest.mark.parametrize("way", ["screen", "direct"])
@pytest.mark.parametrize("n_features", [3, 21, 400])
def test_any_number_of_threads_gives_the_same_bits(n_features, way, monkeypatch):
    points = datasets.blobs(9000 if n_features < 100 else 900, n_features, 12)
    weights = np.random.default_rng(0).random(len(points))
    monkeypatch.setattr(threads, "_THREAD_COST", 1)
    monkeypatch.setattr(threads, "LEAST_SHARED_COST", 2)
    monkeypatch.setattr(threads, "LONGEST_CALL", 100_000)
    monkeypatch.setattr(threads, "_SHORTEST_CALL", 1)
    models = []
    for count in 1, 2, 7:
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        model = KMeans(200, max_iter=8, random_state=0, device="cpu")
        with taking(way):
            models.append(model.fit(points, sample_weight=weights))
        contract.check_same_bits(models[0], model)


def test_work_goes_on_if_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threads, "_pool", threads._Pool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(threads, "thread_count", lambda: 3)
    seen = []
    threads.share(range(100), 1e9, lambda some, worker: seen.extend(some))
    assert seen == list(range(100))


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_any_thread_reaches_the_caller(failing, monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    both_at_work = threading.Barrier(2, timeout=60)

    def work(some, worker):
        both_at_work.wait()
        if worker == failing:
            raise MemoryError

    with pytest.raises(MemoryError):
        threads.share(range(2), 1e9, work)
