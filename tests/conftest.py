"""The back ends that the contract suite runs on, and what is skipped where."""

import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning

from flashkm_numba import KMeans, devices
from reference import contract

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if problem := devices.gpu_problem():
        pytest.skip(f"needs a GPU: {problem}")
    from flashkm_numba.gpu.launch import forget_recipes

    forget_recipes()  # tests patch the planner


@dataclass
class Target:
    """A back end, as reached through the public API."""

    name: str

    @property
    def device(self):
        return "cpu" if self.name == "cpu" else "cuda"

    def size(self, full, emulated):
        """The emulator affords a few hundred rows."""
        return emulated if self.name == "emulated" else full

    def kmeans(self, n_clusters=None, **parameters):
        """With an array as `init`, the number of clusters may be left out."""
        n_clusters = len(parameters["init"]) if n_clusters is None else n_clusters
        defaults = {"random_state": 0, "device": self.device}
        return KMeans(n_clusters, **defaults | parameters)

    def fit(self, points, n_clusters=None, weights=None, **parameters):
        """Fit, and hold the result to the contract. The caller's arrays must stay as they were."""
        given = [points, weights, parameters.get("init")]
        arrays = [array for array in given if isinstance(array, np.ndarray)]
        before = [array.tobytes() for array in arrays]
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = self.kmeans(n_clusters, **parameters).fit(points, sample_weight=weights)
        assert [array.tobytes() for array in arrays] == before
        assert model.device_ == self.device
        dense = points.toarray() if issparse(points) else np.asarray(points)
        contract.check_fit(dense, model, weights, model.metric)
        return model

    def fit_and_predict(self, points, n_clusters=None, weights=None, **parameters):
        """`fit`; `predict` and `score` must then agree with it."""
        model = self.fit(points, n_clusters, weights, **parameters)
        np.testing.assert_array_equal(model.predict(points), model.labels_, strict=True)
        assert -model.score(points, sample_weight=weights) == model.inertia_
        return model


@contextmanager
def _activated(name):
    """The emulator stands in for the GPU at the one place where the library opens one."""
    with pytest.MonkeyPatch.context() as patch:
        if name == "emulated":
            pytest.importorskip("greenlet")
            from lessons.lab.runtime import emulated_backend

            patch.setattr(devices, "gpu_problem", lambda device_id=None: None)
            patch.setattr(devices, "open_gpu", lambda device_id: nullcontext(emulated_backend()))
        if name == "cuda-screened":  # small inputs would not reach the tensor cores otherwise
            patch.setattr("flashkm_numba.gpu.plan.few_fit", lambda *shape: False)
        yield Target(name.removesuffix("-screened"))


_GPUS = ["emulated", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("cuda", "cuda-screened"))]


@pytest.fixture(params=["cpu", *_GPUS])
def target(request):
    """Each back end in turn."""
    with _activated(request.param) as activated:
        yield activated


@pytest.fixture(params=_GPUS)
def gpu_target(request):
    """The GPU back end, emulated and real."""
    with _activated(request.param) as activated:
        yield activated


@pytest.fixture(params=["cpu", _GPUS[1]])
def real_target(request):
    """The back ends that afford large inputs."""
    return Target(request.param)


@pytest.fixture
def cpu():
    return Target("cpu")
