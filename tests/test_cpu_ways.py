"""Each way of labeling dense rows must give the oracle's labels, whichever the costs would pick."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from flashkm_numba import KMeans, batched_kmeans, rules
from flashkm_numba.cpu import dense, few, labeler, reorder
from flashkm_numba.cpu.block import Block
from flashkm_numba.cpu.dense import DenseBlock
from reference import contract, datasets, oracle
from tests.test_cpu_backend import LAYOUTS, block_of, model_of
from tests.test_cpu_bounds import WOBBLES, between, hostile_centers, taking
from tests.test_cpu_skipping import checked_sweep, start, unit
from tests.test_streaming import fit as fit_quietly
from tests.test_streaming import streamed

WAYS = ["screen", "direct", "few"]


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=150)
@given(hostile_centers(), WOBBLES, st.sampled_from(["ff", "dd", "fd", "df"]))
def test_labels_between_centers_are_exact(way, drawn, wobble, dtypes):
    rng, centers = drawn
    centers = np.concatenate([centers, between(rng, centers, 9, 0.3)])
    centers = centers.clip(-3e38, 3e38).astype(dtypes[1]) if "f" in dtypes else centers
    points = between(rng, centers.astype(np.float64), 300, wobble)
    points = points.clip(-3e38, 3e38).astype("f") if dtypes[0] == "f" else points
    with taking(way):
        block = block_of(points)
        block.label(model_of(centers))
    contract.check_labels(points, centers, block.labels)


@settings(max_examples=200)
@given(
    st.integers(0, 2**32),
    st.integers(64, 200),
    st.integers(2, 6),
    WOBBLES,
    st.sampled_from(["ff", "dd", "fd", "df"]),
    st.sampled_from([(1, 0), (1, 1e4), (1e-22, 0), (1e18, 0)]),
    st.sampled_from(["euclidean", "cosine"]),
)
def test_long_rows_between_a_few_centers(seed, n_features, count, wobble, dtypes, frame, metric):
    """These are compared lengthwise. Every feature must count, and only once."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(count, n_features)) * frame[0] + frame[1]
    centers = (centers if metric == "euclidean" else unit(centers)).astype(dtypes[1])
    points = between(rng, centers.astype(np.float64), 101, wobble).astype(dtypes[0])
    with taking("direct"):
        block = block_of(points)
        block.label(model_of(centers, rules.METRICS[metric]))
    contract.check_labels(points, centers, block.labels, metric)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_features", [16, 21, 133])
def test_columns_are_copied_to_rows_and_give_the_same_fit(dtype, n_features):
    points = datasets.gaussian(1003, n_features, dtype) + np.arange(1003, dtype=dtype)[:, None] % 3
    for stored in np.asfortranarray(points), np.repeat(points, 2, axis=1)[:, ::2]:
        assert reorder.by_rows(stored).flags.c_contiguous
        np.testing.assert_array_equal(reorder.by_rows(stored), points, strict=True)
        model = fit_quietly(stored, n_clusters=4, device="cpu")
        contract.check_fit(points, model)
        with taking("screen"):
            contract.check_same_bits(model, fit_quietly(points, n_clusters=4, device="cpu"))
    large = np.zeros((reorder.MOST_BYTES // 64 + 1, 16), np.float32, order="F")
    assert reorder.by_rows(large) is large


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "dot"])
def test_the_order_of_a_sum_decides_nothing(way, dtype, metric):
    """All centers hold the same values, so a row of equal features ties but for rounding."""
    rng = np.random.default_rng(0)
    values = unit(rng.random((1, 700)).astype(dtype))[0]
    centers = np.array([rng.permutation(values) for _ in range(13)])
    points = np.repeat(rng.normal(size=(200, 1)), 700, axis=1).astype(dtype)
    with taking(way):
        block = block_of(points)
        block.label(model_of(centers, rules.METRICS[metric]))
    contract.check_labels(points, centers, block.labels, metric)
    assert len(set(block.labels.tolist())) > 5


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f4", "f8"])
def test_every_layout_is_labeled_and_surveyed(way, dtype):
    whole = np.random.default_rng(0).integers(100, size=(2100, 19)).astype(dtype)
    for layout in LAYOUTS.values():
        points = layout(whole)
        centers = points[:9].astype(np.float32, order="C")
        with taking(way):
            block = block_of(points)
            block.label(model_of(centers))
        contract.check_labels(points.astype(np.float64), centers, block.labels)
        assert block.survey()[0, :2].tolist() == [points[points > 0].min(), points.max()]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_features", [10, 130])
