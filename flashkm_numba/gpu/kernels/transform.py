"""All distances, as `transform` returns them: direct differences in float64, tile by tile."""

import math
from typing import Any

from numba import float64, uint64

from flashkm_numba.exact import product
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import THREADS, device, reader, specialized
from flashkm_numba.interface import Array
from flashkm_numba.rules import EUCLIDEAN, add_square, angular_distance

TILE = 64  # rows and centers a block
_SIDE, _EACH, _DEPTH = 16, 4, 16  # threads along a side; results along it a thread; features
_PITCH = _DEPTH + 1


@specialized
def transform_kernel(dtype: str, metric: int) -> Any:
    read, angular = reader(dtype), metric != EUCLIDEAN

    @device
    def load_tiles(
        points: Array, centers: Array, row: int, center: int, feature: int, tiles: Array
    ) -> None:
        across, down = cuda.threadIdx.x % _SIDE, cuda.threadIdx.x // _SIDE
        cuda.syncthreads()
        if feature + across < points.shape[1]:
            for i in range(_EACH):
                at = down + _SIDE * i
                tiles[0, at, across] = read(
                    points, min(row + at, len(points) - 1), feature + across
                )
                tiles[1, at, across] = centers[min(center + at, len(centers) - 1), feature + across]
        cuda.syncthreads()

    @cuda.jit(launch_bounds=THREADS)
    def transform(points: Array, centers: Array, distances: Array) -> None:
        tiles = cuda.shared.array((2, TILE, _PITCH), float64)
        totals = cuda.local.array((_EACH, _EACH), float64)
        squared_lengths = cuda.local.array(_EACH, float64)
        across, down = cuda.threadIdx.x % _SIDE, cuda.threadIdx.x // _SIDE
        row_tile, center_tile = divmod(cuda.blockIdx.x, (len(centers) + TILE - 1) // TILE)
        for i in range(_EACH):
            squared_lengths[i] = 0
            for j in range(_EACH):
                totals[i, j] = 0
        for first in range(0, points.shape[1], _DEPTH):
            load_tiles(points, centers, row_tile * TILE, center_tile * TILE, first, tiles)
            for feature in range(min(_DEPTH, points.shape[1] - first)):
                for i in range(_EACH):
                    x = tiles[0, uint64(down + _SIDE * i), uint64(feature)]
                    squared_lengths[i] = add_square(squared_lengths[i], x)
                    for j in range(_EACH):
                        c = tiles[1, uint64(across + _SIDE * j), uint64(feature)]
                        totals[i, j] += product(x, c) if angular else product(x - c, x - c)
        for i in range(_EACH):
            for j in range(_EACH):
                row, center = (
                    row_tile * TILE + down + _SIDE * i,
                    center_tile * TILE + across + _SIDE * j,
                )
                if row < len(points) and center < len(centers):
                    distances[row, center] = (
                        angular_distance(metric, squared_lengths[i], totals[i, j])
                        if angular
                        else math.sqrt(totals[i, j])
                    )

    return transform
