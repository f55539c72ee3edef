"""Small chores on a model. Each would be several of CuPy's calls, and take far longer to launch."""

from typing import Any

from numba import float64, uint64

from flashkm_numba.bits import float64_bits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import reader, specialized
from flashkm_numba.gpu.kernels.warp import warp_max
from flashkm_numba.gpu.ptx import rows_of
from flashkm_numba.interface import Array


@specialized
def adopt_kernel(dtype: str) -> Any:
    """Copy the caller's centers, and find the bits of their largest size, where NaN is largest."""
    read = reader(dtype)

    @cuda.jit
    def adopt_centers(given: Array, centers: Array, largest: Array) -> None:
        size, index = 0, uint64(cuda.grid(1))
        while index < centers.size:
            center, feature = divmod(index, uint64(centers.shape[1]))
            centers[center, feature] = read(given, center, feature)
            size = max(size, float64_bits(float64(centers[center, feature])) & (2**63 - 1))
            index = uint64(index + uint64(cuda.gridsize(1)))
        size = warp_max(size)
        if cuda.laneid == 0:
            cuda.atomic.max(largest, 0, size)

    return adopt_centers


@cuda.jit
def take_rows(points: Array, wanted: Array, taken: Array) -> None:
    """A thread an element. Each line of `wanted` is a problem, and a row of it."""
    place, feature = divmod(cuda.grid(1), taken.shape[1])
    if place < len(taken):
        taken[place, feature] = rows_of(points, wanted[place, 0])[wanted[place, 1], feature]
