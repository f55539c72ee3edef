"""Skipping panels changes no label."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flashkm_numba import lloyd, rules
from flashkm_numba.gpu import plan, screening
from flashkm_numba.gpu.kernels import reach
from flashkm_numba.gpu.skipping import Orders
from flashkm_numba.gpu.tending import Tactics
from reference import datasets, oracle
from tests.gpu_labeling import EMULATED, REAL, mutated, opened, prepare


def skipping_fit(backend, points, centers, metric="euclidean"):
    """Check the labels at every iteration; the share of panels that the last one visited."""
    block, model = prepare(backend, points, centers, rules.METRICS[metric], max_iter=100)
    block.sweep(model)
    assert block.sweeper(model).tend(1)
    rng, now = np.random.default_rng(0), centers
    for push in (0, 0.02, 0.3, 0.4):
        now = now + np.float32(push) * rng.normal(size=now.shape).astype(np.float32)
        now = now.max(axis=0) - now if push == 0.4 else now  # all cross to the other side
        if metric != "euclidean":
            now = (now / oracle.lengths(now)[:, None]).astype(np.float32)
        model.centers[...] = backend.upload(now)
        block.label(model)
        assert_array_equal(backend.download(block.labels), oracle.nearest(points, now, metric))
        if push == 0.02:
            program = block.sweeper(model).program
            visits = program.fetch(program.parts.assignment.operands.visits)
    return visits[:, 0].mean() / (visits.shape[1] - 1)


def along_a_line(n_points, n_clusters):
    rng = np.random.default_rng(0)
    line = np.linspace(0, n_clusters, n_points)[:, None] * np.array([1, 0, 0, 0, 0])
    points = rng.permutation(line + 0.05 * rng.normal(size=line.shape)).astype(np.float32)
    return points, points[:n_clusters].copy()


def test_skipping_on_the_emulator():
    with opened("emulated mma_k16") as backend:
        assert skipping_fit(backend, *along_a_line(112, 100)) < 0.9


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "metric"), [("own", "euclidean"), ("own", "cosine"), ("mma_k16", "euclidean")]
)
def test_skipping(name, metric, monkeypatch):
    monkeypatch.setattr(plan, "skipping_saves", lambda *_: np.inf)
    points = datasets.blobs(20_000, 100, 100).astype(np.float32)
    centers = points[:1000]
    if metric != "euclidean":
        centers = (centers / oracle.lengths(centers)[:, None]).astype(np.float32)
    with opened(name) as backend:
        assert skipping_fit(backend, points, centers, metric) < 0.95


def skipping_in_order(backend, points, centers, place_labels):
    """A block that has swept once, and skips from now on. Its rows stay in their order."""
    block, model = prepare(backend, points, centers, max_iter=100)
    block.sweep(model)
    padded = np.full(len(block.sweeper(model).program.parts.assignment.panels.labels), -1, np.int32)
    padded[: len(centers)] = place_labels
    rows = np.arange(len(points), dtype=np.int32)
    block.sweeper(model).replan(
        Tactics(orders=Orders(backend.upload(padded), backend.upload(rows)))
    )
    block.label(model)
    return block, model


@pytest.mark.parametrize(
    ("name", "n_features", "n_clusters"),
    [
        ("emulated mma_k16", 5, 140),
        pytest.param("mma_k8", 40, 1001, marks=pytest.mark.gpu),
        *(pytest.param("own", n, 1001, marks=pytest.mark.gpu) for n in (20, 100, 300)),
    ],
)
def test_a_triangle_of_scores_gives_every_gap(name, n_features, n_clusters):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(n_clusters, n_features)).astype(np.float32)
    place_labels = rng.permutation(n_clusters)
    with opened(name) as backend:
        block, model = skipping_in_order(backend, centers[:20], centers, place_labels)
        program = block.sweeper(model).program
        operands, width = program.parts.assignment.of_centers, program.parts.assignment.screen.width
        gaps = program.fetch(operands.results).view(np.float32)
        rounded = program.fetch(operands.words).view(np.float16).reshape(n_clusters, -1)
    scores = oracle.squared_distances(rounded, rounded[place_labels]) / 2
    expected = np.minimum.reduceat(scores, np.arange(0, n_clusters, width), axis=1)
    np.testing.assert_allclose(gaps, expected, atol=1e-3 * expected.mean())


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
def test_rows_whose_center_leaves_the_screen_visit_every_panel(name):
    """That center's gaps to earlier panels come from its column, whose scores are all huge."""
    rng = np.random.default_rng(0)
    points, centers = (rng.normal(size=(n, 5)).astype(np.float32) for n in (48, 131))
    points[0, 0] = 240_000  # the screen reaches 2**18 in this frame
    centers[:128, 0] = -100_000  # so that the other rows need only the last panel
    centers[[0, -2, -1], 0] = 241_500, 240_010, 246_000
    with opened(name) as backend:
        block, model = skipping_in_order(backend, points, centers, range(131))
        centers[-2, 0] = 264_000
        model.centers[...] = backend.upload(centers)
        block.label(model)
        assert_array_equal(backend.download(block.labels), oracle.nearest(points, centers))


@pytest.mark.gpu
def test_rows_that_have_no_center_nearby_spoil_no_tile_of_the_others(monkeypatch):
    monkeypatch.setattr(plan, "skipping_saves", lambda *_: np.inf)
    rng = np.random.default_rng(0)
    middles = rng.uniform(-10, 10, (1500, 32)).astype(np.float32)
    points = middles[rng.integers(1500, size=15_000)] + datasets.gaussian(15_000, 32) / 2
    with opened("own") as backend:
        assert skipping_fit(backend, points, middles[:1280]) < 0.5


@pytest.mark.gpu
def test_a_fit_that_skips_has_the_bits_of_one_that_does_not(monkeypatch):
    points, fits = datasets.photo_patches(100_000), []
    for may_skip in (True, False):
        monkeypatch.setattr(plan, "skipping_saves", lambda *_, answer=may_skip * 1e9: answer)
        with opened("own") as backend:
            block, model = prepare(backend, points, points[::50], max_iter=12)
            fit = lloyd.run(block, model)
            assert (
                bool(len(block.sweeper(model).program.parts.assignment.operands.order)) == may_skip
            )
            fits.append(
                (backend.download(fit.labels), backend.download(model.centers), fit.history)
            )
    np.testing.assert_equal(*fits)


def test_a_shrunken_reach_is_caught(monkeypatch):
    broken = mutated(reach, "radii[row] + moves[label]", "radii[row]")
    monkeypatch.setattr(screening, "list_visits", broken.list_visits)
    with opened("emulated mma_k16") as backend, pytest.raises(AssertionError, match="Mismatched"):
        skipping_fit(backend, *along_a_line(112, 100))
