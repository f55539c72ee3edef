"""What only a real GPU can show: pinned staging, streams, and its memory pool."""

import numpy as np
import pytest

from flashkm_numba import devices
from reference import datasets
from tests.test_streaming import check_same_fit, fit, interrupt_in_sweep, streamed

pytestmark = pytest.mark.gpu

LIMIT = 60 * 10**6


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture(scope="module")
def points():
    return datasets.gaussian(1_500_001, 20)


@pytest.fixture(scope="module")
def parameters(points):
    return {"n_clusters": 50, "init": points[[0, *range(49)]], "max_iter": 4, "device": "cuda"}


@pytest.fixture(scope="module")
def whole(points, parameters):
    return fit(points, **parameters)


def pinned(array):
    import cupyx

    copy = cupyx.empty_pinned(array.shape, array.dtype)
    copy[...] = array
    return copy


@pytest.mark.parametrize("prepare", [np.asarray, np.asfortranarray, pinned])
def test_lanes_copy_both_ways(cupy, points, prepare):
    from flashkm_numba.gpu.runtime import Copy

    back = prepare(np.zeros_like(points))
    with devices.open_gpu(None) as backend:
        there, lane = backend.upload(prepare(points)), backend.runtime.lane()
        there *= 2
        lane.start([Copy(there, back, upward=False)])
        lane.wait()
    np.testing.assert_array_equal(back, 2 * points)


@pytest.mark.parametrize("prepare", [np.asarray, pinned])
@pytest.mark.parametrize(("n_resident", "labels_travel"), [(0, True), (3, True), (3, False)])
def test_overlap_changes_no_bit(
    cupy, points, parameters, whole, prepare, n_resident, labels_travel
):
    with streamed(200_000, n_resident, labels_travel), cupy.cuda.Stream(non_blocking=True):
        check_same_fit(fit(prepare(points), **parameters), whole)


def test_keeps_to_the_limit_idle_blocks_included(cupy, points, parameters, whole):
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        model = fit(points, memory_limit=LIMIT, **parameters)
    assert 0 < pool.total_bytes() <= LIMIT < points.nbytes
    check_same_fit(model, whole)


@pytest.mark.parametrize("shape", [(3_000_000, 2, 300), (20_000, 700, 1500)], ids=str)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_limit_covers_empty_clusters_and_restarts(cupy, shape, metric):
    points, pool, limit = datasets.gaussian(*shape[:2]), cupy.cuda.MemoryPool(), 2 * LIMIT
    parameters = {"n_clusters": shape[2], "max_iter": 2, "n_init": 3, "metric": metric}
    parameters |= {"init": lambda X, k, random_state: X[[random_state.randint(99)] * k]}
    with cupy.cuda.using_allocator(pool.malloc):
        model = fit(points, memory_limit=limit, device="cuda", **parameters)
    assert pool.total_bytes() <= limit
    check_same_fit(model, fit(points, device="cuda", **parameters))


def test_streams_by_itself_when_memory_is_short(cupy, points, parameters, whole):
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + LIMIT)
    try:
        check_same_fit(fit(points, **parameters), whole)
    finally:
        pool.set_limit(0)


def test_a_limit_on_rows_that_are_on_the_gpu(cupy, points, parameters, whole):
    model = fit(cupy.asarray(points), memory_limit=LIMIT, **parameters)
    np.testing.assert_array_equal(model.labels_.get(), whole.labels_)
    np.testing.assert_array_equal(model.cluster_centers_.get(), whole.cluster_centers_)


def test_ctrl_c_frees_the_buffers(cupy, points, parameters, monkeypatch):
    pool = cupy.get_default_memory_pool()
    before = pool.used_bytes()
    interrupt_in_sweep(monkeypatch, 3)
    with streamed(200_000, 2, False), pytest.raises(KeyboardInterrupt) as caught:
        fit(points, **parameters)
    assert caught.value.centers.shape == (50, 20)
    assert pool.used_bytes() - before < 10**6  # the model, and cached tables
