"""FlashAssign on points stored feature by feature, so that a warp's lanes read neighbors."""

from math import inf

from numba import float32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

THREADS = 128


@cuda.jit
def transpose(points: Array, columns: Array) -> None:
    """One thread for each number: `columns[feature, point]` becomes `points[point, feature]`."""
    n_points, n_features = points.shape
    index = cuda.grid(1)
    if index >= n_points * n_features:
        return
    # exercise: Copy one number. Choose it so that neighboring threads *write* neighbors.
    feature, point = index // n_points, index % n_points
    columns[feature, point] = points[point, feature]
    # end exercise


@cuda.jit
def nearest_center(columns: Array, centers: Array, labels: Array) -> None:
    """One thread for each point. Of equally near centers, the lowest index wins."""
    # exercise: Lesson 6's kernel, reading its point from `columns`, which is D x N.
    n_features, n_points = columns.shape
    n_clusters = centers.shape[0]
    point = cuda.grid(1)
    if point >= n_points:
        return
    best, label = float32(inf), 0
    for center in range(n_clusters):
        total = float32(0)
        for feature in range(n_features):
            difference = columns[feature, point] - centers[center, feature]
            total += difference * difference
        if total < best:
            best, label = total, center
    labels[point] = label
    # end exercise


def assign(gpu: Gpu, points: DeviceArray, centers: DeviceArray) -> DeviceArray:
    """Label each point with its nearest center."""
    n_points, n_features = points.shape
    with gpu.once_per_fit():
        columns = gpu.empty((n_features, n_points), "float32")
        gpu.launch(transpose, blocks_for(points.size, THREADS), THREADS, points, columns)
    labels = gpu.empty(n_points, "int32")
    gpu.launch(nearest_center, blocks_for(n_points, THREADS), THREADS, columns, centers, labels)
    return labels
