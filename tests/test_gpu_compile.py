"""Every kernel compiles to machine code for three generations of cards, with no GPU at hand."""

import ast
import re
import subprocess
import sys
import time
from pathlib import Path

import numba
import numpy as np
import psutil
import pytest

from flashkm_numba import lloyd, rules
from flashkm_numba.gpu import compiled, helpers, kernels
from flashkm_numba.gpu.backend import GpuBackend
from flashkm_numba.gpu.compat import HAS_COMPILER, compile_ptx
from flashkm_numba.gpu.plan import Device
from flashkm_numba.gpu.recipe import Call
from flashkm_numba.gpu.skipping import Orders
from flashkm_numba.gpu.tending import Tactics
from flashkm_numba.interface import Grid, Scattered

pytestmark = pytest.mark.skipif(not HAS_COMPILER, reason="needs numba-cuda's compiler")
runtime = pytest.importorskip("lessons.lab.runtime")

SHARED_BYTES = {(7, 5): 64 << 10, (8, 0): 163 << 10, (9, 0): 227 << 10}


class Recorder(runtime.EmulatedRuntime):
    """Notes what the host code would launch, and launches nothing."""

    def __init__(self, cc):
        super().__init__(Device(cc, 40, SHARED_BYTES[cc]))
        self.launches = {}

    def run(self, steps, bases):
        for step in steps:
            if isinstance(step, Call):
                assert step.shared <= self.device.shared_bytes
                self.launches.setdefault(step.kernel, step)

    def fetch(self, slot, bases):
        return np.zeros(slot.shape, slot.dtype)


def launches(cc, n_features, dtype, scattered=False):
    """Go through all that a back end does, by each way of labeling."""
    recorder, n_points = Recorder(cc), 40_000
    backend, starts = GpuBackend(recorder), np.array([0, n_points])
    points = np.zeros((n_points, n_features), dtype)
    if scattered:
        points = Scattered(np.array([[0, *points.strides]]), points.shape, points.dtype, None)
    block = backend.block(points, None, starts)
    block.survey()
    grid = Grid(np.zeros((1, 2), np.int64), 2)
    for n_clusters in (600, 2):
        centers, _ = backend.adopt(np.zeros((n_clusters, n_features), dtype), "f4", True)
        center_starts = np.array([0, n_clusters])
        model = lloyd.new_model(backend, centers, center_starts, rules.COSINE, grid)
        block.stepper(model)()
        if n_clusters > 2:
            block.sweeper(model).replan(
                Tactics(orders=Orders(np.zeros(768, np.int32), block.labels))
            )
            block.sweep(model)
            block.sweeper(model).replan(Tactics(n_frames=4))
            block.sweep(model)
    block.relocate(model)
    backend.transform(block.take(np.arange(3)), centers, rules.COSINE)
    block.sizes(model)
    block.plus_plus(None, starts, np.zeros((2, 2)), center_starts)
    flat = backend.block(np.zeros((10**6, 3), dtype), None, np.array([0, 10**6]))
    for n_clusters, metric in ((2, rules.EUCLIDEAN), (50, rules.EUCLIDEAN), (5000, rules.DOT)):
        centers = np.zeros((n_clusters, 3), "f4")
        flat.label(lloyd.new_model(backend, centers, np.array([0, n_clusters]), metric))
    return [*recorder.launches.values()]


def kernel_names():
    return {
        node.name
        for path in Path(kernels.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(decorator).startswith("cuda.jit") for decorator in node.decorator_list)
    }


def name_of(call):
    return call.kernel.py_func.__name__


