"""Imports, threads, forks and Ctrl-C."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from reference import contract, datasets

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import os, signal, sys, threading
import numpy as np
from flashkm_numba import KMeans
points = np.random.default_rng(0).normal(size=(50_000, 20)).astype(np.float32)
def fit(device="auto"):
    return KMeans(30, max_iter=3, random_state=0, device=device).fit(points).inertia_
"""


def output_of(script):
    """What a new process prints. The timeout turns a hang into a failure."""
    command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script)]
    root = Path(__file__).parents[1]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()


def test_a_cpu_fit_imports_no_gpu_package():
    script = """
    fit()
    print(sorted({"cupy", "numba.cuda", "cuda.bindings", "torch", "dask"} & set(sys.modules)))
    """
    assert output_of(script) == "[]"


def test_fits_from_several_threads(real_target):
    points = datasets.gaussian(20_000, 20)

    def fit(seed):
        return real_target.kmeans(30, max_iter=10, random_state=seed).fit(points)

    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(fit, range(8)))
    for seed, model in enumerate(models):
        contract.check_same_bits(model, fit(seed))


@needs_fork
def test_a_forked_child_fits():
    script = """
    before = fit("cpu")
    if os.fork() == 0:
        os._exit(fit("cpu") != before)
    print(os.wait()[1], fit("cpu") == before)
    """
    assert output_of(script) == "0 True"


@needs_fork
@pytest.mark.gpu
def test_a_forked_child_says_that_it_cannot_use_cuda():
    script = """
    before = fit("cuda")
    if os.fork() == 0:
        try:
            fit("cuda")
        except RuntimeError as error:
            print("forked" in str(error), fit("auto") == before)
        os._exit(0)
    print(os.wait()[1])
    """
    assert output_of(script).split() == ["True", "True", "0"]


def test_ctrl_c_stops_a_fit_that_would_take_days(real_target):
    script = f"""
    device = {real_target.device!r}
    before = fit(device)
    model = KMeans(30, n_init=10**8, tol=0, device=device)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    try:
        model.fit(points)
    except KeyboardInterrupt:
        print(hasattr(model, "cluster_centers_"), fit(device) == before)
    """
    assert output_of(script) == "False True"
