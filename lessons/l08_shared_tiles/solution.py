"""FlashAssign through shared memory: a block loads a number once, and 32 threads use it."""

from math import inf

from numba import float32, int32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

TILE = 32


@cuda.jit(device=True)
def load_or_zero(matrix: Array, row: int, column: int) -> float:
    """Zero beyond the matrix's edges, which adds nothing to a distance."""
    inside = row < matrix.shape[0] and column < matrix.shape[1]
    return matrix[row, column] if inside else float32(0)


@cuda.jit(device=True)
def write_winners(best: float, label: int, point: int, labels: Array) -> None:
    """Merge the candidates that TILE threads hold for each point. The whole block must call it."""
    distances = cuda.shared.array((TILE, TILE), float32)
    candidates = cuda.shared.array((TILE, TILE), int32)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    distances[y, x], candidates[y, x] = best, label
    cuda.syncthreads()
    if y == 0 and point < len(labels):
        for row in range(1, TILE):
            distance, rival = distances[row, x], candidates[row, x]
            if distance < best or (distance == best and rival < label):
                best, label = distance, rival
        labels[point] = label


@cuda.jit(launch_bounds=TILE * TILE)
def nearest_center(points: Array, centers: Array, labels: Array) -> None:
    """A block owns TILE points. Thread (x, y) pairs point x with center y of each tile."""
    n_clusters, n_features = centers.shape
    point_tile = cuda.shared.array((TILE, TILE), float32)  # [feature, point]
    center_tile = cuda.shared.array((TILE, TILE), float32)  # [center, feature]
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    first_point = cuda.blockIdx.x * TILE
    best, label = float32(inf), 0
    for first_center in range(0, n_clusters, TILE):
        total = float32(0)
        for first_feature in range(0, n_features, TILE):
            # exercise: Fill both tiles, one number of each a thread, with x along the features.
            # exercise: Add this thread's TILE squared differences to `total`, from the tiles.
            # exercise: Place the barriers that make it safe.
            point_tile[x, y] = load_or_zero(points, first_point + y, first_feature + x)
            center_tile[y, x] = load_or_zero(centers, first_center + y, first_feature + x)
            cuda.syncthreads()  # the tiles are full
            for feature in range(TILE):
                difference = point_tile[feature, x] - center_tile[y, feature]
                total += difference * difference
            cuda.syncthreads()  # the tiles may be overwritten
            # end exercise
        center = first_center + y
        if center < n_clusters and total < best:
            best, label = total, center
    write_winners(best, label, first_point + x, labels)


def assign(gpu: Gpu, points: DeviceArray, centers: DeviceArray) -> DeviceArray:
    """Label each point with its nearest center."""
    n_points = len(points)
    labels = gpu.empty(n_points, "int32")
    gpu.launch(nearest_center, blocks_for(n_points, TILE), (TILE, TILE), points, centers, labels)
    return labels
