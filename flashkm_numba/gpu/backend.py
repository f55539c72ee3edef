"""The GPU as a `Backend` for the Lloyd loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.gpu import passes, plan
from flashkm_numba.gpu.block import GpuBlock
from flashkm_numba.gpu.rows import MAX_ROWS
from flashkm_numba.gpu.runtime import Program, Runtime
from flashkm_numba.gpu.update import moves
from flashkm_numba.interface import Array, Indices, Model, Source


class GpuBackend:
    """See `interface.Backend` for the methods."""

    name = "cuda"
    most_rows = MAX_ROWS

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    @classmethod
    @contextmanager
    def on(cls, device_id: int | None = None) -> Iterator["GpuBackend"]:
        """Work on this device (None: the current one), in order with CuPy's current stream."""
        import cupy

        from flashkm_numba.gpu.launch import CudaRuntime, forget_recipes

        try:
            with cupy.cuda.Device(device_id):
                yield cls(CudaRuntime())
        except cupy.cuda.memory.OutOfMemoryError as error:
            cause = f"The GPU is out of memory. {error}"
            forget_recipes()
        else:
            return
        raise MemoryError(
            f"{cause} Free some, pass X as a host array so that it is streamed, or use "
            "device='cpu'."
        )

    def free_bytes(self) -> int:
        """A tenth is held back, for the driver and for gaps between allocations."""
        return self.runtime.free_bytes() * 9 // 10

    def block_bytes(
        self, n_points: int, n_centers: int, n_features: int, n_problems: int = 1, n_limbs: int = 0
    ) -> int:
        rounded = 2 * (n_features + -n_features % (16 if n_features <= 128 else 64))
        padding = plan.MOST_PADDING * n_problems
        # Lists of doubts and moves take 90 bytes a row; lengths and relocation can take 90 more.
        for_rows = n_points * (rounded + 180) + 4 * plan.candidate_capacity(n_points + padding)
        for_centers = n_centers * (6 * rounded + 64) + padding * (rounded + rounded // 8 + 32)
        framing = plan.most_frames(n_points, n_features, n_centers)[1]
        tables = max(plan.skipping_bytes(n_points, n_centers), framing)
        return for_rows + for_centers + tables + 2**18

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.runtime.xp.zeros(shape, dtype)

    def upload(self, array: Array, dtype: Any = None) -> Array:
        return self.runtime.upload(array, dtype)

    def download(self, array: Array) -> NDArray[Any]:
        return self.runtime.download(array)

    def block(self, points: Array, weights: Array | None, starts: Indices) -> Source:
        return GpuBlock(self, self.runtime, points, weights, starts)

    def adopt(self, centers: Array, dtype: Any, will_move: bool) -> tuple[Array, float]:
        if not isinstance(centers, self.runtime.xp.ndarray) or not centers.dtype.isnative:
            with np.errstate(over="ignore"):
                centers = self.upload(centers, dtype)
        copy = self.runtime.xp.empty(centers.shape, dtype)
        return copy, Program(self.runtime, passes.adopt, (), centers, copy).result().item()

    def move(self, model: Model, starved: bool = False) -> None:
        program = model.workspace = model.workspace or Program(
            self.runtime, moves, (model.starts, model.metric),
            model.centers, model.sums, model.progress,
        )  # fmt: skip
        program.run(program.parts[starved])

    def transform(self, points: Array, centers: Array, metric: int) -> Array:
        """[n_points, n_clusters]: Euclidean distances, not squared, or the angular ones."""
        distances = self.runtime.xp.empty((len(points), len(centers)), centers.dtype)
        Program(self.runtime, passes.transform, (metric,), points, centers, distances)
        return distances