def test_bad_rows_may_be_labeled_before_they_are_surveyed(way, bad, dtype, n_features):
    points = datasets.gaussian(2100, n_features, dtype)
    centers = points[:5].copy()
    points[1500, 4] = points[-1] = bad
    with taking(way):
        block = block_of(points)
        block.label(model_of(centers))
    assert set(block.labels.tolist()) == set(range(5))
    np.testing.assert_equal(block.survey()[0, 1], bad)


def test_labeling_directly_spares_the_survey_its_pass(monkeypatch):
    points = datasets.gaussian(5000, 20)
    block = block_of(points)
    block.label(model_of(points[:8]))
    monkeypatch.delattr(dense, "survey_array")
    assert block.survey()[0, :2].tolist() == [np.abs(points).min(), np.abs(points).max()]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
@pytest.mark.parametrize("make", [datasets.gaussian, datasets.with_sentinel, datasets.blobs])
def test_all_ways_give_the_same_fit(metric, make, monkeypatch):
    points, weights = make(2500, 21), np.random.default_rng(0).random(2500)
    init = points[:30].copy()
    init[3] = init[2]  # starves at once

    def fit():
        model = KMeans(30, init=init, max_iter=70, tol=0, metric=metric, device="cpu")
        return model.fit(points, sample_weight=weights)

    with taking("screen"):
        screened = fit()
    with taking("direct"):
        whole = fit()
        monkeypatch.setattr(DenseBlock, "stepper", Block.stepper)
        stepwise = fit()
    contract.check_fit(points, whole, weights, metric)
    for other in screened, stepwise:
        contract.check_same_bits(whole, other)
        np.testing.assert_array_equal(whole.history_, other.history_)


def test_small_problems_run_whole_and_end_as_they_do_step_by_step(monkeypatch):
    problems = [datasets.gaussian(n, 5, seed=n) for n in (3000, 7, 300, 1025, 40)]
    calls, kernel = [], dense.iterate_problems
    monkeypatch.setattr(dense, "iterate_problems", lambda *a: calls.append(kernel(*a)))

    def fit():
        return batched_kmeans(problems, [9, 7, 1, 5, 3], tol=0, random_state=0, device="cpu")

    whole = fit()
    assert 0 < len(calls) < whole.n_iter.max() / 2
    monkeypatch.setattr(DenseBlock, "stepper", Block.stepper)
    for ours, theirs in zip(whole, fit(), strict=True):
        for p in range(len(problems)):
            np.testing.assert_array_equal(ours[p], theirs[p])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [1, 1e-21, 1e18])
@pytest.mark.parametrize("whole_numbers", [False, True])
def test_rows_sleep_while_centers_creep_jump_and_coincide(dtype, scale, whole_numbers):
    rng = np.random.default_rng(0)
    points = datasets.blobs(3500, 3, 9)
    points = ((points.round() if whole_numbers else points) * scale).astype(dtype)
    with taking("direct"):
        block, model = start(points, points[:11])
        shares = []
        for sweep in range(40):
            checked_sweep(block, model)
            shares.append(block._labeler.leads.n_awake.sum() / len(points))
            steps = rng.normal(size=(11, 3)) * scale * rng.choice([0, 1e-7, 0.05], (11, 1))
            model.centers += steps
            if sweep % 13 == 12:
                model.centers[rng.integers(11)] = model.centers[rng.integers(11)]
    assert min(shares) < 0.5 or scale < 1  # float32 cannot square such small differences


@pytest.mark.parametrize("spread", [1, 1e-4])
def test_directions_sleep_although_centers_are_only_nearly_of_unit_length(spread):
    rng = np.random.default_rng(0)
    points = (1 + spread * datasets.blobs(3500, 3, 9) / 10).astype(np.float32)
    points[7] = 0
    with taking("direct"):
        block, model = start(points, unit(points[8:19]), "cosine")
        for _ in range(20):
            checked_sweep(block, model, "cosine")
            model.centers[:] = unit(model.centers + rng.normal(size=(11, 3)) * spread / 1000)
    assert (block._labeler.leads.n_awake.sum() < len(points) / 2) == (spread == 1)


