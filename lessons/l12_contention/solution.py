"""Update under contention: each block adds into private buckets, and merges them once."""

from numba import float32, int32, uint64

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

THREADS = 256
MOST_SUMS = 4096  # with the counts, 18 KB of shared memory for each block
MOST_CLUSTERS = 512
BATCH = 8  # loads that a thread has in flight
LEAST_SHARE = 32  # values for each thread, so that a block has enough to merge


@cuda.jit(device=True, forceinline=True)
def scatter(points: Array, labels: Array, sums: Array, counts: Array) -> None:
    """Add this thread's share of the points to a flat table of sums, in either kind of memory.

    A *crew* of `n_features` threads takes a point at a time, and a thread keeps to one feature.
    """
    n_points, n_features = points.shape
    crew, feature = divmod(cuda.grid(1), n_features)
    n_crews = cuda.gridsize(1) // n_features
    if crew >= n_crews:
        return
    values, clusters = cuda.local.array(BATCH, float32), cuda.local.array(BATCH, int32)
    for first in range(crew, n_points, BATCH * n_crews):
        for i in range(BATCH):  # no load is moved past an atomic, so start them all first
            point = uint64(min(first + i * n_crews, n_points - 1))
            values[i], clusters[i] = points[point, uint64(feature)], labels[point]
        for i in range(BATCH):
            if first + i * n_crews < n_points:
                cuda.atomic.add(sums, uint64(clusters[i] * n_features + feature), values[i])
                if feature == 0:
                    cuda.atomic.add(counts, uint64(clusters[i]), 1)


@cuda.jit(launch_bounds=(THREADS, 4))
def add_globally(points: Array, labels: Array, sums: Array, counts: Array) -> None:
    """Lesson 3's method: every value is one atomic on global memory."""
    scatter(points, labels, sums, counts)


@cuda.jit(launch_bounds=(THREADS, 4))  # few enough registers for four blocks a multiprocessor
def add_privately(points: Array, labels: Array, sums: Array, counts: Array) -> None:
    """A block owns a copy of the tables. `sums` is flat: K * D long, as `counts` is K long."""
    own_sums = cuda.shared.array(MOST_SUMS, float32)
    own_counts = cuda.shared.array(MOST_CLUSTERS, int32)
    thread = cuda.threadIdx.x
    # exercise: Clear as much of the block's tables as is needed, and scatter into them.
    # exercise: Then add them to the global ones. Where must the threads wait for each other?
    for i in range(thread, len(sums), THREADS):
        own_sums[i] = 0
    for i in range(thread, len(counts), THREADS):
        own_counts[i] = 0
    cuda.syncthreads()
    scatter(points, labels, own_sums, own_counts)
    cuda.syncthreads()
    for i in range(thread, len(sums), THREADS):
        cuda.atomic.add(sums, i, own_sums[i])
    for i in range(thread, len(counts), THREADS):
        cuda.atomic.add(counts, i, own_counts[i])
    # end exercise


def buckets_pay(n_points: int, n_features: int, n_clusters: int, n_blocks: int) -> bool:
    """Should the update use `add_privately`?"""
    # exercise: Only if both tables fit, and merging takes fewer global atomics than it saves.
    # starter: return True
    fits = n_clusters * n_features <= MOST_SUMS and n_clusters <= MOST_CLUSTERS
    return fits and n_blocks * n_clusters < n_points
    # end exercise


def update(
    gpu: Gpu, points: DeviceArray, labels: DeviceArray, n_clusters: int
) -> tuple[DeviceArray, DeviceArray]:
    """Each cluster's sum and its number of points."""
    n_points, n_features = points.shape
    sums = gpu.zeros(n_clusters * n_features, "float32")
    counts = gpu.zeros(n_clusters, "int32")
    # As few blocks as keep the GPU full, but at least one whole crew.
    n_blocks = min(blocks_for(points.size, THREADS * LEAST_SHARE), 4 * gpu.n_multiprocessors)
    n_blocks = max(n_blocks, blocks_for(n_features, THREADS))
    private = buckets_pay(n_points, n_features, n_clusters, n_blocks)
    kernel = add_privately if private else add_globally
    gpu.launch(kernel, n_blocks, THREADS, points, labels, sums, counts)
    return sums.reshape(n_clusters, n_features), counts
