"""Local frames change no label, and leave fewer rows in doubt."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flashkm_numba import KMeans, lloyd, rules
from flashkm_numba.gpu import plan, tending
from flashkm_numba.gpu.kernels.doubts import N_DOUBTS, N_HARD
from flashkm_numba.gpu.tending import Tactics
from flashkm_numba.gpu.tiles import Screen
from reference import datasets, oracle
from tests.gpu_labeling import EMULATED, REAL, close_calls, opened, prepare

SCREENS = [EMULATED[-1], *REAL[1:]]


def far_apart(n_points, n_features, dtype="f4", spread=1e-2, n_groups=2):
    """Groups that are tight for float16, in no order."""
    rng = np.random.default_rng(0)
    middles = rng.uniform(-10, 10, (n_groups, n_features))
    noise = spread * rng.normal(size=(n_points, n_features))
    return (middles[rng.integers(n_groups, size=n_points)] + noise).astype(dtype)


def undecided(backend, block, model, points, metric):
    """Check the labels, and count the rows that the screen left."""
    block.label(model)
    centers, program = backend.download(model.centers), block.sweeper(model).program
    assert_array_equal(backend.download(block.labels), oracle.nearest(points, centers, metric))
    assignment = program.parts.assignment
    doubts = program.fetch(assignment.doubts.tallies)[:, N_DOUBTS].sum()
    return doubts + program.fetch(assignment.hard.counts)[N_HARD]


def before_and_after(name, points, centers, n_frames, metric="euclidean"):
    with opened(name) as backend:
        block, model = prepare(backend, points, centers, rules.METRICS[metric], max_iter=9)
        before = undecided(backend, block, model, points, metric)
        block.sweeper(model).replan(Tactics(n_frames=n_frames))
        block.labels[...] = 0  # so that a row which no tile has would show
        return before, undecided(backend, block, model, points, metric)


@pytest.mark.parametrize("name", SCREENS)
@pytest.mark.parametrize(
    ("dtype", "metric"), [("f4", "euclidean"), ("f8", "euclidean"), ("f4", "cosine")]
)
def test_tight_groups_get_a_frame_each(name, dtype, metric):
    n_points, n_features = (90, 6) if name in EMULATED else (6001, 70)
    points = far_apart(n_points, n_features, dtype, spread=0.03)
    centers = points[: n_points // 9]
    if metric == "cosine":
        centers = (centers / oracle.lengths(centers)[:, None]).astype(dtype)
    before, after = before_and_after(name, points, centers, 7, metric)
    assert before > n_points / 2 > 2 * after


@pytest.mark.parametrize("name", SCREENS)
@pytest.mark.parametrize("n_features", [5, 300])
def test_close_calls_are_right_in_every_frame(name, n_features):
    rng, n_points = (
        np.random.default_rng(0),
        4000 // (n_features + 100) if name in EMULATED else 3000,
    )
    groups = [close_calls(rng, n_points, n_features, 4, offset) for offset in (-300, 0, 40)]
    points, centers = map(np.concatenate, zip(*groups, strict=True))
    assert before_and_after(name, rng.permutation(points), centers, 5)[1] > n_points


@pytest.mark.parametrize("name", SCREENS)
def test_pivots_may_be_wild_or_the_same_row(name):
    points = far_apart(80, 5)
    points[10], points[30:] = datasets.MISSING, points[30]
    points[3, 0] = 3e4  # within reach of the problem's own frame alone
    assert before_and_after(name, points, points[8:32:2], 5)[1] < len(points)


@pytest.mark.parametrize("name", SCREENS)
def test_a_wide_cloud_far_out_keeps_to_the_frame_that_reaches_it(name):
    points = datasets.gaussian(80, 5)
    points[[10, 11, 12]] = 4e4 + 3e3 * points[[10, 11, 12]]  # the first is a pivot
    before, after = before_and_after(name, points, points[8:14], 5)
    assert after <= before


@pytest.mark.parametrize("metric", ["euclidean", "dot"])
def test_frames_go_with_weights_empty_clusters_and_a_stand_in(gpu_target, metric, monkeypatch):
    revised, counts = tending.revised, []

    def counted(*arguments):
        counts.append((tactics := revised(*arguments)).n_frames)
        return tactics

    monkeypatch.setattr(tending, "revised", counted)
    monkeypatch.setattr(tending, "_framing_saves", lambda *_: 1.0)
    monkeypatch.setattr(tending, "LOOKS", (1,))
    monkeypatch.setattr(plan, "worth_a_look", lambda *_: True)
    monkeypatch.setattr(plan, "count_frames", lambda *_: 4)
    monkeypatch.setattr(plan, "stand_in", lambda _, device: plan.direct_kernels(4, device)[0])
    monkeypatch.setattr(plan, "microseconds", lambda kernel, *_: not isinstance(kernel, Screen))
    points = far_apart(gpu_target.size(5000, 60), 4)
    weights, init = np.linspace(0, 3, len(points)), points[[1, 1, 1, 2, 3, 4, 5]]
    settings = {"init": init, "metric": metric, "max_iter": 3, "tol": 0}
    model = gpu_target.fit(points, weights=weights, **settings)
    on_cpu = KMeans(len(init), device="cpu", **settings).fit(points, sample_weight=weights)
    assert_array_equal(model.cluster_centers_, on_cpu.cluster_centers_)
    assert counts[0] == 4


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
def test_a_fit_takes_local_frames_by_itself_and_keeps_its_bits(name, monkeypatch):
    if name in EMULATED:
        points, n_clusters = far_apart(90, 6), 8
    else:
        points, n_clusters = datasets.photo_patches(262_144), 1024
    fits = []
    for looks in (True, False):
        monkeypatch.setattr(plan, "worth_a_look", lambda *_, answer=looks: answer)
        with opened(name) as backend:
            block, model = prepare(backend, points, points[:n_clusters], max_iter=12)
            fit = lloyd.run(block, model)
            assert (
                bool(len(block.sweeper(model).program.parts.assignment.layout.frame.order)) == looks
            )
            fits.append((*map(backend.download, (fit.labels, model.centers)), fit.history))
    np.testing.assert_equal(*fits)
