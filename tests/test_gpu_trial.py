"""A long screen is looked at before a fit's first scan, and starts over if it is blinded."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flashkm_numba import KMeans, lloyd, rules
from flashkm_numba.gpu import plan, tending
from flashkm_numba.gpu.kernels.doubts import N_HANDED_OVER, N_HARD
from flashkm_numba.gpu.tending import Tactics
from flashkm_numba.gpu.tiles import Screen
from reference import contract, datasets, oracle
from tests.gpu_labeling import EMULATED, REAL, opened, prepare
from tests.test_streaming import streamed

BACK_ENDS = [EMULATED[-1], REAL[-1]]


@pytest.fixture(autouse=True)
def verdicts(monkeypatch):
    """Every screen counts as long. This lists what came of each trial."""
    after_trial, found = tending.after_trial, []

    def noted(*arguments):
        found.append(after_trial(*arguments))
        return found[-1]

    monkeypatch.setattr(tending, "after_trial", noted)
    monkeypatch.setattr(plan, "worth_a_look", lambda *_: True)
    monkeypatch.setattr(plan, "count_frames", lambda *_: 4)
    monkeypatch.setattr(plan, "framing_saves", lambda *facts: facts[3] - 0.1)
    monkeypatch.setattr(plan, "microseconds", lambda kernel, *_: not isinstance(kernel, Screen))
    return found


def tight_groups(n_points):
    """Two groups in turns, each far too tight for float16."""
    sides = np.arange(n_points, dtype="f4")[:, None] % 2
    return 1e-4 * datasets.gaussian(n_points, 5) + sides


@pytest.mark.parametrize("name", BACK_ENDS)
@pytest.mark.parametrize("n_frames", [1, 4])
def test_the_first_pass_does_not_scan_the_rows_that_blind_it(name, n_frames, verdicts, monkeypatch):
    monkeypatch.setattr(plan, "count_frames", lambda *_: n_frames)
    n_points, n_clusters = (92, 80) if name in EMULATED else (20_002, 600)
    points = tight_groups(n_points)
    with opened(name) as backend:
        block, model = prepare(backend, points, points[:n_clusters], trial=True)
        block.label(model)
        labels, program = backend.download(block.labels), block.sweeper(model).program
        assert program.fetch(program.parts.assignment.hard.counts)[N_HARD] < n_points / 10
    assert_array_equal(labels, oracle.nearest(points, points[:n_clusters]))
    assert (verdicts[0].n_frames, verdicts[0].blinding) == (n_frames, n_frames == 1)


@pytest.mark.parametrize("name", BACK_ENDS)
def test_a_lone_pass_hands_over_without_a_wait(name, verdicts):
    n_points, n_clusters = (92, 80) if name in EMULATED else (20_002, 600)
    points = tight_groups(n_points)
    with opened(name) as backend:
        block = backend.block(backend.upload(points), None, np.array([0, n_points]))
        centers, starts = backend.upload(points[:n_clusters]), np.array([0, n_clusters])
        model = lloyd.new_model(backend, centers, starts, rules.EUCLIDEAN)
        block.label(model)
        labels, program = backend.download(block.labels), block.sweeper(model).program
        assert program.fetch(program.parts.assignment.hard.counts)[N_HANDED_OVER] > n_points / 2
    assert_array_equal(labels, oracle.nearest(points, points[:n_clusters]))
    assert not verdicts


@pytest.mark.parametrize("name", BACK_ENDS)
def test_rows_that_no_center_reaches_can_join_frames(name, verdicts):
    points = datasets.gaussian(40, 5)
    centers = 1e7 * datasets.gaussian(3, 5, seed=1)
    with opened(name) as backend:
        block, model = prepare(backend, points, centers, trial=True)
        sweeper = block.sweeper(model)
        sweeper.program.run(sweeper.program.parts.label.cut(sweeper.program.parts.n_before_scan)[0])
        assert backend.download(block.labels).min() >= 0
        block.label(model)
        assert_array_equal(backend.download(block.labels), oracle.nearest(points, centers))
    assert verdicts[0].blinding


@pytest.mark.parametrize("streams", [False, True])
def test_a_blinded_screen_leaves_the_sums_and_the_history_alone(gpu_target, streams, verdicts):
    n_points, n_clusters = gpu_target.size((20_002, 600), (184, 80))
    points = tight_groups(n_points)
    settings = {"init": points[:n_clusters], "max_iter": 2, "tol": 0}
    with streamed(n_points // 2) if streams else nullcontext():
        model = gpu_target.fit(points, **settings)
    on_cpu = KMeans(n_clusters, device="cpu", **settings).fit(points)
    contract.check_same_bits(model, on_cpu)
    assert_array_equal(model.history_, on_cpu.history_)
    assert any(verdicts) != streams


def test_plain_data_is_tried_once(gpu_target, verdicts):
    points = datasets.gaussian(90, 5)
    gpu_target.fit(points, init=points[:3], max_iter=3, tol=0)
    assert verdicts == [None]


@pytest.mark.parametrize("name", BACK_ENDS)
def test_a_later_trial_starts_over_from_the_labels_of_the_sums(name, monkeypatch):
    points, results = datasets.gaussian(90, 5), []
    for verdict in (None, Tactics(blinding=True)):
        with opened(name) as backend:
            block, model = prepare(backend, points, points[:4], max_iter=9)
            sweeper = block.sweeper(model)
            sweeper.step()
            sweeper.replan(Tactics(on_trial=True))
            monkeypatch.setattr(tending, "after_trial", lambda *_, answer=verdict: answer)
            sweeper.step()
            assert sweeper.tactics.blinding == bool(verdict)
            results.append([*map(backend.download, (model.sums, model.progress))])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("name", BACK_ENDS)
def test_a_fit_takes_up_its_screen_again_once_equal_centers_have_spread(name, verdicts):
    n_points, n_clusters = (200, 70) if name in EMULATED else (20_000, 600)
    points = datasets.gaussian(n_points, 5)
    points[: n_points // 2] = 0
    with opened(name) as backend:
        block, model = prepare(backend, points, points[:n_clusters], max_iter=2, trial=True)
        fit = lloyd.run(block, model)
        assert any(verdict and verdict.blinding for verdict in verdicts)
        assert not block.sweeper(model).tactics.blinding
        labels = backend.download(fit.labels)
    assert_array_equal(labels, oracle.lloyd(points, points[:n_clusters], max_iter=2).labels)