@pytest.mark.parametrize(
    ("cc", "dtype"), [((7, 5), "float32"), ((8, 0), "float64"), ((9, 0), "float16")]
)
def test_every_kernel_compiles(cc, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled, "_folder", lambda: tmp_path)
    found = launches(cc, 100, dtype, scattered=cc == (9, 0))
    other_cards = "flash_assign_mma" if cc == (9, 0) else "flash_assign_hopper"
    assert {*map(name_of, found)} == kernel_names() - {other_cards}
    for call, (entry, cubin) in zip(found, compiled.machine_code(found, cc), strict=True):
        assert name_of(call) in entry
        assert cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("cc", "instruction"), [((7, 5), "mma.sync.aligned.m16n8k8"), ((9, 0), "wgmma.mma_async")]
)
def test_long_rows_stay_on_tensor_cores_and_in_registers(cc, instruction):
    call = next(c for c in launches(cc, 300, "float32") if name_of(c).startswith("flash_assign"))
    code = compile_ptx(call.kernel, [*map(compiled.numba_type, call.arguments)], cc)
    assert instruction in code
    assert not re.search(r"\.f64|\.local", code)


def test_the_rows_of_a_list_are_read_through_generic_pointers():
    """See `ptx.rows_of`. CUDA 13.0 would hang here, and not fail, on a cast from global ones."""
    found = launches((9, 0), 128, "float16", scattered=True)
    call = next(c for c in found if name_of(c) == "measure")
    code = compile_ptx(call.kernel, [*map(compiled.numba_type, call.arguments)], (9, 0))
    assert re.search(r"\bld\.v[24]\.", code)


@pytest.fixture
def small_calls(tmp_path, monkeypatch):
    """Two of them, an empty cache, and room for one helper."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiled, "_folder", compiled._folder.__wrapped__)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 4)
    monkeypatch.setattr(helpers, "_FREE_BYTES_EACH", 1)
    helpers.dismiss_idle()
    found = launches((9, 0), 8, "float32")
    yield [call for call in found if name_of(call) in ("find_starved", "adopt_centers")]
    helpers.dismiss_idle()


def test_a_helper_leaves_machine_code_where_this_process_looks(small_calls, monkeypatch):
    monkeypatch.setattr(compiled, "compile_unlinked", None)
    monkeypatch.setattr(helpers, "_claim", lambda _: False)
    monkeypatch.setattr(helpers, "_PATIENCE_SECONDS", 120)
    assert len(compiled.machine_code(small_calls, (9, 0))) == 2


def test_what_a_dead_helper_claimed_is_compiled_here(small_calls, monkeypatch):
    monkeypatch.setattr(helpers, "_claim", lambda _: False)
    monkeypatch.setattr(helpers, "_PATIENCE_SECONDS", np.inf)
    monkeypatch.setattr(helpers, "_start", lambda _: subprocess.Popen([sys.executable, "-c", ""]))
    assert len(compiled.machine_code(small_calls, (9, 0))) == 2


def test_helpers_stay_for_the_next_list_and_then_go(small_calls, monkeypatch):
    with helpers.hired(worth_starting=True) as first:
        helper = psutil.Process(first._helpers[0].pid)
    monkeypatch.setattr(helpers, "_IDLE_SECONDS", 0)
    with helpers.hired(worth_starting=False) as second:
        assert second is first
    helper.wait(timeout=60)
    with helpers.hired(worth_starting=False) as third:
        assert third is None


def test_a_crew_that_has_lost_a_helper_is_replaced(small_calls):
    with helpers.hired(worth_starting=True) as first:
        first._helpers[0].kill()
        first._helpers[0].wait()
    with helpers.hired(worth_starting=True) as second:
        assert second.is_whole()
    assert not first._folder.exists()


def test_helpers_clean_up_after_an_employer_that_was_killed():
    code = "import os, flashkm_numba.gpu.helpers as h; print(h.Crew(1)._folder); os._exit(0)"
    folder = Path(subprocess.check_output([sys.executable, "-uc", code], text=True).strip())
    deadline = time.monotonic() + 60
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not folder.exists()


def test_machine_code_is_kept_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled, "_folder", lambda: tmp_path)
    calls = [call for call in launches((9, 0), 8, "float32") if name_of(call) == "find_starved"]
    first = compiled.machine_code(calls, (9, 0))
    with monkeypatch.context() as patch:
        patch.setattr(compiled, "compile_unlinked", None)
        assert compiled.machine_code(calls, (9, 0)) == first
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert len(compiled.machine_code(calls, (9, 0))[0][1]) == len(first[0][1])
