"""Each way of screening against the oracle, on inputs made to break its bounds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from flashkm_numba import lloyd, rules
from flashkm_numba.gpu import plan, screening, tending
from flashkm_numba.gpu.assign import DirectAssignment
from flashkm_numba.gpu.kernels import certify, direct, doubts, screen_mma
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.tiles import Direct
from flashkm_numba.grid import choose_grid
from flashkm_numba.interface import Scattered
from reference import datasets, oracle
from tests.gpu_labeling import (
    EMULATED,
    REAL,
    check_labels,
    close_calls,
    mutated,
    opened,
    planned,
    prepare,
)

emulator = pytest.importorskip("lessons.lab.emulator")


@pytest.mark.parametrize("name", EMULATED + REAL)
def test_close_calls(name):
    emulated = name in EMULATED

    @settings(max_examples=4 if emulated else 30)
    @given(
        st.integers(0, 2**32),
        st.sampled_from([5, 20] if emulated else [5, 100, 300]),
        st.sampled_from([0.0, 30.0]),
        st.sampled_from([0.0, 0.1, 10.0]),
        st.sampled_from([None, None, 0x38, 0x3D]),  # as every byte of a float32: 4e-5 and 0.05
    )
    def check(seed, n_features, offset, spread, discount):
        shape = (48, n_features, 9) if emulated else (3001, n_features, 301)
        points, centers = close_calls(np.random.default_rng(seed), *shape, offset, spread)
        with opened(name) as backend:
            check_labels(backend, points, centers, None if "direct" in name else discount)

    check()


@pytest.mark.gpu
@pytest.mark.parametrize("n_features", [16, 17, 48, 64, 144, 160, 176, 256, 257, 1030])
def test_every_size_of_tile(n_features):
    points, centers = close_calls(np.random.default_rng(0), 30_011, n_features, 531, spread=0.3)
    with opened("own") as backend:
        check_labels(backend, points[:: 1 + n_features // 64], centers)


@pytest.mark.gpu
@pytest.mark.parametrize("n_features", [20, 150, 300])
@pytest.mark.parametrize("tile_rows", [64, 128, 192])
def test_a_launch_may_leave_consumers_out(n_features, tile_rows, monkeypatch):
    monkeypatch.setattr(plan, "tile_rows", lambda screen, *_: min(tile_rows, screen.tile_rows))
    points, centers = close_calls(np.random.default_rng(0), 30_011, n_features, 250, spread=0.3)
    with opened("own") as backend:
        check_labels(backend, points, centers)


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
@pytest.mark.parametrize("spread", [1e-4, 1.0])
def test_the_direct_kernel_stands_in_for_a_blinded_screen(name, spread, monkeypatch):
    n_points, n_clusters = (90, 80) if name in EMULATED else (10_000, 2000)
    points = spread * datasets.gaussian(n_points, 4) + np.arange(n_points, dtype="f4")[:, None] % 2
    monkeypatch.setattr(plan, "stand_in", lambda _, device: plan.direct_kernels(4, device)[0])
    monkeypatch.setattr(plan, "microseconds", lambda kernel, *_: isinstance(kernel, Direct))
    with opened(name) as backend:
        program = check_labels(backend, points, points[:n_clusters])
        counts = program.fetch(program.parts.assignment.hard.counts)
    assert counts[doubts.N_HARD] == 0
    assert (counts[doubts.N_HANDED_OVER] > 0) == (spread < 1)


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
def test_a_fit_drops_a_screen_that_cannot_tell_the_centers_apart(name, monkeypatch):
    n_points, n_clusters = (90, 80) if name in EMULATED else (20_000, 600)
    points = 1e-4 * datasets.gaussian(n_points, 5) + np.arange(n_points, dtype="f4")[:, None] % 2
    fits = []
    for looks in (True, False):
        monkeypatch.setattr(plan, "worth_a_look", lambda *_, answer=looks: answer)
        monkeypatch.setattr(tending, "LOOKS", (1,))
        monkeypatch.setattr(plan, "count_frames", lambda *_: 1)
        with opened(name) as backend:
            block, model = prepare(backend, points, points[:n_clusters], max_iter=2)
            fit = lloyd.run(block, model)
            assert (
                isinstance(block.sweeper(model).program.parts.assignment, DirectAssignment) == looks
            )
            fits.append((*map(backend.download, (fit.labels, model.centers)), fit.history))
    np.testing.assert_equal(*fits)
    assert_array_equal(fits[0][0], oracle.nearest(points, fits[0][1]))


def test_rows_longer_than_the_registers():
    points, centers = close_calls(np.random.default_rng(0), 20, 131, 5)
    with opened("emulated mma_k16") as backend:
        assert not check_labels(backend, points, centers).parts.assignment.screen.resident


@pytest.mark.parametrize("name", ["emulated mma_k16", REAL[-1]])
def test_more_candidates_than_there_is_room_for(name):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(20, 6)).astype(np.float32)
    centers = np.repeat(points[:1], 300 if name == "own" else 70, axis=0)
    centers += 1e-6 * rng.normal(size=centers.shape).astype(np.float32)
    with opened(name) as backend:
        program = check_labels(backend, points, centers)
        assert program.fetch(program.parts.assignment.hard.counts)[1] == len(points)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["own", "mma_k16", "mma_k8"])
@pytest.mark.parametrize("n_features", [128, 1024])
def test_the_tensor_cores_drift_no_more_than_assumed(name, n_features, monkeypatch):
    """Truncation is worst when every product is just too small to count beside the sum."""
    rng = np.random.default_rng(0)
    sizes = 2 ** rng.uniform(-16, -6, (2048, 1))
    points = (sizes * rng.uniform(0.9, 1, (2048, n_features))).astype(np.float16)
    points[:, 0] = rng.uniform(1, 2, 2048)
    points = np.concatenate([points, -points]).reshape(2, -1, n_features).swapaxes(0, 1)
    points = points.reshape(-1, n_features).astype(np.float32)
    centers = np.full((2, n_features), -(2.0**-11), np.float32)
    centers[:, 0] = 0.5, -0.5
    with opened(name) as backend:
        monkeypatch.setattr(Rows, "frame", lambda rows, shifted, f=Rows.frame: f(rows, False))
        block, model = prepare(backend, points, centers)
        block.label(model)
        program = block.sweeper(model).program
        assignment = program.parts.assignment
        words = program.fetch(assignment.operands.words).view(np.float16)
        seen = program.fetch(assignment.operands.results)[:, 0].copy().view(np.float32)
        half_norms = program.fetch(assignment.operands.row_info)[:, 0].astype(np.float64)
    rows = words.reshape(points.shape).astype(np.float64)
    scaled = centers * (rows[0, 0] / points[0, 0])
    start = half_norms[:, None] + (scaled.astype(np.float64) ** 2).sum(axis=1) / 2
    exact = (start - rows @ scaled.T).min(axis=1)
    worst = (abs(seen - exact) / start[:, 0]).max()
    print(f"{name}, {n_features} features: {worst / assignment.drift:.2f} of the allowance")
    assert assignment.drift / 100 < worst < assignment.drift


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
@pytest.mark.parametrize(("n_features", "dtype"), [(3, "f4"), (20, "f8"), (70, "f4"), (600, "f2")])
def test_few_centers(name, n_features, dtype):
    n_points = 12 + 600 // n_features if name in EMULATED else 5003
    points, centers = close_calls(np.random.default_rng(0), n_points, n_features, 9, spread=10.0)
    with planned(name, plan.few_kernel(n_features)) as backend:
        check_labels(backend, points.astype(dtype), centers)


@pytest.mark.parametrize("name", [EMULATED[0], EMULATED[-1], *REAL])
@pytest.mark.parametrize(
    ("columns", "n_clusters"),
    [(slice(8), 3), (slice(None, None, -2), 3), (slice(8), 40)],
    ids=["aligned", "odd", "sorted"],
)
def test_scattered_problems_are_read_where_they_lie(name, columns, n_clusters):
    rng, starts = np.random.default_rng(0), np.array([0, 30, 71])
    wholes = [rng.normal(size=shape).astype(np.float32) for shape in ((30, 12), (82, 12))]
    center_starts, fits = np.array([0, 3, 3 + n_clusters]), []
    with opened(name) as backend:
        parts = [backend.upload(whole)[::step, columns] for step, whole in enumerate(wholes, 1)]
        places = np.array([(backend.runtime.address(part), *part.strides) for part in parts])
        joined = np.concatenate(parts)
        for points in (Scattered(places, joined.shape, joined.dtype, parts), joined):
            block = backend.block(points, None, starts)
            seeds = block.plus_plus(None, starts, np.full((4, 2), 0.3), np.array([0, 2, 4]))
            centers = block.take(np.r_[0, 1, 1, 30 : 30 + n_clusters])
            grid = choose_grid(block, rules.EUCLIDEAN)
            model = lloyd.new_model(backend, centers, center_starts, rules.EUCLIDEAN, grid, 2)
            fit = lloyd.run(block, model)
            fits.append((seeds, *map(backend.download, (fit.labels, centers)), fit.inertia))
    np.testing.assert_equal(*fits)


def test_a_dropped_barrier_is_caught(monkeypatch):
    broken = mutated(screen_mma, "cuda.syncthreads()\n        wraps", "wraps")
    monkeypatch.setattr(screening, "mma_kernel", broken.mma_kernel)
    with opened("emulated mma_k16") as backend, pytest.raises(emulator.KernelFault):
        check_labels(backend, *close_calls(np.random.default_rng(0), 20, 8, 5))


def test_a_shrunken_margin_is_caught(monkeypatch):
    broken = mutated(
        certify, "return float32(SAFETY) * (rounding", "return float32(0.1) * (rounding"
    )
    monkeypatch.setattr(screening, "certify", broken.certify)
    with opened("emulated mma_k16") as backend, pytest.raises(AssertionError, match="Mismatched"):
        check_labels(backend, *close_calls(np.random.default_rng(0), 96, 5, 9))


def test_a_shrunken_direct_limit_is_caught(monkeypatch):
    broken = mutated(direct, "if not bits_float32(runner_up) > limit", "if runner_up == best")
    monkeypatch.setattr("flashkm_numba.gpu.assign.direct_kernel", broken.direct_kernel)
    with opened("emulated direct") as backend, pytest.raises(AssertionError, match="Mismatched"):
        check_labels(backend, *close_calls(np.random.default_rng(0), 300, 20, 4, spread=10.0))
