"""The CPU back end against the letter of `interface`: inputs, arithmetic, memory, other CPUs."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from flashkm_numba import KMeans, exact, lloyd, rules
from flashkm_numba.cpu import simd
from flashkm_numba.cpu.backend import CpuBackend
from flashkm_numba.interface import Grid
from reference import contract, datasets, oracle
from tests.memory import peak_bytes

CPU = CpuBackend()


def block_of(points, weights=None):
    return CPU.block(points, weights, np.array([0, points.shape[0]]))


def model_of(centers, metric=rules.EUCLIDEAN, grid=None):
    return lloyd.new_model(CPU, centers, np.array([0, len(centers)]), metric, grid)


def lane_sum(terms):
    partial = np.zeros(32)
    for i, term in enumerate(terms):
        partial[i % 32] += term
    for hop in 16, 8, 4, 2, 1:
        partial = partial[:hop] + partial[hop : 2 * hop]
    return partial[0]


LAYOUTS = {
    "C": lambda a: a,
    "Fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1, ::-1],
    "sliced": lambda a: a[::2, 1:-2],
    "one column": lambda a: a[:, 3:4],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
}


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
)
def test_every_dtype_and_layout_reads_as_float64(dtype):
    raw = np.random.default_rng(0).integers(
        256, size=(203, 19 * np.dtype(dtype).itemsize), dtype=np.uint8
    )
    whole = raw > 127 if dtype == "?" else raw.view(dtype)
    if whole.dtype.kind == "f":
        with np.errstate(all="ignore"):
            whole[~(np.abs(whole.astype(np.float64)) < 1e100)] = -0.0
    for layout in LAYOUTS.values():
        points = layout(whole)
        floats = points.astype(np.float64)
        block, model, distances = (
            block_of(points),
            model_of(floats[:9].copy()),
            np.empty(len(points)),
        )
        sizes = np.abs(floats)
        assert block.survey()[0, :2].tolist() == [sizes[sizes > 0].min(initial=np.inf), sizes.max()]
        block.label(model)
        block.measure(model, distances)
        contract.check_labels(floats, model.centers, block.labels)
        np.testing.assert_array_equal(
            distances, oracle.distances(floats, model.centers, block.labels)
        )


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_survey_sees_a_bad_value_anywhere_in_the_rows_and_none_beside_them(dtype, bad):
    for place in (0, 0), (1500, 4), (2099, 9):
        wide = np.ones((2100, 12), dtype)
        wide[:, 10:] = bad
        assert block_of(wide[:, :10]).survey()[0, 1] == 1
        wide[place] = bad
        np.testing.assert_equal(block_of(wide[:, :10]).survey()[0, 1], abs(bad))


@pytest.mark.parametrize("metric", [rules.EUCLIDEAN, rules.COSINE])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_move_has_the_bits_of_the_scalar_rules(dtype, metric):
    rng, lows = np.random.default_rng(0), (-100, -90)
    old = rng.normal(size=(37, 45)).astype(dtype)
    model = model_of(old.copy(), metric, Grid(np.array([lows]), 3))
    model.sums[:] = rng.integers(-(2**45), 2**45, model.sums.shape)
    model.sums[:, -1, -1] = np.abs(model.sums[:, -1, -1])
    model.sums[:, :, 8:17] = 0
    CPU.move(model)
    shifts = []
    for limbs, center, before in zip(model.sums, model.centers, old, strict=True):
        *columns, weights = limbs.T.tolist()
        weight = exact.to_float_pair(weights, lows[1])
        mean = np.array([exact.quotient(exact.to_float_pair(c, lows[0]), weight) for c in columns])
        if metric != rules.EUCLIDEAN:
            mean /= math.sqrt(lane_sum(mean**2))
        np.testing.assert_array_equal(center, mean.astype(dtype))
        shifts.append(lane_sum((center.astype(np.float64) - before) ** 2))
    assert rules.journals(model.progress)[0, 0]["shift"] == lane_sum(shifts)


def test_limbs_that_cancel_are_an_empty_cluster():
    model = model_of(np.ones((1, 1)), grid=Grid(np.zeros((1, 2), np.int64), 2))
    model.sums[0, :, -1] = 2**exact.LIMB_BITS, -1
    CPU.move(model)
    assert model.progress[0, rules.STATE] == rules.STARVED


def plus_plus_to_the_letter(points, weights, draws):
    def run_sums(terms):
        return [
            lane_sum(terms[i : i + rules.SEED_RUN]) for i in range(0, len(terms), rules.SEED_RUN)
        ]

    def find(terms, target):
        sums, reached, run = run_sums(terms), 0.0, 0
        while run < len(sums) - 1 and not (sums[run] > 0 and reached + sums[run] >= target):
            reached, run = reached + sums[run], run + 1
        for row in range(run * rules.SEED_RUN, min(len(terms), (run + 1) * rules.SEED_RUN)):
            reached += terms[row]
            if weights[row] > 0 and reached >= target:
                break
        return row

    chosen, nearest, terms = [], np.full(len(points), np.inf), weights
    for numbers in [draws[0, :1], *draws[1:]]:
        rows = [find(terms, number * lane_sum(run_sums(terms))) for number in numbers]
        trials = np.minimum(nearest, oracle.squared_distances(points, points[rows]).T)
        best = np.argmin([lane_sum(run_sums(weights * trial)) for trial in trials])
        nearest, terms = trials[best], weights * trials[best]
        chosen.append(rows[best])
    return chosen


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("offset", [0, 1e7])
def test_plus_plus_follows_the_interface_through_a_sample(kind, offset, monkeypatch):
    monkeypatch.setattr("flashkm_numba.cpu.dense_trials._FEWEST_VALUES_TO_SCREEN", 0)
    rng = np.random.default_rng(0)
    points = rng.poisson(0.5, (1500, 5)) / 3 + offset  # many equal rows and equal potentials
    weights = rng.random(1500) * (rng.random(1500) < 0.8)
    sample, draws = np.sort(rng.choice(1500, 700, replace=False)), rng.random((21, 5))
    draws[3], draws[4] = 0, np.nextafter(1, 0)
    chosen = block_of(kind(points), weights).plus_plus(
        sample, np.array([0, 700]), draws, np.array([0, 21])
    )
    np.testing.assert_array_equal(
        chosen, sample[plus_plus_to_the_letter(points[sample], weights[sample], draws)]
    )


@pytest.mark.parametrize(
    ("metric", "offset"), [("euclidean", 0), ("euclidean", 1e4), ("euclidean", 1e9), ("cosine", 0)]
)
def test_wide_sparse_rows_give_the_dense_fit(metric, offset):
    points = np.random.default_rng(0).poisson(0.01, (400, 1200)).astype(np.float64)
    points[:, 0] += offset  # makes the expanded form cancel
    dense, csr = (
        KMeans(11, metric=metric, max_iter=6, tol=0, random_state=0, device="cpu").fit(given)
        for given in (points, sparse.csr_array(points))
    )
    np.testing.assert_array_equal(csr.cluster_centers_, dense.cluster_centers_)
    np.testing.assert_array_equal(csr.labels_, dense.labels_)
    assert csr.inertia_ == pytest.approx(dense.inertia_, rel=1e-12)
    np.testing.assert_allclose(
        csr.transform(sparse.csr_array(points)), dense.transform(points), rtol=1e-12
    )


def test_sparse_rows_relocate_as_dense_ones_do():
    points = np.random.default_rng(0).poisson(3 / np.arange(1, 501), (200, 500)) * -1.0
    init = np.concatenate([points[:3], np.full((4, 500), 1e4)])
    dense, csr = (
        KMeans(7, init=init, tol=0, device="cpu").fit(given)
        for given in (points, sparse.csr_array(points))
    )
    assert dense.n_iter_ > 2
    np.testing.assert_array_equal(csr.history_, dense.history_)
    np.testing.assert_array_equal(csr.cluster_centers_, dense.cluster_centers_)


def test_unsorted_and_repeated_columns_add_up_and_stay_as_given():
    rng = np.random.default_rng(0)
    columns = rng.integers(6, size=200)
    points = sparse.csr_array((rng.random(200), columns.copy(), np.arange(0, 201, 5)), (40, 6))
    block, model = block_of(points), model_of(rng.random((4, 6)))
    block.label(model)
    np.testing.assert_array_equal(points.indices, columns)
    contract.check_labels(points.toarray(), model.centers, block.labels)


@pytest.mark.parametrize(
    ("n_points", "n_features", "n_clusters"), [(60_000, 3, 200), (6000, 200, 20), (2000, 20, 1000)]
)
def test_a_fit_stays_within_the_estimate_of_its_memory(n_points, n_features, n_clusters):
    points = datasets.gaussian(n_points, n_features, np.float16)
    model = KMeans(n_clusters, max_iter=5, random_state=0, device="cpu")
    peak = peak_bytes(lambda: model.fit(points))
    per_row = CPU.bytes_per_row(n_features, points.dtype)
    assert peak <= n_points * per_row + CPU.fixed_bytes(n_clusters, n_features, 2)


FIT = """
import hashlib
from flashkm_numba import KMeans
from reference import datasets
digest = hashlib.sha256()
for n_points, n_features, n_clusters in (8000, 3, 330), (3001, 75, 70):
    points = datasets.gaussian(n_points, n_features, "f2")
    model = KMeans(n_clusters, init=points[:n_clusters], max_iter=12, tol=0, device="cpu")
    model.fit(points)
    digest.update(model.cluster_centers_.tobytes() + model.labels_.tobytes())
    digest.update(repr(model.inertia_).encode())
print(digest.hexdigest())
"""


@pytest.mark.parametrize(
    ("name", "features"), [("generic", ""), ("haswell", "+avx,+avx2,+fma,+f16c,+bmi,+bmi2")]
)
def test_other_cpus_give_the_same_bits(name, features, capsys):
    if features and simd.REGISTER_LANES < 8:
        pytest.skip("needs AVX2")
    exec(FIT, {})
    settings = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command, root = [sys.executable, "-c", FIT], Path(__file__).parents[1]
    other = subprocess.run(command, env=settings, cwd=root, capture_output=True, text=True)
    assert other.stdout == capsys.readouterr().out, other.stderr
