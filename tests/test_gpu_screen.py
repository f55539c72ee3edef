"""Each way of screening against the oracle, on inputs made to break its bounds."""

import inspect
import linecache
import types
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from flashkm_numba import devices, lloyd, rules
from flashkm_numba.gpu import plan, screening, skipping
from flashkm_numba.gpu.assign import DirectAssignment
from flashkm_numba.gpu.kernels import cells, certify, direct, doubts, reach, screen_mma
from flashkm_numba.gpu.recipe import Fill, Steps
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.skipping import Orders
from flashkm_numba.grid import center_dtype, choose_grid
from flashkm_numba.interface import Scattered
from reference import datasets, oracle

emulator = pytest.importorskip("lessons.lab.emulator")
emulated_backend = pytest.importorskip("lessons.lab.runtime").emulated_backend

# A real card also runs the kernels of the cards before it.
GENERATIONS = {"direct": (7, 0), "mma_k8": (7, 5), "mma_k16": (8, 0), "own": (99, 0)}
REAL = [pytest.param(name, marks=pytest.mark.gpu) for name in GENERATIONS]
EMULATED = ["emulated direct", "emulated mma_k8", "emulated mma_k16"]


@contextmanager
def opened(name):
    if name.startswith("emulated"):
        yield emulated_backend(GENERATIONS[name.split()[1]])
        return
    from flashkm_numba.gpu.launch import forget_recipes

    with devices.open_gpu(None) as backend, pytest.MonkeyPatch.context() as patch:
        card = backend.runtime.device
        backend.runtime.device = card._replace(capability=min(card.capability, GENERATIONS[name]))
        patch.setattr(plan, "few_fit", lambda *shape: False)
        forget_recipes()
        yield backend


def prepare(backend, points, centers, metric=rules.EUCLIDEAN, max_iter=1):
    block = backend.block(backend.upload(points), None, np.array([0, len(points)]))
    centers = backend.upload(centers, center_dtype(points.dtype))
    starts, grid = np.array([0, len(centers)]), choose_grid(block, metric)
    return block, lloyd.new_model(backend, centers, starts, metric, grid, max_iter)


def check_labels(backend, points, centers, discount=None):
    block, model = prepare(backend, points, centers)
    block.label(model)
    program = block.program(model)
    if discount is not None:
        program.run(Steps([Fill(program.parts.assignment.panels.discounts, discount)]))
        block.label(model)
    assert_array_equal(backend.download(block.labels), oracle.nearest(points, centers))
    return program


def close_calls(rng, n_points, n_features, n_clusters, offset=0.0, spread=1.0):
    """Rows from a hair to a float16 ulp off the plane between a center and its neighbor."""
    centers = (offset + rng.normal(size=(n_clusters, n_features))).astype(np.float32)
    gaps = oracle.squared_distances(centers, centers) + np.diag(np.full(n_clusters, np.inf))
    own = rng.integers(n_clusters, size=n_points)
    axis = centers[gaps.argmin(axis=1)[own]] - centers[own].astype(np.float64)
    aside = spread * rng.normal(size=axis.shape)
    aside -= axis * ((aside * axis).sum(axis=1) / (axis * axis).sum(axis=1))[:, None]
    lean = rng.choice([-1, 1], n_points) * 10 ** rng.uniform(-8, -2.5, n_points)
    return (centers[own] + axis * (0.5 + lean[:, None]) + aside).astype(np.float32), centers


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
    monkeypatch.setattr(plan, "microseconds", lambda kernel, *_: isinstance(kernel, plan.Direct))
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
        monkeypatch.setattr(plan, "may_be_blinded", lambda *_, answer=looks: answer)
        monkeypatch.setattr(skipping, "LOOKS", (1,))
        with opened(name) as backend:
            block, model = prepare(backend, points, points[:n_clusters], max_iter=2)
            fit = lloyd.run(block, model)
            assert isinstance(block.program(model).parts.assignment, DirectAssignment) == looks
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
        block, model = prepare(backend, points, centers)
        monkeypatch.setattr(Rows, "frame", lambda rows, shifted, f=Rows.frame: f(rows, False))
        block.label(model)
        program = block.program(model)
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


