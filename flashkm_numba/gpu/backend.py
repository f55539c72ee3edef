"""The GPU as a `Backend` for the Lloyd loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from flashkm_numba import rules
from flashkm_numba.gpu import plan
from flashkm_numba.gpu.block import GpuBlock
from flashkm_numba.gpu.kernels.transform import TILE, transform_kernel
from flashkm_numba.gpu.rows import MAX_ROWS
from flashkm_numba.gpu.runtime import Runtime, as_stored, run_all
from flashkm_numba.gpu.update import move_launches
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

        from flashkm_numba.gpu.launch import CudaRuntime

        try:
            with cupy.cuda.Device(device_id):
                yield cls(CudaRuntime())
        except cupy.cuda.memory.OutOfMemoryError as error:
            cause = f"The GPU is out of memory. {error}"
        else:
            return
        raise MemoryError(
            f"{cause} Free some, pass X as a host array so that it is streamed, or use "
            "device='cpu'."
        )

    def free_bytes(self) -> int:
        """A tenth is held back, for the driver and for gaps between allocations."""
        return self.runtime.free_bytes() * 9 // 10

    def block_bytes(self, n_points: int, n_centers: int, n_features: int) -> int:
        rounded = 2 * (n_features + -n_features % (16 if n_features <= 128 else 64))
        # Lists of doubts and moves take 90 bytes a row; lengths and relocation can take 90 more.
        for_rows = n_points * (rounded + 180) + 4 * plan.candidate_capacity(n_points + 512)
        return for_rows + (n_centers + 256) * (2 * rounded + 64) + 2**18

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.runtime.xp.zeros(shape, dtype)

    def upload(self, array: Array, dtype: Any = None) -> Array:
        return self.runtime.upload(array, dtype)

    def download(self, array: Array) -> NDArray[Any]:
        return self.runtime.download(array)

    def block(self, points: Array, weights: Array | None, starts: Indices) -> Source:
        return GpuBlock(self, self.runtime, points, weights, starts)

    def move(self, model: Model, relocated: bool = False) -> None:
        state = rules.STARVED if relocated else rules.RUNNING
        model.workspace = model.workspace or {}
        if state not in model.workspace:
            model.workspace[state] = move_launches(self.runtime, model, state)
        run_all(model.workspace[state])

    def transform(self, points: Array, centers: Array, metric: int) -> Array:
        """[n_points, n_clusters]: Euclidean distances, not squared, or the angular ones."""
        distances = self.runtime.xp.empty((len(points), len(centers)), centers.dtype)
        blocks = plan.ceil_div(len(points), TILE) * plan.ceil_div(len(centers), TILE)
        kernel = transform_kernel(points.dtype.name, metric)
        self.runtime.bind(kernel, blocks, 256, as_stored(points), centers, distances)()
        return distances