@pytest.mark.parametrize("forgets", [False, True])
def test_a_lead_is_spent_by_both_centers_to_the_last_row(forgets, monkeypatch):
    """On a line the triangle inequality is tight, so a drift that is 1% short shows."""
    points = np.random.default_rng(0).random((100_000, 1), np.float32)

    def measure(problems, centers, angular, leads, kernel=labeler.measure_drifts):
        kernel(problems, centers, angular, leads)
        leads.drifts[:] *= 0.99 if forgets else 1

    monkeypatch.setattr(labeler, "measure_drifts", measure)
    with taking("direct"):
        block, model = start(points, np.array([[0], [1]], np.float32))
        block.sweep(model)
        model.centers += 0.01
        block.sweep(model)
    assert bool(len(contract.wrong_labels(points, model.centers, block.labels))) == forgets


def screens_at_each_sweep(points, n_clusters):
    block, model = start(points, points[:n_clusters])
    screens = []
    for _ in range(8):
        checked_sweep(block, model)
        screens.append(block._labeler.screening is not None)
        block.backend.move(model)
    return screens


@pytest.mark.parametrize(("n_points", "is_sampled"), [(4000, False), (6000, True)])
def test_tight_groups_leave_the_screen(n_points, is_sampled):
    noise = datasets.gaussian(n_points, 64)
    groups = 1e4 * noise[np.arange(n_points) % 4]
    assert all(screens_at_each_sweep(noise, 100))
    assert screens_at_each_sweep(noise + groups, 100)[::7] == [not is_sampled, False]


def test_a_fit_may_take_the_screen_up_late(monkeypatch):
    monkeypatch.setattr(labeler.Labeler, "_screen_pays", lambda _, n_ahead: n_ahead > 10)
    assert screens_at_each_sweep(datasets.gaussian(6000, 64), 100)[::7] == [False, True]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("offset", "n_points", "gives_up"), [(0, 12, False), (1e9, 2, False), (1e9, 12, True)]
)
def test_a_few_wide_sparse_rows_get_the_oracles_labels(
    metric, offset, n_points, gives_up, monkeypatch
):
    rng = np.random.default_rng(0)
    points, centers = rng.poisson(0.004, (n_points, 3000)) / 3, rng.poisson(0.3, (9, 3000)) / 7
    points[:, 0], centers[:, 0] = offset, offset  # makes the expanded form cancel
    centers[4] = centers[oracle.lengths(centers).argmin()]
    centers = centers if metric == "euclidean" else unit(centers)
    outcomes, kernel = [], few.assign_few_sparse

    def watched(*arguments):
        outcomes.append(kernel(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(few, "assign_few_sparse", watched)
    block = block_of(sparse.csr_array(points))
    block.label(model_of(centers, rules.METRICS[metric]))
    contract.check_labels(points, centers, block.labels, metric)
    assert outcomes == [not gives_up]


@pytest.mark.parametrize("chunk_rows", [None, 700])
def test_a_problem_that_stops_before_its_batch_is_screened_gets_its_last_labels(
    chunk_rows, monkeypatch
):
    monkeypatch.setattr(labeler.Labeler, "_screen_pays", lambda _, n_ahead: n_ahead > 10)
    batch = [datasets.gaussian(1000, 64, seed=seed) for seed in range(2)]
    batch[0][:4] *= 3000  # the variance, and with it the threshold, ends this one at once
    init = [points[:8] for points in batch]
    with streamed(chunk_rows):
        result = batched_kmeans(batch, 8, init=init, max_iter=6, tol=1e-3, device="cpu")
    assert result.n_iter[0] < 3 < result.n_iter[1]
    for points, centers, labels in zip(batch, result.centers, result.labels, strict=True):
        contract.check_labels(points, centers, labels)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sparse_rows_leave_no_negative_zero_in_the_centers(dtype):
    points = np.pad(datasets.gaussian(40, 3, dtype), ((0, 0), (0, 27)))
    parameters = {"n_clusters": 3, "init": -points[:3], "device": "cpu"}
    ours, dense = (fit_quietly(each, **parameters) for each in (sparse.csr_array(points), points))
    assert ours.cluster_centers_.tobytes() == dense.cluster_centers_.tobytes()


@pytest.mark.parametrize("weights", [None, np.arange(300) % 3])
def test_wide_sparse_rows_that_tie_fill_empty_clusters_as_dense_ones_do(weights):
    points = np.random.default_rng(0).permuted(np.tile(np.arange(1000) < 5, (300, 1)), axis=1) * 1.0
    parameters = {"n_clusters": 3, "init": np.full((3, 1000), 0.1), "max_iter": 3, "device": "cpu"}
    ours, dense = (
        fit_quietly(each, weights, **parameters) for each in (sparse.csr_array(points), points)
    )
    assert ours.cluster_centers_.tobytes() == dense.cluster_centers_.tobytes()
    np.testing.assert_array_equal(ours.labels_, dense.labels_)
