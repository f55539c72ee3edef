"""Say what is installed, and whether the GPU is usable."""

import platform
from importlib.metadata import distributions

import numba
import numpy as np

from flashkm_numba import __version__, devices
from flashkm_numba.estimator import KMeans

_PACKAGES = ("cupy", "ml_dtypes", "numba", "numpy", "scikit-learn")


def doctor() -> None:
    """Print the versions that matter, and try a small fit on the GPU."""
    print(f"flashkm_numba {__version__} on Python {platform.python_version()}")
    found = {f"{each.name} {each.version}" for each in distributions()}
    print(", ".join(sorted(line for line in found if line.lower().startswith(_PACKAGES))))
    print(f"CPU: usable, with {numba.config.NUMBA_NUM_THREADS} threads.", flush=True)
    if problem := devices.gpu_problem() or _trial_problem():
        print(f"GPU: not usable. {problem}")
        return
    import cupy

    device = cupy.cuda.Device()
    name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
    print(
        f"GPU: usable. {name}, compute capability {int(device.compute_capability) / 10}, "
        f"{device.mem_info[0] / 2**30:.1f} GiB free."
    )


def _trial_problem() -> str | None:
    """Only compiling and running a kernel shows that the CUDA libraries go together."""
    points = np.array([[0.0], [1.0], [10.0], [11.0]], np.float32)
    try:
        inertia = KMeans(2, init=points[:2], device="cuda").fit(points).inertia_
    except Exception as error:
        return f"A trial fit failed with {error!r}. This driver goes with: {devices.install_line()}"
    return None if inertia == 1 else f"A trial fit gave an inertia of {inertia}, not 1."
