"""Choosing a device, and saying why a GPU cannot be used."""

import numpy as np
import pytest
import scipy.sparse

from flashkm_numba import KMeans, devices
from flashkm_numba.__main__ import main

POINTS = np.array([[0.0], [1], [10], [11]])


@pytest.fixture
def fresh_probe(monkeypatch):
    """Probe anew, and leave no answer behind."""
    monkeypatch.setattr(devices, "_probe", devices._probe.__wrapped__)


@pytest.mark.parametrize(
    "version, advice",
    [
        (None, "No NVIDIA driver"),
        (11, "CUDA 12 or later"),
        (12, r'pip install "numba-cuda\[cu12\]" "cupy-cuda12x'),
        (13, r'pip install "numba-cuda\[cu13\]" "cupy-cuda13x'),
    ],
)
def test_cuda_without_a_gpu_says_what_is_missing(fresh_probe, monkeypatch, version, advice):
    monkeypatch.setattr(devices, "driver_version", lambda: version)
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match=advice):
        KMeans(2, device="cuda").fit(POINTS)
    monkeypatch.setattr(devices, "gpu_pays", lambda *_: True)
    assert KMeans(2).fit(POINTS).device_ == "cpu"


@pytest.mark.parametrize(
    "n_distances, started, expected",
    [(1e4, True, False), (1e9, False, False), (1e9, True, True), (1e11, False, True)],
)
def test_the_gpu_pays_for_large_jobs(monkeypatch, n_distances, started, expected):
    monkeypatch.setattr(devices.numba.config, "NUMBA_NUM_THREADS", 8)
    assert devices.gpu_pays(n_distances, 128, 2**27, started) == expected


@pytest.mark.parametrize("pays, expected", [(False, "cpu"), (True, "cuda")])
def test_auto_follows_the_cost_model(gpu_target, monkeypatch, pays, expected):
    monkeypatch.setattr(devices, "gpu_pays", lambda *_: pays)
    assert KMeans(2).fit(POINTS).device_ == expected
    assert KMeans(2).fit(scipy.sparse.csr_array(POINTS)).device_ == "cpu"


def test_sparse_points_are_refused_on_the_gpu():
    with pytest.raises(ValueError, match="Sparse X"):
        KMeans(2, device="cuda").fit(scipy.sparse.csr_array(POINTS))


def test_the_doctor(capsys):
    assert main(["doctor"]) == 0
    problem = devices.gpu_problem()
    assert (f"GPU: not usable. {problem}" if problem else "GPU: usable.") in capsys.readouterr().out


def test_the_demo_writes_before_and_after(tmp_path, monkeypatch, capsys):
    from PIL import Image

    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--colors", "4"]) == 0
    before, after = np.hsplit(np.asarray(Image.open("flashkm_demo.png")), 2)
    assert before.shape == (427, 640, 3)
    assert len(np.unique(after.reshape(-1, 3), axis=0)) == 4
    assert "inertia" in capsys.readouterr().out
    assert main(["demo", "missing.png"]) == 1
    assert "missing.png" in capsys.readouterr().err
