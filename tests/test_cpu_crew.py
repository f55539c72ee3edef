"""Threads that share the sweeps of one problem give the bits of one thread, whenever they come."""

import numpy as np
import pytest

from flashkm_numba import KMeans
from flashkm_numba.cpu import crew, dense, threads
from flashkm_numba.cpu.labeler import Labeler
from reference import contract, datasets
from tests.test_cpu_bounds import taking

POINTS = datasets.gaussian(9001, 21)
WEIGHTS = np.random.default_rng(0).random(len(POINTS))


def fit(n_hands, monkeypatch, metric="euclidean"):
    init = POINTS[:9].copy()
    init[3] = init[2]  # starves at once
    monkeypatch.setattr(threads, "thread_count", lambda: 1 + n_hands)
    monkeypatch.setattr(Labeler, "count_hands", lambda _: n_hands)
    model = KMeans(9, init=init, max_iter=70, tol=0, metric=metric, device="cpu")
    with taking("direct"):
        return model.fit(POINTS, sample_weight=WEIGHTS)


def check_same(one, other):
    contract.check_same_bits(one, other)
    np.testing.assert_array_equal(one.history_, other.history_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("n_hands", [1, 5])
def test_a_crew_ends_as_one_thread_does(n_hands, metric, monkeypatch):
    alone = fit(0, monkeypatch, metric)
    contract.check_fit(POINTS, alone, WEIGHTS, metric)
    for _ in range(5):
        check_same(fit(n_hands, monkeypatch, metric), alone)


def test_hands_that_leave_early_are_not_waited_for(monkeypatch):
    alone = fit(0, monkeypatch)
    monkeypatch.setattr(dense, "new_crew", lambda *a: crew.new_crew(*a)._replace(patience=300))
    check_same(fit(3, monkeypatch), alone)


def test_hands_that_come_after_the_end_do_nothing(monkeypatch):
    alone, hands, kernel = fit(0, monkeypatch), set(), dense.iterate_problems

    def iterate(problems, n_iterations, team, hand, *rest):
        hands.add(hand)
        kernel(problems, n_iterations, team._replace(patience=2**62), hand, *rest)

    monkeypatch.setattr(dense, "iterate_problems", iterate)
    monkeypatch.setattr(threads._Pool, "submit", lambda *_: [])  # so the caller makes every call
    check_same(fit(2, monkeypatch), alone)
    assert hands == {0, 1, 2}
