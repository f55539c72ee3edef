"""The first fit in a new process, imports aside: python -m benchmarks.first_fit"""

import os
import subprocess
import sys
import tempfile

_FIT = """
import time, cupy, flashkm_numba
points = cupy.random.default_rng(0).standard_normal((2**20, 128), dtype="float32")
cupy.cuda.runtime.deviceSynchronize()
start = time.perf_counter()
flashkm_numba.KMeans(1024, init=points[:1024], max_iter=20, tol=0).fit(points)
print(f"{time.perf_counter() - start:.1f} s")
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("cold", "warm"):
            print(f"With a {cache} cache: ", end="", flush=True)
            environment = os.environ | {"NUMBA_CACHE_DIR": folder}
            subprocess.run([sys.executable, "-c", _FIT], env=environment, check=True)
