"""Which device does the work, and why a GPU cannot. No CUDA package loads until one is chosen."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import numba
from scipy.sparse import issparse

from flashkm_numba import arrays
from flashkm_numba.interface import Array, Backend

# The cost model behind device="auto". Both devices give the same bits, so it only has to be
# roughly right.
_CPU_FLOPS_PER_THREAD = 100e9
_GPU_FLOPS = 20e12
_UPLOAD_BYTES_PER_SECOND = 20e9
_CALL_SECONDS = 1e-3
_START_UP_SECONDS = 2.0
_ARGMIN_FEATURES = 4  # keeping the best center costs about as much as this many features

_OLDEST_CAPABILITY = 70
_FORKED = (
    "CUDA was started before this process was forked, and a forked child cannot use it. "
    'Start workers with the "spawn" method, or pass device="cpu".'
)
_cuda_owner: int | None = None  # the process in which we started CUDA


def driver_version() -> int | None:
    """The newest major version of CUDA that the NVIDIA driver runs, if there is a driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def install_line() -> str:
    """The command that installs the CUDA packages that go with the driver."""
    major = 12 if driver_version() == 12 else 13
    return f'pip install "numba-cuda[cu{major}]" "cupy-cuda{major}x[ctk]" ml_dtypes'


def gpu_problem(device_id: int | None = None) -> str | None:
    """What stands in the way of using this GPU (None: the current one), if anything."""
    return _FORKED if _cuda_owner not in (None, os.getpid()) else _probe(device_id)


@functools.cache
def _probe(device_id: int | None) -> str | None:
    global _cuda_owner
    version = driver_version()
    if version is None:
        return "No NVIDIA driver was found. With an NVIDIA GPU, install one for CUDA 12 or later."
    if version < 12:
        return f"The NVIDIA driver runs CUDA {version} at most. Install one for CUDA 12 or later."
    if missing := [name for name in ("cupy", "numba_cuda") if not find_spec(name)]:
        return f"Python cannot find {' or '.join(missing)}. Run: {install_line()}"
    try:
        import cupy

        n_devices = cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        if "cudaErrorInitializationError" in str(error):
            return _FORKED
        if "cudaErrorNoDevice" in str(error):
            return "The NVIDIA driver shows no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        return f"CuPy cannot start CUDA ({error}). This driver goes with: {install_line()}"
    _cuda_owner = os.getpid()
    if (device_id or 0) >= n_devices:
        return f"There is no cuda:{device_id}; CUDA shows {n_devices} device(s)."
    capability = int(cupy.cuda.Device(device_id).compute_capability)
    if capability < _OLDEST_CAPABILITY:
        return f"The GPU has compute capability {capability / 10}, and 7.0 or later is needed."
    return None


def _require_gpu(device_id: int | None) -> None:
    if problem := gpu_problem(device_id):
        raise RuntimeError(f"The GPU cannot be used. {problem}")


def open_gpu(device_id: int | None) -> AbstractContextManager[Backend]:
    """The GPU back end, with that device current."""
    from flashkm_numba.gpu.backend import GpuBackend

    return GpuBackend.on(device_id)


def index_of(device: str) -> int | None:
    """The N of "cuda:N"."""
    return int(device[5:]) if device.startswith("cuda:") else None


def gpu_pays(n_distances: float, n_features: int, n_bytes: int, started: bool) -> bool:
    """Whether uploading host data wins, for a job of this many point-to-center distances."""
    flops = 2.0 * n_distances * (n_features + _ARGMIN_FEATURES)
    on_cpu = flops / (_CPU_FLOPS_PER_THREAD * numba.config.NUMBA_NUM_THREADS)
    on_gpu = _CALL_SECONDS + n_bytes / _UPLOAD_BYTES_PER_SECOND + flops / _GPU_FLOPS
    return bool(on_gpu + (0 if started else _START_UP_SECONDS) < on_cpu)


@contextmanager
def following(array: Any, device: str) -> Iterator[arrays.Kind]:
    """The kind of the caller's array, with its GPU and stream current if it is used in place."""
    kind = arrays.kind_of(array)
    if kind.gpu is None or device == "cpu":
        yield kind._replace(gpu=None)
        return
    if index_of(device) not in (None, kind.gpu):
        raise ValueError(f"X is on cuda:{kind.gpu}, but device={device!r}. Move X there first.")
    _require_gpu(kind.gpu)
    with sys.modules["cupy"].cuda.Device(kind.gpu), arrays.stream_of(kind):
        yield kind


def backend_for(
    device: str, kind: arrays.Kind, points: Array, n_distances: float
) -> AbstractContextManager[Backend]:
    """The back end for a job of about `n_distances` distances from these validated points."""
    if kind.gpu is not None:
        return open_gpu(kind.gpu)
    if arrays.is_dask(points):
        from flashkm_numba.sources.coordinator import Coordinator

        return nullcontext(Coordinator(device, points))
    if device.startswith("cuda"):
        if issparse(points):
            raise ValueError(f'Sparse X needs device="cpu" or "auto", got device={device!r}.')
        _require_gpu(index_of(device))
        return open_gpu(index_of(device))
    if (
        device == "auto"
        and not issparse(points)
        and gpu_pays(n_distances, points.shape[1], points.nbytes, _cuda_owner is not None)
        and not gpu_problem()
    ):
        return open_gpu(None)
    from flashkm_numba.cpu.backend import CpuBackend

    return nullcontext(CpuBackend())
