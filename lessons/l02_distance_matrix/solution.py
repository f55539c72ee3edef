"""Assign, the naive way: write all N x K distances to memory, then take each row's minimum."""

from numba import float32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

THREADS = 128


@cuda.jit
def fill_distances(points: Array, centers: Array, distances: Array) -> None:
    """One thread for each pair of a point and a center."""
    n_points, n_features = points.shape
    n_clusters = centers.shape[0]
    # exercise: Find this thread's point and center; return if it has none.
    # exercise: Add up their squared differences from float32(0), and store the total.
    pair = cuda.grid(1)
    if pair >= n_points * n_clusters:
        return
    point, center = pair // n_clusters, pair % n_clusters
    total = float32(0)
    for feature in range(n_features):
        difference = points[point, feature] - centers[center, feature]
        total += difference * difference
    distances[point, center] = total
    # end exercise


@cuda.jit
def row_argmin(distances: Array, labels: Array) -> None:
    """One thread for each point. Of equally near centers, the lowest index wins."""
    n_points, n_clusters = distances.shape
    # exercise: Find this thread's point; return if it has none.
    # exercise: Scan its row of distances, and store the column of the smallest.
    point = cuda.grid(1)
    if point >= n_points:
        return
    best, label = distances[point, 0], 0
    for center in range(1, n_clusters):
        distance = distances[point, center]
        if distance < best:
            best, label = distance, center
    labels[point] = label
    # end exercise


def assign(gpu: Gpu, points: DeviceArray, centers: DeviceArray) -> DeviceArray:
    """Label each point with its nearest center."""
    n_points, n_clusters = len(points), len(centers)
    distances = gpu.empty((n_points, n_clusters), "float32")
    labels = gpu.empty(n_points, "int32")
    pair_blocks = blocks_for(n_points * n_clusters, THREADS)
    gpu.launch(fill_distances, pair_blocks, THREADS, points, centers, distances)
    gpu.launch(row_argmin, blocks_for(n_points, THREADS), THREADS, distances, labels)
    return labels
