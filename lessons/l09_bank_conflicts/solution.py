"""Lesson 8's kernel with two other layouts of its point tile, neither with a bank conflict."""

from collections.abc import Sequence
from math import inf
from typing import Any

from numba import float32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.l08_shared_tiles.solution import TILE, load_or_zero, write_winners
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

N_BANKS = 32


def count_passes(words: Sequence[int]) -> int:
    """The passes that shared memory needs to give each lane its word. This is plain Python."""
    # exercise: words[lane] counts 4-byte words from the start of shared memory.
    banks = [word % N_BANKS for word in set(words)]
    return max(map(banks.count, banks))
    # end exercise


# exercise: The length of a padded row: the least that puts a column's cells in different banks.
# starter: PADDED_WIDTH = TILE
PADDED_WIDTH = TILE + 1
# end exercise


@cuda.jit(device=True)
def in_order(feature: int, point: int) -> int:
    return point


@cuda.jit(device=True)
def swizzle(feature: int, point: int) -> int:
    """The column, from 0 to TILE - 1, in which row `feature` of the tile keeps this point."""
    # exercise: Shuffle each row in its own way, so that no point has the same column twice.
    # starter: return point
    return point ^ feature
    # end exercise


def make_kernel(width: int, column: Any) -> Any:
    """A kernel that keeps a feature of a point in point_tile[feature, column(feature, point)]."""

    @cuda.jit(launch_bounds=TILE * TILE)
    def nearest_center(points: Array, centers: Array, labels: Array) -> None:
        """A block owns TILE points. Thread (x, y) pairs point x with center y of each tile."""
        n_clusters, n_features = centers.shape
        point_tile = cuda.shared.array((TILE, width), float32)
        center_tile = cuda.shared.array((TILE, TILE), float32)  # [center, feature]
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        first_point = cuda.blockIdx.x * TILE
        best, label = float32(inf), 0
        for first_center in range(0, n_clusters, TILE):
            total = float32(0)
            for first_feature in range(0, n_features, TILE):
                value = load_or_zero(points, first_point + y, first_feature + x)
                # exercise: This is lesson 8's store. Send it through `column`.
                # starter: point_tile[x, y] = value
                point_tile[x, column(x, y)] = value
                # end exercise
                center_tile[y, x] = load_or_zero(centers, first_center + y, first_feature + x)
                cuda.syncthreads()  # the tiles are full
                feature = 0
                while feature < TILE:  # unlike a `range`, this is still unrolled with a swizzle
                    # exercise: And its load.
                    # starter: value = point_tile[feature, x]
                    value = point_tile[feature, column(feature, x)]
                    # end exercise
                    difference = value - center_tile[y, feature]
                    total += difference * difference
                    feature += 1
                cuda.syncthreads()  # the tiles may be overwritten
            center = first_center + y
            if center < n_clusters and total < best:
                best, label = total, center
        write_winners(best, label, first_point + x, labels)

    return nearest_center


padded = make_kernel(PADDED_WIDTH, in_order)
swizzled = make_kernel(TILE, swizzle)


def assign(gpu: Gpu, points: DeviceArray, centers: DeviceArray, kernel: Any = padded) -> Array:
    """Label each point with its nearest center."""
    n_points = len(points)
    labels = gpu.empty(n_points, "int32")
    gpu.launch(kernel, blocks_for(n_points, TILE), (TILE, TILE), points, centers, labels)
    return labels


def assign_swizzled(gpu: Gpu, points: DeviceArray, centers: DeviceArray) -> Array:
    return assign(gpu, points, centers, swizzled)
