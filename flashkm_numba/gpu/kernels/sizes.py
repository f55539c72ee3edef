"""How many rows each cluster has."""

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import entry, stretch
from flashkm_numba.gpu.kernels.warp import take_ticket
from flashkm_numba.gpu.kernels.wide import clear
from flashkm_numba.interface import Array


@cuda.jit(launch_bounds=1024)
def count_labels(spans: Array, center_starts: Array, labels: Array, counts: Array) -> None:
    """A block a span. Blocks would queue at a few counters, so each has a histogram of its own.

    Clusters too many for that are also too many for queues, unless the data is skewed, and then a
    warp's lanes share an atomic.
    """
    problem, first, last = entry(spans, cuda.blockIdx.x)
    base, n_clusters = stretch(center_starts, problem)
    histogram, row = cuda.shared.array(0, uint32), int32(first + cuda.threadIdx.x)
    n_private = n_clusters if n_clusters <= len(histogram) else 0
    clear(histogram, n_private)
    while row - cuda.laneid < last:
        label = labels[uint32(row)] if row < last else int32(-1)
        if not n_private:
            take_ticket(counts[base:], label)
        elif label >= 0:
            cuda.atomic.add(histogram, uint32(label), 1)
        row = int32(row + cuda.blockDim.x)
    cuda.syncthreads()
    for label in range(cuda.threadIdx.x, n_private, cuda.blockDim.x):
        if histogram[label]:
            cuda.atomic.add(counts, base + label, histogram[label])
