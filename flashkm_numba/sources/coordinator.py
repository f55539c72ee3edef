"""The back end of a Dask client, which needs no GPU even if its workers have them."""

from flashkm_numba import arrays
from flashkm_numba.cpu.backend import CpuBackend
from flashkm_numba.interface import Array


class Coordinator(CpuBackend):
    """Holds and moves the model on the host. Its `name` tells where the workers compute."""

    def __init__(self, device: str, points: Array) -> None:
        """With "auto", workers compute where the blocks of this Dask array are."""
        if device == "auto":
            device = "cuda" if arrays.kind_of(points._meta).library == "cupy" else "cpu"
        self.device, self.name = device, device.partition(":")[0]
