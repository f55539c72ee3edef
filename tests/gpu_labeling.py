"""What the tests of the GPU's assign kernels share."""

import inspect
import linecache
import types
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flashkm_numba import devices, lloyd, rules
from flashkm_numba.gpu import plan
from flashkm_numba.gpu.recipe import Fill, Steps
from flashkm_numba.gpu.tending import Tactics
from flashkm_numba.grid import center_dtype, choose_grid
from reference import oracle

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


def prepare(backend, points, centers, metric=rules.EUCLIDEAN, max_iter=1, trial=False):
    """With no `trial`, a blinded screen goes on to its scan."""
    block = backend.block(backend.upload(points), None, np.array([0, len(points)]))
    centers = backend.upload(centers, center_dtype(points.dtype))
    starts, grid = np.array([0, len(centers)]), choose_grid(block, metric)
    model = lloyd.new_model(backend, centers, starts, metric, grid, max_iter)
    block.sweeper(model, whole_fit=True).tactics = Tactics(on_trial=trial)
    return block, model


def check_labels(backend, points, centers, discount=None):
    block, model = prepare(backend, points, centers)
    block.label(model)
    program = block.sweeper(model).program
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
    aside -= axis * ((aside * axis).sum(axis=1) / (1e-300 + (axis * axis).sum(axis=1)))[:, None]
    lean = rng.choice([-1, 1], n_points) * 10 ** rng.uniform(-8, -2.5, n_points)
    return (centers[own] + axis * (0.5 + lean[:, None]) + aside).astype(np.float32), centers


@contextmanager
def planned(name, kernel, side=None):
    """A back end that labels with this kernel."""
    with opened(name) as backend, pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "choose_assign", lambda *_: kernel)
        patch.setattr(plan, "cell_side", lambda work, _: side or (60, 12, 6)[work.n_features - 1])
        yield backend


def mutated(module, old, new):
    """A copy of a module of kernels with one edit."""
    source, name = inspect.getsource(module), f"<{module.__name__} with {new}>"
    assert source.count(old) == 1
    source = source.replace(old, new)
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    copy = types.ModuleType(module.__name__)
    exec(compile(source, name, "exec"), vars(copy))
    return copy
