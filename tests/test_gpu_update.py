"""The GPU's update by itself: whichever way the moves go, the sums are those of the labels."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import coo_array

from flashkm_numba import exact, rules
from flashkm_numba.gpu import plan, schedule
from flashkm_numba.gpu.recipe import Steps
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.runtime import Program
from flashkm_numba.gpu.update import update_steps
from flashkm_numba.grid import choose_grid
from tests.gpu_labeling import opened

BACK_ENDS = ["emulated mma_k16", pytest.param("own", marks=pytest.mark.gpu)]


def updating(recipe, starts, center_starts, points, weights, labels, progress, limbs):
    rows = Rows(recipe, starts, points, weights)
    return (Steps(update_steps(rows, center_starts, labels, progress, limbs, summed=None)),)


def digits_of(points, weights, lows, n_limbs):
    """A line for each row."""
    terms = np.column_stack([points, np.ones(len(points))]) * weights[:, None]
    lows = np.repeat(lows, [points.shape[1], 1], axis=1)
    return exact.digits(terms, lows, n_limbs).reshape(len(points), -1)


def even(rng, counts):
    return rng.integers(counts)


def skewed(rng, counts):
    return np.where(rng.random(len(counts)) < 0.9, counts // 2, even(rng, counts))


def in_order(rng, counts):
    return np.minimum(np.sort(even(rng, counts)), counts - 1)


def check_updates(name, sizes, n_clusters, n_features, dtype, draw, weighted=False):
    """Every row moves, then most do, then the first third, then a few, then none."""
    rng, starts = np.random.default_rng(0), np.cumsum([0, *sizes])
    center_starts, problems = np.cumsum([0, *n_clusters]), schedule.owners(starts)
    points = rng.normal(size=(starts[-1], n_features)).astype(dtype)
    weights = rng.random(len(points)) if weighted else np.ones(len(points))
    drawn = partial(draw, rng, np.array(n_clusters)[problems])
    with opened(name) as backend, patch.object(plan, "_SORT_ATOMICS", 1 << 12):
        upload = backend.upload
        block = backend.block(upload(points), upload(weights) if weighted else None, starts)
        grid = choose_grid(block, rules.EUCLIDEAN)
        limbs = backend.zeros((center_starts[-1], grid.n_limbs, n_features + 1), np.int64)
        progress = upload(np.pad(grid.lows, [(0, 0), (rules.LOWS, 0)]))
        labels, before, n_changed = backend.zeros(len(points), np.int32), -1, 0
        program = Program(
            backend.runtime, updating, (starts, center_starts),
            block.points, block.weights, labels, progress, limbs,
        )  # fmt: skip
        digits, rows = (
            digits_of(points, weights, grid.lows[problems], grid.n_limbs),
            np.arange(len(points)),
        )
        for share in (1, 0.7, np.arange(len(points)) < len(points) // 3, 0.01, 0):
            after = np.where(rng.random(len(points)) < share, drawn(), before)
            labels[...] = upload(after, np.int32)
            program.run(program.parts[0])
            members = np.ones_like(rows), (center_starts[problems] + after, rows)
            expected = coo_array(members, (len(limbs), len(rows))) @ digits
            assert_array_equal(backend.download(limbs).reshape(expected.shape), expected)
            before, n_changed = after, n_changed + np.bincount(problems, after != before)
            assert_array_equal(backend.download(progress)[:, rules.N_CHANGED], n_changed)
    return [step.kernel.py_func.__name__ for step in program.parts[0]]


@pytest.mark.parametrize("name", BACK_ENDS)
@pytest.mark.parametrize(
    ("sizes", "n_clusters", "n_features", "dtype", "draw"),
    [
        ([1200], [100], 4, "float32", even),
        ([1100], [300], 3, "float16", skewed),
        ([1100], [300], 2, "float64", in_order),
        ([400], [200], 4, "float64", even),
        ([400], [200], 4, "int8", even),
        ([400], [200], 3, "bool", skewed),
        ([200], [2], 70, "float16", even),
        ([300], [1000], 1, "float32", even),
        ([40, 700, 1, 90], [30, 200, 1, 9], 5, "float32", skewed),
    ],
)
def test_sorted_moves_add_up(name, sizes, n_clusters, n_features, dtype, draw):
    if name == "own":
        sizes, n_features = [150 * size for size in sizes], n_features + 32
        n_clusters = [min(40 * count, size) for count, size in zip(n_clusters, sizes, strict=True)]
    assert "sum_segments" in check_updates(name, sizes, n_clusters, n_features, dtype, draw)


@pytest.mark.parametrize("name", BACK_ENDS)
def test_weighted_long_rows_add_up(name):
    n_rows, n_features = (9000, 1100) if name == "own" else (60, 75)
    assert "sum_segments" in check_updates(name, [n_rows], [7], n_features, "float32", even, True)


@pytest.mark.parametrize("name", BACK_ENDS)
@pytest.mark.parametrize("draw", [even, in_order])
def test_a_long_problem_makes_several_stacks(name, draw):
    n_rows, n_clusters = (5_000_000, 6000) if name == "own" else (4700, 300)
    assert "sum_segments" in check_updates(name, [n_rows], [n_clusters], 3, "float16", draw)


@pytest.mark.parametrize("name", BACK_ENDS)
@pytest.mark.parametrize("too_many", [0, 1])
def test_there_is_a_limit_to_the_labels_that_are_sorted(name, too_many):
    n_rows, most = (400_000, 2**18) if name == "own" else (100, 2**10)
    kernels = check_updates(name, [n_rows], [most + too_many], 3, "float16", skewed)
    assert ("sum_segments" in kernels) != too_many


@pytest.mark.gpu
def test_many_problems_sort_in_small_blocks():
    sizes = np.random.default_rng(1).integers(1, 3000, 400).tolist()
    assert "sum_segments" in check_updates("own", sizes, [300] * 400, 40, "float32", even)