def skipping_fit(backend, points, centers, metric="euclidean"):
    """Check the labels at every iteration; the share of panels that the last one visited."""
    block, model = prepare(backend, points, centers, rules.METRICS[metric], max_iter=100)
    block.sweep(model)
    assert block.tend(1)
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
            program = block.program(model)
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
    monkeypatch.setattr(plan, "skipping_pays", lambda *_: True)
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
    padded = np.full(len(block.program(model).parts.assignment.panels.labels), -1, np.int32)
    padded[: len(centers)] = place_labels
    rows = np.arange(len(points), dtype=np.int32)
    block.replan(model, Orders(backend.upload(padded), backend.upload(rows)))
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
        program = block.program(model)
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
    monkeypatch.setattr(plan, "skipping_pays", lambda *_: True)
    rng = np.random.default_rng(0)
    middles = rng.uniform(-10, 10, (1500, 32)).astype(np.float32)
    points = middles[rng.integers(1500, size=15_000)] + datasets.gaussian(15_000, 32) / 2
    with opened("own") as backend:
        assert skipping_fit(backend, points, middles[:1280]) < 0.5


@pytest.mark.gpu
def test_a_fit_that_skips_has_the_bits_of_one_that_does_not(monkeypatch):
    points, fits = datasets.photo_patches(100_000), []
    for may_skip in (True, False):
        monkeypatch.setattr(plan, "skipping_pays", lambda *_, answer=may_skip: answer)
        with opened("own") as backend:
            block, model = prepare(backend, points, points[::50], max_iter=12)
            fit = lloyd.run(block, model)
            assert bool(len(block.program(model).parts.assignment.operands.order)) == may_skip
            fits.append(
                (backend.download(fit.labels), backend.download(model.centers), fit.history)
            )
    np.testing.assert_equal(*fits)


@contextmanager
def planned(name, kernel, side=None):
    """A back end that labels with this kernel."""
    with opened(name) as backend, pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "choose_assign", lambda *_: kernel)
        patch.setattr(plan, "cell_side", lambda work, _: side or (60, 12, 6)[work.n_features - 1])
        yield backend


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
@pytest.mark.parametrize(("n_features", "dtype"), [(3, "f4"), (20, "f8"), (70, "f4"), (600, "f2")])
def test_few_centers(name, n_features, dtype):
    n_points = 12 + 600 // n_features if name in EMULATED else 5003
    points, centers = close_calls(np.random.default_rng(0), n_points, n_features, 9, spread=10.0)
    with planned(name, plan.few_kernel(n_features)) as backend:
        check_labels(backend, points.astype(dtype), centers)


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
        with planned(name, plan.Mapped(n_features)) as backend:
            check_labels(backend, points, centers)

    check()


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
@pytest.mark.parametrize("stray", [-9999, 1e30])
def test_a_stray_center_does_not_stretch_the_map(name, stray):
    centers = datasets.gaussian(300, 2)
    centers[7], points = stray, np.concatenate([1.01 * centers[:60], [[stray, stray]]], dtype="f4")
    with planned(name, plan.Mapped(2)) as backend:
        program = check_labels(backend, points, centers)
        corner = program.fetch(program.parts.assignment.cells.boxes)[0, 0]
    assert (abs(corner) < 10).all()


@pytest.mark.parametrize("name", [EMULATED[-1], REAL[-1]])
def test_a_map_covers_centers_that_come_as_a_lattice(name):
    centers = np.indices((128, 2), np.float32).reshape(2, -1).T * np.float32([1, 100])
    with planned(name, plan.Mapped(2)) as backend:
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
    with planned("own", plan.Mapped(n_features), side=400 ** (3 - n_features)) as backend:
        check_labels(backend, points, centers)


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


def mutated(module, old, new):
    """A copy of a module of kernels with one edit."""
    source, name = inspect.getsource(module), f"<{module.__name__} with {new}>"
    assert source.count(old) == 1
    source = source.replace(old, new)
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    copy = types.ModuleType(module.__name__)
    exec(compile(source, name, "exec"), vars(copy))
    return copy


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


def test_a_shrunken_reach_is_caught(monkeypatch):
    broken = mutated(reach, "radii[row] + moves[label]", "radii[row]")
    monkeypatch.setattr(screening, "list_visits", broken.list_visits)
    with opened("emulated mma_k16") as backend, pytest.raises(AssertionError, match="Mismatched"):
        skipping_fit(backend, *along_a_line(112, 100))


def test_cells_that_are_taken_as_too_small_are_caught(monkeypatch):
    broken = mutated(cells, "(region[_SIZE, feature] +", "(region[_SIZE, feature] / 2 +")
    monkeypatch.setattr("flashkm_numba.gpu.assign.map_cells", broken.map_cells)
    points, centers = close_calls(np.random.default_rng(0), 200, 2, 20, spread=0.5)
    with (
        planned(EMULATED[-1], plan.Mapped(2)) as backend,
        pytest.raises(AssertionError, match="Mismatched"),
    ):
        check_labels(backend, points, centers)
