"""The map of cells leaves no winner out."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashkm_numba.gpu.kernels import cells
from flashkm_numba.gpu.tiles import Mapped
from reference import datasets
from tests.gpu_labeling import EMULATED, REAL, check_labels, close_calls, mutated, planned


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
def test_a_map_of_cells_leaves_no_winner_out(name):
    emulated = name in EMULATED

    @settings(max_examples=8 if emulated else 60)
    @given(
        st.integers(0, 2**32),
        st.sampled_from([1, 2, 3]),
        st.sampled_from(["f4", "f8"]),
        st.sampled_from([(0.0, 1.0), (1e3, 1.0), (0.0, 1e-11), (0.0, 1e-24), (0.0, 1e14)]),
        st.sampled_from(["close", "lattice", "outlier"]),
        st.sampled_from([40, 40, 270] if emulated else [40, 270, 1000]),
    )
    def check(seed, n_features, dtype, frame, kind, n_clusters):
        rng, shape = np.random.default_rng(seed), (150 if emulated else 20_000, n_features)
        points, centers = close_calls(rng, *shape, n_clusters, frame[0], spread=0.5)
        if kind == "lattice":  # exact ties, and centers that coincide
            points, centers = (2 * points).round(), (2 * centers).round()
        centers[0] += 1e4 * (kind == "outlier")
        points, centers = ((frame[1] * array).astype(dtype) for array in (points, centers))
        with planned(name, Mapped(n_features)) as backend:
            check_labels(backend, points, centers)

    check()


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
@pytest.mark.parametrize("stray", [-9999, 1e30])
def test_a_stray_center_does_not_stretch_the_map(name, stray):
    centers = datasets.gaussian(300, 2)
    centers[7], points = stray, np.concatenate([1.01 * centers[:60], [[stray, stray]]], dtype="f4")
    with planned(name, Mapped(2)) as backend:
        program = check_labels(backend, points, centers)
        corner = program.fetch(program.parts.assignment.cells.boxes)[0, 0]
    assert (abs(corner) < 10).all()


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
def test_a_map_covers_centers_that_come_as_a_lattice(name):
    centers = np.indices((128, 2), np.float32).reshape(2, -1).T * np.float32([1, 100])
    with planned(name, Mapped(2)) as backend:
        program = check_labels(backend, centers[::5] + np.float32(0.3), centers)
        corner, density = program.fetch(program.parts.assignment.cells.boxes)[0, :, :2]
    assert (corner < 0).all()
    assert (corner + program.parts.assignment.cells.side / density > centers.max(axis=0)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("n_features", "n_clusters"), [(1, 30_000), (2, 9000), (2, 2**16)])
def test_a_map_of_more_centers_than_shared_memory_holds(n_features, n_clusters):
    rng = np.random.default_rng(0)
    centers = rng.uniform(size=(n_clusters, n_features)).astype(np.float32)
    centers[:5000] *= 0.01  # too many for one brick
    points = centers[rng.integers(n_clusters, size=1000)] + np.float32(1e-4)
    points[0] = centers[-1]
    with planned("own", Mapped(n_features), side=400 ** (3 - n_features)) as backend:
        check_labels(backend, points, centers)


def test_cells_that_are_taken_as_too_small_are_caught(monkeypatch):
    broken = mutated(cells, "(region[_SIZE, feature] +", "(region[_SIZE, feature] / 2 +")
    monkeypatch.setattr("flashkm_numba.gpu.assign.map_cells", broken.map_cells)
    points, centers = close_calls(np.random.default_rng(0), 200, 2, 20, spread=0.5)
    with (
        planned(EMULATED[-1], Mapped(2)) as backend,
        pytest.raises(AssertionError, match="Mismatched"),
    ):
        check_labels(backend, points, centers)
