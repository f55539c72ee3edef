"""Update, the naive way: every number is added to its cluster's sum with a global atomic."""

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

THREADS = 256


@cuda.jit
def scatter(points: Array, labels: Array, sums: Array, counts: Array) -> None:
    """One thread for each number in `points`; neighboring threads take neighboring features."""
    n_points, n_features = points.shape
    # exercise: Find this thread's point and feature; return if it has none.
    # exercise: Add its number to its cluster's sum, and have each point counted once.
    index = cuda.grid(1)
    if index >= n_points * n_features:
        return
    point, feature = index // n_features, index % n_features
    label = labels[point]
    cuda.atomic.add(sums, (label, feature), points[point, feature])
    if feature == 0:
        cuda.atomic.add(counts, label, 1)
    # end exercise


def update(
    gpu: Gpu, points: DeviceArray, labels: DeviceArray, n_clusters: int
) -> tuple[DeviceArray, DeviceArray]:
    """Each cluster's sum of points, K x D, and its count of points."""
    # exercise: These hold junk. What must they hold before the kernel starts?
    # starter: sums = gpu.empty((n_clusters, points.shape[1]), "float32")
    # starter: counts = gpu.empty(n_clusters, "int32")
    sums = gpu.zeros((n_clusters, points.shape[1]), "float32")
    counts = gpu.zeros(n_clusters, "int32")
    # end exercise
    gpu.launch(scatter, blocks_for(points.size, THREADS), THREADS, points, labels, sums, counts)
    return sums, counts
