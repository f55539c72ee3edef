"""FlashAssign: take the minimum as the distances go by, so that none is ever written down."""

from math import inf

from numba import float32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

THREADS = 128


@cuda.jit
def nearest_center(points: Array, centers: Array, labels: Array) -> None:
    """One thread for each point. Of equally near centers, the lowest index wins."""
    n_points, n_features = points.shape
    n_clusters = centers.shape[0]
    point = cuda.grid(1)
    if point >= n_points:
        return
    # exercise: Visit every center, and remember only the nearest so far. Store its index, once.
    best, label = float32(inf), 0
    for center in range(n_clusters):
        total = float32(0)
        for feature in range(n_features):
            difference = points[point, feature] - centers[center, feature]
            total += difference * difference
        if total < best:
            best, label = total, center
    labels[point] = label
    # end exercise


def assign(gpu: Gpu, points: DeviceArray, centers: DeviceArray) -> DeviceArray:
    """Label each point with its nearest center."""
    n_points = len(points)
    # exercise: Allocate what the kernel writes, launch it, and return the labels.
    # starter: return gpu.empty(n_points, "int32")
    labels = gpu.empty(n_points, "int32")
    gpu.launch(nearest_center, blocks_for(n_points, THREADS), THREADS, points, centers, labels)
    return labels
    # end exercise
